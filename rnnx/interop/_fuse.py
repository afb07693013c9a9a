"""`fuse`. PyTorch is imported only when it is called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rnnx.backends.registry import DeviceSpec

_OLDEST_TORCH = "2.4"


def check_torch(function: str) -> None:
    import torch

    if torch.__version__ < _OLDEST_TORCH:  # PyTorch compares this string as a version
        raise ImportError(
            f"{function} needs PyTorch {_OLDEST_TORCH} or later; got {torch.__version__}. Upgrade PyTorch."
        )


def check_torch_module(function: str, module: object, cure: str) -> None:
    """And that PyTorch is recent enough."""
    if not any(base.__module__ == "torch.nn.modules.module" for base in type(module).__mro__):
        raise TypeError(f"{function} takes a torch.nn.Module; got {type(module).__name__}. {cure}")
    check_torch(function)


def fuse(
    module: Any,
    state_size: int | Sequence[int | Sequence[int]] | None = None,
    *,
    output_size: int | None = None,
    batch_first: bool | None = None,
    reverse: bool = False,
    device: DeviceSpec = None,
) -> Any:
    """A `torch.nn.Module` that runs a PyTorch cell over whole sequences, fused, under PyTorch's autograd.

    Args:
        module: One whose `forward(x, state)` follows the contract of `nn.Cell`; or PyTorch's `LSTMCell`, `GRUCell`,
            `RNNCell`, `LSTM`, `GRU` or `RNN`, which need no `state_size`. It stays the owner of its parameters.
        state_size: An int for one (batch, size) tensor, or a tuple with a size or a shape for each of several.
        output_size: The size of the output, if `forward` returns `(output, state)`.
        batch_first: Whether the batch comes before the steps. By default False, or what PyTorch's layer has.
        reverse: Whether to run from the last step to the first.
        device: Such as "opencl:radeon", to copy the tensors there and back. By default it runs in their own memory.

    Returns:
        A module that maps x, (steps, batch, ...), and an optional state to the outputs and the final state. It takes
            `lengths`, `mask` and `reset`, as `nn.Sequencer` does.

    Example:
        ```python
        import torch
        import rnnx

        layer = rnnx.interop.fuse(torch.nn.GRUCell(3, 8))
        y, h = layer(torch.randn(10, 4, 3), lengths=[10, 7, 2, 5])
        assert y.shape == (10, 4, 8) and h.shape == (4, 8)
        ```
    """
    cure = "For a function, call rnnx.interop.scan. One of rnnx's own cells is fused by nn.Sequencer."
    check_torch_module("fuse", module, cure)
    from rnnx.interop._torch.layer import Fused

    return Fused(module, state_size, output_size, batch_first, reverse, device)

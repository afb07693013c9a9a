"""`convert` and `revert`. PyTorch is imported only when they are called."""

from __future__ import annotations

from typing import TypeVar

from rnnx.interop._fuse import check_torch_module

Model = TypeVar("Model")


def convert(model: Model) -> Model:
    """Makes every `torch.nn.LSTM`, `GRU` and `RNN` in a PyTorch model run on rnnx, in place.

    Each layer keeps its class, its parameters, its hooks, its arguments and their shapes. A call is PyTorch's own under
    tracing, export, scripting and half precision, and wherever that is faster; `rnnx.explain` says which and why.

    Args:
        model: Any `torch.nn.Module`, which may itself be such a layer.

    Returns:
        `model` itself.

    Example:
        ```python
        import torch
        import rnnx

        lstm = rnnx.interop.convert(torch.nn.LSTM(3, 8))
        y, (h, c) = lstm(torch.randn(10, 4, 3))
        assert y.shape == (10, 4, 8)
        ```
    """
    check_torch_module("convert", model, "rnnx's own layers need no converting.")
    from rnnx.interop._torch import converted

    for layer in converted.layers_in(model):
        converted.install(layer)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, so that nothing of rnnx is left in the model or in a pickle of it.

    Args:
        model: A `torch.nn.Module` that was converted.

    Returns:
        `model` itself.

    Example:
        ```python
        import torch
        import rnnx

        model = rnnx.interop.convert(torch.nn.GRU(3, 8))
        torch.save(rnnx.interop.revert(model), "model.pt")
        ```
    """
    check_torch_module("revert", model, "rnnx's own layers need no reverting.")
    from rnnx.interop._torch import converted

    for layer in converted.layers_in(model):
        converted.uninstall(layer)
    return model

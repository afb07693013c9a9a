"""The tensors that modules learn."""

from __future__ import annotations

from typing import Any

from rnnx._core import Tensor
from rnnx._core.convert import as_tensor, detached
from rnnx.backends.array import Array


class Parameter(Tensor):
    """A tensor that a module learns. Set it as an attribute, and `parameters()` lists it.

    Args:
        data: The first values, of any shape. They are copied.
        requires_grad: Whether it gets a gradient.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        module = nn.Module()
        module.scale = nn.Parameter(rnnx.ones(8))
        assert list(module.state_dict()) == ["scale"]
        ```
    """

    __slots__ = ()
    _is_parameter = True

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        array = as_tensor(detached(data))._array
        self._become(array.device.copy(array) if isinstance(data, Tensor) else array)
        self.requires_grad_(requires_grad)

    def _become(self, array: Array) -> None:
        super()._become(array)
        array.storage.cache = {}  # worth packing once for all the matmuls until the next update

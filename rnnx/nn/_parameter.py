"""The tensors that modules learn."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._core.convert import as_tensor, detached
from rnnx.backends.array import Array


def _in_place(operator: Callable[[Tensor, Any], Tensor]) -> Callable[[Parameter, Any], Tensor]:
    """Under no_grad, `p -= step` is an update. Elsewhere it makes a new tensor, as it does for any other."""

    def method(self: Parameter, other: Any) -> Tensor:
        result = operator(self, other)
        if context.grad_enabled or not isinstance(result, Tensor):
            return result
        if result.shape == self.shape:
            return self.copy_(result)
        warnings.warn(
            f"A parameter of shape {self.shape} cannot hold a result of shape {result.shape}, so it is unchanged and "
            "this makes a new tensor. If that is meant, write y = p + x.",
            stacklevel=2,
        )
        return result

    return method


class Parameter(Tensor):
    """A copy of `data` that a module learns. Set it as an attribute, and `parameters()` lists it."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        array = as_tensor(detached(data))._array
        self._become(array.device.copy(array) if isinstance(data, Tensor) else array)
        self.requires_grad_(requires_grad)

    def _become(self, array: Array) -> None:
        super()._become(array)
        array.storage.derived = {}  # worth packing once for all the products until the next update

    __iadd__ = _in_place(Tensor.__add__)
    __isub__ = _in_place(Tensor.__sub__)
    __imul__ = _in_place(Tensor.__mul__)
    __itruediv__ = _in_place(Tensor.__truediv__)

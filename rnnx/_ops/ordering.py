"""Extremes with their indices, and sorting. As in `topk`, NaN is the largest value, but it also wins a minimum."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rnnx._core import batch_rows
from rnnx._core.convert import as_tensor, axis_of
from rnnx._core.tensor import Tensor
from rnnx._ops.indexing import gather
from rnnx._ops.padding import for_maximum
from rnnx._ops.pointwise import maximum, minimum
from rnnx._ops.reductions import Chosen, Dims, amax, argmax, filled_axes, top_indices, topk
from rnnx.backends.array import BOOL

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

_AXES = (int, np.integer, type(None))  # what `max` and `min` take for a dim; anything else is a second tensor


def _mirrored(x: Tensor) -> Tensor:
    """Values that sort in exactly the opposite order. Applied twice, it gives x."""
    return -x if x.dtype.kind == "f" else ~x if x.dtype == BOOL else -1 - x


def amin(x: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest value over `dim`, or over everything. Ties share the gradient equally.

    As `torch.amin`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.amin(x, 1).tolist() == [1.0, 3.0]
        ```
    """
    x = as_tensor(x)
    filled_axes(x, dim, "amin")
    return _mirrored(amax(_mirrored(x), dim, keepdim))


def argmin(x: TensorLike, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest value along `dim`, or in the flattened tensor.

    As `torch.argmin`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.argmin(x).tolist() == 1
        ```
    """
    x = as_tensor(x)
    filled_axes(x, dim, "argmin")
    return argmax(_mirrored(x), dim, keepdim)


def _first_largest(x: Tensor, axis: int) -> Chosen:
    live = for_maximum(x, axis) if x.ndim else x
    indices = argmax(live, axis, keepdim=True)
    values = gather(live, axis, indices)
    if live is not x:  # they count the masked rows
        batch_rows.mark_mixed(indices, x)
    return Chosen(values, indices)


def _along(x: Tensor, dim: Any, keepdim: bool, what: str) -> Chosen:
    filled_axes(x, dim, what)
    found = _first_largest(x, axis_of(dim, x.ndim))
    return found if keepdim else Chosen(found.values.squeeze(dim), found.indices.squeeze(dim))


def largest(x: TensorLike, dim: Any = None, keepdim: bool = False, *, other: TensorLike | None = None) -> Any:
    """The largest value of all. With a `dim`, the first largest and their indices. With a tensor, `maximum`.

    As `torch.max`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.max(x, 1).values.tolist() == [2.0, 4.0]
        ```
    """
    x = as_tensor(x)
    if other is not None or not isinstance(dim, _AXES):
        return maximum(x, dim if other is None else other)
    return amax(x) if dim is None else _along(x, dim, keepdim, "max")


def smallest(x: TensorLike, dim: Any = None, keepdim: bool = False, *, other: TensorLike | None = None) -> Any:
    """The smallest value of all. With a `dim`, the first smallest and their indices. With a tensor, `minimum`.

    As `torch.min`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.min(x, 1).values.tolist() == [1.0, 3.0]
        ```
    """
    x = as_tensor(x)
    if other is not None or not isinstance(dim, _AXES):
        return minimum(x, dim if other is None else other)
    if dim is None:
        return amin(x)
    values, indices = _along(_mirrored(x), dim, keepdim, "min")
    return Chosen(_mirrored(values), indices)


def sort(x: TensorLike, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Chosen:
    """The values in order along `dim`, and their indices. Equal ones always keep their order.

    As `torch.sort`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.sort(x).values.tolist() == [-2.0, 1.0, 3.0]
        ```
    """
    x = as_tensor(x)
    if not x.ndim:
        return _first_largest(x, axis_of(dim, 0))
    return topk(x, x.shape[axis_of(dim, x.ndim)], dim, largest=descending)


def argsort(x: TensorLike, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    """The indices of `sort`.

    As `torch.argsort`. It is always stable.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.argsort(x).tolist() == [1, 0, 2]
        ```
    """
    x = as_tensor(x)
    axis = axis_of(dim, x.ndim)
    return top_indices(x, x.shape[axis], axis, bool(descending)) if x.ndim else argmax(x)

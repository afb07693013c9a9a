"""Adding slices of one tensor to chosen slices of another."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from rnnx._core import batch_rows, compute
from rnnx._core.autograd import record
from rnnx._core.context import traced_as
from rnnx._core.convert import as_tensor, as_tensors
from rnnx._core.tensor import Tensor
from rnnx._ops.checks import check_ids
from rnnx._ops.creation import arange
from rnnx._ops.ids import as_ids, rows_of
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import existing_axis, reshaped
from rnnx.backends.array import Array
from rnnx.backends.errors import DTypeError
from rnnx.backends.runtime.ids import Bounds

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

_RULE = "index_add's index into an axis of size {size} must be from {low} to {last}; got {id}. Check dim."


def _grouped_in_a_cell(source: Tensor, index: Tensor, size: int) -> Tensor:
    """Without atomics: each slice of the result looks for the slices that chose it."""
    check_ids(index, Bounds(_RULE, size))
    chosen = index[:, None] == arange(size, device=index.device)
    return where(chosen.reshape(*chosen.shape, *[1] * (source.ndim - 1)), source[:, None], False).sum(0)


@traced_as(_grouped_in_a_cell)
def _grouped(source: Tensor, index: Tensor, size: int) -> Tensor:
    """(len(index), ...) -> (size, ...), each the sum of the rows that name it, in their order."""
    device, shape = source.device, source.shape
    rows, width = rows_of(index, Bounds(_RULE, size), device), math.prod(shape[1:])
    sums = device.sum_groups(device.dense(compute.reshape(source._array, (index.shape[0], width))), rows.groups)

    def backward(g: Array) -> list[Array]:
        return [compute.reshape(device.take(compute.reshape(g, (size, width)), rows.index), shape)]

    result = record(compute.reshape(sums, (size, *shape[1:])), [source], backward)
    batch_rows.after_working_along(result, source, 0)
    batch_rows.mark_mixed(result, index)
    return result


def index_add(x: TensorLike, dim: int, index: TensorLike, source: TensorLike, *, alpha: float = 1) -> Tensor:
    """x, with `alpha` times slice i of `source` added to its slice `index[i]` along `dim`. Indices may repeat.

    `index` is a vector of integers. `source` has the shape of x, but for `len(index)` along `dim`.

    As `torch.index_add`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.index_add(rnnx.zeros(2), 0, rnnx.tensor([1, 1, 0]), x).tolist() == [3.0, -1.0]
        ```
    """
    x, source = as_tensors([x, source], "index_add")
    axis, ids = existing_axis(x, dim, "index_add"), as_tensor(as_ids(index, x.device, "index_add's indices"), x)
    count = math.prod(ids.shape)
    if ids.ndim > 1 or source.shape != (*x.shape[:axis], count, *x.shape[axis + 1 :]):
        raise ValueError(
            f"index_add needs a vector of indices, and a source with a slice for each along dim {dim} and the other "
            f"sizes of x; got an index of shape {ids.shape} and a source of {source.shape} for {x.shape}."
        )
    if source.dtype != x.dtype:
        raise DTypeError(f"index_add needs a source of x's dtype, {x.dtype}; got {source.dtype}. Use .to(dtype).")
    sums = _grouped(source.transpose(0, axis), reshaped(ids, (count,)), x.shape[axis]).transpose(0, axis)
    total: Tensor = x + (sums if alpha == 1 else alpha * sums)
    return total.to(dtype=x.dtype)

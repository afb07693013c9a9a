"""Running sums."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from rnnx._core import batch_rows
from rnnx._core.autograd import record
from rnnx._core.context import traced_as
from rnnx._core.convert import as_floats, as_tensor, axis_of
from rnnx._core.tensor import Tensor
from rnnx._ops.arithmetic import logaddexp
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import cat, clone, expanded, narrowed
from rnnx.backends.array import INT64, Array
from rnnx.backends.ir.expr import ADD

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


def _running_sums(x: Array, axis: int, backwards: bool = False) -> Array:
    """Brent and Kung's scan: 2 n additions in 2 log n launches, and in one order on every device."""
    result: Array = x.device.copy(x)
    size = x.shape[axis]
    line = result.narrow(axis, size - 1, size, -1) if backwards else result
    gaps = [1 << level for level in range(size.bit_length() - 1)]
    # Upward, each block's sum gathers at its end. Downward, the positions between those get what precedes them.
    upward, downward = [(gap, 2 * gap - 1) for gap in gaps], [(gap, 3 * gap - 1) for gap in reversed(gaps)]
    for gap, first in upward + downward:
        count = len(range(first, size, 2 * gap))
        sums, earlier = (line.narrow(axis, start, count, 2 * gap) for start in (first, first - gap))
        x.device.map(ADD, [sums, earlier], [sums], x.dtype)
    return result


def _accumulated_in_a_cell(x: Tensor, axis: int) -> Tensor:
    """Each sum on its own, over a triangle."""
    terms = expanded(x.unsqueeze(axis + 1), (*x.shape[: axis + 1], *x.shape[axis:]))
    earlier = x._trace.indices_along(terms, axis) <= x._trace.indices_along(terms, axis + 1)
    return where(earlier, terms, 0).sum(axis)


@traced_as(_accumulated_in_a_cell)
def _accumulated(x: Tensor, axis: int) -> Tensor:
    result = record(_running_sums(x._array, axis), [x], lambda g: [_running_sums(g, axis, backwards=True)])
    batch_rows.after_working_along(result, x, axis)
    return result


def cumsum(x: TensorLike, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of each element along `dim` and all before it. Booleans and integers give int64.

    As `torch.cumsum`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.cumsum(x, 0).tolist() == [1.0, -1.0, 2.0]
        ```
    """
    x = as_tensor(x).to(dtype=dtype)
    terms, axis = x if x.dtype.kind == "f" else x.to(dtype=INT64), axis_of(dim, x.ndim)
    return (_accumulated(terms, axis) if x.ndim else clone(terms)).to(dtype=dtype)


def logcumsumexp(x: TensorLike, dim: int) -> Tensor:
    """`log(cumsum(exp(x), dim))`, without overflow or underflow. The result has the shape of x.

    As `torch.logcumsumexp`.

    Example:
        ```python
        import rnnx

        y = rnnx.logcumsumexp(rnnx.tensor([-1000.0, 0.0, 0.0]), 0)
        assert rnnx.allclose(y, rnnx.tensor([-1000.0, 0.0, 0.6931]), atol=1e-4)
        ```
    """
    x = as_floats(x)
    axis = axis_of(dim, x.ndim)
    size = x.shape[axis] if x.ndim else 1
    if size < 2:
        return clone(x)
    # Hillis and Steele's scan. Each round doubles the number of terms that an element covers.
    for gap in (1 << level for level in range((size - 1).bit_length())):
        sums = logaddexp(narrowed(x, axis, gap, size - gap), narrowed(x, axis, 0, size - gap))
        x = cat([narrowed(x, axis, 0, gap), sums], axis)
    return x

"""Running sums."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from rnnx._core.autograd import record
from rnnx._core.context import side_effect, traced_as
from rnnx._core.convert import as_tensor, axis_of
from rnnx._core.pointwise import where
from rnnx._core.shapes import cat, clone, narrowed
from rnnx._core.tensor import Tensor
from rnnx.backends import precision
from rnnx.backends.array import INT64, Array
from rnnx.backends.expr import ADD

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


def _running_sums(x: Array, axis: int, backwards: bool = False) -> Array:
    """Brent and Kung's scan: 2 n additions in 2 log n launches, and in one order on every device."""
    result, size = x.device.copy(x), x.shape[axis]
    line = result.narrow(axis, size - 1, size, -1) if backwards else result
    gaps = [1 << level for level in range(size.bit_length() - 1)]
    # Upward, each block's sum gathers at its end. Downward, the places between those get what precedes them.
    upward, downward = [(gap, 2 * gap - 1) for gap in gaps], [(gap, 3 * gap - 1) for gap in reversed(gaps)]
    for gap, first in upward + downward:
        count = len(range(first, size, 2 * gap))
        sums, earlier = (line.narrow(axis, start, count, 2 * gap) for start in (first, first - gap))
        x.device.map(ADD, [sums, earlier], [sums], x.dtype)
    return result


def _accumulated_in_a_row(x: Tensor, axis: int) -> Tensor:
    """Along features it is a product with a triangle of ones, which NaN and infinities must pass as counts."""
    size = x.shape[axis]
    if not axis or x.dtype.kind != "f":
        side_effect("it takes running sums of integers, or along the batch axis")
    if axis < x.ndim - 1:
        return cat(list(itertools.accumulate(narrowed(x, axis, place, 1) for place in range(size))), axis)
    triangle = as_tensor(np.tri(size, dtype=x.dtype).T, x)
    precision.keep_exact(triangle._array)
    too_high, too_low = ~(x < math.inf), ~(x > -math.inf)  # NaN is both
    highs, lows = (flags.to(dtype=x.dtype) @ triangle for flags in (too_high, too_low))
    infinities = where(highs > 0, math.inf, highs) - where(lows > 0, math.inf, lows)
    return where(too_high | too_low, 0, x) @ triangle + infinities.detach()


@traced_as(_accumulated_in_a_row)
def _accumulated(x: Tensor, axis: int) -> Tensor:
    return record(_running_sums(x._array, axis), [x], lambda g: [_running_sums(g, axis, backwards=True)])


def cumsum(x: TensorLike, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of each element along `dim` and all before it. Booleans and integers give int64."""
    x = as_tensor(x).to(dtype=dtype)
    terms, axis = x if x.dtype.kind == "f" else x.to(dtype=INT64), axis_of(dim, x.ndim)
    return (_accumulated(terms, axis) if x.ndim else clone(terms)).to(dtype=dtype)

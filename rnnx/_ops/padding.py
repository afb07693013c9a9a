"""Keeps masked rows out of statistics over the batch, in a step that is given all the batch's rows.

`_core/batch_rows.py` says which axis of a tensor is the batch. Which rows are live is data on the device, so that a
recording of one step serves the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rnnx._core import batch_rows
from rnnx._core.autograd import record, wants_gradient
from rnnx._core.batch_rows import BatchAxis, batch_axis
from rnnx._core.context import context, traceable
from rnnx._core.convert import axes_of
from rnnx._core.tensor import Tensor
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import expanded, reshaped

Dims = int | Sequence[int] | None


def _live_along(x: Tensor, found: BatchAxis) -> Tensor:
    """Booleans that broadcast to x."""
    assert context.cell is not None
    live, size = context.cell.live_rows(), x.shape[found.axis]
    assert live is not None
    outer = size // (len(live) * found.inner)
    repeated = expanded(reshaped(live, (1, len(live), 1)), (outer, len(live), found.inner))
    return reshaped(repeated, (size, *[1] * (x.ndim - found.axis - 1)))


def _batch_among(x: Tensor, dim: Dims) -> BatchAxis | None:
    found = None if x._rows_of is None else batch_axis(x)
    return found if found and found.axis in axes_of(dim, x.ndim) else None


def live_rows(x: Tensor) -> Tensor | None:
    """For a statistic over all axes but the last: a boolean for each of x's rows. None outside a call with padding."""
    found = batch_axis(x)
    if found and found.axis == 0:
        return _live_along(x, found)
    if mark := batch_rows.mark_of(x):
        mark.call.note_mixing()
    live = None if context.cell is None else context.cell.live_rows()
    return live if live is not None and len(live) == len(x) else None


def unmarked(x: Tensor) -> Tensor:
    """x, for code that leaves out the masked rows itself."""
    if x._rows_of is None:
        return x
    alias = record(x._array, [x], lambda g: [g])
    alias._rows_of = None
    return alias


def _filled(x: Tensor, found: BatchAxis, value: object) -> Tensor:
    filled = where(_live_along(x, found), x, x.dtype.type(value))
    filled._rows_of = None  # the masked rows are now harmless
    return filled


def without_padding(x: Tensor, dim: Dims) -> Tensor:
    """What a sum over `dim` may see of x: zeros in the masked rows."""
    found = _batch_among(x, dim)
    return x if found is None else _filled(x, found, 0)


def for_plain_sum(x: Tensor, dim: Dims) -> Tensor:
    """`without_padding`, for a sum that the user's code gets as it is, and may divide by the number of rows."""
    if _batch_among(x, dim):
        x._rows_of.call.note_sum()
    return without_padding(x, dim)


def for_maximum(x: Tensor, dim: Dims) -> Tensor:
    """What a maximum over `dim` may see of x: the lowest value in the masked rows."""
    found = _batch_among(x, dim)
    if found is None:
        return x
    if x.dtype.kind == "i":
        return _filled(x, found, np.iinfo(x.dtype).min)
    return _filled(x, found, -math.inf if x.dtype.kind == "f" else False)


def for_matmul(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of (..., m, k) @ (..., k, n), where k may be the batch."""
    return for_plain_sum(a, -1), for_plain_sum(b, -2)


@traceable
def count_along(x: Tensor, axes: Sequence[int]) -> Tensor | int:
    """How many of these floats enter each sum over the axes."""
    found = _batch_among(x, axes)
    if found is None:
        return math.prod(x.shape[axis] for axis in axes)
    others = math.prod(x.shape[axis] for axis in axes if axis != found.axis)
    return _live_along(x, found).to(dtype=x.dtype).sum() * others


def without_padded_gradient(x: Tensor) -> Tensor:
    """x, whose masked rows get no gradient. A user's backward pass may make anything of their zeros, NaN too."""
    found = batch_axis(x) if wants_gradient(x) else None
    return x if found is None else where(_live_along(x, found), x, x.detach())

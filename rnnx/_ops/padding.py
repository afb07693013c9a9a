"""Keeps padding out of sums over the batch, in a step that is given all the batch's rows.

Such a step marks its input and its state, and operations pass the mark on while the batch stays the first axis. Which
rows are live is data on the device, so that a recording of one step serves the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from rnnx._core.autograd import wants_gradient
from rnnx._core.context import context, traceable
from rnnx._core.tensor import Tensor
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import expanded, reshaped


def _is_marked(x: Tensor) -> bool:
    """Whether its first axis is the batch of the padded step that is running."""
    return x._rows_of is not None and x._rows_of is context.cell


def live_rows(x: Tensor) -> Tensor | None:
    """Booleans that broadcast to x, which has the batch first. None outside a cell's call with padding."""
    live = None if context.cell is None else context.cell.live_rows()
    if live is None or (len(x) != len(live) and not _is_marked(x)):
        return None
    repeated = expanded(reshaped(live, (len(live), 1)), (len(live), len(x) // len(live)))
    return reshaped(repeated, (len(x), *[1] * (x.ndim - 1)))


def without_padding(x: Tensor, axes: Sequence[int]) -> Tensor:
    """What a sum over these axes may see of x: zeros in the masked rows."""
    if not _is_marked(x) or 0 not in axes or (live := live_rows(x)) is None:
        return x
    zeroed = where(live, x, 0)
    zeroed._rows_of = None
    return zeroed


@traceable
def count_along(x: Tensor, axes: Sequence[int]) -> Tensor | int:
    """How many of these floats enter each sum over the axes."""
    if not _is_marked(x) or 0 not in axes or (live := live_rows(x)) is None:
        return math.prod(x.shape[axis] for axis in axes)
    return live.to(dtype=x.dtype).sum() * math.prod(x.shape[axis] for axis in axes if axis)


def without_padded_gradient(x: Tensor) -> Tensor:
    """x, whose masked rows get no gradient. A user's backward pass may make anything of their zeros, NaN too."""
    if not (_is_marked(x) and wants_gradient(x)) or (live := live_rows(x)) is None:
        return x
    return where(live, x, x.detach())

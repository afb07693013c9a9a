"""Keeps padding out of sums over the batch, in a step that is given all the batch's rows.

Such a step marks its input and its state, and operations pass the mark on while the batch stays the first axis.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rnnx._core.autograd import wants_gradient
from rnnx._core.context import context
from rnnx._core.indexing import take
from rnnx._core.pointwise import where
from rnnx._core.tensor import Tensor


def live_rows(x: Tensor) -> NDArray[np.bool_] | None:
    """Which of its rows are live, for a tensor with the batch first. None outside a cell's call with padding."""
    live = None if context.cell is None else context.cell.live_rows()
    if live is None or len(x) % len(live):
        return None
    return np.repeat(live, len(x) // len(live))


def without_padding(x: Tensor, axes: Sequence[int]) -> Tensor:
    """What a sum over these axes may see of x."""
    if x._rows_of is None or x._rows_of is not context.cell or 0 not in axes:
        return x
    if (live := live_rows(x)) is None or live.all():
        return x
    own = take(x, np.flatnonzero(live))
    own._rows_of = None
    return own


def without_padded_gradient(x: Tensor) -> Tensor:
    """x, whose masked rows get no gradient. A user's backward pass may make anything of their zeros, NaN too."""
    if x._rows_of is None or x._rows_of is not context.cell or not wants_gradient(x):
        return x
    if (live := live_rows(x)) is None or live.all():
        return x
    return where(live.reshape(-1, *[1] * (x.ndim - 1)), x, x.detach())

"""A single step's mask and reset as data on the device, so that what is launched does not depend on them.

A layout leaves masked rows out. With a step mask they are computed, and then discarded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rnnx._core import Tensor
from rnnx._ops.ids import note_masked
from rnnx._ops.pointwise import where


def _by_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.reshape(flags.shape[0], *[1] * (like.ndim - 1))


class StepMask(NamedTuple):
    """Booleans of shape (batch,), or None."""

    live: Tensor | None
    reset: Tensor | None

    def zeroed(self, x: Tensor) -> StepMask:
        """With Torch7's maskZero: a live row whose input is all zeros is masked, and its state is reset."""
        zero = ~(x.detach() != 0).reshape(x.shape[0], -1).amax(-1)
        live, reset = ~zero, zero
        if self.live is not None:
            live, reset = live & self.live, reset & self.live
        if self.reset is not None:
            reset = reset | self.reset
        return StepMask(live, reset)

    def input(self, x: Tensor) -> Tensor:
        """A masked row may hold anything. It gets token 0, or ones: a cell may have no finite gradient at zero."""
        if self.live is None:
            return x
        live = _by_row(self.live, x)
        filler = 1 if x.dtype.kind == "f" else 0
        safe = where(live, x, x.dtype.type(filler))
        if x.dtype.kind == "i":
            note_masked(safe._array, x._array, live._array)
        return safe

    def output(self, y: Tensor) -> Tensor:
        return y if self.live is None else where(_by_row(self.live, y), y, y.dtype.type(0))

    def starts(self, states: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """A state is (..., batch, width), or None for zeros."""
        if self.reset is None:
            return states
        return [None if state is None else where(self.reset[:, None], 0, state) for state in states]

    def finals(self, new: Sequence[Tensor], starts: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if self.live is None:
            return new
        pairs = zip(new, starts, strict=True)
        return [where(self.live[:, None], state, 0 if start is None else start) for state, start in pairs]


NO_STEP_MASK = StepMask(None, None)

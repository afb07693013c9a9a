"""States too large to keep at every step. Only every k-th is kept, and the backward pass takes the steps between two
of those, a stretch, at a time: it computes their states again, and uses them while they are still in the cache."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.ir.loop import At, Steps

_LEAST_STEPS = 16  # to a stretch, so that what is kept stays a small part of the whole


class Interval(Steps):
    """Some steps of a whole, in the whole's slots. `states` has the place of row 0 before each step, and after all."""

    def __init__(self, whole: Steps, span: slice, states: NDArray[np.integer], height: int) -> None:
        super().__init__(whole.counts[span], whole.rows)
        self._rows = {at: rows[span] for at, rows in whole.table.items()}
        self._rows.update({At.BEFORE: states[:-1][span], At.AFTER: states[1:][span]})
        self._heights = {at: height if at in (At.BEFORE, At.AFTER) else whole.height(at) for at in At}

    def first_rows(self, at: At) -> NDArray[np.integer]:
        return self._rows[at]

    def height(self, at: At) -> int:
        return self._heights[at]


class Checkpoints:
    """A slot has the kept states, and then room for those of one stretch. If there are several, the forward pass takes
    turns between two places of that room."""

    def __init__(self, steps: Steps, length: int) -> None:
        heights = np.concatenate([[steps.rows], steps.counts])
        kept, between = heights[::length], heights[1:length]
        starts = np.cumsum([0, *kept, *between])
        stretch, within = np.divmod(np.arange(len(heights)), length)

        def places(turn: NDArray[np.integer]) -> NDArray[np.integer]:
            return np.take(starts, np.where(within == 0, stretch, len(kept) - 1 + turn))

        height, spans = int(starts[-1]), [slice(low, low + length) for low in range(0, len(steps), length)]
        self.intervals = [Interval(steps, span, places(within), height) for span in spans]
        self.forward = (
            self.intervals[0] if len(spans) == 1 else Interval(steps, slice(None), places(2 - within % 2), height)
        )

    @staticmethod
    def of(steps: Steps, row_bytes: int, stretch_bytes: int) -> Checkpoints:
        length = max(_LEAST_STEPS, stretch_bytes // max(1, row_bytes * steps.rows))
        if (Checkpoints, length) not in steps.built:
            steps.built[Checkpoints, length] = Checkpoints(steps, length)
        found: Checkpoints = steps.built[Checkpoints, length]
        return found

"""One layout for every kind of mask and both directions.

Resets cut each row of a batch into segments, and masks remove steps from them. The segments are sorted longest
first and stored step after step, without gaps, as in a packed sequence. So whatever runs on a layout sees only live
data. A position is one live step of one segment.
"""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._core import Tensor
from rnnx._engine import inputs
from rnnx._engine.step_mask import NO_STEP_MASK, StepMask
from rnnx._ops.indexing import take
from rnnx._ops.shapes import reshaped
from rnnx.backends.ir.loop import Steps

Flags = NDArray[np.bool_]
Index = NDArray[np.integer]


class Masks(NamedTuple):
    live: Flags  # (steps, batch)
    cuts: Flags  # (steps + 1, batch): the state is zeroed before step t, or at [steps] after the last
    fresh: Flags  # (batch,): reset[0], which zeroes the given state, but only going forward

    def zeroed(self, zero: Flags) -> Masks:
        """With Torch7's maskZero at the steps `zero`: each is masked, between two cuts."""
        zero = zero & self.live
        cuts = self.cuts.copy()
        cuts[:-1] |= zero
        cuts[1:] |= zero
        return Masks(self.live & ~zero, cuts, self.fresh)


def no_masks(length: int, batch: int) -> Masks:
    return Masks(np.ones((length, batch), bool), np.zeros((length + 1, batch), bool), np.zeros(batch, bool))


class Layout:
    """Attributes, with N positions and S segments:

    live, cuts      as in Masks, in the order in which this direction meets the steps
    step_positions  (steps, batch) in that order too: step * batch + row, in the caller's input
    steps           how many segments are live at each of their steps
    positions       (N,) where each position lies in the caller's input, as step * batch + row
    lengths         (S,) of the segments
    start_rows      (S,) the row of the initial state from which each segment starts, or -1 for zeros
    final_segments  (batch,) the segment that gives each row's final state, or -1 for zeros
    is_dense        nothing is masked or reset, so the segments are the rows, in order
    step_mask       a single step's mask and reset, where those are on the device instead of in the layout
    context         what the call gives each row of the batch, for the cells that take it
    """

    step_mask: StepMask = NO_STEP_MASK
    context: inputs.Inputs | None = None

    def __init__(self, masks: Masks, reverse: bool = False) -> None:
        self.masks, self.reverse = masks, reverse
        self.length, self.batch = length, batch = masks.live.shape
        self.live, self.cuts = (masks.live[::-1], masks.cuts[::-1]) if reverse else masks[:2]
        if not reverse and masks.fresh.any():
            self.cuts = np.concatenate([self.cuts[:1] | masks.fresh, self.cuts[1:]])
        self.step_positions = np.arange(length * batch).reshape(length, batch)[:: -1 if reverse else 1]
        self.is_dense = bool(self.live.all()) and not self.cuts.any()
        if self.is_dense:
            self.steps = Steps(np.full(length if batch else 0, batch), batch)
            self.positions, self.lengths = self.step_positions.reshape(-1), np.full(batch, length)
            self.start_rows = self.final_segments = np.arange(batch)
        else:
            self._cut_segments()

    def _cut_segments(self) -> None:
        # Number every run between two cuts, row after row, the empty ones too.
        cuts_so_far = np.cumsum(self.cuts, axis=0)
        last = np.cumsum(cuts_so_far[-1] + 1) - 1
        first = last - cuts_so_far[-1]
        run_of = (first + cuts_so_far[:-1]).T[self.live.T]  # ascending
        lengths = np.bincount(run_of, minlength=last[-1] + 1)
        step_of = np.arange(len(run_of)) - (np.cumsum(lengths) - lengths)[run_of]

        # An empty run is a segment only if it is its row's only run, since it then passes the initial state through.
        needed = lengths > 0
        needed[first[first == last]] = True
        runs = np.flatnonzero(needed)
        runs = runs[np.argsort(-lengths[runs], kind="stable")]
        segment_of = np.full(len(lengths), -1)
        segment_of[runs] = np.arange(len(runs))
        row_started = np.full(len(lengths), -1)
        row_started[first] = np.arange(self.batch)

        self.lengths = lengths[runs]
        self.start_rows = row_started[runs]
        self.final_segments = segment_of[last]
        self.steps = Steps(np.bincount(step_of), len(runs))
        self.positions = np.empty(len(run_of), np.int64)
        self.positions[self.steps.starts[step_of] + segment_of[run_of]] = self.step_positions.T[self.live.T]

    @staticmethod
    @functools.lru_cache(maxsize=8)
    def plain(length: int, batch: int) -> Layout:
        """The layout without masks, which is the caller's own order."""
        return Layout(no_masks(length, batch))

    def changed(self, **attributes: Any) -> Layout:
        """A copy with another `step_mask` or `context`, since a plain layout is shared between calls."""
        layout = copy.copy(self)
        vars(layout).pop("reversed", None)
        vars(layout).update(attributes)
        return layout

    @functools.cached_property
    def reversed(self) -> Layout:
        other = Layout(self.masks, not self.reverse)
        other.context = self.context
        return other

    @functools.cached_property
    def packed_rows(self) -> Index:
        """The inverse of `positions`, with -1 at masked steps."""
        rows = np.full(self.length * self.batch, -1)
        rows[self.positions] = np.arange(len(self.positions))
        return rows

    def live_context(self) -> Any:
        """The context. A row that is all padding may hold anything, so it is replaced by a copy of a live row."""
        is_live = self.live.any(0)
        if is_live.all() or not is_live.any():
            return self.context
        rows = np.where(is_live, np.arange(self.batch), is_live.argmax())
        return inputs.each(lambda part: take(part, rows), self.context)

    def repack(self, x: Any, source: Layout) -> Any:
        """The rows of x, which is laid out by `source`, in this layout. Steps that `source` lacks are zeros.

        A NumPy array stays one.
        """
        if source is self or (self.is_dense and source.is_dense and self.reverse == source.reverse):
            return x
        index = source.packed_rows[self.positions]
        return inputs.each(lambda part: take(part, index) if isinstance(part, Tensor) else part[index], x)

    def pack(self, x: Any) -> Any:
        """(steps, batch, ...) -> (N, ...), for tensors and NumPy arrays."""
        rows = inputs.each(lambda part: part.reshape((self.length * self.batch, *part.shape[2:])), x)
        return self.repack(rows, Layout.plain(self.length, self.batch))

    def unpack(self, y: Any) -> Any:
        """(N, ...) -> (steps, batch, ...), with zeros at masked steps."""
        rows = Layout.plain(self.length, self.batch).repack(y, self)
        return inputs.each(lambda part: reshaped(part, (self.length, self.batch, *part.shape[1:])), rows)


class Window(Layout):
    """Consecutive steps of a layout, for code that needs only the segments: it has no masks and cannot be reversed.

    Its batch is the segments that reach it, or for the first window all of them. Its positions are still the caller's.

    first, end  the range of the layout's positions that it covers
    continuing  how many segments reach the next window; they are the first ones
    """

    def __init__(self, layout: Layout, first_step: int, end_step: int) -> None:
        steps = layout.steps
        counts = steps.counts[first_step:end_step]
        self.length, self.batch = len(counts), (int(counts[0]) if first_step else steps.rows)
        self.is_dense, self.reverse = layout.is_dense, layout.reverse
        # Equal windows share their steps, and so the tables that a device makes of those.
        self.steps = Layout.plain(self.length, self.batch).steps if self.is_dense else Steps(counts, self.batch)
        self.first = int(steps.starts[first_step])
        self.end = self.first + self.steps.total
        self.continuing = int(steps.counts[end_step]) if end_step < len(steps) else 0
        self.positions = layout.positions[self.first : self.end]
        self.lengths = np.minimum(layout.lengths[: self.batch] - first_step, self.length)
        self.start_rows = self.final_segments = np.arange(self.batch)

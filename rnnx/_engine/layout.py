"""One layout for every kind of mask and both directions.

Resets cut each row of a batch into segments, and masks remove steps from them. The segments are sorted longest
first and stored step after step, without gaps, as in a packed sequence. So whatever runs on a layout sees only live
data. A position is one live step of one segment.
"""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._core import Tensor
from rnnx._engine import inputs
from rnnx._engine.step_mask import NO_STEP_MASK, StepMask
from rnnx._engine.symbolic_steps import steps_from
from rnnx._jit.calls import HostInput
from rnnx._ops.indexing import take
from rnnx._ops.shapes import reshaped
from rnnx.backends.array import Shape
from rnnx.backends.ir.loop import Steps
from rnnx.backends.symbolic import HostArray, Symbol, derive_array, derive_count, derive_object, pinned, value_of

Flags = NDArray[np.bool_]
Index = NDArray[np.integer]

_STEP_COUNTS = {"rows": operator.attrgetter("steps.rows"), "total": operator.attrgetter("steps.total")}


class Masks(NamedTuple):
    live: Flags  # (steps, batch)
    cuts: Flags  # (steps + 1, batch): the state is zeroed before step t, or at [steps] after the last
    fresh: Flags  # (batch,): reset[0], which zeroes the given state, but only going forward

    @staticmethod
    def of(masks: Masks | Symbol, length: int, batch: int) -> Masks:
        """The result of `derive_object`, taken apart."""
        if isinstance(masks, Masks):
            return masks
        shapes = (length, batch), (length + 1, batch), (batch,)
        return Masks(*(derive_array(shape, operator.getitem, masks, index) for index, shape in enumerate(shapes)))

    def zeroed(self, zero: Flags) -> Masks:
        """With Torch7's maskZero at the steps `zero`: each is masked, between two cuts."""
        if isinstance(self.live, HostArray) or isinstance(zero, HostArray):
            return Masks.of(derive_object(Masks.zeroed, self, zero), *zero.shape)
        zero = zero & self.live
        cuts = self.cuts.copy()
        cuts[:-1] |= zero
        cuts[1:] |= zero
        return Masks(self.live & ~zero, cuts, self.fresh)


def no_masks(length: int, batch: int) -> Masks:
    return Masks(np.ones((length, batch), bool), np.zeros((length + 1, batch), bool), np.zeros(batch, bool))


class Layout(HostInput):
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

    In a recording, its sizes and arrays may be symbolic. It is then dense only if the call has no mask at all.
    """

    step_mask: StepMask = NO_STEP_MASK
    context: inputs.Inputs | None = None
    _symbol: Symbol | None = None  # for the layout that each replay makes

    def __init__(self, masks: Masks, reverse: bool = False) -> None:
        if isinstance(masks.live, HostArray):
            self._become_symbolic(derive_object(Layout, masks, reverse), *masks.live.shape, reverse, False)
            return
        self.masks, self.reverse = masks, reverse
        self.length, self.batch = length, batch = masks.live.shape
        self.live, self.cuts = (masks.live[::-1], masks.cuts[::-1]) if reverse else masks[:2]
        if not reverse and np.count_nonzero(masks.fresh):
            self.cuts = np.concatenate([self.cuts[:1] | masks.fresh, self.cuts[1:]])
        self.step_positions = np.arange(length * batch).reshape(length, batch)[:: -1 if reverse else 1]
        has_cuts = bool(np.count_nonzero(self.cuts))
        self.is_dense = not has_cuts and bool(np.count_nonzero(self.live) == length * batch)
        if self.is_dense:
            self.steps = Steps.dense(length, batch)
            self.positions, self.lengths = self.step_positions.reshape(-1), np.full(batch, length)
            self.start_rows = self.final_segments = np.arange(batch)
        elif has_cuts:
            self._cut_segments()
        else:
            self._sort_rows()

    def _sort_rows(self) -> None:
        """Without cuts, each row is one segment."""
        steps_so_far = self.live.cumsum(0)
        lengths = steps_so_far[-1]
        self.start_rows = (-lengths).argsort(kind="stable")
        self.final_segments = self.start_rows.argsort()
        self.lengths = lengths[self.start_rows]
        self.steps = Steps(self.batch - np.bincount(lengths).cumsum()[:-1], self.batch)
        self.positions = np.empty(self.steps.total, np.int64)
        if self.steps.total:
            rows = self.steps.starts[steps_so_far - 1] + self.final_segments
            self.positions[rows[self.live]] = self.step_positions[self.live]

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

    def _become_symbolic(self, symbol: Symbol, length: Any, batch: Any, reverse: bool, is_dense: bool) -> None:
        self._symbol, self.length, self.batch, self.reverse, self.is_dense = symbol, length, batch, reverse, is_dense
        if is_dense:
            self.steps = steps_from(Steps.dense, length, batch, rows=batch, total=length * batch)
        else:
            counts = {name: derive_count(getter, symbol) for name, getter in _STEP_COUNTS.items()}
            self.steps = steps_from(getattr, symbol, "steps", **counts)
        grid, borders, segments = (length, batch), (length + 1, batch), (self.steps.rows,)
        shapes = {"live": grid, "cuts": borders, "step_positions": grid, "positions": (self.steps.total,)}
        shapes |= {"lengths": segments, "start_rows": segments, "final_segments": (batch,)}
        for name, shape in shapes.items():
            if hasattr(symbol.example, name):
                setattr(self, name, derive_array(shape, getattr, symbol, name))
        if hasattr(symbol.example, "masks"):
            self.masks = Masks.of(derive_object(getattr, symbol, "masks"), length, batch)

    @property
    def operand(self) -> Any:
        """What stands for it among the operands of `derive`."""
        return self._symbol or self

    def pinned(self) -> Layout:
        """With plain sizes and arrays. A replay is then valid only for this call's masks."""
        if self._symbol is None:
            return self
        pinned((self.length, self.batch) if self.is_dense else self.masks)
        layout: Layout = value_of(self._symbol)
        return layout.changed(step_mask=self.step_mask, context=self.context)

    def _described(self) -> tuple[tuple[Any, ...], Shape]:
        return (type(self), self.is_dense, self.reverse), (self.length, self.batch)

    def _as_symbol(self, symbol: Symbol, sizes: Shape) -> Layout:
        layout = object.__new__(type(self))
        layout._become_symbolic(symbol, sizes[0], sizes[1], self.reverse, self.is_dense)
        return layout

    @staticmethod
    def plain(length: int, batch: int, reverse: bool = False) -> Layout:
        """The layout without masks, which going forward is the caller's own order."""
        layout: Layout | Symbol = derive_object(_plain, length, batch, reverse)
        if isinstance(layout, Symbol):
            symbol, layout = layout, object.__new__(Layout)
            layout._become_symbolic(symbol, length, batch, reverse, True)
        return layout

    def changed(self, **attributes: Any) -> Layout:
        """A copy with another `step_mask` or `context`, since a plain layout is shared between calls."""
        layout = copy.copy(self)
        vars(layout).pop("reversed", None)
        vars(layout).update(attributes)
        return layout

    @functools.cached_property
    def reversed(self) -> Layout:
        if self.is_dense and not self.reverse:
            return Layout.plain(self.length, self.batch, not self.reverse).changed(context=self.context)
        other = Layout(self.masks, not self.reverse)
        other.context = self.context
        return other

    @functools.cached_property
    def packed_rows(self) -> Index:
        """The inverse of `positions`, with -1 at masked steps."""
        if self._symbol is not None:
            return derive_array((self.length * self.batch,), getattr, self._symbol, "packed_rows")  # type: ignore[no-any-return]
        rows = np.full(self.length * self.batch, -1)
        rows[self.positions] = np.arange(len(self.positions))
        return rows

    def live_context(self) -> Any:
        """The context. A row that is all padding may hold anything, so it is replaced by a copy of a live row."""
        if self.is_dense:
            return self.context
        rows = derive_array((self.batch,), _copies_of_live_rows, self.live)
        if self._symbol is None and np.array_equal(rows, np.arange(self.batch)):
            return self.context
        return inputs.each(lambda part: take(part, rows), self.context)

    def repack(self, x: Any, source: Layout) -> Any:
        """The rows of x, which is laid out by `source`, in this layout. Steps that `source` lacks are zeros.

        A NumPy array stays one.
        """
        if source is self or (self.is_dense and source.is_dense and self.reverse == source.reverse):
            return x
        if source.is_dense and not source.reverse:
            index = self.positions
        elif self.is_dense and not self.reverse:
            index = source.packed_rows
        else:
            index = derive_array(self.positions.shape, operator.getitem, source.packed_rows, self.positions)
        return inputs.each(lambda part: take(part, index) if isinstance(part, Tensor) else part[index], x)

    def pack(self, x: Any) -> Any:
        """(steps, batch, ...) -> (N, ...), for tensors and NumPy arrays."""
        rows = inputs.each(lambda part: part.reshape((self.length * self.batch, *part.shape[2:])), x)
        return self.repack(rows, Layout.plain(self.length, self.batch))

    def unpack(self, y: Any) -> Any:
        """(N, ...) -> (steps, batch, ...), with zeros at masked steps."""
        rows = Layout.plain(self.length, self.batch).repack(y, self)
        return inputs.each(lambda part: reshaped(part, (self.length, self.batch, *part.shape[1:])), rows)


@functools.lru_cache(maxsize=8)
def _plain(length: int, batch: int, reverse: bool) -> Layout:
    return Layout(no_masks(length, batch), reverse)


def _copies_of_live_rows(live: Flags) -> Index:
    is_live = np.atleast_1d(live.any(0))
    return np.where(is_live | ~is_live.any(), np.arange(len(is_live)), is_live.argmax() if len(is_live) else 0)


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
        self.steps = Steps.dense(self.length, self.batch) if self.is_dense else Steps(counts, self.batch)
        self.first = int(steps.starts[first_step])
        self.end = self.first + self.steps.total
        self.continuing = int(steps.counts[end_step]) if end_step < len(steps) else 0
        self.positions = layout.positions[self.first : self.end]
        self.lengths = np.minimum(layout.lengths[: self.batch] - first_step, self.length)
        self.start_rows = self.final_segments = np.arange(self.batch)

"""Runs a long sequence a window of steps at a time, so that what a cell needs for each step exists only for those.

That is all that inference takes. To train, only the states between windows are kept, and the backward pass runs each
window again. Its positions are the caller's own, so it draws the same dropout and reads the same context.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor, compute
from rnnx._core.context import context, setting
from rnnx._core.indexing import rows_between, take
from rnnx._engine import routines
from rnnx._engine.bound import Arrays, Backward, Bound, as_node
from rnnx._engine.layout import Index, Layout, Window
from rnnx._engine.stacked import Results
from rnnx.backends.array import Array
from rnnx.backends.expr import COPY

_ENOUGH_WINDOWS = 24  # with which what a window holds is a small part of the output
# Of a window, so that it pays for its Python and for reading the weights. Whoever recomputes has asked to save memory.
_LEAST_POSITIONS, _LEAST_POSITIONS_TO_LEARN = 2048, 512


def _count(cells: Bound, positions: int) -> int:
    """Windows are as large as suits the device, or smaller where they would then be few."""
    window_bytes, held = cells.cells[0].trace.device.window_bytes, cells.position_bytes()
    if any(cells.wanted):  # all the cells' values stay until the window's backward pass, and it takes more Python
        usual = 2 * window_bytes // sum(held)
        least = max(_LEAST_POSITIONS_TO_LEARN, usual // 8)
    else:
        usual = window_bytes // max(held)
        least = max(_LEAST_POSITIONS, usual // 4 if positions >= 2 * usual else usual)
    return max(1, positions // max(least, min(usual, positions // _ENOUGH_WINDOWS)))


def are_needed(cells: Bound, layout: Layout, recompute: bool) -> bool:
    if len(layout.steps) < 2:
        return False
    return recompute if any(cells.wanted) else _count(cells, layout.steps.total) > 1


def _cut(cells: Bound, layout: Layout) -> list[Window]:
    """Into windows of about equal size."""
    steps, count = layout.steps, _count(cells, layout.steps.total)
    firsts = np.searchsorted(steps.starts, np.arange(count) * (steps.total / count)).tolist()
    return [Window(layout, first, end) for first, end in itertools.pairwise(sorted({*firsts, len(steps)}))]


def _rows(state: Array | None, start: int, end: int) -> Array | None:
    return None if state is None else state.narrow(len(state.shape) - 2, start, end - start)


def _taken(state: Tensor, index: Index) -> Tensor:
    return take(state.transpose(0, -2), index).transpose(0, -2)


def _grown(total: Array | None, size: int, axis: int, start: int, part: Array | None) -> Array | None:
    """`total`, with `part` written from `start` on. It is made as zeros, `size` long, once there is a part."""
    if part is None or not part.size:
        return total
    axis %= len(part.shape)
    if total is None:
        if part.shape[axis] == size:
            return part
        total = part.device.full((*part.shape[:axis], size, *part.shape[axis + 1 :]), 0, part.dtype)
    part.device.map(COPY, [part], [total.narrow(axis, start, part.shape[axis])], part.dtype)
    return total


def _sum(a: Array | None, b: Array | None) -> Array | None:
    return compute.added(a, b) if a and b else a or b


def _tensors(arrays: Arrays) -> list[Tensor | None]:
    return [array if array is None else Tensor._wrap(array) for array in arrays]


class _Windows:
    """One call. It lives until the backward pass, and holds its input and the states between its windows."""

    def __init__(self, owner: object, cells: Bound, layout: Layout) -> None:
        self.owner, self.cells, self.windows = owner, cells, _cut(cells, layout)
        self.positions, self.pieces = layout.steps.total, layout.steps.rows
        self.checkpoints: list[Arrays] = []

    def _parts(self, window: Window) -> list[Tensor]:
        return [rows_between(part, window.first, window.end) for part in self.cells.parts]

    def _infer(self, window: Layout, parts: list[Tensor], starts: Arrays) -> Arrays:
        """The output and the final states."""
        output, finals = self.cells(parts, window, _tensors(starts))
        return [result._array for result in (output, *finals)]

    def _learn(self, window: Layout, parts: list[Tensor], starts: Arrays) -> tuple[list[Array], Backward]:
        wanted = self.cells.wanted.copy()
        wanted[len(parts) : len(parts) + len(starts)] = [start is not None for start in starts]
        return self.cells.apart([*parts, *_tensors(starts), *self.cells.captured], wanted, window)

    def _differentiate(self, window: Layout, parts: list[Tensor], arrays: Arrays) -> Arrays:
        """From the states, the seeds and the captured tensors' gradients so far, to all the sources' gradients."""
        count, given = len(self.cells.states), len(parts) + len(self.cells.states)
        starts, seeds, so_far = arrays[:count], arrays[count : 2 * count + 1], arrays[2 * count + 1 :]
        found = self._learn(window, parts, starts)[1](seeds)
        return [*found[:given], *map(_sum, so_far, found[given:])]

    def _forward(self, window: Window, starts: Arrays) -> Sequence[Any]:
        if self.checkpoints and not window.first:
            # Planned for training, since only now can a cell whose backward loop is declined still go stepwise.
            return self._learn(window, self._parts(window), starts)[0]
        with setting(context, "grad_enabled", False):
            return routines.run_piece(self.owner, self.cells, window, self._infer, self._parts(window), starts)

    def forward(self, starts: Arrays) -> list[Any]:
        """The output, then the state in which each piece ends."""
        output = None
        lasts: Arrays = [None] * len(starts)
        for window in self.windows:
            if any(self.cells.wanted):
                self.checkpoints.append(starts)
            y, *finals = self._forward(window, starts)
            output = output or y.device.empty((self.positions, *y.shape[1:]), y.dtype)
            y.device.assign(output.narrow(0, window.first, y.shape[0]), y)
            lasts = [
                _grown(last, self.pieces, -2, window.going_on, _rows(final, window.going_on, window.batch))
                for last, final in zip(lasts, finals, strict=True)
            ]
            starts = [_rows(final, 0, window.going_on) for final in finals]
            del y  # so that the next window takes the same memory, which is in the cache
        return [output, *lasts]

    def backward(self, seeds: Arrays) -> Arrays:
        of_output, *of_lasts = seeds
        of_parts: Arrays = [None] * len(self.cells.parts)
        carries: Arrays = [None] * len(of_lasts)
        of_captured: Arrays = [None] * len(self.cells.captured)
        for window, starts in zip(self.windows[::-1], self.checkpoints[::-1], strict=True):
            rows, going_on = window.batch, window.going_on
            own = [of_output and of_output.narrow(0, window.first, window.end - window.first)]
            for carry, of_last in zip(carries, of_lasts, strict=True):
                seed = _grown(None, rows, -2, 0, carry)
                own.append(_grown(seed, rows, -2, going_on, _rows(of_last, going_on, rows)))
            parts, arrays = self._parts(window), [*starts, *own, *of_captured]
            found = iter(routines.run_piece(self.owner, self.cells, window, self._differentiate, parts, arrays))
            of_parts = [_grown(total, self.positions, 0, window.first, next(found)) for total in of_parts]
            carries = [next(found) for _ in carries]
            of_captured = list(found)
        return [*of_parts, *carries, *of_captured]


def run(owner: object, cells: Bound, layout: Layout) -> Results:
    starts = [state if state is None or layout.whole else _taken(state, layout.given) for state in cells.states]
    call = _Windows(owner, cells, layout)
    results = call.forward([start if start is None else start._array for start in starts])
    output, lasts = as_node(results, [*cells.parts, *starts, *cells.captured], call.backward)
    return output, lasts if layout.whole else [_taken(last, layout.final) for last in lasts]

"""Runs a long sequence a window of steps at a time, so that what a cell needs for each step exists only for those.

Inference needs nothing more. Training keeps only the states between windows, as checkpoints, and the backward pass
runs all but the last few windows again. A window's positions are the caller's own, so its second run draws the same
noise and reads the same context.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor, compute
from rnnx._core.context import context, setting
from rnnx._engine import replay
from rnnx._engine.bound import Arrays, Backward, Bound, as_node
from rnnx._engine.layout import Index, Layout, Window
from rnnx._engine.stacked import Results
from rnnx._ops.indexing import rows_between, take
from rnnx.backends.array import Array
from rnnx.backends.ir.expr import COPY
from rnnx.backends.runtime import recording
from rnnx.backends.symbolic import derive
from rnnx.backends.thresholds import host as thresholds


def _count(positions: int, window_bytes: int, position_bytes: tuple[int, ...], learns: bool) -> int:
    """The number of windows. Each is as large as suits the device, or smaller if there would then be few of them."""
    if learns:  # all the cells' values stay until the window's backward pass, and it takes more Python
        preferred = 2 * window_bytes // sum(position_bytes)
        smallest = max(thresholds.WINDOW_MIN_POSITIONS_TRAINING, preferred // thresholds.WINDOW_MAX_SHRINK_TRAINING)
    else:
        preferred = window_bytes // max(position_bytes)
        shrink = thresholds.WINDOW_MAX_SHRINK if positions >= 2 * preferred else 1
        smallest = max(thresholds.WINDOW_MIN_POSITIONS, preferred // shrink)
    size = max(smallest, min(preferred, positions // thresholds.WINDOW_TARGET_COUNT))
    return max(1, positions // size)


def _memory(cells: Bound) -> tuple[int, tuple[int, ...], bool]:
    return cells.cells[0].trace.device.window_bytes, tuple(cells.position_bytes()), any(cells.wanted)


def _are_several(positions: int, *memory: Any) -> bool:
    return _count(positions, *memory) > 1


def are_needed(cells: Bound, layout: Layout, recompute: bool) -> bool:
    are_wanted = recompute if any(cells.wanted) else derive(_are_several, layout.steps.total, *_memory(cells))
    return bool(are_wanted and layout.steps.length > 1)


def _split(cells: Bound, layout: Layout) -> list[Window]:
    """Windows of about equal size."""
    steps, count = layout.steps, _count(layout.steps.total, *_memory(cells))
    firsts = np.searchsorted(steps.starts, np.arange(count) * (steps.total / count)).tolist()
    return [Window(layout, first, end) for first, end in itertools.pairwise(sorted({*firsts, len(steps)}))]


def _rows(state: Array | None, start: int, end: int) -> Array | None:
    return None if state is None else state.narrow(len(state.shape) - 2, start, end - start)


def _take_rows(state: Tensor, index: Index) -> Tensor:
    return take(state.transpose(0, -2), index).transpose(0, -2)


def _with_rows(state: Array | None, rows: int, start: int, part: Array | None) -> Array | None:
    """`state`, with the rows of `part` written from `start` on. A state of None is allocated, as zeros."""
    if part is None or not part.size:
        return state
    if state is None:
        if part.shape[-2] == rows:
            return part
        state = part.device.full((*part.shape[:-2], rows, part.shape[-1]), 0, part.dtype)
    part.device.assign(state.narrow(len(part.shape) - 2, start, part.shape[-2]), part)
    return state


def _with_window(total: Array | None, positions: int, window: Window, part: Array | None) -> Array | None:
    """An input's gradient, with this window's part written. `total` already has the parts of the later windows."""
    if total is None and part is not None:
        total = part.device.empty((positions, *part.shape[1:]), part.dtype)
        total.device.map(COPY, [0], [total.narrow(0, window.end, positions - window.end)], total.dtype)
    if total is not None:
        total.device.map(COPY, [part or 0], [total.narrow(0, window.first, window.end - window.first)], total.dtype)
    return total


def _sum(a: Array | None, b: Array | None) -> Array | None:
    return compute.added(a, b) if a and b else a or b


def _tensors(arrays: Arrays) -> list[Tensor | None]:
    return [array if array is None else Tensor._wrap(array) for array in arrays]


class _WindowedCall:
    """One call. It lives until the backward pass, and holds its input and the states between its windows."""

    def __init__(self, owner: object, cells: Bound, layout: Layout) -> None:
        self.owner, self.cells, self.windows = owner, cells, _split(cells, layout)
        self.positions, self.segments = layout.steps.total, layout.steps.rows
        self.checkpoints: list[Arrays] = []
        self.graphs: dict[Layout, Backward] = {}

    def _parts(self, window: Window) -> list[Tensor]:
        return [rows_between(part, window.first, window.end) for part in self.cells.parts]

    def _infer(self, window: Layout, parts: list[Tensor], starts: Arrays) -> Arrays:
        """The output and the final states."""
        output, finals = self.cells(parts, window, _tensors(starts))
        return [result._array for result in (output, *finals)]

    def _with_graph(self, window: Layout, parts: list[Tensor], starts: Arrays) -> tuple[list[Array], Backward]:
        wanted = self.cells.wanted.copy()
        wanted[len(parts) : len(parts) + len(starts)] = [start is not None for start in starts]
        return self.cells.apart([*parts, *_tensors(starts), *self.cells.captured], wanted, window)

    def _differentiate(self, window: Layout, parts: list[Tensor], arrays: Arrays) -> Arrays:
        """A window's backward pass, which returns the gradients of its input, its states and the captured tensors.

        `arrays` are its initial states, the gradients of its results, and the captured tensors' gradients so far.
        """
        count = len(self.cells.states)
        starts, seeds, so_far = arrays[:count], arrays[count : 2 * count + 1], arrays[2 * count + 1 :]
        backward = self.graphs.pop(window, None) or self._with_graph(window, parts, starts)[1]
        gradients, first_captured = backward(seeds), len(parts) + count
        return [*gradients[:first_captured], *map(_sum, so_far, gradients[first_captured:])]

    def _forward(self, window: Window, starts: Arrays, later: int) -> Sequence[Any]:
        """One window, which `later` others follow. The last few keep their graphs, and need no second run."""
        kept = len(self.windows) // (thresholds.WINDOWS_PER_KEPT_GRAPH * len(self.cells.cells))
        # The last window is always planned for training: a cell that has no backward loop must fall back now.
        if self.checkpoints and later < max(kept, 1):
            results, graph = self._with_graph(window, self._parts(window), starts)
            if kept:
                self.graphs[window] = graph
            return results
        with setting(context, "grad_enabled", False):
            return replay.run_window(self.owner, self.cells, window, self._infer, self._parts(window), starts)

    def forward(self, starts: Arrays) -> list[Any]:
        """The output, then the state in which each segment ends."""
        output = None
        lasts: Arrays = [None] * len(starts)
        for number, window in enumerate(self.windows, 1):
            if any(self.cells.wanted):
                self.checkpoints.append(starts)
            y, *finals = self._forward(window, starts, len(self.windows) - number)
            output = output or y.device.empty((self.positions, *y.shape[1:]), y.dtype)
            y.device.assign(output.narrow(0, window.first, y.shape[0]), y)
            lasts = [
                _with_rows(last, self.segments, window.continuing, _rows(final, window.continuing, window.batch))
                for last, final in zip(lasts, finals, strict=True)
            ]
            starts = [_rows(final, 0, window.continuing) for final in finals]
            del y  # so that the next window takes the same memory, which is in the cache
        replay.end_windows(self.owner)
        return [output, *lasts]

    def backward(self, of_results: Arrays) -> Arrays:
        of_output, *of_lasts = of_results
        of_parts: Arrays = [None] * len(self.cells.parts)
        carries: Arrays = [None] * len(of_lasts)
        of_captured: Arrays = [None] * len(self.cells.captured)
        for window, starts in zip(self.windows[::-1], self.checkpoints[::-1], strict=True):
            rows, continuing = window.batch, window.continuing
            seeds = [of_output and of_output.narrow(0, window.first, window.end - window.first)]
            for carry, of_last in zip(carries, of_lasts, strict=True):
                seed = _with_rows(None, rows, 0, carry)
                seeds.append(_with_rows(seed, rows, continuing, _rows(of_last, continuing, rows)))
            arguments = self._parts(window), [*starts, *seeds, *of_captured]
            if window in self.graphs:
                gradients = iter(self._differentiate(window, *arguments))
            else:
                gradients = iter(replay.run_window(self.owner, self.cells, window, self._differentiate, *arguments))
            of_parts = [_with_window(total, self.positions, window, next(gradients)) for total in of_parts]
            carries = [next(gradients) for _ in carries]
            of_captured = list(gradients)
        replay.end_windows(self.owner)
        return [*of_parts, *carries, *of_captured]


def run(owner: object, cells: Bound, layout: Layout) -> Results:
    recording.refuse_keeping_graph("it runs in windows, which are replayed one by one")
    layout = layout.pinned()
    starts = [
        state if state is None or layout.is_dense else _take_rows(state, layout.start_rows) for state in cells.states
    ]
    call = _WindowedCall(owner, cells, layout)
    results = call.forward([start if start is None else start._array for start in starts])
    output, lasts = as_node(results, [*cells.parts, *starts, *cells.captured], call.backward)
    return output, lasts if layout.is_dense else [_take_rows(last, layout.final_segments) for last in lasts]

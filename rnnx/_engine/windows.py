"""Runs a long sequence a window of steps at a time, so that what a cell needs for each step exists only for those.

That is all that inference takes. To train, only the states between windows are kept, and the backward pass runs each
window again. Its positions are the caller's own, so it draws the same dropout and reads the same context.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from rnnx._compiler import hoist
from rnnx._compiler.tracing import Traced
from rnnx._core import Tensor
from rnnx._core.autograd import GradientSum, detach, gradients_of, record_many, wants_gradient
from rnnx._core.context import context, setting
from rnnx._core.indexing import rows_between, take
from rnnx._engine import inputs
from rnnx._engine.layout import Index, Layout, Window
from rnnx._engine.stacked import Results, States
from rnnx.backends.array import Array
from rnnx.backends.expr import COPY, Program

# Runs traced cells over all of a layout at once. The rows of a state are on its last axis but one.
Body = Callable[[Any, Layout, States], Results]
Arrays = Sequence[Array | None]  # None is zeros

_LEAST_POSITIONS = 512  # with fewer, a product waits for its weights


@functools.lru_cache(maxsize=512)
def _numbers_to_a_position(graph: Program) -> int:
    """That inference holds: what is computed before the loop, and the output."""
    return sum(node.width for node in (*hoist.split(graph)[0], graph[0]))


def _bounds(cells: Sequence[Traced], layout: Layout) -> list[int]:
    """The steps at which windows of about equal size begin, and where the last one ends."""
    steps, trace = layout.steps, cells[0].trace
    position_bytes = max(_numbers_to_a_position(cell.graph) for cell in cells) * trace.dtype.itemsize
    count = -(-steps.total // max(_LEAST_POSITIONS, trace.device.window_bytes // position_bytes))
    if count < 2:
        return [0, len(steps)]
    return sorted({*np.searchsorted(steps.starts, np.arange(count) * (steps.total / count)).tolist(), len(steps)})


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


def _leaf(tensor: Tensor, learns: bool) -> Tensor:
    leaf = detach(tensor)
    leaf._requires_grad = learns
    return leaf


class _Pass(NamedTuple):
    """One window's results, and the leaves from which they were computed."""

    output: Tensor
    finals: Sequence[Tensor]
    parts: Sequence[Tensor]  # of the input
    starts: States


class _Windows:
    """One call. It lives until the backward pass, and holds its input and the states between its windows."""

    def __init__(self, body: Body, cells: Sequence[Traced], x: Any, layout: Layout, bounds: Sequence[int]) -> None:
        self.body, self.traces, self.x = body, [cell.trace for cell in cells], x
        self.windows = [Window(layout, first, end) for first, end in itertools.pairwise(bounds)]
        self.positions, self.pieces = layout.steps.total, layout.steps.rows
        self.captured = [[_leaf(tensor, wants_gradient(tensor)) for tensor in trace.tensors] for trace in self.traces]
        self.learning_parts = [wants_gradient(part) for part in inputs.named(x).values()]
        self.checkpoints: list[Arrays] = []

    @contextlib.contextmanager
    def _cut_off(self) -> Iterator[None]:
        """The cells read leaves in place of what they captured, so that a window's graph ends there."""
        with contextlib.ExitStack() as stack:
            for trace, leaves in zip(self.traces, self.captured, strict=True):
                stack.enter_context(setting(trace, "tensors", leaves))
            yield

    def _run(self, window: Window, starts: Arrays, learns: bool) -> _Pass:
        x = inputs.each(lambda part: rows_between(part, window.first, window.end), self.x)
        parts = list(inputs.named(x).values())
        for part, wanted in zip(parts, self.learning_parts, strict=True):
            part._requires_grad = wanted
        states = [None if start is None else _leaf(Tensor._wrap(start), learns) for start in starts]
        with setting(context, "grad_enabled", learns), self._cut_off():
            return _Pass(*self.body(x, window, states), parts, states)

    def forward(self, starts: Arrays, learns: bool) -> list[Array]:
        """The output, then the state in which each piece ends."""
        output: Array | None = None
        lasts: Arrays = [None] * len(starts)
        for window in self.windows:
            if learns:
                self.checkpoints.append(starts)
            # The first is planned for training, since now a cell whose backward loop is declined can still go stepwise.
            done = self._run(window, starts, learns and window is self.windows[0])
            y, finals = done.output._array, [final._array for final in done.finals]
            output = output or y.device.empty((self.positions, *y.shape[1:]), y.dtype)
            y.device.assign(output.narrow(0, window.first, y.shape[0]), y)
            lasts = [
                _grown(last, self.pieces, -2, window.going_on, _rows(final, window.going_on, window.batch))
                for last, final in zip(lasts, finals, strict=True)
            ]
            starts = [_rows(final, 0, window.going_on) for final in finals]
            del done, y  # so that the next window takes the same memory, which is in the cache
        return cast(list[Array], [output, *lasts])

    def backward(self, of_output: Array | None, *of_lasts: Array | None) -> list[Array | None]:
        """The gradients of the input's parts, of the pieces' first states, and of what the cells captured."""
        captured = [leaf for leaves in self.captured for leaf in leaves]
        of_parts: list[Array | None] = [None] * len(self.learning_parts)
        of_captured = [GradientSum() for _ in captured]
        carries: Arrays = [None] * len(of_lasts)
        for window, starts in zip(self.windows[::-1], self.checkpoints[::-1], strict=True):
            rows, going_on = window.batch, window.going_on
            seeds = [of_output and of_output.narrow(0, window.first, window.end - window.first)]
            for carry, of_last in zip(carries, of_lasts, strict=True):
                seed = _grown(None, rows, -2, 0, carry)
                seeds.append(_grown(seed, rows, -2, going_on, _rows(of_last, going_on, rows)))
            done = self._run(window, starts, learns=True)
            found = gradients_of([done.output, *done.finals], seeds)
            carries = [found(state) for state in done.starts]
            of_parts = [
                _grown(total, self.positions, 0, window.first, found(part))
                for total, part in zip(of_parts, done.parts, strict=True)
            ]
            for total, leaf in zip(of_captured, captured, strict=True):
                if (part := found(leaf)) is not None:
                    total.add(part)
            del done, found
        return [*of_parts, *carries, *(total.total() for total in of_captured)]


def run(body: Body, cells: Sequence[Traced], x: Any, layout: Layout, states: States, recompute: bool) -> Results:
    """`body(x, layout, states)`, which runs `cells`, in windows where that saves memory."""
    if len(layout.steps) < 2:
        return body(x, layout, states)
    parts, captured = list(inputs.named(x).values()), [tensor for cell in cells for tensor in cell.trace.tensors]
    learns = any(tensor is not None and wants_gradient(tensor) for tensor in (*captured, *parts, *states))
    if learns and not recompute:
        return body(x, layout, states)
    bounds = _bounds(cells, layout)
    if len(bounds) == 2 and not learns:
        return body(x, layout, states)

    starts = [state if state is None or layout.whole else _taken(state, layout.given) for state in states]
    call = _Windows(body, cells, x, layout, bounds)
    arrays = call.forward([None if start is None else start._array for start in starts], learns)
    sources = [*parts, *starts, *captured]
    given = [number for number, source in enumerate(sources) if source is not None]

    def backward(*seeds: Array | None) -> list[Array | None]:
        gradients = call.backward(*seeds)
        return [gradients[number] for number in given]

    output, *lasts = record_many(arrays, [source for source in sources if source is not None], backward)
    return output, lasts if layout.whole else [_taken(last, layout.final) for last in lasts]

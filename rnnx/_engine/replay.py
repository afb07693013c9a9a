"""Replays what follows the tracing of cells: planning, launching, and the backward pass of both.

A user's cell is traced at every call, since it may read anything. If that gives the graph that it gave before, all the
rest is rnnx's own code. The same goes for a cell of PyTorch's, and for each window of a long sequence.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rnnx._core import Tensor
from rnnx._engine.bound import Arrays, Bound
from rnnx._engine.layout import Layout
from rnnx._engine.stacked import Results
from rnnx._engine.step_mask import NO_STEP_MASK, StepMask
from rnnx._jit import cache_log
from rnnx._jit.auto_replay import AutoReplayer, cache_of, is_small
from rnnx._jit.calls import Varying
from rnnx._jit.replayer import Function

# Runs one pass over a window, given its part of the input and some further arrays. It leaves no graph.
WindowFunction = Callable[[Layout, list[Tensor], Arrays], Arrays]


class CellReplayer(AutoReplayer):
    subject = ""

    def _subject(self, function: Function) -> str:
        return f"{self.kind} of {self.subject}"

    def _summary(self, function: Function, arguments: Sequence[Any]) -> cache_log.Summary:
        layout, *_ = arguments
        named = cache_log.named_arguments(function, arguments)
        del named["layout"], named["keys"]
        kind = "none" if layout.is_dense else "some"
        return cache_log.summarise({"steps": layout.length, "batch": layout.batch, "masks": kind, **named})


def _replayed(owner: object, cells: Bound, name: str, function: Function, layout: Layout, parts: Any, rest: Any) -> Any:
    """`function(layout, parts, rest)`, which runs the cells."""
    traces = [cell.trace for cell in cells.cells]

    def with_inputs(layout: Layout, input: Any, state: Any, weights: Any, keys: Any, live: Tensor | None) -> Any:
        with cells.reading(weights, [key.value for key in keys]):
            return function(layout if live is None else layout.changed(step_mask=StepMask(live, None)), input, state)

    live = layout.step_mask.live
    if layout.context is not None or layout.step_mask is not NO_STEP_MASK:  # the traces have the context
        layout = layout.changed(context=None, step_mask=NO_STEP_MASK)
    keys = [Varying(key) for trace in traces for key in trace.noises]
    numbers = [repr(trace.scalars) for trace in traces]  # as text, since 0.0 == -0.0
    description = (name, cells.names, cells.wanted, *numbers, *[cell.graph for cell in cells.cells])
    replayer = cache_of(owner, CellReplayer)
    replayer.subject = f"the cells of {type(owner).__name__}"
    return replayer.call(description, with_inputs, (layout, parts, rest, cells.captured, keys, live))


def run(owner: object, cells: Bound, layout: Layout) -> Results:
    def whole(layout: Layout, parts: Any, states: Any) -> Results:
        return cells(parts, layout, states)

    if not all(map(is_small, cells.parts)):
        return whole(layout, cells.parts, cells.states)
    results: Results = _replayed(owner, cells, "whole", whole, layout, cells.parts, list(cells.states))
    return results


def end_windows(owner: object) -> None:
    """Windows are there to save memory, so theirs is not kept for the next call."""
    cache_of(owner, CellReplayer).release_workspaces()


def run_window(
    owner: object, cells: Bound, window: Layout, function: WindowFunction, parts: list[Tensor], others: Arrays
) -> Arrays:
    def on_tensors(window: Layout, parts: list[Tensor], others: Sequence[Tensor | None]) -> list[Tensor | None]:
        results = function(window, parts, [None if tensor is None else tensor._array for tensor in others])
        return [None if array is None else Tensor._wrap(array) for array in results]

    if any(part._lookup is not None for part in parts):  # whose table is multiplied in place of its rows
        return function(window, parts, others)
    tensors = [None if array is None else Tensor._wrap(array) for array in others]
    results = _replayed(owner, cells, function.__name__, on_tensors, window, parts, tensors)
    return [None if tensor is None else tensor._array for tensor in results]

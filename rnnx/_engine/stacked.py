"""Runs a stack of layers over a layout: a cell at a time, or in one call of a library, as one node of autograd.

A layout is already what such libraries call packed sequences. Its reverse has the same non-empty segments, so one call
runs both directions under any mask. They differ only in which segment starts from a row's state, and which ends it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.autograd import record_many, wants_gradient
from rnnx._engine.layout import Index, Layout
from rnnx._ops.indexing import take
from rnnx._ops.shapes import cat, reshaped, stack
from rnnx.backends.array import Array, Shape
from rnnx.backends.ir.layer import Layer, Residuals, Result
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.recording import operation
from rnnx.backends.symbolic import derive, derive_array, derive_arrays, derive_count, value_of
from rnnx.backends.symbolic.nested import found_in

Weights = Sequence[dict[str, Tensor]]  # for each cell, by role
States = Sequence[Tensor | None]  # None is zeros
Results = tuple[Tensor, Sequence[Tensor]]  # the outputs and the final states


def cell_by_cell(
    cells: Sequence[Callable[[Tensor, Layout, States], Results]],
    directions: int,
    x: Tensor,
    layout: Layout,
    states: States,
) -> Results:
    """A state, given or final, is (cells, batch, width)."""
    layouts = [layout, layout.reversed] if directions == 2 else [layout]
    finals = []
    for first in range(0, len(cells), directions):
        outputs = []
        for number, directed in enumerate(layouts, first):
            starts = [state if state is None else state[number] for state in states]
            y, lasts = cells[number](directed.repack(x, layout), directed, starts)
            outputs.append(layout.repack(y, directed))
            finals.append(lasts)
        x = cat(outputs, 1) if directions == 2 else outputs[0]
    return x, [stack(parts) if len(parts) > 1 else parts[0].unsqueeze(0) for parts in zip(*finals, strict=True)]


def _forward_shapes(layer: Any, x: Array, states: Any, weights: Any, reserve_size: Any, rows: int) -> list[Shape]:
    layers = value_of(layer).stack
    shapes: list[Shape] = [(x.shape[0], layers.outputs), *((rows, width) for width in layers.first.widths)]
    return shapes if reserve_size is None else [*shapes, (reserve_size,)]


@operation(_forward_shapes)
def _forward(layer: Layer, x: Array, states: Any, weights: Any, reserve_size: int | None, rows: int) -> Result:
    """The final states have `rows` rows."""
    return layer.forward(x, states, weights, reserve_size)


def _reversed_axes(array: Array) -> Array:
    """A library keeps a matrix as (outputs, inputs), so this way its gradient is dense."""
    return array.permute(range(len(array.shape))[::-1])


def _backward_shapes(
    layer: Any, residuals: Residuals, seed: Array, of_finals: Any, learns: bool, *_: Any
) -> list[Shape]:
    of_weights = [weight.shape[::-1] for weight in found_in(residuals.weights, Array)] if learns else []
    return [*(array.shape for array in found_in((residuals.x, residuals.states), Array)), *of_weights]


@operation(_backward_shapes)
def _backward(
    layer: Layer, residuals: Residuals, seed: Array, of_finals: Any, learns: bool, keeps_reserve: bool
) -> Any:
    """The gradients of x and of the given states; and if it `learns`, the weights', with their axes reversed."""
    found = layer.backward(residuals, seed, of_finals, learns, keeps_reserve)
    of_states = [found.states[number] for number, state in enumerate(residuals.states) if state is not None]
    of_weights = [found.weights[number][role] for number, own in enumerate(residuals.weights) for role in own if learns]
    return [found.x, *of_states], list(map(_reversed_axes, of_weights))


def _run_live(layer: Layer, weights: Weights, x: Tensor, states: States, rows: int) -> list[Tensor]:
    device, parameters = x.device, [weight for own in weights for weight in own.values()]
    inputs = [x, *(state for state in states if state is not None), *parameters]
    learns, example = any(map(wants_gradient, parameters)), value_of(layer)
    starts = [None if state is None else device.whole(state._array) for state in states]
    given = device.whole(x._array), starts, [{role: weight._array for role, weight in own.items()} for own in weights]
    reserve_size = derive_count(type(example).reserve_size, layer) if any(map(wants_gradient, inputs)) else None
    revision = example.revision()
    output, finals, unspent = _forward(layer, *given, reserve_size, rows)

    def backward(of_output: Array | None, *of_finals: Array | None) -> list[Array | None]:
        nonlocal unspent
        reserve = unspent or _forward(layer, *given, reserve_size, rows).reserve
        assert reserve is not None
        # A replayed call's graph is a template, which runs any number of times on the residuals that it is given.
        recorder = recording.active.recorder
        keeps_reserve = recorder is not None and recorder.is_argument(reserve.storage)
        unspent = reserve if keeps_reserve else None
        seed = device.full(output.shape, 0, output.dtype) if of_output is None else device.whole(of_output)
        seeds = seed, [g and device.whole(g) for g in of_finals]
        residuals = Residuals(*given, output, reserve, revision)
        of_data, of_weights = _backward(layer, residuals, *seeds, learns, keeps_reserve)
        return [*of_data, *(map(_reversed_axes, of_weights) if learns else [None] * len(parameters))]

    return record_many([output, *finals], inputs, backward)


def _segments(directed: Layout, layout: Layout) -> Index:
    """The number that each live segment of `directed` has in `layout`."""
    steps = layout.steps
    if directed is layout:
        return np.arange(steps.counts[0])
    rows = layout.packed_rows[directed.positions[: steps.counts[0]]]
    segments: Index = rows - steps.starts[np.searchsorted(steps.starts, rows, "right") - 1]
    return segments


def _ends(layouts: Sequence[Layout]) -> tuple[Index, Index]:
    """Two indices, in which -1 means zeros. Each cell runs on one of `layouts`; the first is the library's own.

    starts  for each cell and non-empty segment, the row of the given states from which it starts
    finals  for each cell and batch row, the row that holds its final state. The segments' last states come first, and
            then the given states, which a batch row without a live step passes through
    """
    batch, live = layouts[0].batch, int(layouts[0].steps.counts[0])
    starts, finals = np.empty((len(layouts), live), np.int64), np.empty((len(layouts), batch), np.int64)
    for cell, directed in enumerate(layouts):
        segments = _segments(directed, layouts[0])
        given = np.where(directed.start_rows < 0, -1, cell * batch + directed.start_rows)
        starts[cell, segments] = given[:live]
        by_segment = np.concatenate([cell * live + segments, starts.size + given[live:], [-1]])
        finals[cell] = by_segment[directed.final_segments]
    return starts.reshape(-1), finals.reshape(-1)


def _has_from(index: Index, first: int) -> bool:
    return bool((index >= first).any())


def _without_from(index: Index, first: int) -> Index:
    return np.where(index >= first, -1, index)


def _final(last: Tensor, given: Tensor | None, ends: Index) -> Tensor:
    if given is not None and derive(_has_from, ends, last.shape[0]):
        return take(cat([last, given]), ends)
    return take(last, derive_array(ends.shape, _without_from, ends, last.shape[0]))


def in_one_call(layer: Layer, weights: Weights, x: Tensor, layout: Layout, states: States) -> Results:
    """x is (positions, inputs). A state, given or final, is (cells, batch, width)."""
    cells, batch = len(weights), layout.batch
    given = [None if state is None else reshaped(state, (cells * batch, state.shape[2])) for state in states]
    _, layers, directions = value_of(layer).stack
    layouts = [layout, layout.reversed] if directions == 2 else [layout]
    if all(directed.is_dense for directed in layouts):
        output, *finals = _run_live(layer, weights, x, given, cells * batch)
    else:
        rows, operands = cells * layout.steps.started, tuple(directed.operand for directed in layouts)
        starts, ends = derive_arrays([(rows,), (cells * batch,)], _ends, operands * layers)
        output, *lasts = _run_live(layer, weights, x, [None if s is None else take(s, starts) for s in given], rows)
        finals = [_final(last, state, ends) for last, state in zip(lasts, given, strict=True)]
    return output, [reshaped(final, (cells, batch, final.shape[1])) for final in finals]

"""Runs a stack of layers over a layout: a cell at a time, or in one call of a library, as one node of autograd.

A layout is already what such libraries call packed sequences. Its reverse has the same live pieces, so one call runs
both directions under any mask: they differ only in the piece that starts from a row's state, and the one that ends it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rnnx._core import Tensor
from rnnx._core.autograd import record_many, wants_gradient
from rnnx._engine.layout import Index, Layout
from rnnx._ops.indexing import take
from rnnx._ops.shapes import cat, reshaped, stack
from rnnx.backends.array import Array
from rnnx.backends.ir.layer import Layer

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
    sides = [layout, layout.reversed] if directions == 2 else [layout]
    finals = []
    for first in range(0, len(cells), directions):
        outputs = []
        for number, side in enumerate(sides, first):
            y, lasts = cells[number](side.repack(x, layout), side, [s if s is None else s[number] for s in states])
            outputs.append(layout.repack(y, side))
            finals.append(lasts)
        x = cat(outputs, 1) if directions == 2 else outputs[0]
    return x, [stack(parts) if len(parts) > 1 else parts[0].unsqueeze(0) for parts in zip(*finals, strict=True)]


def _run_live(layer: Layer, weights: Weights, x: Tensor, states: States) -> list[Tensor]:
    device, roles = x.device, [(number, role) for number, own in enumerate(weights) for role in own]
    given = [k for k, state in enumerate(states) if state is not None]
    parameters = [weights[number][role] for number, role in roles]
    inputs = [x, *(state for state in states if state is not None), *parameters]
    learns = any(map(wants_gradient, parameters))
    output, finals, library_backward = layer.forward(
        device.whole(x._array),
        [None if state is None else device.whole(state._array) for state in states],
        [{role: weight._array for role, weight in own.items()} for own in weights],
        any(map(wants_gradient, inputs)),
    )

    def backward(of_output: Array | None, *of_finals: Array | None) -> list[Array | None]:
        seed = device.full(output.shape, 0, output.dtype) if of_output is None else device.whole(of_output)
        found = library_backward(seed, [g and device.whole(g) for g in of_finals], learns)
        return [found.x, *(found.states[k] for k in given), *(found.weights[n].get(role) for n, role in roles)]

    return record_many([output, *finals], inputs, backward)


def _pieces(side: Layout, layout: Layout) -> Index:
    """The number that each live piece of `side` has in `layout`."""
    steps = layout.steps
    if side is layout:
        return np.arange(steps.counts[0])
    places = layout.packed_rows[side.positions[: steps.counts[0]]]
    pieces: Index = places - steps.starts[np.searchsorted(steps.starts, places, "right") - 1]
    return pieces


def _ends(sides: Sequence[Layout]) -> tuple[Index, Index]:
    """For cells that run on `sides`, the first of which is the library's own layout, with -1 for zeros:

    the row of the given states from which each live piece starts; and the row that is each final state, among those of
    the live pieces and then the given ones, which a row without a live step hands on.
    """
    batch, live = sides[0].batch, int(sides[0].steps.counts[0])
    starts, finals = np.empty((len(sides), live), np.int64), np.empty((len(sides), batch), np.int64)
    for cell, side in enumerate(sides):
        pieces, given = _pieces(side, sides[0]), np.where(side.start_rows < 0, -1, cell * batch + side.start_rows)
        starts[cell, pieces] = given[:live]
        finals[cell] = np.concatenate([cell * live + pieces, starts.size + given[live:], [-1]])[side.final_segments]
    return starts.reshape(-1), finals.reshape(-1)


def _final(last: Tensor, given: Tensor | None, ends: Index) -> Tensor:
    handed_on = ends >= len(last)
    if given is not None and handed_on.any():
        return take(cat([last, given]), ends)
    return take(last, np.where(handed_on, -1, ends))


def in_one_call(layer: Layer, weights: Weights, x: Tensor, layout: Layout, states: States) -> Results:
    """x is (positions, inputs). A state, given or final, is (cells, batch, width)."""
    cells, batch = len(weights), layout.batch
    given = [None if state is None else reshaped(state, (cells * batch, state.shape[2])) for state in states]
    sides = [layout, layout.reversed] if layer.stack.directions == 2 else [layout]
    if all(side.is_dense for side in sides):
        output, *finals = _run_live(layer, weights, x, given)
    else:
        starts, ends = _ends(sides * layer.stack.layers)
        output, *lasts = _run_live(layer, weights, x, [None if s is None else take(s, starts) for s in given])
        finals = [_final(last, state, ends) for last, state in zip(lasts, given, strict=True)]
    return output, [reshaped(final, (cells, batch, final.shape[1])) for final in finals]

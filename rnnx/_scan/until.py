"""Finds the step at which each row stops, by running a few steps at a time until all have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.tracing import Traced
from rnnx._core import Tensor
from rnnx._core.context import context, setting
from rnnx._engine import dispatch, inputs
from rnnx._engine.inputs import Inputs
from rnnx._engine.layout import Index, Layout, Window
from rnnx._ops.creation import zeros
from rnnx._ops.indexing import rows_between, take
from rnnx._ops.shapes import cat
from rnnx.backends.errors import RangeError
from rnnx.backends.thresholds import host as thresholds


class Search(NamedTuple):
    """The tensors are right if the layout has no resets, across which a row's having stopped is not carried."""

    layout: Layout  # with the steps after each row's last one masked
    outputs: Sequence[Tensor]  # of each window that ran
    states: Sequence[Tensor]  # with a row for each segment


def _with_later_steps_masked(layout: Layout, last_steps: Index) -> Layout:
    """`last_steps` count in the layout's own direction."""
    is_reached = np.arange(layout.length)[:, None] <= last_steps
    live = layout.masks.live & (is_reached[::-1] if layout.reverse else is_reached)
    return Layout(layout.masks._replace(live=live), layout.reverse)


def _search(owner: object, stopping: Traced, x: Inputs, layout: Layout, states: list[Tensor]) -> Search:
    steps, rows = np.divmod(layout.positions, layout.batch)
    steps = layout.length - 1 - steps if layout.reverse else steps
    last_steps, outputs, taken = np.full(layout.batch, layout.length), [], 0
    while taken < len(layout.steps):
        length = max(thresholds.UNTIL_MIN_WINDOW_STEPS, int(taken * thresholds.UNTIL_WINDOW_SHARE))
        window = Window(layout, taken, min(taken + length, len(layout.steps)))
        own, count = slice(window.first, window.end), window.batch
        part = inputs.each(lambda whole, own=own: rows_between(whole, own.start, own.stop), x)  # type: ignore[misc]
        starts = [rows_between(state, 0, count) for state in states]
        output, (_, *finals) = dispatch.run_traced(owner, stopping, part, window, [None, *starts])
        pairs = zip(finals, states, strict=True)
        states = [new if count == len(old) else cat([new, old[count:]]) for new, old in pairs]
        outputs.append(output[:, :-1])

        stops = output[:, -1].numpy() != 0
        np.minimum.at(last_steps, rows[own][stops], steps[own][stops])
        taken += window.length
        if (steps[window.end :] > last_steps[rows[window.end :]]).all():
            break
    return Search(_with_later_steps_masked(layout, last_steps), outputs, states[:-1])


def search(owner: object, stopping: Traced, x: Inputs, layout: Layout, states: Sequence[Tensor | None]) -> Search:
    """`stopping` has a graph from `graph.stopping`. `states` leave out its first and its last."""
    trace = stopping.trace
    trace.device.raise_fault()  # an earlier one is not this call's to explain away
    with setting(context, "grad_enabled", False):
        starts = [
            zeros(layout.steps.rows, node.width, dtype=trace.dtype, device=trace.device)
            if state is None
            else (state if layout.is_dense else take(state, layout.start_rows))
            for state, node in zip([*states, None], stopping.graph[1:], strict=True)
        ]
        try:
            return _search(owner, stopping, x, layout, starts)
        except RangeError as error:  # the plain loop raises it too, unless that step is masked
            raise Untraceable(f"its input has a bad value after a row has stopped ({error})") from None

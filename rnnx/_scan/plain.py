"""A scan's own loop on rnnx's tensors. Masked rows are kept from the step as they are from a cell."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from rnnx._core import Tensor, random
from rnnx._core.context import context, setting
from rnnx._engine import inputs, stepwise
from rnnx._engine.layout import Flags, Layout
from rnnx._engine.step_scope import CallScope, SiteKey, StepScope
from rnnx._observe.rehearsal import Rehearsal
from rnnx._ops.arranging import unbind
from rnnx._ops.creation import zeros, zeros_like
from rnnx._ops.indexing import take
from rnnx._ops.shapes import stack
from rnnx._scan.recurrence import Recurrence, Results


def _step(recurrence: Recurrence, x: Any, given: Sequence[Tensor]) -> list[Tensor]:
    """As the engine's loop takes a step. The first state is only there to tell it the device and the precision."""
    like, *states = given
    outputs, new = recurrence.contract.results(recurrence.call(x, states), len(like))
    return [like, *new, *outputs]


def _learn_outputs(recurrence: Recurrence, x: Any, states: Sequence[Tensor], like: Tensor) -> None:
    """No step is live. One is taken all the same, and taken back, to show the structure and the shapes of `y`."""
    blank = inputs.each(lambda part: zeros(part.shape[1:], dtype=part.dtype, device=part.device), x)
    with random.keeping_the_state(), setting(context, "grad_enabled", False):
        Rehearsal().run(lambda: _step(recurrence, blank, [like, *states]))


def loop(
    recurrence: Recurrence, x: Any, layout: Layout, states: Sequence[Tensor], like: Tensor, site_key: SiteKey, axis: int
) -> Results:
    """`like` is (batch, 1) floats. The outputs are stacked along `axis`."""
    layout = layout.pinned()
    call, step, batch = CallScope(site_key, layout.batch), functools.partial(_step, recurrence), layout.batch
    is_padded = recurrence.until is not None or not layout.live.all()
    padded = stepwise.PaddedSteps(recurrence.module, step, call, 0, recurrence.drops_masked_rows) if is_padded else None
    by_step = inputs.each(lambda part: unbind(part)[:: -1 if layout.reverse else 1], x)
    running: Flags = np.ones(batch, bool)
    taken: list[Sequence[Tensor] | None] = []
    has_cuts = bool(layout.cuts.any())
    for t in range(layout.length):
        states = stepwise.zeroed(states, layout.cuts[t]) if has_cuts else states
        given, positions = inputs.each(itemgetter(t), by_step), layout.step_positions[t]
        if padded is None or not batch:
            with setting(context, "cell", StepScope(call, positions, like, None)):
                results: Sequence[Tensor] = step(given, [like, *states])
        elif (live := layout.live[t] & running).any():
            if not live.all():
                given = inputs.each(functools.partial(take, index=stepwise.copied_rows(live)), given)
            results = padded(positions, given, [like, *states], live)
        else:
            taken.append(None)
            continue
        states = results[1 : 1 + len(states)]
        taken.append(results[1 + len(states) :])
        if recurrence.until is not None and batch:
            with setting(context, "cell", StepScope(CallScope(site_key(-1).under, batch), positions, like, None)):
                running &= ~(live & recurrence.stops(states, batch).numpy())

    if recurrence.contract.outputs is None:
        _learn_outputs(recurrence, x, states, like)
    outputs = []
    for index, (shape, dtype) in enumerate(recurrence.contract.outputs or ()):
        nothing = zeros((batch, *shape), dtype=dtype, device=like.device)
        parts = [nothing if own is None else own[index] for own in taken[:: -1 if layout.reverse else 1]]
        outputs.append(
            stack(parts, axis) if parts else zeros_like(stack([nothing], axis)[(slice(None),) * axis + (slice(0),)])
        )
    return outputs, stepwise.zeroed(states, layout.cuts[-1])

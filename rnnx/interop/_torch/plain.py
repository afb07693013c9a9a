"""Steps that PyTorch takes itself: a single one, or the loop over a cell that cannot be fused."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

from rnnx._engine import inputs
from rnnx._engine.layout import Layout
from rnnx.interop._torch import padding
from rnnx.interop._torch.masks import TracedLayout, step_masks
from rnnx.interop._torch.recurrence import Inputs, Recurrence, Results, States
from rnnx.nn._module.state import describe

_MISFITS = (RuntimeError, ValueError, TypeError, AttributeError, IndexError)  # what a state of another form causes


def _where(rows: torch.Tensor, chosen: Any, other: torch.Tensor) -> torch.Tensor:
    return torch.where(rows.view(-1, *[1] * (other.ndim - 1)), chosen, other)


def _copied_rows(dead: torch.Tensor) -> torch.Tensor:
    """A dead row is computed and discarded. It copies a live one, which passes any check and has a finite gradient."""
    return torch.where(dead, dead.int().argmin(0, keepdim=True), torch.arange(dead.shape[0], device=dead.device))


def _without_dead_rows(x: Inputs, dead: torch.Tensor, rows: torch.Tensor) -> Any:
    """What they hold is never read, even where no row is live."""
    return inputs.each(lambda part: _where(dead, part.new_zeros(()), part).index_select(0, rows), x)


def without_idle_rows(context: Inputs, layout: Layout) -> Inputs:
    """A row without a live step may have any context, and what depends on that alone is computed for all rows."""
    idle = ~layout.live.any(0)
    if not idle.any():
        return context
    dead = torch.tensor(idle, device=inputs.first(context).device)
    cleared: Inputs = _without_dead_rows(context, dead, _copied_rows(dead))
    return cleared


def _called(
    recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], dead: torch.Tensor | None = None
) -> Results:
    batch = states[0].shape[0]  # unlike len, it leaves the size open in torch.export
    if dead is None:  # a cell may work in place, and otherwise these are copies already
        x, states = inputs.each(torch.clone, x), [state.clone() for state in states]
    given = x, recurrence.packed(states)
    options = {} if recurrence.context is None else {"context": recurrence.context}
    try:
        if dead is None or recurrence.keeps_rows_apart:
            returned = recurrence.function(*given, **options)
        else:
            with padding.LiveStatistics(dead, (given, options)):
                returned = recurrence.function(*given, **options)
    except _MISFITS as error:
        if type(error) not in _MISFITS:
            raise
        cure = "Check fuse's state_size, and the input's features."
        if "dtype" in str(error):
            cure = f"The layer computes in {states[0].dtype}: convert its input or its parameters with .to()."
        elif recurrence.drops_dead_rows and dead is not None:
            cure = "It mixes rows, so it got only the live ones. Pass whatever else has a row for each as its context."
        raise ValueError(
            f"{recurrence.name}.forward(x, state) failed on an input of shape {inputs.each(describe, x)} and a state "
            f"that is {recurrence.state_in_words(batch)}: {error}. {cure}"
        ) from error
    return recurrence.results(returned, batch, states[0].dtype)


def _called_with_dead_rows(
    recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], dead: torch.Tensor
) -> Results:
    """Takes a step in which some rows are masked. The results may hold anything in those rows."""
    drops = recurrence.drops_dead_rows and not dead.all()
    rows = torch.where(~dead)[0] if drops else _copied_rows(dead)
    if recurrence.context is not None:
        recurrence = recurrence._replace(context=_without_dead_rows(recurrence.context, dead, rows))
    x, states = _without_dead_rows(x, dead, rows), [state.index_select(0, rows) for state in states]
    if not drops:
        return _called(recurrence, x, states, dead)
    output, new = _called(recurrence, x, states, dead[~dead])
    return padding.in_all_rows(output, ~dead), [padding.in_all_rows(state, ~dead) for state in new]


def filled(recurrence: Recurrence, x: Inputs, states: States, batch: int, dtype: torch.dtype) -> list[torch.Tensor]:
    return [
        inputs.first(x).new_zeros(batch, *shape, dtype=dtype) if state is None else state
        for state, shape in zip(states, recurrence.shapes, strict=True)
    ]


def _zeroed(states: Sequence[torch.Tensor], rows: torch.Tensor | None) -> Sequence[torch.Tensor]:
    return states if rows is None else [_where(rows, 0, state) for state in states]


def step(
    recurrence: Recurrence,
    x: Inputs,
    states: Sequence[torch.Tensor],
    dead: torch.Tensor | None,
    reset: torch.Tensor | None,
) -> Results:
    states = _zeroed(states, reset)
    if dead is None or dead.shape[0] == 0:
        return _called(recurrence, x, states)
    output, new = _called_with_dead_rows(recurrence, x, states, dead)
    return _where(dead, 0, output), [_where(dead, *pair) for pair in zip(states, new, strict=True)]


def loop(
    recurrence: Recurrence, x: Inputs, layout: Layout | TracedLayout, given: States, dtype: torch.dtype
) -> Results:
    states: Sequence[torch.Tensor] = filled(recurrence, x, given, layout.batch, dtype)
    nothing = states[0].new_zeros(layout.batch, *recurrence.output_shape)
    dead, cuts, idle, reverse = step_masks(layout, nothing.device)
    order = slice(None, None, -1 if reverse else 1)
    steps = inputs.each(lambda part: part.unbind()[order], x)
    outputs = []
    for t in range(layout.length):
        if idle[t]:
            output, states = nothing, _zeroed(states, cuts[t])
        else:
            output, states = step(recurrence, inputs.each(itemgetter(t), steps), states, dead[t], cuts[t])
        outputs.append(output)
    return torch.stack(outputs[order]) if outputs else nothing[None][:0], _zeroed(states, cuts[-1])

"""Steps that PyTorch takes itself: a single one, or the loop over a cell that cannot be fused."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from rnnx._engine import inputs, mixing
from rnnx._engine.layout import Layout
from rnnx._observe.rehearsal import Rehearsal
from rnnx.interop._torch import graphs, padding, trials
from rnnx.interop._torch.masks import TracedLayout, step_masks
from rnnx.interop._torch.recurrence import Inputs, Recurrence, Results, States
from rnnx.interop._torch.row_flow import Verdict
from rnnx.nn._module.state import describe

_MISFITS = (RuntimeError, ValueError, TypeError, AttributeError, IndexError)  # what a state of another form causes
# For each cell, the values of `training` under which a step with padding has been rehearsed.
_rehearsed: weakref.WeakKeyDictionary[torch.nn.Module, set[bool]] = weakref.WeakKeyDictionary()


def _where(rows: torch.Tensor, chosen: Any, other: torch.Tensor) -> torch.Tensor:
    return torch.where(rows.view(-1, *[1] * (other.ndim - 1)), chosen, other)


def _copied_rows(masked: torch.Tensor) -> torch.Tensor:
    """A masked row is computed and discarded. It copies a live one, which passes checks and has finite gradients."""
    return torch.where(
        masked, masked.int().argmin(0, keepdim=True), torch.arange(masked.shape[0], device=masked.device)
    )


def _without_masked_rows(x: Inputs, masked: torch.Tensor, rows: torch.Tensor) -> Any:
    """What they hold is never read, even where no row is live."""
    return inputs.each(lambda part: _where(masked, part.new_zeros(()), part).index_select(0, rows), x)


def without_idle_rows(context: Inputs, layout: Layout) -> Inputs:
    """A row without a live step may have any context, and what depends on that alone is computed for all rows."""
    idle = ~layout.live.any(0)
    if not idle.any():
        return context
    masked = torch.tensor(idle, device=inputs.first(context).device)
    cleared: Inputs = _without_masked_rows(context, masked, _copied_rows(masked))
    return cleared


def _called(
    recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], masked: torch.Tensor | None = None
) -> tuple[Results, Verdict]:
    """One call of the cell. The verdict says whether masked rows may have reached the live ones."""
    batch = states[0].shape[0]  # unlike len, it leaves the size open in torch.export
    if masked is None:  # a cell may work in place, and otherwise these are copies already
        x, states = inputs.each(torch.clone, x), [state.clone() for state in states]
    given = x, recurrence.packed(states)
    options = {} if recurrence.context is None else {"context": recurrence.context}
    statistics = None
    if masked is not None and recurrence.module is not None:
        statistics = padding.LiveStatistics(masked, (given, options), bool(graphs.why_traced(masked.device)))
    try:
        returned = recurrence.function(*given, **options) if statistics is None else statistics.run(recurrence.function)
    except _MISFITS as error:
        if type(error) not in _MISFITS:
            raise
        cure = "Check fuse's state_size, and the input's features."
        if "dtype" in str(error):
            cure = f"The layer computes in {states[0].dtype}: convert its input or its parameters with .to()."
        elif recurrence.drops_masked_rows and masked is not None:
            cure = mixing.LIVE_ROWS_HINT
        raise ValueError(
            f"{recurrence.name}.forward(x, state) failed on an input of shape {inputs.each(describe, x)} and a state "
            f"that is {recurrence.state_in_words(batch)}: {error}. {cure}"
        ) from error
    results = recurrence.results(returned, batch, states[0].dtype)
    if statistics is None or recurrence.drops_masked_rows:
        return results, Verdict.APART
    return results, statistics.verdict(recurrence.module, results)


def _called_on_rows(
    recurrence: Recurrence,
    x: Inputs,
    states: Sequence[torch.Tensor],
    masked: torch.Tensor,
    rows: torch.Tensor,
    masked_among_rows: torch.Tensor,
    change: Callable[[torch.Tensor], torch.Tensor] = lambda part: part,
) -> tuple[Results, Verdict]:
    if recurrence.context is not None:
        context = inputs.each(change, _without_masked_rows(recurrence.context, masked, rows))
        recurrence = recurrence._replace(context=context)
    x = inputs.each(change, _without_masked_rows(x, masked, rows))
    states = [change(state.index_select(0, rows)) for state in states]
    return _called(recurrence, x, states, masked_among_rows)


def _on_live_rows(recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], masked: torch.Tensor) -> Results:
    live, recurrence = ~masked, recurrence._replace(drops_masked_rows=True)
    (output, new), _ = _called_on_rows(recurrence, x, states, masked, torch.where(live)[0], masked[live])
    return padding.in_all_rows(output, live), [padding.in_all_rows(state, live) for state in new]


class _Undoable(Rehearsal):
    """Also takes back writes to a cell's buffers."""

    framework = "torch"

    def __init__(self, cell: torch.nn.Module) -> None:
        super().__init__()
        buffers = [buffer for buffer in cell.buffers() if not torch.nn.parameter.is_lazy(buffer)]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in buffers]

    def _written(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(buffer, before) for buffer, before in self._buffers if not torch.equal(buffer, before)]

    def undo(self) -> None:
        super().undo()
        for buffer, before in self._written():
            buffer.data.copy_(before)  # `data` leaves the version, which an earlier step's backward pass checks

    def had_effects(self) -> bool:
        return super().had_effects() or bool(self._written())


def _called_with_masked_rows(
    recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], masked: torch.Tensor, tried: trials.Trials
) -> Results:
    """On all the rows if that is right for this cell, and otherwise on the live ones. Masked rows get anything."""
    cell, traced = recurrence.module, graphs.why_traced(masked.device)
    on_live_rows = functools.partial(_on_live_rows, recurrence, x, states, masked)
    if not traced and (recurrence.drops_masked_rows or cell in mixing.mixers) and not masked.all():
        return on_live_rows()
    has_padding = not traced and cell is not None and masked.any() and not masked.all()
    if has_padding and tried.counts_rows(recurrence, x, states, masked):
        return on_live_rows()

    on_all_rows = functools.partial(_called_on_rows, recurrence, x, states, masked, _copied_rows(masked), masked)
    rehearsal = None
    if cell is not None and not traced and cell.training not in _rehearsed.setdefault(cell, set()):
        rehearsal = _Undoable(cell)
    results: Results
    results, verdict = on_all_rows() if rehearsal is None else rehearsal.follow(on_all_rows)
    if rehearsal is not None and len(masked) > 1:
        _rehearsed[cell].add(cell.training)
    if traced and verdict is Verdict.MIXED:
        raise RuntimeError(
            f"{recurrence.name} mixes the rows of its batch, so it must be given only the live ones, whose number "
            f"cannot vary because {traced}. Leave out lengths and mask."
        )
    if traced or verdict is Verdict.APART:
        return results
    if verdict is Verdict.UNKNOWN and padding.holds_rows(cell, len(masked)):
        if has_padding:
            tried.check_rows_stay_apart(recurrence, masked, lambda change: on_all_rows(change)[0])
        return results

    mixing.mixers.add(cell)
    if masked.all() or not masked.any():
        return results
    if rehearsal is not None:
        rehearsal.undo()
        return on_live_rows()
    rehearsal = _Undoable(cell)
    again: Results = rehearsal.follow(on_live_rows)
    if rehearsal.had_effects():
        raise mixing.repeated_effects(recurrence.name)
    return again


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
    masked: torch.Tensor | None,
    reset: torch.Tensor | None,
    tried: trials.Trials | None = None,
) -> Results:
    states = _zeroed(states, reset)
    if masked is None or masked.shape[0] == 0:
        return _called(recurrence, x, states)[0]
    tried = tried or trials.Trials.of_single_steps(recurrence.module)
    output, new = _called_with_masked_rows(recurrence, x, states, masked, tried)
    return _where(masked, 0, output), [_where(masked, *pair) for pair in zip(states, new, strict=True)]


def loop(
    recurrence: Recurrence, x: Inputs, layout: Layout | TracedLayout, given: States, dtype: torch.dtype
) -> Results:
    states: Sequence[torch.Tensor] = filled(recurrence, x, given, layout.batch, dtype)
    nothing = states[0].new_zeros(layout.batch, *recurrence.output_shape)
    masked, cuts, idle, reverse = step_masks(layout, nothing.device)
    order = slice(None, None, -1 if reverse else 1)
    steps = inputs.each(lambda part: part.unbind()[order], x)
    outputs, tried = [], trials.Trials()
    for t in range(layout.length):
        if idle[t]:
            output, states = nothing, _zeroed(states, cuts[t])
        else:
            output, states = step(recurrence, inputs.each(itemgetter(t), steps), states, masked[t], cuts[t], tried)
        outputs.append(output)
    return torch.stack(outputs[order]) if outputs else nothing[None][:0], _zeroed(states, cuts[-1])

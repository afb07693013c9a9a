"""Steps that PyTorch takes itself: a single one, or the loop over a cell that cannot be fused."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rnnx._engine import inputs, mixing
from rnnx._engine.layout import Layout
from rnnx._observe.rehearsal import Rehearsal
from rnnx._scan.recurrence import Recurrence, Results, Spec
from rnnx.interop._torch import explanation, graphs, padding, trials
from rnnx.interop._torch.masks import Rows, TracedLayout, step_masks
from rnnx.interop._torch.recurrence import Inputs, States
from rnnx.interop._torch.row_flow import Verdict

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


def any_tensor(x: Inputs, states: States) -> Any:
    """One that is on the call's device."""
    return inputs.first(x) if inputs.named(x) else states[0]


def _checked(recurrence: Recurrence, call: Callable[[], Any], x: Inputs, batch: int, hint: str = "") -> Results:
    try:
        returned = call()
    except _MISFITS as error:
        clearer = recurrence.contract.misfit(error, x, batch, hint) if type(error) in _MISFITS else None
        if clearer is None:
            raise
        raise clearer from error
    return recurrence.contract.results(returned, batch)


class _WholeSteps:
    """Takes the steps that have no masked row. A cell may work in place, so it gets copies of its arguments, unless its
    first step has shown that it does not."""

    def __init__(self, recurrence: Recurrence, is_traced: bool = True) -> None:
        self._recurrence = recurrence
        self.writes = True if is_traced or torch.is_inference_mode_enabled() else None  # where no write is counted

    def __call__(self, x: Inputs, states: Sequence[torch.Tensor], batch: int) -> Results:
        if self.writes is not False:
            x, states = inputs.each(torch.clone, x), [state.clone() for state in states]
        results = _checked(self._recurrence, functools.partial(self._recurrence.call, x, states), x, batch)
        if self.writes is None:
            self.writes = any(tensor._version for tensor in (*inputs.named(x).values(), *states))
        return results


def _called(
    recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], masked: torch.Tensor
) -> tuple[Results, Verdict]:
    """One call of the cell, on copies. The verdict says whether masked rows may have reached the live ones."""
    batch = masked.shape[0]  # unlike len, it leaves the size open in torch.export
    if recurrence.module is None:
        return _checked(recurrence, functools.partial(recurrence.call, x, states), x, batch), Verdict.APART

    def call(x: Inputs, states: Sequence[torch.Tensor], context: Any) -> Any:
        return recurrence._replace(context=context).call(x, states)

    given: Any = (x, tuple(states), recurrence.context), {}
    statistics = padding.LiveStatistics(masked, given, bool(graphs.why_traced(masked.device)))
    hint = mixing.LIVE_ROWS_HINT if recurrence.drops_masked_rows else ""
    results = _checked(recurrence, functools.partial(statistics.run, call), x, batch, hint)
    return results, Verdict.APART if recurrence.drops_masked_rows else statistics.verdict(recurrence.module, results)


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
    (outputs, new), _ = _called_on_rows(recurrence, x, states, masked, torch.where(live)[0], masked[live])
    return [padding.in_all_rows(y, live) for y in outputs], [padding.in_all_rows(state, live) for state in new]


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


def _zeros(specs: Sequence[Spec], like: torch.Tensor, batch: int) -> list[torch.Tensor]:
    return [like.new_zeros(batch, *shape, dtype=dtype) for shape, dtype in specs]


def filled(recurrence: Recurrence, x: Inputs, states: States, batch: int) -> list[torch.Tensor]:
    pairs = zip(states, recurrence.contract.states, strict=True)
    return [_zeros([spec], inputs.first(x), batch)[0] if state is None else state for state, spec in pairs]


def _zeroed(tensors: Sequence[torch.Tensor], rows: Rows) -> Sequence[torch.Tensor]:
    return tensors if rows is None else [_where(rows, tensor.new_zeros(()), tensor) for tensor in tensors]


def _masked_step(
    recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], masked: torch.Tensor, tried: trials.Trials
) -> Results:
    outputs, new = _called_with_masked_rows(recurrence, x, states, masked, tried)
    return _zeroed(outputs, masked), [_where(masked, *pair) for pair in zip(states, new, strict=True)]


def step(recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], masked: Rows, reset: Rows) -> Results:
    states = _zeroed(states, reset)
    if masked is None or masked.shape[0] == 0:
        return _WholeSteps(recurrence)(x, states, states[0].shape[0])
    return _masked_step(recurrence, x, states, masked, trials.Trials.of_single_steps(recurrence.module))


def _by_step(x: Inputs, length: int) -> Sequence[Any]:
    if not isinstance(x, dict):
        return x.unbind()
    steps = zip(*(part.unbind() for part in x.values()), strict=True) if x else [()] * length
    return [dict(zip(x, parts, strict=True)) for parts in steps]


def _learn_outputs(recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], batch: int) -> None:
    """No step is live. One is taken all the same, and taken back, to show the structure and shapes of its outputs."""
    blank = inputs.each(lambda part: part.new_zeros(part.shape[1:]), x)
    with torch.no_grad(), explanation.changing_nothing():
        Rehearsal().run(lambda: _WholeSteps(recurrence)(blank, states, batch))


def _stacked(taken: Sequence[Sequence[torch.Tensor] | None], nothing: Sequence[torch.Tensor], axis: int) -> list[Any]:
    """Each output over the steps. `nothing` has the outputs of a step that was not taken."""
    if not taken:
        return [zeros.unsqueeze(axis).narrow(axis, 0, 0) for zeros in nothing]
    return [torch.stack(parts, axis) for parts in zip(*(own or nothing for own in taken), strict=True)]


def loop(recurrence: Recurrence, x: Inputs, layout: Layout | TracedLayout, given: States, axis: int = 0) -> Results:
    """The outputs are stacked along `axis`."""
    batch, like, is_traced = layout.batch, any_tensor(x, given), isinstance(layout, TracedLayout)
    states: Sequence[torch.Tensor] = filled(recurrence, x, given, batch)
    dead, cuts, idle, reverse = step_masks(layout, like.device)
    order = slice(None, None, -1 if reverse else 1)
    whole_step, tried = _WholeSteps(recurrence, is_traced), trials.Trials()
    stopped: Rows = None  # by `until`
    taken: list[Sequence[torch.Tensor] | None] = []
    has_ended, by_step = False, _by_step(x, layout.length)[order]
    is_unmasked = isinstance(layout, Layout) and layout.is_dense and recurrence.until is None
    for own, masked, cut, is_idle in zip(by_step, dead, cuts, idle, strict=False):
        if is_unmasked and whole_step.writes is False:
            later, states = recurrence.later_steps(by_step[len(taken) :], states, batch)
            taken += later
            break
        states = _zeroed(states, cut)
        if stopped is not None and not has_ended:
            masked = stopped if masked is None else masked | stopped
            is_idle = not is_traced and bool(masked.all())
        if is_idle or has_ended:
            taken.append(None)
            continue
        if masked is None:
            outputs, states = whole_step(own, states, batch)
        else:
            outputs, states = _masked_step(recurrence, own, states, masked, tried)
        taken.append(outputs)
        if recurrence.until is not None:
            stops = recurrence.stops(states, batch) if masked is None else recurrence.stops(states, batch) & ~masked
            if is_traced or stops.any():
                stopped = stops.clone() if stopped is None else stopped | stops
                has_ended = not is_traced and bool(stopped.all())

    if recurrence.contract.outputs is None:
        _learn_outputs(recurrence, x, states, batch)
    nothing = [] if taken and all(taken) else _zeros(recurrence.contract.outputs or (), like, batch)
    return _stacked(taken[order], nothing, axis), _zeroed(states, cuts[-1])

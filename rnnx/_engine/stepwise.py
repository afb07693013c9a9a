"""The fallback: a plain loop under eager autograd. It runs any cell.

Padding never reaches the cell. As a rule it is given all the rows, with a copy of a live one in place of each that is
masked, and statistics over the batch leave those out. A cell that is seen to mix its rows in any other way, or to count
them, is given the live rows alone.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from rnnx._core import Tensor, random
from rnnx._core.context import context
from rnnx._core.convert import on_host
from rnnx._engine import mixing, row_count
from rnnx._engine.batch_sized import holds_rows, needs_every_row
from rnnx._engine.inputs import Inputs, each, named
from rnnx._engine.layout import Flags, Index, Layout
from rnnx._engine.step_replay import StepReplayer
from rnnx._engine.step_scope import CallScope, SiteKey, StepScope
from rnnx._engine.step_scope import Step as Step
from rnnx._observe.rehearsal import Rehearsal
from rnnx._ops.indexing import take
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import cat, reshaped
from rnnx.backends.errors import RangeError
from rnnx.backends.runtime import recording
from rnnx.backends.symbolic import open_scopes, pinned


def _where(rows: Flags, chosen: Tensor | None, other: Tensor | None) -> Tensor:
    """None is zeros."""
    like: Any = other if chosen is None else chosen
    parts = [like.dtype.type(0) if part is None else part for part in (chosen, other)]
    return where(rows.reshape(-1, *[1] * (like.ndim - 1)), *parts)


def zeroed(states: Sequence[Tensor], rows: Flags) -> Sequence[Tensor]:
    return [_where(rows, None, state) for state in states] if rows.any() else states


def _in_rows(x: Any, rows: Index) -> Any:
    return each(lambda part: take(part, rows), x)


def _joined(x: Inputs, given: Inputs | None) -> Inputs:
    """The input and the context, if there is one, as one dict."""
    if given is None:
        return x
    wholes = {"input": x, "context": given}
    return {(kind, name): part for kind, whole in wholes.items() for name, part in named(whole).items()}


def _step_on_joined(step: Any, joined: dict[Any, Tensor], states: Sequence[Tensor]) -> Sequence[Tensor]:
    def parts(wanted: str) -> Inputs:
        own = {name: part for (kind, name), part in joined.items() if kind == wanted}
        return own[None] if list(own) == [None] else own

    results: Sequence[Tensor] = step(parts("input"), states, context=parts("context"))
    return results


def _replayer(owner: object, step: Any, call: CallScope, replayed: int) -> tuple[StepReplayer, Inputs | None]:
    """With the context, if there is one, which each step must be given `_joined` to its input."""
    has_context = isinstance(step, functools.partial) and list(step.keywords) == ["context"] and not step.args
    given, own = (step.keywords["context"], step.func) if has_context else (None, step)
    is_own_step = getattr(own, "__self__", None) is owner
    step = step if given is None else functools.partial(_step_on_joined, own)
    return StepReplayer(owner, step, call, replayed, is_own_step), given


class PaddedSteps:
    """Takes the steps of a call that has padding. The context is a part of their input, since its rows change too."""

    def __init__(self, owner: object, step: Any, call: CallScope, replayed: int, trace_mixes_rows: bool) -> None:
        self._owner, self._call = owner, call
        self._steps, self._context = _replayer(owner, step, call, replayed)
        self._is_first = self._may_count_rows = self._may_leak = True
        self._drops_rows = owner in mixing.mixers or (trace_mixes_rows and not needs_every_row(owner, call.batch))

    @functools.cached_property
    def _holds_rows(self) -> bool:
        return holds_rows(self._owner, self._call.batch)

    def _on_all_rows(self, positions: Index, x: Inputs, states: Sequence[Tensor], live: Flags) -> Sequence[Tensor]:
        """Each masked row is given a copy of a live one. This finds out whether the cell mixes its rows."""
        call, context = self._call, self._context
        call.live, call.tracks_rows = live, call.batch > 1
        if not live.all():
            rows = copied_rows(live)
            states = [take(state, rows) for state in states]
            context = None if context is None else _in_rows(context, rows)
        results = self._steps(positions, _joined(x, context), states)
        if call.mixes_rows:
            mixing.mixers.add(self._owner)
        if call.mixes_rows or (call.may_mix_rows and not self._holds_rows):
            self._drops_rows = True
        return results

    def _on_live_rows(self, positions: Index, x: Inputs, states: Sequence[Tensor], live: Flags) -> Sequence[Tensor]:
        """The step's results, with zeros in the other rows."""
        rows = np.flatnonzero(live)
        self._call.live, self._call.tracks_rows = live[rows], False
        x, states = _in_rows(_joined(x, self._context), rows), [take(state, rows) for state in states]
        try:
            results = StepScope(self._call, positions[rows], states[0], live[rows]).run(self._steps.step, x, states)
        except (ValueError, IndexError) as error:
            if type(error) not in (ValueError, IndexError, RangeError):
                raise
            raise type(error)(f"{error} {mixing.LIVE_ROWS_HINT} {len(rows)} of {len(live)} are live.") from error
        return [take(result, np.where(live, np.cumsum(live) - 1, -1)) for result in results]

    def _trial(self, positions: Index, x: Inputs, states: Sequence[Tensor], live: Flags) -> Sequence[Tensor]:
        """A step that leaves the call as it was. x includes the context."""
        call = CallScope(random.Key().under, len(positions))
        call.live, call.tracks_rows = live, not live.all()
        return StepScope(call, positions, states[0], live).run(self._steps.step, x, states)

    def _counts_rows(self, positions: Index, x: Inputs, states: Sequence[Tensor], live: Flags) -> bool:
        def step_on(count: int) -> object:
            rows = np.full(count, live.argmax())
            given = _in_rows(_joined(x, self._context), rows), [take(state, rows) for state in states]
            return self._trial(np.arange(count), *given, live[rows])

        with recording.unrecorded():
            counts = row_count.counts_rows(step_on, len(live))
        return counts is row_count.Counts.YES or (counts is row_count.Counts.MAYBE and not self._holds_rows)

    def _check_rows_stay_apart(self, positions: Index, x: Inputs, states: Sequence[Tensor], live: Flags) -> None:
        def live_results(is_disturbed: bool) -> list[Any]:
            def given(part: Tensor) -> Tensor:
                part = take(part, copied_rows(live))
                if not is_disturbed or part.dtype.kind != "f":
                    return part
                return where(live.reshape(-1, *[1] * (part.ndim - 1)), part, mixing.disturbed(part))

            results = self._trial(positions, each(given, _joined(x, self._context)), [*map(given, states)], live)
            return [result.numpy()[live] for result in results]

        with recording.unrecorded():
            mixing.check_rows_stay_apart(type(self._owner).__name__, live_results, None)

    def _masked_step(self, *arguments: Any) -> Sequence[Tensor]:
        """On all the rows if that is right for this cell, and otherwise on the live ones."""
        if self._may_count_rows and not self._drops_rows:
            self._may_count_rows, self._drops_rows = False, self._counts_rows(*arguments)
        if self._drops_rows:
            return self._on_live_rows(*arguments)
        rehearsal, on_all_rows = Rehearsal(), functools.partial(self._on_all_rows, *arguments)
        results: Sequence[Tensor] = rehearsal.follow(on_all_rows) if self._is_first else on_all_rows()
        if not self._drops_rows:
            if self._call.may_mix_rows and self._may_leak:
                self._may_leak = False
                self._check_rows_stay_apart(*arguments)
            return results

        mixing.mixers.add(self._owner)
        recording.refuse("it has only now been found to mix the rows of its batch")
        if self._is_first:
            rehearsal.undo()
            return self._on_live_rows(*arguments)
        results = rehearsal.follow(functools.partial(self._on_live_rows, *arguments))
        if rehearsal.had_effects():
            raise mixing.repeated_effects(type(self._owner).__name__)
        return results

    def __call__(self, positions: Index, x: Inputs, states: Sequence[Tensor], live: Flags) -> Sequence[Tensor]:
        """x already has a live row's input in each masked row. Results beyond the states are zero in those rows."""
        if live.all():
            results = self._on_all_rows(positions, x, states, live)
        else:
            pairs = itertools.zip_longest(self._masked_step(positions, x, states, live), states)
            results = [_where(live, new, old) for new, old in pairs]
        self._is_first = False
        return results


def copied_rows(live: Flags) -> Index:
    """Along the last axis, each live row itself, and the first live one for each of the others."""
    return np.where(live, np.arange(live.shape[-1]), live.argmax(-1)[..., None])


def run(
    owner: object,
    step: Step,
    site_key: SiteKey,
    x: Inputs,
    layout: Layout,
    states: Sequence[Tensor],
    replays: bool,
    trace_mixes_rows: bool,
) -> tuple[Tensor, Sequence[Tensor]]:
    """`step` is that of the module `owner`. `trace_mixes_rows` says that mixing rows is what stopped its trace."""
    if open_scopes:  # in a recording, the loop itself depends on every size and mask
        layout, states = layout.pinned(), [reshaped(state, pinned(state.shape)) for state in states]
        x = each(lambda part: reshaped(part, pinned(part.shape)), x)
    device, call = states[0].device, CallScope(site_key, layout.batch)
    can_record = context.replays and context.cell is None and recording.active.recorder is None and device._can_replay
    replayed = max(layout.length - 1, 0) if replays and can_record else 0
    lives = layout.live if layout.step_mask.live is None else layout.live & on_host(layout.step_mask.live)
    packed_rows = layout.packed_rows[layout.step_positions]
    steps: StepReplayer | PaddedSteps
    if lives.all():
        steps, given = _replayer(owner, step, call, replayed)
    else:
        steps = PaddedSteps(owner, step, call, replayed, trace_mixes_rows)
        packed_rows = np.take_along_axis(packed_rows, copied_rows(lives), 1)
    if layout.steps.total:
        x = _in_rows(x, packed_rows)
    outputs = []
    for t, live in enumerate(lives):
        states = zeroed(states, layout.cuts[t])
        if live.any():
            positions, own = layout.step_positions[t], each(itemgetter(t), x)
            if isinstance(steps, StepReplayer):
                states = steps(positions, _joined(own, given), states)
            else:
                states = steps(positions, own, states, live)
        outputs.append(states[0])
    output = cat(outputs[::-1] if layout.reverse else outputs) if outputs else states[0][:0]
    return layout.repack(output, Layout.plain(layout.length, layout.batch)), zeroed(states, layout.cuts[-1])

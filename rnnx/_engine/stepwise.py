"""The fallback: a plain loop under eager autograd. It runs any cell.

Padding never reaches the cell. As a rule it is given all the rows, with a copy of a live one in place of each that is
masked, which statistics over the batch leave out. One that mixes its rows in other ways gets the live rows alone.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._core.convert import on_host
from rnnx._engine.batch_sized import needs_every_row
from rnnx._engine.inputs import Inputs, each, named
from rnnx._engine.layout import Flags, Index, Layout
from rnnx._engine.step_recording import StepRecording
from rnnx._engine.step_scope import CallScope, SiteKey, StepScope
from rnnx._engine.step_scope import Step as Step
from rnnx._ops.indexing import take
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import cat
from rnnx.backends.errors import RangeError
from rnnx.backends.runtime import recording
from rnnx.backends.thresholds import host as thresholds


class _Steps:
    """Takes a call's steps. While the cell does nothing but compute, most of them are replays of an earlier one."""

    def __init__(self, step: Step, call: CallScope, may_record: bool) -> None:
        self.step, self._call = step, call
        self._may_record, self._is_first = may_record, True
        self._recordings: list[tuple[list[bool], StepRecording]] = []  # each with which arguments need a gradient
        self.checked_ids = False  # in a replay, where the host could not

    def __call__(self, positions: Index, x: Inputs, states: Sequence[Tensor]) -> Sequence[Tensor]:
        # The first step may make parameters, and is often the only one whose state needs no gradient.
        if self._is_first or not self._may_record:
            self._is_first = False
            return StepScope(self._call, positions, states[0]).run(self.step, x, states)
        given = [*named(x).values(), *states]
        learns = [tensor._requires_grad for tensor in given]
        for recorded_with, recorded in self._recordings:
            if recorded_with == learns and (results := recorded.replay(positions, given)):
                return results
        recorded = StepRecording(self.step, self._call, positions, x, states)
        self.checked_ids |= recorded.checks_ids
        if not recorded.is_repeatable or len(self._recordings) == thresholds.STEP_REPLAY_MAX_RECORDINGS:
            self._may_record = False
            return recorded.results
        self._recordings.append((learns, recorded))
        replayed = recorded.replay(positions, given)  # since its own graph now serves every step
        assert replayed is not None
        return replayed


def _zeroed(states: Sequence[Tensor], rows: Flags) -> Sequence[Tensor]:
    return [where(rows[:, None], 0, state) for state in states] if rows.any() else states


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


class _PaddedSteps:
    """Takes the steps of a call that has padding. The context is a part of their input, since its rows change too."""

    def __init__(self, step: Any, call: CallScope, may_record: bool, drops_rows: bool) -> None:
        self._call, self._drops_rows = call, drops_rows
        self._context = step.keywords.get("context") if isinstance(step, functools.partial) else None
        self._steps = _Steps(
            step if self._context is None else functools.partial(_step_on_joined, step), call, may_record
        )

    @property
    def checked_ids(self) -> bool:
        return self._steps.checked_ids

    def _on_live_rows(self, positions: Index, x: Inputs, states: Sequence[Tensor], live: Flags) -> Sequence[Tensor]:
        """The step's results, with zeros in the other rows."""
        rows = np.flatnonzero(live)
        self._call.live, x = live[rows], _in_rows(_joined(x, self._context), rows)
        scope = StepScope(self._call, positions[rows], states[0])
        try:
            new = scope.run(self._steps.step, x, [take(state, rows) for state in states])
        except (ValueError, IndexError) as error:
            if type(error) not in (ValueError, IndexError, RangeError):
                raise
            raise type(error)(
                f"{error} The cell mixes the rows of its batch, so at this step it was given only the {len(rows)} "
                f"live ones of {len(live)}. Pass whatever else has a row for each as its context."
            ) from error
        return [take(result, np.where(live, np.cumsum(live) - 1, -1)) for result in new]

    def __call__(self, positions: Index, x: Inputs, states: Sequence[Tensor], live: Flags) -> Sequence[Tensor]:
        """x already has a live row's input in each masked row."""
        self._call.live = live
        if live.all():
            return self._steps(positions, _joined(x, self._context), states)
        if self._drops_rows:
            new = self._on_live_rows(positions, x, states, live)
        else:
            rows = _copied_rows(live)
            given = None if self._context is None else _in_rows(self._context, rows)
            new = self._steps(positions, _joined(x, given), [take(state, rows) for state in states])
        return [where(live[:, None], a, b) for a, b in zip(new, states, strict=True)]


def _copied_rows(live: Flags) -> Index:
    """Along the last axis, each live row itself, and the first live one for each of the others."""
    return np.where(live, np.arange(live.shape[-1]), live.argmax(-1)[..., None])


def run(
    step: Step,
    site_key: SiteKey,
    x: Inputs,
    layout: Layout,
    states: Sequence[Tensor],
    replays: bool,
    mixer: object = None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """`mixer` is the module that `step` runs, if that is known to mix its rows other than in statistics."""
    device, call = states[0].device, CallScope(site_key, layout.batch)
    is_free = context.replays and context.cell is None and recording.active.recorder is None and device._can_replay
    may_record = replays and is_free and layout.length >= thresholds.STEP_REPLAY_MIN_STEPS
    lives = layout.live if layout.step_mask.live is None else layout.live & on_host(layout.step_mask.live)
    places = layout.packed_rows[layout.step_positions]
    steps: _Steps | _PaddedSteps
    if lives.all():
        steps = _Steps(step, call, may_record)
    else:
        steps = _PaddedSteps(step, call, may_record, mixer is not None and not needs_every_row(mixer, layout.batch))
        places = np.take_along_axis(places, _copied_rows(lives), 1)
    if layout.steps.total:
        x = _in_rows(x, places)
    outputs = []
    for t, live in enumerate(lives):
        states = _zeroed(states, layout.cuts[t])
        if live.any():
            given = layout.step_positions[t], each(itemgetter(t), x), states
            states = steps(*given) if isinstance(steps, _Steps) else steps(*given, live)
        outputs.append(states[0])
    if steps.checked_ids:
        device.faults.expect()
        device.raise_fault()
    output = cat(outputs[::-1] if layout.reverse else outputs) if outputs else states[0][:0]
    return layout.repack(output, Layout.plain(layout.length, layout.batch)), _zeroed(states, layout.cuts[-1])

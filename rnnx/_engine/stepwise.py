"""The fallback: a plain loop over whole rows, under eager autograd. It runs any cell."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._core.indexing import take
from rnnx._core.pointwise import where
from rnnx._core.shapes import cat
from rnnx._engine.inputs import Inputs, each, named
from rnnx._engine.layout import Flags, Index, Layout
from rnnx._engine.step_recording import StepRecording
from rnnx._engine.step_scope import CallScope, SiteKey, StepScope
from rnnx._engine.step_scope import Step as Step
from rnnx.backends import recording

_LEAST_STEPS = 6  # of a call, for a recording to pay
_MOST_RECORDINGS = 4


class _Steps:
    """Takes a call's steps. While the cell does nothing but compute, most of them are replays of an earlier one."""

    def __init__(self, step: Step, call: CallScope, may_record: bool) -> None:
        self._step, self._call = step, call
        self._may_record, self._is_first = may_record, True
        self._recordings: list[tuple[list[bool], StepRecording]] = []  # each with which arguments need a gradient
        self.checked_ids = False  # in a replay, where the host could not

    def __call__(self, positions: Index, x: Inputs, states: Sequence[Tensor]) -> Sequence[Tensor]:
        # The first step may make parameters, and is often the only one whose state needs no gradient.
        if self._is_first or not self._may_record:
            self._is_first = False
            return StepScope(self._call, positions, states[0]).run(self._step, x, states)
        given = [*named(x).values(), *states]
        learns = [tensor._requires_grad for tensor in given]
        for recorded_with, recorded in self._recordings:
            if recorded_with == learns and (results := recorded.replay(positions, given)):
                return results
        recorded = StepRecording(self._step, self._call, positions, x, states)
        self.checked_ids |= recorded.checks_ids
        if not recorded.is_repeatable or len(self._recordings) == _MOST_RECORDINGS:
            self._may_record = False
            return recorded.results
        self._recordings.append((learns, recorded))
        replayed = recorded.replay(positions, given)  # since its own graph now serves every step
        assert replayed is not None
        return replayed


def _zeroed(states: Sequence[Tensor], rows: Flags) -> Sequence[Tensor]:
    return [where(rows[:, None], 0, state) for state in states] if rows.any() else states


def run(
    step: Step, site_key: SiteKey, x: Inputs, layout: Layout, states: Sequence[Tensor], replays: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    device = states[0].device
    is_free = context.replays and context.cell is None and recording.active.recorder is None and device._can_replay
    steps = _Steps(step, CallScope(site_key, layout.batch), replays and is_free and layout.length >= _LEAST_STEPS)
    # A dead row is computed and discarded. It borrows a live input, since a cell may have no finite gradient at 0.
    index = np.maximum(layout.places[layout.grid], 0)
    if layout.steps.total:
        x = each(lambda part: take(part, index), x)
    outputs = []
    for t, live in enumerate(layout.live):
        states = _zeroed(states, layout.cuts[t])
        if live.any():
            new = steps(layout.grid[t], each(itemgetter(t), x), states)
            states = new if live.all() else [where(live[:, None], a, b) for a, b in zip(new, states, strict=True)]
        outputs.append(states[0])
    if steps.checked_ids:
        device.faults.expect()
        device.raise_fault()
    output = cat(outputs[::-1] if layout.reverse else outputs) if outputs else states[0][:0]
    return layout.adopt(output, Layout.plain(layout.length, layout.batch)), _zeroed(states, layout.cuts[-1])

"""Replays the steps of a cell that is not fused, if they have no side effects.

A step may branch on a tensor: a replay that takes another branch is thrown away. A cell keeps a recording for its later
calls, unless that depends on something which holds for only one, or which no guard can look at.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from numpy.typing import NDArray

from rnnx._compiler.frontend.effect_cache import KeptSteps, effect_cache
from rnnx._core import Tensor
from rnnx._engine.inputs import Inputs
from rnnx._engine.layout import Flags, Index
from rnnx._engine.step_scope import CallScope, Step, StepScope
from rnnx._jit.calls import Varying
from rnnx._jit.replayer import Entry, Function, Replayer
from rnnx._jit.watcher import CallWatcher
from rnnx.backends.array import Array
from rnnx.backends.thresholds import host as thresholds


class _StepWatcher(CallWatcher):
    results_are_apart = True  # as the next step takes them

    is_for_one_call = False

    def gradient(self, tensor: Tensor) -> Any:
        self.recorder.refuse("it reads a gradient")
        return tensor._grad

    def allows_read(self, array: Array, values: NDArray[Any]) -> bool:
        """Of what is the same at every step, or of one integer or boolean, which is taken for a branch."""
        recorder = self.recorder
        if array.storage in recorder.uploaded or array.storage not in recorder.allocated:
            self.is_for_one_call |= array.storage not in recorder.uploaded
            return True
        if array.size == 1 and array.dtype.kind != "f":
            self.branches.append((array, values.item()))
        return array.size == 1 and array.dtype.kind != "f"

    def obstacle(self) -> str | None:
        recorder = self.recorder
        self.is_for_one_call |= self.observer.unguarded is not None
        self.observer.unguarded = None
        if self.writes or recorder.written or any(buffer is None for buffer, _ in recorder.feeds):
            return "it has an effect"
        # A step that has taken the wrong branch goes on to its end, and must not report ids that it never looks up.
        return "it both branches and checks ids" if self.branches and recorder.checks else None


class StepReplayer(Replayer):
    """Takes one call's steps. `is_own_step` says that `step` reads nothing but its arguments and its cell, `owner`."""

    kind = "step"
    free_recordings = thresholds.STEP_REPLAY_MAX_RECORDINGS
    watcher_type, keeps_graph = _StepWatcher, True

    def __init__(self, owner: Any, step: Step, call: CallScope, steps: int, is_own_step: bool) -> None:
        """`steps` is how many of them may be replayed."""
        super().__init__()
        self.step, self._owner, self._call, self._is_first = step, owner, call, True
        self._kept = effect_cache(owner).steps if is_own_step and steps else KeptSteps()
        self._entries = self._kept.entries = [e for e in self._kept.entries if e.conditions.admit([]) is not None]
        self._kept.taken += steps * self._kept.is_useful
        call.is_replayed = bool(steps)
        self._may_record = bool(steps) and max(steps, self._kept.taken) >= thresholds.STEP_REPLAY_MIN_STEPS

    def _subject(self, function: Function) -> str:
        return f"a step of {type(self._owner).__name__}"

    def _is_worth_recording(self, function: Function, is_new: bool) -> bool:
        return self._may_record

    def _add(self, entry: Entry, watcher: CallWatcher) -> None:
        super()._add(entry, watcher)
        call, reads_graph = self._call, any(tensor._origin for tensor in watcher.learning.values())
        depends_on_call = call.has_function or call.mixes_rows or call.may_mix_rows or reads_graph
        self._kept.is_useful = not (depends_on_call or cast(_StepWatcher, watcher).is_for_one_call)
        if entry.recording is None or self._kept.is_useful:
            self._kept.entries = [entry, *self._kept.entries][: thresholds.STEP_REPLAY_MAX_RECORDINGS]
        self._kept.taken = 0

    def _on_all_inputs(
        self, x: Inputs, states: Sequence[Tensor], positions: Varying, live: Varying | None, call: Varying
    ) -> Any:
        scope = StepScope(self._call, positions.value, states[0], None if live is None else live.value, call.value)
        return [scope.enter(result) for result in scope.run(self.step, x, states)]

    def __call__(self, positions: Index, x: Inputs, states: Sequence[Tensor]) -> Sequence[Tensor]:
        live: Flags | None = self._call.live
        # The first step may make parameters, and is often the only one whose state needs no gradient.
        if self._is_first or not (self._may_record or self._entries):
            self._is_first = False
            return StepScope(self._call, positions, states[0], live).run(self.step, x, states)
        arguments = x, list(states), Varying(positions), None if live is None else Varying(live), Varying(self._call)
        recordings, results = self.recordings, self.call(self._call.tracks_rows, self._on_all_inputs, arguments)
        if self.recordings > recordings and not any(entry.recording for entry in self._entries):
            self._may_record, self._kept.taken = False, 0
        return cast(Sequence[Tensor], results)

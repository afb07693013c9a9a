"""Replays the steps of a cell that is not fused, if they have no side effects.

A recording lasts for one call, in which only the input and the state change. So, unlike a captured function, it needs
no guards on what its Python reads. It may branch on a tensor: a replay that takes another branch is thrown away.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from rnnx._core import Tensor
from rnnx._engine.inputs import Inputs
from rnnx._engine.layout import Flags, Index
from rnnx._engine.step_scope import CallScope, Step, StepScope
from rnnx._jit.calls import Call, Varying
from rnnx._jit.replayer import Function, Replayer
from rnnx._jit.watcher import AttributeKey, CallWatcher, EffectsOnly
from rnnx.backends.array import Array, Shape
from rnnx.backends.thresholds import host as thresholds


class _StepWatcher(CallWatcher):
    results_are_apart = True  # as the next step takes them

    def __init__(self, call: Call, earlier: Sequence[Shape], known_to_be_carried: set[AttributeKey]) -> None:
        super().__init__(call, earlier, known_to_be_carried)
        self.observer = EffectsOnly()

    def attribute(self, module: Any, name: str) -> Any:
        return object.__getattribute__(module, name)

    def gradient(self, tensor: Tensor) -> Any:
        self.recorder.refuse("it reads a gradient")
        return tensor._grad

    def allows_read(self, array: Array, values: NDArray[Any]) -> bool:
        """Of what is the same at every step, or of one integer or boolean, which is taken for a branch."""
        recorder = self.recorder
        if array.storage in recorder.uploaded or array.storage not in recorder.allocated:
            return True
        if array.size == 1 and array.dtype.kind != "f":
            self.branches.append((array, values.item()))
        return array.size == 1 and array.dtype.kind != "f"

    def obstacle(self) -> str | None:
        recorder = self.recorder
        if self.writes or recorder.written or any(buffer is None for buffer, _ in recorder.feeds):
            return "it has an effect"
        # A step that has taken the wrong branch goes on to its end, and must not report ids that it never looks up.
        return "it both branches and checks ids" if self.branches and recorder.checks else None


class StepReplayer(Replayer):
    """Takes a call's steps."""

    kind = "step"
    free_recordings = thresholds.STEP_REPLAY_MAX_RECORDINGS
    watcher_type, keeps_graph = _StepWatcher, True

    def __init__(self, owner: object, step: Step, call: CallScope, may_record: bool) -> None:
        super().__init__()
        self.step, self._owner, self._call = step, owner, call
        self._may_record, self._is_first = may_record, True

    def _subject(self, function: Function) -> str:
        return f"a step of {type(self._owner).__name__}"

    def _on_all_inputs(self, x: Inputs, states: Sequence[Tensor], positions: Varying, live: Varying | None) -> Any:
        scope = StepScope(self._call, positions.value, states[0], None if live is None else live.value)
        return [scope.enter(result) for result in scope.run(self.step, x, states)]

    def __call__(self, positions: Index, x: Inputs, states: Sequence[Tensor]) -> Sequence[Tensor]:
        live: Flags | None = self._call.live
        # The first step may make parameters, and is often the only one whose state needs no gradient.
        if self._is_first or not self._may_record:
            self._is_first = False
            return StepScope(self._call, positions, states[0], live).run(self.step, x, states)
        arguments = x, list(states), Varying(positions), None if live is None else Varying(live)
        results: Sequence[Tensor] = self.call(None, self._on_all_inputs, arguments)
        self._may_record = any(entry.recording for entry in self._entries)
        return results

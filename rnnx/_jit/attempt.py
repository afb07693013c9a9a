"""Runs a function once under a watcher, and makes a recording of the call if it can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rnnx._core import Tensor
from rnnx._core.autograd import has_live_graph
from rnnx._jit import trees
from rnnx._jit.attributes import reads_reported
from rnnx._jit.cache_log import Summary
from rnnx._jit.recording import Aliasing, Conditions, Effects, Recording
from rnnx._jit.watcher import AttributeKey, CallWatcher
from rnnx._observe.locations import is_same
from rnnx._observe.tracer import observed
from rnnx.backends.runtime.interrupts import uninterrupted
from rnnx.backends.runtime.recording import Recorder, Refusal, recorded_by


class Entry(NamedTuple):
    """What to do in the calls that meet some conditions: replay, or else run plainly."""

    conditions: Conditions
    recording: Recording | None
    like: Tensor | None  # NumPy arrays among the arguments take its device and precision
    size_bytes: int = 0
    summary: Summary | None = None  # of the call, under RNNX_DEBUG=cache


class Attempt:
    """One attempt to record a call. After `run`:

    entry       what later calls should do; None if this call is a poor model for them, as a first call may be
    obstacle    why the call cannot be replayed, if it cannot
    refusal     the same, but only if the user should be warned
    had_effect  an effect on Python was the only obstacle
    """

    def __init__(
        self, description: list[Any], like: Tensor | None, known_to_be_carried: set[AttributeKey], max_bytes: float
    ):
        self.entry: Entry | None = None
        self.refusal: Refusal | None = None
        self.obstacle: Refusal | None = None
        self.had_effect = False
        self._description, self._like = description, like
        self._known_to_be_carried = known_to_be_carried
        self._watcher = CallWatcher(known_to_be_carried, max_bytes)

    def run(self, function: Callable[..., Any], arguments: Sequence[Any], runs_user_code: bool) -> Any:
        """With `runs_user_code`, the function's bytecode is followed, to find its reads and its effects."""
        watcher, recorder = self._watcher, self._watcher.recorder
        watcher.observer.find(getattr(function, "function", function), "the function")

        def call(*copy: Any) -> Any:
            return observed(watcher.observer, function, copy) if runs_user_code else function(*copy)

        try:
            with reads_reported(), recorded_by(recorder):
                result = trees.call_on_copy(call, arguments, watcher.take_arguments(arguments, self._like))
        finally:
            recorder.watcher = None  # which would be a cycle, and keep the parameters alive for a while
            watcher.write_back()
        return uninterrupted(self._finish, result)

    def _finish(self, result: Any) -> Any:
        watcher, recorder = self._watcher, self._watcher.recorder
        is_steady, effects = self._find_carried(), Effects(result, watcher)
        self._look_for_obstacles(result, effects)
        conditions, device = Conditions(self._description, watcher), recorder.device
        if device is None or not device._can_replay or recorder.refusal:
            self.entry = Entry(conditions, None, self._like)
            self.obstacle = recorder.refusal or Refusal("it does no work on a device that can replay", ())
            # No warning on NumPy, or for a call so large that a replay would gain nothing.
            if (device is None or device._can_replay) and recorder.size_bytes <= recorder.max_bytes:
                self.refusal = recorder.refusal
            return result

        with recorded_by(recorder):
            outputs = [device.dense(tensor._array).alias() for tensor in effects.tensors]
        effects.tensors.clear()
        result = effects.apply([device.copy(output) for output in outputs])
        recording = Recording(conditions, effects, outputs, watcher)
        watcher.release_tensors()
        # A tensor that the function made, wrote to and kept somewhere is likely to be found there by the next call.
        if is_steady and not any(storage in recorder.allocated for storage in recorder.written):
            _copy_out_survivors(recorder)
            self.entry = Entry(conditions, recording, self._like, recording.size_bytes)
        return result

    def _find_carried(self) -> bool:
        """Marks each attribute that was read and then set as carried.

        Returns False if one holds tensors that were recorded as constants, so that the call must be recorded again.
        """
        watcher, is_steady = self._watcher, True
        for key in [key for key in watcher.constants if key in watcher.writes]:
            ref, before = watcher.constants[key]
            if not trees.data_in(before):
                watcher.carried[key] = watcher.constants.pop(key)
            elif not is_same(before, ref.get()):
                self._known_to_be_carried.add(key)
                is_steady = False
        return is_steady

    def _look_for_obstacles(self, result: Any, effects: Effects) -> None:
        recorder = self._watcher.recorder
        obstacles = [f"it returns a {type(part).__name__}" for part in trees.objects_in(result)]
        if any(map(has_live_graph, effects.tensors)):
            obstacles.append("it returns or keeps a tensor whose graph is still alive")
        if any(tensor.device is not (recorder.device or tensor.device) for tensor in effects.tensors):
            obstacles.append("it uses two devices")
        if Aliasing(self._watcher).occurs_in([copied.original for copied in self._watcher.inputs]):
            obstacles.append("it writes to a tensor that it also gets in another way")
        if obstacles and recorder.refusal is None:
            recorder.refusal = Refusal(obstacles[0], ())
        if recorder.refusal is None:
            python = self._watcher.observer
            recorder.refusal = python.first_effect() or python.unguarded
            self.had_effect = python.first_effect() is not None


def _copy_out_survivors(recorder: Recorder) -> None:
    """Whatever the function made and kept gets memory of its own, since the replays write to what it had."""
    for storage, dtype in list(recorder.allocated.items()):
        storage.data = storage.device.copy(storage.whole(dtype)).storage.data

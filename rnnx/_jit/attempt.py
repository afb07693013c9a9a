"""Runs a function once under a watcher, and makes a recording of that call if it can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rnnx._core import Tensor
from rnnx._core.autograd import has_live_graph
from rnnx._jit import trees
from rnnx._jit.attributes import reads_reported
from rnnx._jit.recording import Conditions, Effects, Recording, Sharing
from rnnx._jit.watcher import Key, Watcher
from rnnx._observe.locations import is_same
from rnnx._observe.tracer import observed
from rnnx.backends.runtime.interrupts import uninterrupted
from rnnx.backends.runtime.recording import Recorder, Refusal, recorded_by


class Entry(NamedTuple):
    """What to do in the calls that meet some conditions: replay, or else run plainly."""

    conditions: Conditions
    recording: Recording | None
    like: Tensor | None  # whose device and precision arrays take
    size_bytes: int = 0


class Attempt:
    """Afterwards there is an `entry`, unless this call is unlike those to come. `refusal` is worth a warning."""

    def __init__(self, description: list[Any], like: Tensor | None, known_to_be_carried: set[Key], most_bytes: float):
        self.entry: Entry | None = None
        self.refusal: Refusal | None = None
        self.had_effect = False  # on Python, and nothing else kept it from being recorded
        self._description, self._like = description, like
        self._known_to_be_carried = known_to_be_carried
        self._watcher = Watcher(known_to_be_carried, most_bytes)

    def run(self, function: Callable[..., Any], arguments: Sequence[Any], is_users: bool) -> Any:
        """The Python of a function that `is_users` is followed, to find what it reads and whether it has effects."""
        watcher, recorder = self._watcher, self._watcher.recorder
        watcher.python.find(getattr(function, "function", function), "the function")

        def call(*copy: Any) -> Any:
            return observed(watcher.python, function, copy) if is_users else function(*copy)

        try:
            with reads_reported(), recorded_by(recorder):
                result = trees.call_on_copy(call, arguments, watcher.take_arguments(arguments, self._like))
        finally:
            recorder.watcher = None  # which would be a cycle, and keep the parameters alive for a while
            watcher.write_back()
        return uninterrupted(self._finish, result)

    def _finish(self, result: Any) -> Any:
        watcher, recorder = self._watcher, self._watcher.recorder
        steady, effects = self._sort_places(), Effects(result, watcher)
        self._look_for_obstacles(result, effects)
        conditions, device = Conditions(self._description, watcher), recorder.device
        if device is None or not device._can_replay or recorder.refusal:
            self.entry = Entry(conditions, None, self._like)
            is_news = (device is None or device._can_replay) and recorder.size_bytes <= recorder.most_bytes
            self.refusal = recorder.refusal if is_news else None
            return result

        with recorded_by(recorder):
            outputs = [device.dense(tensor._array).alias() for tensor in effects.tensors]
        effects.tensors.clear()
        result = effects.apply([device.copy(output) for output in outputs])
        recording = Recording(conditions, effects, outputs, watcher)
        watcher.let_go()
        # A tensor that the function made, wrote to and kept somewhere is likely to be found there by the next call.
        if steady and not any(storage in recorder.born for storage in recorder.written):
            _release_survivors(recorder)
            self.entry = Entry(conditions, recording, self._like, recording.size_bytes)
        return result

    def _sort_places(self) -> bool:
        """A place that was read and then set is carried. False if its tensors were taken for constants."""
        watcher, steady = self._watcher, True
        for key in [key for key in watcher.constants if key in watcher.writes]:
            place, before = watcher.constants[key]
            if not trees.data_in(before):
                watcher.carried[key] = watcher.constants.pop(key)
            elif not is_same(before, place.get()):
                self._known_to_be_carried.add(key)
                steady = False
        return steady

    def _look_for_obstacles(self, result: Any, effects: Effects) -> None:
        recorder = self._watcher.recorder
        obstacles = [f"it returns a {type(part).__name__}" for part in trees.objects_in(result)]
        if any(map(has_live_graph, effects.tensors)):
            obstacles.append("it returns or keeps a tensor whose graph is still alive")
        if any(tensor.device is not (recorder.device or tensor.device) for tensor in effects.tensors):
            obstacles.append("it uses two devices")
        if Sharing(self._watcher).occurs_in([given.original for given in self._watcher.given]):
            obstacles.append("it writes to a tensor that it also gets in another way")
        if obstacles and recorder.refusal is None:
            recorder.refusal = Refusal(obstacles[0], ())
        if recorder.refusal is None:
            python = self._watcher.python
            recorder.refusal = python.first_effect() or python.unguarded
            self.had_effect = python.first_effect() is not None


def _release_survivors(recorder: Recorder) -> None:
    """Whatever the function made and kept gets memory of its own, since the replays write to what it had."""
    for storage, dtype in list(recorder.born.items()):
        storage.data = storage.device.copy(storage.whole(dtype)).storage.data

"""Runs a function once under a watcher, and makes a recording of the call if it can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rnnx._core import Tensor
from rnnx._core.autograd import has_live_graph
from rnnx._jit import calls, survivors, trees
from rnnx._jit.attributes import reads_reported
from rnnx._jit.backward import Backward, Saved
from rnnx._jit.conditions import Aliasing, Conditions
from rnnx._jit.recording import Effects, Recording
from rnnx._jit.watcher import CallWatcher
from rnnx._observe.locations import is_same
from rnnx._observe.tracer import observed
from rnnx.backends.runtime.command_buffer import CommandBuffer
from rnnx.backends.runtime.interrupts import uninterrupted
from rnnx.backends.runtime.recording import Refusal
from rnnx.backends.symbolic import value_of


class Attempt:
    """One attempt to record a call. After `run`:

    conditions  under which later calls are like this one; None if it is a poor model for them, as a first call may be
    recording   if it can be replayed
    obstacle    or else why not
    refusal     the same, but only if the user should be warned
    had_effect  an effect on Python was the only obstacle
    """

    def __init__(self, watcher: CallWatcher, max_bytes: float) -> None:
        self.conditions: Conditions | None = None
        self.recording: Recording | None = None
        self.refusal: Refusal | None = None
        self.obstacle: Refusal | None = None
        self.had_effect = False
        self._watcher, self._max_bytes = watcher, max_bytes

    def run(self, function: Callable[..., Any], arguments: Sequence[Any], like: Tensor | None) -> Any:
        """NumPy arrays among the arguments take the device and the precision of `like`."""
        watcher, recorder = self._watcher, self._watcher.recorder
        watcher.observer.find(getattr(function, "function", function), "the function")

        def call(*copy: Any) -> Any:
            return observed(watcher.observer, function, copy) if watcher.follows_python else function(*copy)

        try:
            with reads_reported(), recorder.recording():
                try:
                    results = [trees.call_on_copy(call, arguments, watcher.take_arguments(arguments, like))]
                finally:
                    recorder.watcher = None  # which would be a cycle, and keep the parameters alive for a while
                    watcher.write_back()
            return uninterrupted(self._finish, results, arguments)
        finally:
            if self.recording is None or self.recording.backward is None:  # whose template stays symbolic
                survivors.make_plain(recorder, watcher.since)

    def _finish(self, results: list[Any], arguments: Sequence[Any]) -> Any:
        """`results` has the only reference to the function's result, so that its tensors can be dropped."""
        watcher, recorder, call = self._watcher, self._watcher.recorder, self._watcher.call
        with recorder.recording():
            is_steady, effects = self._find_carried(), Effects(results[0], watcher)
            self._look_for_obstacles(results[0], effects)
            is_small = self._is_small()
            conditions, device = Conditions(watcher), recorder.device
            if device is None or not device._can_replay or recorder.refusal or not is_small:
                self.conditions = conditions
                reason = "it does no work on a device that can replay" if is_small else "it is too large to gain by it"
                self.obstacle = recorder.refusal or Refusal(reason, ())
                if (device is None or device._can_replay) and is_small:
                    self.refusal = recorder.refusal
                return results[0]

            outputs = [tensor._array for tensor in effects.tensors] + [array for array, _ in watcher.branches]
            outputs = recorder.as_results(outputs, apart=watcher.results_are_apart)
            learns = call.rules.keeps_graph and any(tensor._requires_grad for tensor in effects.tensors)
            backward = Backward(watcher, effects.tensors) if learns else None
            recording, arrays = Recording(watcher, conditions, effects, backward), recorder.released(outputs)
            views = recorder.results(outputs)
            del results[:], effects.tensors[:], outputs
            effects.set_attributes(list(map(Tensor._wrap, arrays)))
            data = [item.original for item in watcher.inputs.items]
            watcher.release_tensors()
            residuals = Backward.residuals_of(recorder) if backward else []
            buffer = CommandBuffer(recorder, views, residuals, recording.arguments.from_host)
        recorder.detach_constants()
        recording.finish(buffer, arguments, call.rules)

        saved = None
        if backward is not None:
            known = buffer.bind.known
            values = [recorder.scope.values[name] for name in known]
            saved = Saved(call.sizes, call.hosts, values, backward.take_residuals(recorder, residuals, known))
        self.recording = recording
        # A tensor that the function made, wrote to and kept somewhere is likely to be found there by the next call.
        if is_steady and (backward or not any(storage in recorder.allocated for storage in recorder.written)):
            self.conditions = conditions
        return recording.result(list(map(Tensor._wrap, arrays)), data, saved)

    def _is_small(self) -> bool:
        """It leaves a guard, under which the answer is the same."""
        size_bytes, elements = self._watcher.recorder.size_bytes, self._watcher.inputs.elements
        if value_of(size_bytes) <= self._max_bytes:
            return bool(size_bytes <= self._max_bytes)
        return bool(elements < value_of(elements))

    def _find_carried(self) -> bool:
        """Marks each attribute that was read and then set as carried.

        Returns False if one holds tensors that were recorded as constants, so that the call must be recorded again.
        """
        watcher, is_steady = self._watcher, True
        for key in [key for key in watcher.constants if key in watcher.writes]:
            ref, before = watcher.constants[key]
            if not calls.data_in(before):
                watcher.carried[key] = watcher.constants.pop(key)
            elif not is_same(before, ref.get()):
                watcher.known_to_be_carried.add(key)
                is_steady = False
        return is_steady

    def _graph_obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        watcher = self._watcher
        if not watcher.call.rules.keeps_graph:
            return (
                "it returns or keeps a tensor whose graph is still alive" if any(map(has_live_graph, tensors)) else None
            )
        if any(item.edge for item in watcher.inputs.items[len(watcher.call.data) :]):
            return "it carries a tensor with a graph from call to call"
        found = watcher.recorder.graph_obstacle
        return found.reason if found and any(tensor._requires_grad for tensor in tensors) else None

    def _look_for_obstacles(self, result: Any, effects: Effects) -> None:
        watcher, recorder = self._watcher, self._watcher.recorder
        obstacles = [f"it returns a {type(part).__name__}" for part in calls.objects_in(result)]
        obstacles += filter(None, [self._graph_obstacle(effects.tensors), watcher.obstacle()])
        if any(tensor.device is not (recorder.device or tensor.device) for tensor in effects.tensors):
            obstacles.append("it uses two devices")
        if Aliasing(watcher).occurs_in([item.original for item in watcher.inputs.items]):
            obstacles.append("it writes to a tensor that it also gets in another way")
        if obstacles and recorder.refusal is None:
            recorder.refusal = Refusal(obstacles[0], ())
        if recorder.refusal is None:
            python = watcher.observer
            recorder.refusal = python.first_effect() or python.unguarded
            self.had_effect = python.first_effect() is not None

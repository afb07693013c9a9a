"""One recorded call: the conditions under which it is valid, and how it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor, mirror
from rnnx._core.context import changes
from rnnx._core.convert import on_host
from rnnx._jit import trees
from rnnx._jit.watcher import CallWatcher
from rnnx._observe.locations import is_same
from rnnx.backends.array import Array
from rnnx.backends.runtime.interrupts import uninterrupted
from rnnx.backends.runtime.recording import Input
from rnnx.backends.runtime.reuse import reuse_buffers

_new = object.__new__


class Aliasing:
    """A replay works on copies of its data. That is wrong if memory which it writes is also reached in another way."""

    def __init__(self, watcher: CallWatcher) -> None:
        self._tensors = watcher.tensors()
        self._overwritten, self._used = watcher.overwritten(), watcher.used
        self._written = watcher.written_outside()
        self.is_possible = bool(self._tensors and (self._overwritten or self._written))

    def occurs_in(self, data: Sequence[Any]) -> bool:
        storages = [data[number]._array.storage for number in self._tensors]
        overwritten = [data[number]._array.storage for number in self._overwritten]
        if any(storage in self._used or storages.count(storage) > 1 for storage in overwritten):
            return True
        return not self._written.isdisjoint(storages)


class Conditions:
    """The guards of a recording: all that the call depended on, apart from the values of its data."""

    def __init__(self, description: list[Any], watcher: CallWatcher) -> None:
        self.description, self._grad_enabled = description, watcher.grad_enabled
        self._constants = [(ref, value) for ref, value in watcher.constants.values() if ref.owner() is not None]
        self._conditions = watcher.conditions
        self._examined: object = None  # the last change that had been noted when `_held` was found
        self._held = False

        self._guards = watcher.recorder.guards
        self.python_guards = watcher.observer.guards or None
        aliasing = Aliasing(watcher)
        self._aliasing = aliasing if aliasing.is_possible and watcher.recorder.refusal is None else None
        self._shaping = list(watcher.shaping.items())
        self._carried = [ref for ref, _ in watcher.carried.values()]
        self._carried_description: list[Any] = []
        carried_values = [value for _, value in watcher.carried.values()]
        trees.describe(carried_values, watcher.grad_enabled, self._carried_description, [])

    def _examine(self) -> None:
        latest = changes.last
        held = all(ref.owner() is None or is_same(ref.get(), value) for ref, value in self._constants)
        self._held, self._examined = held and all(condition() for condition in self._conditions), latest

    def apply_unexamined(self, effect: Callable[[Sequence[Array]], Any], outputs: Sequence[Array]) -> Any:
        """Runs an effect that sets only carried attributes, and so is no reason to examine the constants again."""
        was_current = self._examined is changes.last
        result = effect(outputs)
        if was_current:
            self._examined = changes.last
        return result

    def admit(self, data: list[Any]) -> list[Any] | None:
        """For a call with this description: its data and then the carried attributes', or None if a condition fails."""
        if self._examined is not changes.last:
            self._examine()
        if not self._held or (self.python_guards is not None and self.python_guards.first_change() is not None):
            return None
        for guard in self._guards:
            if not guard():
                return None
        if self._carried:
            description: list[Any] = []
            data = data.copy()
            trees.describe([ref.get() for ref in self._carried], self._grad_enabled, description, data)
            if description != self._carried_description:
                return None
        for number, values in self._shaping:
            if not np.array_equal(on_host(data[number]), values):
                return None
        return None if self._aliasing is not None and self._aliasing.occurs_in(data) else data

    def first_unmet(self, data: list[Any]) -> str:
        """Why `admit` refused these data, in words."""
        for ref, value in self._constants:
            if ref.owner() is not None and not is_same(ref.get(), value):
                return f"{ref.describe()} changed"
        if not all(condition() for condition in self._conditions):
            return "a module gained or lost a parameter or a submodule"
        if self.python_guards is not None and (name := self.python_guards.first_change()):
            return f"{name}, which it reads, changed"
        for guard in self._guards:
            if not guard():
                maker = getattr(guard, "__qualname__", "rnnx").partition(".<locals>")[0]
                return f"a guard that {maker} left no longer holds"
        data, description = data.copy(), list[Any]()
        for ref in self._carried:
            trees.describe([ref.get()], self._grad_enabled, description, data)
            if description != self._carried_description[: len(description)]:
                return f"{ref.describe()} holds another kind or shape of value"
        if any(not np.array_equal(on_host(data[number]), values) for number, values in self._shaping):
            return "the values of a sequence's lengths, mask or reset changed"
        return "it writes to a tensor that it now also gets in another way"


class Effects:
    """How a call's outputs become its result, and the new values of the attributes that it set."""

    def __init__(self, result: Any, watcher: CallWatcher) -> None:
        def is_new(value: Any) -> bool:
            return isinstance(value, Tensor) and not watcher.is_older(value)

        self.tensors: list[Tensor] = []  # the outputs, until the recording is finished
        self._result = trees.template(result, lambda value: isinstance(value, Tensor), self.tensors)
        refs = [ref for ref in watcher.writes.values() if ref.owner() is not None]
        self._writes = [(ref, trees.template(ref.get(), is_new, self.tensors, whole=True)) for ref in refs]
        self.sets_attributes = bool(self._writes)

    def apply(self, outputs: Sequence[Array]) -> Any:
        tensors = []
        for array in outputs:
            tensors.append(tensor := _new(Tensor))
            tensor._become(array)
        for ref, rebuild in self._writes:
            ref.put(rebuild(tensors))
        return self._result(tensors)


class Recording:
    """Replays a call on new data, with its effects on tensors and modules."""

    def __init__(
        self, conditions: Conditions, effects: Effects, outputs: Sequence[Array], watcher: CallWatcher
    ) -> None:
        recorder = watcher.recorder
        assert recorder.device is not None
        self._conditions, self._effects, self._device = conditions, effects, recorder.device
        self._checks, self._feeds = recorder.checks, recorder.feeds
        self._inputs = [copied.input.array for copied in watcher.inputs]
        self._tensors = watcher.tensors()
        self._overwritten = watcher.overwritten()
        self._written = watcher.written_outside()
        self._has_effects = bool(self._written or self._overwritten or effects.sets_attributes)

        # Weights that every call writes must be packed in every call, so those commands join the recording.
        stale = [packing for packing in recorder.packings if any(s in recorder.written for s in packing.sources)]
        self._packings = [packing for packing in recorder.packings if packing not in stale]
        commands = [command for packing in stale for command in packing.commands] + recorder.commands
        inputs = [copied.input for copied in watcher.inputs]
        inputs += [Input(array, from_host=True) for array, _ in self._feeds if array is not None]
        lasting = {id(array.storage.data) for array in (*outputs, *(array for array, _ in inputs))}
        made = recorder.temporaries.items()
        temporaries = {key: size * dtype.itemsize for key, (_, size, dtype) in made if key not in lasting}
        reusing, saved = reuse_buffers(commands, temporaries)
        self.size_bytes = recorder.size_bytes - saved
        self._replay = self._device.replay(reusing, inputs, outputs)

    def _check_ids(self, data: Sequence[Any]) -> bool:
        for array, value in zip(self._inputs, data, strict=True):
            if array.dtype.kind != "f":
                mirror.pass_on(value if isinstance(value, np.ndarray) else value._array, array)
        return all([check() for check in self._checks])  # noqa: C419 (each may raise)

    def __call__(self, data: list[Any]) -> Any:
        """Ctrl-C leaves a replay either done or not begun."""
        return uninterrupted(self._run, data) if self._has_effects else self._run(data)

    def _run(self, data: list[Any]) -> Any:
        ids_are_checked = not self._checks or self._check_ids(data)
        sources = data.copy()
        for number in self._tensors:
            sources[number] = data[number]._array
        for array, feed in self._feeds:
            values = feed()
            if array is not None:
                sources.append(values)
        for packing in self._packings:
            packing.refresh()
        for storage in self._written:
            storage.touch()

        outputs = self._replay(sources)

        if not ids_are_checked:
            self._device.faults.expect()
        for number in self._overwritten:
            data[number].copy_(Tensor._wrap(self._inputs[number]))
        effects = self._effects
        if effects.sets_attributes:
            return self._conditions.apply_unexamined(effects.apply, outputs)
        return effects.apply(outputs)

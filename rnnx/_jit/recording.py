"""One recorded call: when it holds, and how it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor, mirror
from rnnx._core.context import changes
from rnnx._core.convert import on_host
from rnnx._jit import trees
from rnnx._jit.watcher import Watcher
from rnnx._observe.locations import is_same
from rnnx.backends.array import Array
from rnnx.backends.runtime.interrupts import uninterrupted
from rnnx.backends.runtime.recording import Input
from rnnx.backends.runtime.reuse import sharing_memory

_new = object.__new__


class Sharing:
    """A replay works on copies of its data. That is wrong if memory which it writes is also reached in another way."""

    def __init__(self, watcher: Watcher) -> None:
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
    """What a call depended on, beside the values of its data."""

    def __init__(self, description: list[Any], watcher: Watcher) -> None:
        self.description, self._grad_enabled = description, watcher.grad_enabled
        self._constants = [(place, value) for place, value in watcher.constants.values() if place.owner() is not None]
        self._conditions = watcher.conditions
        self._examined: object = None  # the last change that had been noted when `_held` was found
        self._held = False

        self._guards = watcher.recorder.guards
        self.python = watcher.python.guards or None
        sharing = Sharing(watcher)
        self._sharing = sharing if sharing.is_possible and watcher.recorder.refusal is None else None
        self._structural = list(watcher.structural.items())
        self._carried = [place for place, _ in watcher.carried.values()]
        self._carried_description: list[Any] = []
        trees.describe(
            [value for _, value in watcher.carried.values()], watcher.grad_enabled, self._carried_description, []
        )

    def _examine(self) -> None:
        latest = changes.last
        held = all(place.owner() is None or is_same(place.get(), value) for place, value in self._constants)
        self._held, self._examined = held and all(condition() for condition in self._conditions), latest

    def despite(self, effect: Callable[[Sequence[Array]], Any], outputs: Sequence[Array]) -> Any:
        """Runs an effect that sets only carried places, and so is no reason to examine the constants again."""
        was_current = self._examined is changes.last
        result = effect(outputs)
        if was_current:
            self._examined = changes.last
        return result

    def complete(self, data: list[Any]) -> list[Any] | None:
        """The arguments' data and then the carried, if a call that has this description meets the conditions."""
        if self._examined is not changes.last:
            self._examine()
        if not self._held or (self.python is not None and self.python.first_change() is not None):
            return None
        for guard in self._guards:
            if not guard():
                return None
        if self._carried:
            description: list[Any] = []
            data = data.copy()
            trees.describe([place.get() for place in self._carried], self._grad_enabled, description, data)
            if description != self._carried_description:
                return None
        for number, values in self._structural:
            if not np.array_equal(on_host(data[number]), values):
                return None
        return None if self._sharing is not None and self._sharing.occurs_in(data) else data


class Effects:
    """How a call's outputs become its result, and the new values of the places that it set."""

    def __init__(self, result: Any, watcher: Watcher) -> None:
        def is_new(value: Any) -> bool:
            return isinstance(value, Tensor) and not watcher.is_older(value)

        self.tensors: list[Tensor] = []  # the outputs, until the recording is finished
        self._result = trees.template(result, lambda value: isinstance(value, Tensor), self.tensors)
        places = [place for place in watcher.writes.values() if place.owner() is not None]
        self._writes = [(place, trees.template(place.get(), is_new, self.tensors, whole=True)) for place in places]
        self.sets_places = bool(self._writes)

    def apply(self, outputs: Sequence[Array]) -> Any:
        tensors = []
        for array in outputs:
            tensors.append(tensor := _new(Tensor))
            tensor._become(array)
        for place, rebuild in self._writes:
            place.put(rebuild(tensors))
        return self._result(tensors)


class Recording:
    def __init__(self, conditions: Conditions, effects: Effects, outputs: Sequence[Array], watcher: Watcher) -> None:
        recorder = watcher.recorder
        assert recorder.device is not None
        self._conditions, self._effects, self._device = conditions, effects, recorder.device
        self._checks, self._feeds = recorder.checks, recorder.feeds
        self._inputs = [given.input.array for given in watcher.given]
        self._tensors = watcher.tensors()
        self._overwritten = watcher.overwritten()
        self._written = watcher.written_outside()
        self._has_effects = bool(self._written or self._overwritten or effects.sets_places)

        # What is prepared from weights that every call writes is needed in every call.
        always = [found for found in recorder.preparations if any(s in recorder.written for s in found.sources)]
        self._preparations = [found for found in recorder.preparations if found not in always]
        commands = [*(command for found in always for command in found.commands), *recorder.commands]
        inputs = [given.input for given in watcher.given]
        inputs += [Input(array, from_host=True) for array, _ in self._feeds if array is not None]
        lasting = {id(array.storage.data) for array in (*outputs, *(array for array, _ in inputs))}
        made = recorder.temporaries.items()
        temporaries = {key: size * dtype.itemsize for key, (_, size, dtype) in made if key not in lasting}
        shared, saved = sharing_memory(commands, temporaries)
        self.size_bytes = recorder.size_bytes - saved
        self._replay = self._device.replay(shared, inputs, outputs)

    def _check_ids(self, data: Sequence[Any]) -> bool:
        for array, value in zip(self._inputs, data, strict=True):
            if array.dtype.kind != "f":
                mirror.pass_on(value if isinstance(value, np.ndarray) else value._array, array)
        return all([check() for check in self._checks])  # noqa: C419 (each may raise)

    def __call__(self, data: list[Any]) -> Any:
        """Ctrl-C leaves a replay either done or not begun."""
        return uninterrupted(self._run, data) if self._has_effects else self._run(data)

    def _run(self, data: list[Any]) -> Any:
        settled = not self._checks or self._check_ids(data)
        sources = data.copy()
        for number in self._tensors:
            sources[number] = data[number]._array
        for array, feed in self._feeds:
            values = feed()
            if array is not None:
                sources.append(values)
        for preparation in self._preparations:
            preparation.refresh()
        for storage in self._written:
            storage.touch()

        outputs = self._replay(sources)

        if not settled:
            self._device.faults.expect()
        for number in self._overwritten:
            data[number].copy_(Tensor._wrap(self._inputs[number]))
        effects = self._effects
        return self._conditions.despite(effects.apply, outputs) if effects.sets_places else effects.apply(outputs)

"""All that a recorded call depended on, apart from its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rnnx._core.context import changes
from rnnx._jit.cache_log import AS_AN_ARRAY, Change
from rnnx._jit.calls import Call
from rnnx._jit.watcher import CallWatcher
from rnnx._observe.locations import is_same


class Aliasing:
    """A recording works on copies of its data. That is wrong if it also reaches what it writes in another way."""

    def __init__(self, watcher: CallWatcher) -> None:
        self._tensors = watcher.inputs.tensors()
        self._overwritten, self._used = watcher.inputs.overwritten(), watcher.used
        self._written = watcher.written_outside()
        self.is_possible = bool(self._tensors and (self._overwritten or self._written))

    def occurs_in(self, data: Sequence[Any]) -> bool:
        storages = [data[number]._array.storage for number in self._tensors]
        overwritten = [data[number]._array.storage for number in self._overwritten]
        if any(storage in self._used or storages.count(storage) > 1 for storage in overwritten):
            return True
        return not self._written.isdisjoint(storages)


class Conditions:
    def __init__(self, watcher: CallWatcher) -> None:
        self._rules = watcher.call.rules
        self._constants = [(ref, value) for ref, value in watcher.constants.values() if ref.owner() is not None]
        self._conditions = watcher.conditions
        self._examined: object = None  # the last change that had been noted when `_held` was found
        self._held = False

        self._guards = watcher.recorder.guards
        self.python_guards = watcher.observer.guards or None
        aliasing = Aliasing(watcher)
        self._aliasing = aliasing if aliasing.is_possible and watcher.recorder.refusal is None else None
        self._carried = [ref for ref, _ in watcher.carried.values()]
        self._forms = [self._taken_apart(value)[0] for _, value in watcher.carried.values()]
        whole = self._taken_apart(*(value for _, value in watcher.carried.values()))
        self._form = whole[0]

    def _taken_apart(self, *values: Any) -> tuple[object, list[Any]]:
        parts = Call(values, self._rules)
        return (parts.description, parts.sizes), parts.data

    def _examine(self) -> None:
        latest = changes.last
        held = all(ref.owner() is None or is_same(ref.get(), value) for ref, value in self._constants)
        self._held, self._examined = held and all(condition() for condition in self._conditions), latest

    def apply_unexamined(self, effect: Callable[[Any], None], argument: Any) -> None:
        """Runs an effect that sets only carried attributes, and so is no reason to examine the constants again."""
        was_current = self._examined is changes.last
        effect(argument)
        if was_current:
            self._examined = changes.last

    def admit(self, data: list[Any]) -> list[Any] | None:
        """A call's data and then the carried attributes', or None if a condition fails."""
        if self._examined is not changes.last:
            self._examine()
        if not self._held or (self.python_guards is not None and self.python_guards.first_change() is not None):
            return None
        for guard in self._guards:
            if not guard():
                return None
        if self._carried:
            form, carried = self._taken_apart(*[ref.get() for ref in self._carried])
            if form != self._form:
                return None
            data = data + carried
        return None if self._aliasing is not None and self._aliasing.occurs_in(data) else data

    def first_unmet(self) -> Change:
        """Why `admit` refused."""
        for ref, value in self._constants:
            if ref.owner() is not None and not is_same(ref.get(), value):
                return Change(ref.describe())
        if not all(condition() for condition in self._conditions):
            return Change("a module's set of parameters and submodules")
        if self.python_guards is not None and (name := self.python_guards.first_change()):
            return Change(f"{name}, which it reads,", cure=AS_AN_ARRAY)
        for guard in self._guards:
            if not guard():
                maker = getattr(guard, "__qualname__", "rnnx").partition(".<locals>")[0]
                return Change(f"something that {maker} relies on")
        for ref, form in zip(self._carried, self._forms, strict=True):
            if self._taken_apart(ref.get())[0] != form:
                return Change(ref.describe(), "holds another kind or shape of value")
        return Change("a tensor that it writes to", "now also reaches it in another way")

"""Lets a call run for real, and then takes back what this thread was seen to write."""

from __future__ import annotations

import collections
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from rnnx._core import compute
from rnnx._core.context import context, setting
from rnnx._observe.guards import CONTAINERS, items_of
from rnnx._observe.locations import Location, is_same, same_items
from rnnx._observe.observer import Observer
from rnnx._observe.tracer import observed
from rnnx.backends.array import Array, Storage, next_serial
from rnnx.backends.ir.expr import COPY
from rnnx.backends.runtime.recording import unrecorded

Undo = Callable[[], object]


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _remove_last(items: Any, item: Any) -> None:
    for index in reversed(range(len(items))):
        if items[index] is item:
            del items[index]
            return


def _accessors(target: Any) -> tuple[Callable[[], Any], Callable[[Any], object], Callable[[Any, Any], bool]] | None:
    """How all that an object holds is copied, put back and compared."""
    if isinstance(target, CONTAINERS):
        return functools.partial(items_of, target), functools.partial(_refill, target), same_items
    if isinstance(target, np.ndarray):
        return target.copy, functools.partial(np.copyto, target), lambda a, b: a.tobytes() == b.tobytes()
    if isinstance(target, random.Random):
        return target.getstate, target.setstate, is_same
    if isinstance(target, np.random.RandomState):
        return functools.partial(target.get_state, legacy=False), target.set_state, lambda a, b: repr(a) == repr(b)
    if isinstance(target, (np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(target, "bit_generator", target)
        return lambda: bits.state, functools.partial(setattr, bits, "state"), lambda a, b: repr(a) == repr(b)
    return None


class Rehearsal(Observer):
    """A write is taken back only if what it left is still there. Output, and items taken from an iterator, stay."""

    def __init__(self) -> None:
        super().__init__()
        self._undos: list[Undo] = []
        self._first_serial = next_serial()
        self._tensor_writes: dict[Storage, int] = {}  # what each one's count is, if nobody else has written to it

    def run(self, function: Callable[[], object]) -> None:
        try:
            self.follow(function)
        finally:
            self.undo()

    def follow(self, function: Callable[[], Any]) -> Any:
        """Calls it, and notes how to undo its writes. A rehearsal around this one is told of them too."""
        outer = context.before_write

        def before_write(array: Array) -> None:
            self._note_tensor(array)
            if outer is not None:
                outer(array)

        try:
            with setting(context, "before_write", before_write):
                return observed(self, function)
        finally:
            self.settle()

    def undo(self) -> None:
        for undo in reversed(self._undos):
            undo()

    def had_effects(self) -> bool:
        return bool(self._undos or self.effect)

    def guard(self, location: Location, value: Any) -> None: ...
    def read_contents(self, holder: Any, as_data: bool = False) -> None: ...

    def write(self, location: Location, value: Any, deed: str) -> None:
        before = location.get()
        if not is_same(before, value):
            self._undos.append(lambda: is_same(location.get(), value) and location.put(before))

    def mutate(self, target: Any, deed: str, appended: tuple[Any, ...] = ()) -> None:
        if appended and (isinstance(target, list) or (isinstance(target, collections.deque) and target.maxlen is None)):
            self._undos.append(functools.partial(_remove_last, target, *appended))
        elif (accessors := _accessors(target)) is not None:
            self._compare_after_instruction(*accessors)

    def _compare_after_instruction(
        self, get: Callable[[], Any], put: Callable[[Any], object], are_equal: Callable[[Any, Any], bool]
    ) -> None:
        """For an object that compiled code is about to get, and may change."""
        before = get()

        def compare() -> None:
            after = get()
            if not are_equal(before, after):
                self._undos.append(lambda: are_equal(get(), after) and put(before))

        self.after_instruction.append(compare)

    def _note_tensor(self, array: Array) -> None:
        storage = array.storage
        if storage.serial >= self._first_serial:
            return
        with unrecorded():
            before = array.device.copy(array)
        self._tensor_writes[storage] = self._tensor_writes.get(storage, storage.version.writes) + 1

        def undo() -> None:
            if storage.version.writes == self._tensor_writes[storage]:
                compute.update(COPY, [before], [array])
                self._tensor_writes[storage] += 1

        self._undos.append(undo)

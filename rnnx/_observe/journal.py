"""The writes that one thread's code was seen to make. Nothing else is ever taken back."""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import Any, NamedTuple

from rnnx._observe.locations import Location, is_same
from rnnx.backends.runtime.recording import Refusal


class Write(NamedTuple):
    location: Location
    before: Any
    after: Any
    refusal: Refusal  # what was done, and where


class Journal:
    def __init__(self) -> None:
        self._writes: dict[Hashable, Write] = {}

    def add(self, location: Location, value: Any, refusal: Refusal) -> None:
        """Called just before the write."""
        earlier, now = self._writes.get(location.identity), location.get()
        is_ours = earlier is not None and is_same(earlier.after, now)  # or else another thread has written since
        before = earlier.before if earlier is not None and is_ours else now
        self._writes[location.identity] = Write(location, before, value, refusal)

    def changes(self) -> list[Write]:
        """Without those that left a value as it was, or put it back."""
        return [write for write in self._writes.values() if not is_same(write.before, write.after)]

    def undo(self, only: Container[Hashable] | None = None) -> None:
        """By default all. A location that someone else has written since keeps their value."""
        for location, before, after, _ in reversed(self.changes()):
            if only is None or location.identity in only:
                del self._writes[location.identity]
                if is_same(location.get(), after):
                    location.put(before)

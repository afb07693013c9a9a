"""Guards: checks that what some code read is still what it was."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from rnnx._observe.locations import Location, is_same, same_items
from rnnx.backends.thresholds import compiler as thresholds

CONTAINERS = (list, dict, set, collections.deque)
BUFFERS = (np.ndarray, bytearray, memoryview)


def items_of(container: Any) -> list[Any]:
    """A dict's keys and then its values. Another thread cannot change the container in the middle of a copy."""
    if isinstance(container, dict):
        ordered: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        return [*ordered.keys(container), *dict.values(container)]
    base: Any = next(kind for kind in CONTAINERS if isinstance(container, kind))
    return list(base.__iter__(container))


def _bytes_of(buffer: Any) -> tuple[Any, ...]:
    array = np.asarray(buffer)
    return array.shape, array.dtype, array.tobytes()


class Guards:
    """Each is a function, the value that it must give, how that is compared, and the name of what it looks at."""

    def __init__(self) -> None:
        self._guards: dict[Hashable, tuple[Callable[[], Any], Any, Callable[[Any, Any], bool], str]] = {}
        self._items = self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._guards)

    def add(self, location: Location, expected: Any, matches: Callable[[Any, Any], bool] = is_same) -> None:
        """Only the first read of a location counts, since a later one may see the code's own write."""
        self._guards.setdefault(location.identity, (location.get, expected, matches, location.name))

    def add_contents(self, holder: Any, name: str) -> bool:
        """Of a container or an array. False if there is too much to compare at every call."""
        identity = id(holder), Guards
        if identity in self._guards:
            return True
        is_container = isinstance(holder, CONTAINERS)
        items = self._items + (len(holder) if is_container else 0)
        size_bytes = self._bytes + (0 if is_container else np.asarray(holder).nbytes)
        if items > thresholds.MAX_GUARDED_ITEMS or size_bytes > thresholds.MAX_GUARDED_BYTES:
            return False
        self._items, self._bytes = items, size_bytes
        get = functools.partial(items_of if is_container else _bytes_of, holder)
        self._guards[identity] = get, get(), same_items, name
        return True

    def identities(self) -> list[Hashable]:
        return list(self._guards)

    def remove(self, identities: Iterable[Hashable]) -> None:
        for identity in identities:
            self._guards.pop(identity, None)

    def first_change(self) -> str | None:
        """The name of something that is no longer what it was."""
        for get, expected, matches, name in self._guards.values():
            value = get()
            if value is not expected and not matches(value, expected):
                return name
        return None

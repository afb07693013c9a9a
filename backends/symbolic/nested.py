"""Values that are nested in tuples, named tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Kind = type[Any] | tuple[type[Any], ...]

_ATOMS = frozenset({int, float, bool, str, type(None)})  # which most tuples, such as shapes, are made of


def found_in(value: Any, kind: Kind) -> list[Any]:
    """The instances of `kind`, in order."""
    found, waiting = [], [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            if not _ATOMS.issuperset(map(type, value)):
                waiting += reversed(value)
        elif isinstance(value, dict):
            waiting += reversed(value.values())
    return found


def replaced(value: Any, kind: Kind, replace: Callable[[Any], Any]) -> Any:
    """A copy in which each instance of `kind` is replaced. A tuple that holds none stays the same object."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    if not isinstance(value, (tuple, list)):
        return value
    items, is_changed = list(value), False
    for index, item in enumerate(value):
        if type(item) not in _ATOMS and not (type(item) is tuple and _ATOMS.issuperset(map(type, item))):
            items[index] = replaced(item, kind, replace)
            is_changed |= items[index] is not item
    if isinstance(value, list):
        return items
    return getattr(type(value), "_make", tuple)(items) if is_changed else value

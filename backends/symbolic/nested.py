"""Values that are nested in tuples, named tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def found_in(value: Any, kind: type[Any] | tuple[type[Any], ...]) -> Iterator[Any]:
    """The instances of `kind`, in order."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from found_in(item, kind)


def replaced(value: Any, kind: type[Any] | tuple[type[Any], ...], replace: Callable[[Any], Any]) -> Any:
    """A copy in which each instance of `kind` is replaced. A tuple that holds none stays the same object."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, kind, replace) for item in value]
    if isinstance(value, tuple):
        items = [replaced(item, kind, replace) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", tuple)(items)
    return value

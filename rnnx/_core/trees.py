"""Values in nested tuples, lists, dicts, named tuples and dataclasses. None holds nothing."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Keys = tuple[Any, ...]


class MismatchError(ValueError):
    """`path` leads to the part, `found`, that lacks the `expected` structure."""

    def __init__(self, expected: Structure, found: Any) -> None:
        super().__init__()
        self.path, self.expected, self.found = "", expected, found


@functools.lru_cache(maxsize=256)
def _field_names(kind: Any) -> Keys | None:
    return tuple(field.name for field in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else None


def _opened(value: Any) -> tuple[Keys, Iterable[Any]] | None:
    """A container's keys and parts."""
    if isinstance(value, (tuple, list)):
        return tuple(range(len(value))), value
    if isinstance(value, dict):
        return tuple(value), value.values()
    if value is None:
        return (), ()
    kind: Any = type(value)
    names = _field_names(kind)
    return None if names is None else (names, [getattr(value, name) for name in names])


class Structure(NamedTuple):
    """A tree without its leaves."""

    kind: Any = None  # a container's type, or None for a leaf
    keys: Keys = ()
    parts: tuple[Structure, ...] = ()

    def _path_to(self, key: Any) -> str:
        if issubclass(self.kind, tuple) and hasattr(self.kind, "_fields"):
            return f".{self.kind._fields[key]}"
        return f"[{key!r}]" if issubclass(self.kind, (tuple, list, dict)) else f".{key}"

    def names(self, root: str) -> list[str]:
        """Each leaf's, as Python would reach it: `root[0]['h']`."""
        if self.kind is None:
            return [root]
        pairs = zip(self.keys, self.parts, strict=True)
        return [name for key, part in pairs for name in part.names(root + self._path_to(key))]

    def in_words(self) -> str:
        if self.kind is None or self.kind is type(None):
            return "a tensor" if self.kind is None else "None"
        if issubclass(self.kind, dict):
            return f"a {self.kind.__name__} with the keys {list(self.keys)}"
        return f"a {self.kind.__name__}" + (f" of {len(self.keys)}" if self.kind in (tuple, list) else "")

    def leaves_of(self, tree: Any) -> list[Any]:
        """In this structure's order, whichever a dict's keys have. Raises MismatchError if the tree has another."""
        if self.kind is None:
            return [tree]
        opened = _opened(tree) if type(tree) is self.kind else None
        if opened is None or (opened[0] != self.keys and set(opened[0]) != set(self.keys)):
            raise MismatchError(self, tree)
        values = opened[1] if opened[0] == self.keys else map(tree.__getitem__, self.keys)
        leaves: list[Any] = []
        for key, part, value in zip(self.keys, self.parts, values, strict=True):
            try:
                leaves += part.leaves_of(value)
            except MismatchError as error:
                error.path = self._path_to(key) + error.path
                raise
        return leaves

    def filled(self, leaves: Iterable[Any]) -> Any:
        """The tree with these leaves."""
        return self._filled(iter(leaves))

    def filler(self) -> Callable[[Sequence[Any]], Any]:
        """`filled`, for a loop. It takes a tenth of the time for the commonest structures."""
        if self.kind is None:
            return operator.itemgetter(0)
        return self.kind if self._is_flat() else self.filled

    def opener(self) -> Callable[[Any], Sequence[Any]]:
        """`leaves_of`, for a loop."""
        if self.kind is None:
            return lambda tree: (tree,)
        if not self._is_flat():
            return self.leaves_of
        kind, count = self.kind, len(self.keys)
        return lambda tree: tree if type(tree) is kind and len(tree) == count else self.leaves_of(tree)

    def _is_flat(self) -> bool:
        return self.kind in (tuple, list) and all(part.kind is None for part in self.parts)

    def _filled(self, leaves: Iterator[Any]) -> Any:
        kind = self.kind
        if kind is None or kind is type(None):
            return next(leaves) if kind is None else None
        parts = [part._filled(leaves) for part in self.parts]
        if issubclass(kind, (tuple, list)):
            return kind._make(parts) if hasattr(kind, "_make") else kind(parts)
        named = dict(zip(self.keys, parts, strict=True))
        if issubclass(kind, dict):
            return kind(None, named) if kind is collections.defaultdict else kind(named)
        made = object.__new__(kind)  # without __post_init__, which has had its say on these values
        for name, part in named.items():
            object.__setattr__(made, name, part)
        return made


LEAF = Structure()


def flatten(tree: Any) -> tuple[Structure, list[Any]]:
    leaves: list[Any] = []
    return _structure(tree, leaves), leaves


def _structure(tree: Any, leaves: list[Any]) -> Structure:
    opened = _opened(tree)
    if opened is None:
        leaves.append(tree)
        return LEAF
    keys, values = opened
    return Structure(type(tree), keys, tuple([_structure(value, leaves) for value in values]))

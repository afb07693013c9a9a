"""Guards for a function that is made anew for each call, as a closure is.

A guard looks at one object, so it says nothing of the next call's closure, and would keep this call's tensors alive. A
pattern takes the place of the guards on the function, its variables, and the small containers and plain objects in
those. It is matched against whichever function a later call brings.
"""

from __future__ import annotations

import enum
import functools
import operator
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from rnnx._observe.guards import Guards
from rnnx._observe.libraries import is_tensor
from rnnx._observe.locations import ABSENT, Reporting, is_same, own_attributes, owner_id
from rnnx.backends.thresholds import compiler as thresholds

Pattern = Callable[[Any], bool]
Opener = Callable[[Any], tuple[Any, Sequence[Any]]]  # gives what must be equal, and the parts that have patterns


def tensor_form(value: Any) -> tuple[Any, ...] | None:
    return (type(value), value.shape, value.dtype, value.requires_grad) if is_tensor(value) else None


def is_module(value: Any) -> bool:
    """Ours or PyTorch's."""
    return isinstance(value, Reporting) or hasattr(type(value), "register_forward_pre_hook")


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _function(function: Any) -> tuple[Any, Sequence[Any]]:
    keywords = function.__kwdefaults__ or {}
    parts = [*map(cell_contents, function.__closure__ or ()), *(function.__defaults__ or ()), *keywords.values()]
    return (function.__code__, id(function.__globals__), len(parts), *keywords), parts


def _method(method: Any) -> tuple[Any, Sequence[Any]]:
    return None, (method.__func__, method.__self__)


def _partial(partial: Any) -> tuple[Any, Sequence[Any]]:
    return (len(partial.args), *partial.keywords), (partial.func, *partial.args, *partial.keywords.values())


def _sequence(items: Any) -> tuple[Any, Sequence[Any]]:
    return len(items), items


def _mapping(mapping: Any) -> tuple[Any, Sequence[Any]]:
    return list(mapping), list(mapping.values())


def _array(array: Any) -> tuple[Any, Sequence[Any]]:
    return (array.shape, array.dtype), ()


def _attributes(names: Sequence[str], owner: Any) -> tuple[Any, Sequence[Any]]:
    attributes = own_attributes(owner)
    return None, [attributes.get(name, ABSENT) for name in names]


def _type_alone(value: Any) -> tuple[Any, Sequence[Any]]:
    return None, ()


class Patterns:
    """Makes patterns, and takes the guards that they replace out of `guards`.

    What is written at a location in `written` is found again by its identity, so its owner must be the same object.
    """

    def __init__(self, guards: Guards, written: Collection[Hashable], compares_floats: bool) -> None:
        self._guards, self._compares_floats = guards, compares_floats
        self._pinned = set(map(owner_id, written))
        self._on: dict[Hashable, list[Any]] = {}  # the identities of the guards on each object
        for identity in guards.identities():
            self._on.setdefault(owner_id(identity), []).append(identity)
        self._open: set[int] = set()  # on the way to the current value, which may refer back to them

    def _opener(self, value: Any) -> tuple[Opener | None, Sequence[Any]]:
        """How to look into a value, and the objects whose guards that replaces."""
        kind = type(value)
        if kind is types.FunctionType and not vars(value):
            return _function, [value, value.__kwdefaults__, *(value.__closure__ or ())]
        if kind is types.MethodType or kind is functools.partial:
            return (_method, ()) if kind is types.MethodType else (_partial, [value.keywords])
        if isinstance(value, (tuple, list, dict)):
            if not isinstance(value, tuple) and id(value) not in self._on:  # nothing of it was read
                return _type_alone, [value]
            is_small = len(value) <= thresholds.MAX_PATTERN_ITEMS
            return (_mapping if isinstance(value, dict) else _sequence) if is_small else None, [value]
        if kind is np.ndarray:
            return None if (id(value), Guards) in self._on.get(id(value), ()) else _array, [value]
        has_identity = isinstance(value, (type, types.ModuleType, types.FunctionType, enum.Enum)) or is_module(value)
        if has_identity or not kind.__dictoffset__ or id(value) in self._on:
            return None, ()
        attributes = own_attributes(value)
        names = [identity[1] for identity in self._on.get(id(attributes), ())]
        are_names = all(isinstance(name, str) for name in names)
        return functools.partial(_attributes, names) if are_names else None, [attributes]

    def of(self, value: Any) -> Pattern:
        kind = type(value)
        if is_tensor(value):
            form = tensor_form(value)
            return lambda other: tensor_form(other) == form
        if isinstance(value, (float, np.floating)) and not self._compares_floats:
            return lambda other: type(other) is kind
        if id(value) in self._open:
            return lambda other: type(other) is kind
        if kind.__name__ == "device" and kind.__module__ == "torch":
            return functools.partial(operator.eq, value)
        opener, owners = self._opener(value)
        if opener is None or not self._pinned.isdisjoint(map(id, owners)):
            return functools.partial(is_same, value)

        for owner in owners:
            self._guards.remove(self._on.get(id(owner), ()))
        key, parts = opener(value)
        self._open.add(id(value))
        patterns = [self.of(part) for part in parts]
        self._open.remove(id(value))

        def matches(other: Any) -> bool:
            if type(other) is not kind:
                return False
            other_key, other_parts = opener(other)
            pairs = zip(patterns, other_parts, strict=True)
            return other_key == key and all(pattern(part) for pattern, part in pairs)

        return matches

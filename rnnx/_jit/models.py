"""Finds the modules that a function names, before it has run."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from rnnx._jit.attributes import Watched
from rnnx._observe import locations
from rnnx._observe.libraries import Origin, is_tensor, origin_of
from rnnx._observe.observer import ATOMS
from rnnx.backends.thresholds import host as thresholds


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (
        name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names_in(constant)
    )
    return (*code.co_names, *inner)


def _parts(value: Any, names: dict[str, None]) -> Sequence[Any]:
    """What code that uses these names may get from an object. A function adds its own names."""
    if isinstance(value, types.FunctionType):
        parts = [locations.variable(cell, "").get() for cell in value.__closure__ or ()]
        if origin_of(value.__globals__) is not Origin.USER:  # a wrapper, whose closure holds the user's function
            return parts
        names.update(dict.fromkeys(_names_in(value.__code__)))
        return [
            *parts,
            value.__defaults__,
            value.__kwdefaults__,
            *map(value.__globals__.get, _names_in(value.__code__)),
        ]
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, (list, tuple, dict)):
        if len(value) > thresholds.MODEL_SEARCH_MAX_ITEMS:
            return []
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, types.ModuleType) and origin_of(vars(value)) is not Origin.USER:
        return []
    methods = [locations.on_class(type(value), name) for name in names]
    return [*methods, *(found.get() for name in names if (found := locations.attribute(value, name)))]


def named_modules(root: Any) -> Iterator[Watched]:
    """A breadth-first search from `root`, so the nearest module comes first."""
    names = {"__call__": None}
    waiting, seen = collections.deque([root]), {id(root)}
    objects: list[Any] = []  # whose attributes are looked at again when more names are known
    while waiting and len(seen) < thresholds.MODEL_SEARCH_MAX_OBJECTS:
        value, known = waiting.popleft(), len(names)
        if isinstance(value, Watched):
            yield value
            continue
        parts = list(_parts(value, names))
        if len(names) > known:
            parts += [part for earlier in objects for part in _parts(earlier, names)]
        if not isinstance(value, (types.FunctionType, list, tuple, dict)):
            objects.append(value)
        for part in parts:
            if id(part) not in seen and not (isinstance(part, ATOMS) or is_tensor(part) or part is locations.ABSENT):
                seen.add(id(part))
                waiting.append(part)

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


def _held_by(value: Any) -> Sequence[Any]:
    """What code may get from an object without naming an attribute."""
    if isinstance(value, types.FunctionType):
        parts = [locations.variable(cell, "").get() for cell in value.__closure__ or ()]
        named = map(value.__globals__.get, _names_used_by(value))
        return [*parts, value.__defaults__, value.__kwdefaults__, *named]
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, (list, tuple, dict)) and len(value) <= thresholds.MODEL_SEARCH_MAX_ITEMS:
        return list(value.values() if isinstance(value, dict) else value)
    return []


def _names_used_by(value: Any) -> tuple[str, ...]:
    """None by a library's wrapper, whose closure holds the user's function."""
    is_users = isinstance(value, types.FunctionType) and origin_of(value.__globals__) is Origin.USER
    return _names_in(value.__code__) if is_users else ()


def _attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    """With the methods of the user's classes."""
    if isinstance(value, types.ModuleType) and origin_of(vars(value)) is not Origin.USER:
        return
    if type(value).__dictoffset__ and not isinstance(value, (type, types.FunctionType)):
        yield from locations.own_attributes(value).copy().items()
    for base in value.__mro__ if isinstance(value, type) else type(value).__mro__:
        if base.__module__ != "builtins":
            for name, member in vars(base).copy().items():
                slot = locations.attribute(value, name) if isinstance(member, types.MemberDescriptorType) else None
                yield name, member if slot is None else slot.get()


def named_modules(root: Any) -> Iterator[Watched]:
    """A breadth-first search from `root`, so the nearest module comes first.

    An attribute is followed only once some function on the way has used its name.
    """
    names = {"__call__"}
    unnamed: dict[str, list[Any]] = collections.defaultdict(list)
    waiting, seen = collections.deque([root]), {id(root)}
    while waiting and len(seen) < thresholds.MODEL_SEARCH_MAX_OBJECTS:
        value = waiting.popleft()
        if isinstance(value, Watched):
            yield value
            continue
        parts = list(_held_by(value))
        for name, attribute in _attributes_of(value):
            (parts if name in names else unnamed[name]).append(attribute)
        for name in _names_used_by(value):
            names.add(name)
            parts += unnamed.pop(name, ())
        for part in parts:
            if id(part) not in seen and not (isinstance(part, ATOMS) or is_tensor(part) or part is locations.ABSENT):
                seen.add(id(part))
                waiting.append(part)

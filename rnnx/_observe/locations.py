"""Where Python keeps a value: an item, an attribute, a slot or a closure's variable."""

from __future__ import annotations

import collections
import functools
import operator
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

ABSENT = object()

_EQUAL_BY_VALUE = (int, str, bytes, range, slice, frozenset, np.dtype, types.MethodType, types.BuiltinMethodType)


class Reporting:
    """The base of modules, which report their own attributes' reads and writes, whoever's code makes them."""

    __slots__ = ()


class Location(NamedTuple):
    """Neither function runs any of the user's code. ABSENT stands for no value, and putting it deletes."""

    identity: Hashable
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], object]


def owner_id(identity: Hashable) -> Hashable:
    """That of the object in which the location with this identity lies."""
    return identity[0] if isinstance(identity, tuple) else identity


def is_same(a: Any, b: Any) -> bool:
    """One object, or equal values of a kind that cannot change."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, (float, complex, np.generic)):
        return repr(a) == repr(b)  # which tells -0.0 from 0.0, and finds a NaN equal to itself
    return isinstance(a, _EQUAL_BY_VALUE) and bool(a == b)


def same_items(a: Any, b: Any) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))


def own_attributes(owner: Any) -> dict[str, Any]:
    """`vars`, without the class's `__getattribute__`."""
    found: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return found


def _put_entry(mapping: Any, key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    if value is ABSENT:
        base.pop(mapping, key, None)
    else:
        base.__setitem__(mapping, key, value)


def entry(mapping: dict[Any, Any], key: Any, name: str) -> Location:
    get = functools.partial(dict.get, mapping, key, ABSENT)
    return Location((id(mapping), key), name, get, functools.partial(_put_entry, mapping, key))


def element(items: list[Any], index: int, name: str) -> Location:
    def get() -> Any:
        try:
            return list.__getitem__(items, index)
        except IndexError:
            return ABSENT

    return Location((id(items), index), name, get, functools.partial(list.__setitem__, items, index))


def membership(members: set[Any], value: Any, name: str) -> Location:
    def put(is_member: bool) -> None:
        (set.add if is_member else set.discard)(members, value)

    return Location((id(members), value), name, functools.partial(set.__contains__, members, value), put)


def variable(cell: types.CellType, name: str) -> Location:
    return _through(vars(types.CellType)["cell_contents"], cell, name)


def _through(descriptor: Any, owner: Any, name: str) -> Location:
    def get() -> Any:
        try:
            return descriptor.__get__(owner)
        except (AttributeError, ValueError):  # an empty slot or cell
            return ABSENT

    def put(value: Any) -> None:
        descriptor.__delete__(owner) if value is ABSENT else descriptor.__set__(owner, value)

    return Location((id(owner), descriptor), name, get, put)


def class_attribute(kind: type, name: str) -> Location:
    """Of that very class, and none of its bases."""

    def put(value: Any) -> None:
        type.__delattr__(kind, name) if value is ABSENT else type.__setattr__(kind, name, value)

    return Location((id(kind), name), name, functools.partial(vars(kind).get, name, ABSENT), put)


def on_class(kind: type, name: str) -> Any:
    """What an instance finds on its class, before any descriptor is applied."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return ABSENT


def attribute(owner: Any, name: str) -> Location | None:
    """Where the object itself would keep an attribute, if it can."""
    if isinstance(owner, type):
        return class_attribute(owner, name)
    descriptor = on_class(type(owner), name)
    if isinstance(descriptor, (types.MemberDescriptorType, types.GetSetDescriptorType)):
        return _through(descriptor, owner, name)
    if isinstance(owner, (Reporting, types.ModuleType)):  # the dict alone, since a module holds its own guards
        return entry(own_attributes(owner), name, name)
    if not (type(owner).__dictoffset__ or isinstance(owner, threading.local)):
        return None

    # The dict is looked up anew, since it may be replaced, and a thread-local object has one for each thread.
    base: Any = threading.local if isinstance(owner, threading.local) else object
    namespace = functools.partial(base.__getattribute__, owner, "__dict__")
    return Location(
        (id(namespace()), name),
        name,
        lambda: dict.get(namespace(), name, ABSENT),
        lambda value: _put_entry(namespace(), name, value),
    )


def computed(identity: Hashable, name: str, get: Callable[[], Any]) -> Location:
    """A value that is only read, such as a length."""

    def put(value: Any) -> None:
        raise AssertionError(f"{name} is not kept anywhere")

    return Location(identity, name, get, put)

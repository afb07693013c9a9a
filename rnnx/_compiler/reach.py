"""Finds the Python objects that a cell's code can reach by name, and so may change while it runs."""

from __future__ import annotations

import collections
import dis
import functools
import sys
import traceback
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rnnx._core import Tensor
from rnnx._core.frames import is_ours

MOST_ITEMS = 256  # of a container that is looked into
_MOST_OBJECTS = 4096
_INERT: tuple[type, ...] = (type(None), bool, int, float, str, bytes, Tensor)
_LIBRARIES = {"rnnx", "numpy", *sys.stdlib_module_names}
_STATELESS = {"rnnx", "math"}
_CALLED_UNNAMED = {"forward", "__call__"}


class Reached(NamedTuple):
    value: Any
    name: str  # under which the code knows it, or what holds it


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=1024)
def _is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def add_library(name: str, tensor_type: type, attributes: Iterable[str]) -> None:
    """Another framework, whose code is not searched. Its modules keep their members under these attributes."""
    global _INERT
    _INERT += (tensor_type,)
    _LIBRARIES.add(name)
    _STATELESS.add(name)
    _CALLED_UNNAMED.update(attributes)
    _is_library.cache_clear()


def _is_inert(value: Any) -> bool:
    """Whether there is nothing in it to change, and nothing to reach through it. Every trace asks this many times."""
    if isinstance(value, _INERT):
        return True
    if type(value) is types.FunctionType:  # whose __module__ a decorator may have copied from another
        return value.__closure__ is None and _is_library(value.__globals__.get("__name__"))
    if isinstance(value, type):
        return _is_library(value.__module__)
    if type(value) is tuple:
        return len(value) > MOST_ITEMS or all(map(_is_inert, value))
    return type(value) is types.ModuleType and value.__name__.partition(".")[0] in _STATELESS


class Reach:
    """Attributes and globals are followed only under names that occur in the code met on the way. So whatever else the
    program holds, and other threads may be changing, is left alone.

    objects     all that was reached
    namespaces  (owner, its attributes or globals)
    names       those that occur in the code
    """

    def __init__(self, root: Any) -> None:
        self.objects: list[Reached] = []
        self.namespaces: list[tuple[Any, Mapping[str, Any]]] = []
        self.names = set(_CALLED_UNNAMED)
        self._code: list[types.CodeType] = []
        self._seen: set[int] = set()
        self._waiting = collections.deque([Reached(root, "")])
        while self._waiting and len(self.objects) < _MOST_OBJECTS:
            self._visit(self._waiting.popleft())

    def _add(self, value: Any, name: str) -> None:
        if id(value) not in self._seen and not _is_inert(value):
            self._seen.add(id(value))
            self._waiting.append(Reached(value, name))

    def _follow(self, namespace: Mapping[str, Any], names: frozenset[str] | set[str]) -> None:
        for name in namespace.keys() & names:
            self._add(namespace[name], name)

    def _open(self, owner: Any, namespace: Mapping[str, Any]) -> None:
        self.namespaces.append((owner, namespace))
        self._follow(namespace, self.names)

    def _function(self, function: types.FunctionType, name: str) -> None:
        code = function.__code__
        for cell, variable in zip(function.__closure__ or (), code.co_freevars, strict=True):
            self._add(cell, variable)
        if _is_library(function.__globals__.get("__name__")):  # a wrapper, whose closure holds the user's function
            return
        self._code.append(code)
        new = _names(code) - self.names
        self.names |= new
        for _, namespace in self.namespaces:
            self._follow(namespace, new)
        self._add(function.__defaults__, name)
        self._add(function.__kwdefaults__, name)
        if id(function.__globals__) not in self._seen:
            self._seen.add(id(function.__globals__))
            self._open(None, function.__globals__)

    def _visit(self, reached: Reached) -> None:
        self.objects.append(reached)
        value, name = reached
        if isinstance(value, types.FunctionType):
            self._function(value, name)
        elif isinstance(value, type):
            for base in value.__mro__:
                if not _is_library(base.__module__):
                    self._open(base, vars(base))
        else:
            for part in _parts(value):
                self._add(part, name)
            attributes = getattr(value, "__dict__", None)
            if type(attributes) is dict:
                self._add(type(value), name)
                self._open(value, attributes)
            if is_ours(getattr(type(value), "__setattr__", None)):  # a module, which may call members without a name
                for member, part in vars(value).items():
                    if callable(part):
                        self._add(part, member)

    def line_naming(self, name: str) -> list[traceback.FrameSummary]:
        """The first line of the code in which a name occurs, if there is one."""
        for code in self._code:
            starts = dict(dis.findlinestarts(code))
            for instruction in dis.get_instructions(code):
                if instruction.argval == name:
                    line = starts[max(offset for offset in starts if offset <= instruction.offset)]
                    return [traceback.FrameSummary(code.co_filename, line, code.co_name)]
        return []


def _parts(value: Any) -> Iterator[Any]:
    """What an object holds other than as attributes."""
    if isinstance(value, (list, tuple, collections.deque, dict)):
        if len(value) <= MOST_ITEMS:
            yield from list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, types.CellType):
        yield cell_contents(value)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, (staticmethod, classmethod)):
        yield value.__func__
    elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        owner = getattr(value, "__self__", None)
        yield None if isinstance(owner, types.ModuleType) else owner
        yield getattr(value, "__func__", None)


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None

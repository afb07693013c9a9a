"""Stops a trace at an effect on Python's objects, which it would have once instead of at every step.

Following a cell's bytecode takes far longer than tracing it. So a trace that had no effect leaves guards on what it
read. While they hold, the code takes the same path again, and is traced without being followed.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from rnnx._compiler.frontend.symbolic import Symbolic
from rnnx._observe import locations
from rnnx._observe.guards import CONTAINERS, Guards, items_of
from rnnx._observe.libraries import is_tensor
from rnnx._observe.locations import Location, Reporting, own_attributes
from rnnx._observe.observer import Observer
from rnnx.backends.runtime.recording import Refusal
from rnnx.backends.thresholds import compiler as thresholds

SYMBOLIC_TYPES: list[type] = [Symbolic]  # another framework's tracer adds its own


class Stopped(BaseException):
    """Raised in place of an effect. It is no `Exception`, so that the cell's own handlers let it pass."""


class EffectCache:
    """The guards of a module's traces that had no effect, by the form of the call."""

    def __init__(self) -> None:
        self._guards: dict[Hashable, Guards] = {}
        self.has_written = False  # at every step, the last time that it was followed

    def is_free_of_effects(self, form: Hashable) -> bool:
        guards = self._guards.get(form)
        if guards is None or guards.first_change() is None:
            return guards is not None
        self._guards = {}  # the others would fail too, and hold on to what was replaced
        return False

    def keep(self, form: Hashable, observer: StepObserver) -> None:
        """Its guards, if it saw no effect and could guard all that was read."""
        if observer.first_effect() or observer.unguarded:
            return
        kept = {} if len(self._guards) >= thresholds.MAX_GUARDED_INPUT_SHAPES else self._guards
        self._guards = {**kept, form: observer.finished_guards()}


class HasEffectCache:
    """The base of modules whose code is traced. In a slot the cache is no part of a copy or a pickle, and guards that
    lead back to the module do not keep it alive."""

    __slots__ = ("_effect_cache",)
    _framework: str | None = None  # whose operations its tracer checks


_SLOT = vars(HasEffectCache)["_effect_cache"]


def effect_cache(module: HasEffectCache) -> EffectCache:
    try:
        cache: EffectCache = _SLOT.__get__(module)
    except AttributeError:
        _SLOT.__set__(module, cache := EffectCache())
    return cache


def signature(code: Any) -> Hashable:
    """Tells apart the functions that run a module's step. They are made anew for each call."""
    if isinstance(code, functools.partial):
        return signature(code.func), signature(code.args), *code.keywords
    if isinstance(code, tuple):
        return tuple([signature(part) for part in code if callable(part) or isinstance(part, tuple)])
    if isinstance(code, types.MethodType):
        return id(code.__self__), code.__func__
    return code.__code__ if isinstance(code, types.FunctionType) else id(code)


def _holds_symbolic(value: Any, depth: int = 4) -> bool:
    if is_tensor(value):
        return isinstance(value, tuple(SYMBOLIC_TYPES))
    if isinstance(value, CONTAINERS):
        parts = items_of(value)
    elif isinstance(value, tuple):
        parts = list(value)
    else:
        parts = [] if callable(value) or not type(value).__dictoffset__ else items_of(own_attributes(value))
    return depth > 0 and any(_holds_symbolic(part, depth - 1) for part in parts)


def _form(value: Any) -> tuple[Any, ...] | None:
    return (type(value), value.shape, value.dtype, value.requires_grad) if is_tensor(value) else None


def _has_form(value: Any, form: tuple[Any, ...]) -> bool:
    return _form(value) == form


def _has_type(value: Any, kind: type) -> bool:
    return type(value) is kind


def _is_call_data(value: Any) -> bool:
    """A dict of inputs or of context, which each call makes anew."""
    return type(value) is dict and bool(value) and all(map(is_tensor, value.values()))


class StepObserver(Observer):
    """A store goes ahead, since it may only be making something at the first call, unless it is known to come again.

    Its guards need only decide which code runs, since the values themselves are traced at every call.
    """

    def __init__(self, module: HasEffectCache, allows_stores: bool) -> None:
        super().__init__()
        self.framework, self._allows_stores = module._framework, allows_stores
        self._floats: list[tuple[Location, Any]] = []
        self._inspects_floats = False
        self.find(module)

    def guard(self, location: Location, value: Any) -> None:
        if isinstance(value, (float, np.floating)):
            self._floats.append((location, value))
        elif not is_tensor(value):
            self.guards.add(location, value)
        elif not (isinstance(value, tuple(SYMBOLIC_TYPES)) or self._is_in_call_data(location)):
            self.guards.add(location, _form(value), _has_form)

    def _is_in_call_data(self, location: Location) -> bool:
        return isinstance(location.get, functools.partial) and any(map(_is_call_data, location.get.args[:1]))

    def inspect_number(self) -> None:
        self._inspects_floats = True

    def finished_guards(self) -> Guards:
        """An annealed number changes nothing, so long as no float could have decided a branch."""
        for location, value in self._floats:
            self.guards.add(location, *((value,) if self._inspects_floats else (type(value), _has_type)))
        return self.guards

    def reach(self, value: Any) -> None:
        """rnnx's own code calls a module's members unseen, and any of them may be replaced by the user's."""
        super().reach(value)
        if isinstance(value, Reporting):
            attributes = own_attributes(value)
            kinds = locations.computed((id(attributes), type), "members", lambda: [*map(type, attributes.values())])
            self.guards.add(kinds, kinds.get(), operator.eq)
            for name, member in attributes.copy().items():
                if callable(member):
                    self.read(locations.entry(attributes, name, name))
            for base in type(value).__mro__:
                if not base.__module__.startswith("rnnx.") and base is not object:
                    self.read(locations.class_attribute(base, "forward"))

    def read_contents(self, holder: Any, as_data: bool = False) -> None:
        if not (_is_call_data(holder) or (as_data and isinstance(holder, np.ndarray))):
            super().read_contents(holder)

    def is_new(self, value: Any) -> bool:
        is_input = _is_call_data(value) and all(map(_holds_symbolic, value.values()))
        if is_input:
            self.note_new(value)
        return super().is_new(value)

    def write(self, location: Location, value: Any, deed: str) -> None:
        if not locations.is_same(location.get(), value) and (not self._allows_stores or _holds_symbolic(value)):
            self.act(f"it {deed} {location.name}")
        super().write(location, value, deed)

    def act(self, reason: str) -> None:
        super().act(reason)
        raise Stopped

    def leaked(self) -> Refusal | None:
        """A store of something that was given a symbolic tensor afterwards."""
        return next((write.refusal for write in self.journal.changes() if _holds_symbolic(write.after)), None)

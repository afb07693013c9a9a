"""Stops a trace at an effect on Python's objects, which it would have once instead of at every step."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from rnnx._compiler.frontend.effect_cache import Findings, HasEffectCache
from rnnx._compiler.frontend.local_attributes import is_data
from rnnx._compiler.frontend.symbolic import Symbolic
from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._observe import locations
from rnnx._observe.guards import CONTAINERS, items_of
from rnnx._observe.journal import Write
from rnnx._observe.libraries import is_tensor
from rnnx._observe.locations import ABSENT, Location, Reporting, own_attributes, owner_id
from rnnx._observe.observer import Observer
from rnnx._observe.patterns import Patterns, tensor_form
from rnnx.backends.runtime.recording import Refusal

SYMBOLIC_TYPES: list[type] = [Symbolic]  # another framework's tracer adds its own


class Stopped(BaseException):
    """Raised in place of an effect. It is no `Exception`, so that the cell's own handlers let it pass."""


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


def _has_form(value: Any, form: tuple[Any, ...]) -> bool:
    return tensor_form(value) == form


def _has_type(value: Any, kind: type) -> bool:
    return type(value) is kind


def _is_present(value: Any, expected: bool) -> bool:
    return (value is not ABSENT) == expected


def _kinds(attributes: dict[str, Any]) -> list[type]:
    return [Tensor if kind is Symbolic else kind for kind in map(type, attributes.values())]


def _is_call_data(value: Any) -> bool:
    """A dict of inputs or of context, which each call makes anew."""
    return type(value) is dict and bool(value) and all(map(is_tensor, value.values()))


class StepObserver(Observer):
    """A store goes ahead, since it may only be making something at the first call, unless it is known to come again.

    Its guards need only decide which code runs, since the values themselves are traced at every call.

    locals   the locations that it has set to tensors or numbers before it read them, by their identities
    holders  the ids of the containers with such locations. They outlast the step, though they hold symbolic tensors
    """

    def __init__(self, module: HasEffectCache, allows_stores: bool, allows_locals: bool) -> None:
        super().__init__()
        self.framework, self._allows_stores, self._allows_locals = module._framework, allows_stores, allows_locals
        self.locals: dict[Hashable, Location] = {}
        self.holders: set[Hashable] = set()
        self._read: set[Hashable] = set()  # the identities of locations, and the ids of whole containers
        self._numbers: list[Hashable] = []  # the identities of the locations that it changes to a number
        self._floats: list[tuple[Location, Any]] = []
        self._inspects_floats = False
        self.find(module)

    def read(self, location: Location) -> Any:
        if not self.is_storing:
            self._read.add(location.identity)
        return super().read(location)

    def read_key(self, location: Location) -> None:
        super().read(location)

    def guard(self, location: Location, value: Any) -> None:
        if isinstance(value, (float, np.floating)):
            self._floats.append((location, value))
        elif not is_tensor(value):
            self.guards.add(location, value)
        elif not (isinstance(value, tuple(SYMBOLIC_TYPES)) or self._is_in_call_data(location)):
            self.guards.add(location, tensor_form(value), _has_form)

    def _is_in_call_data(self, location: Location) -> bool:
        return isinstance(location.get, functools.partial) and any(map(_is_call_data, location.get.args[:1]))

    def inspect_number(self) -> None:
        self._inspects_floats = True

    def findings(self, functions: Any, is_complete: bool) -> Findings | None:
        """What holds for later calls, unless something was read that cannot be guarded.

        An annealed number changes nothing, so long as no float could have decided a branch.
        """
        if self.unguarded:
            return None
        for location, value in self._floats:
            self.guards.add(location, *((value,) if self._inspects_floats else (type(value), _has_type)))
        self.guards.remove(self.locals)
        for location in self.locals.values() if is_complete else ():
            self.guards.add(location, location.get() is not ABSENT, _is_present)
        if not is_complete:  # so that a cell which counts its steps is not followed anew at each call
            self.guards.remove(self._numbers)
        has_effect = bool(self.effect or self.first_store() or (self.locals and not is_complete))
        pattern = Patterns(self.guards, () if has_effect else self.locals, self._inspects_floats).of(functions)
        return Findings(pattern, self.guards, has_effect, () if has_effect else self.local_locations(), {})

    def reach(self, value: Any) -> None:
        """rnnx's own code calls a module's members unseen, and any of them may be replaced by the user's."""
        super().reach(value)
        if isinstance(value, Reporting):
            attributes = own_attributes(value)
            kinds = locations.computed((id(attributes), type), "members", lambda: _kinds(attributes))
            self.guards.add(kinds, kinds.get(), operator.eq)
            for name, member in attributes.copy().items():
                if callable(member):
                    self.read(locations.entry(attributes, name, name))
            for base in type(value).__mro__:
                if not base.__module__.startswith("rnnx.") and base is not object:
                    self.read(locations.class_attribute(base, "forward"))

    def read_contents(self, holder: Any, as_data: bool = False) -> None:
        if not self.is_storing:
            self._read.add(id(holder))
        if isinstance(holder, dict) and id(holder) in self.holders:
            self._read_each_entry(holder)
        elif not (_is_call_data(holder) or (as_data and isinstance(holder, np.ndarray))):
            super().read_contents(holder)

    def _read_each_entry(self, holder: dict[Any, Any]) -> None:
        """A guard on the whole would fail at each call, since a local attribute is among its values."""
        name = self.name_of(holder)
        self.read(locations.computed((id(holder), iter), name, functools.partial(tuple, holder)))
        for key in holder:
            self.read(locations.entry(holder, key, name))

    def is_new(self, value: Any) -> bool:
        is_input = _is_call_data(value) and all(map(_holds_symbolic, value.values()))
        if is_input and id(value) not in self.holders:
            self.note_new(value)
        return super().is_new(value)

    def _is_local(self, location: Location, value: Any) -> bool:
        identity = location.identity
        is_unread = identity in self.locals or self._read.isdisjoint((identity, owner_id(identity)))
        return self._allows_locals and is_unread and is_data(value)

    def write(self, location: Location, value: Any, deed: str) -> None:
        if not locations.is_same(location.get(), value):
            if type(value) in (int, float):
                self._numbers.append(location.identity)
            if self._is_local(location, value):
                self.locals[location.identity] = location
                self.holders.add(owner_id(location.identity))
            elif not self._allows_stores or _holds_symbolic(value):
                self.act(f"it {deed} {location.name}")
        super().write(location, value, deed)

    def call_foreign_module(self, module: Any) -> None:
        if hasattr(module, "_initialize_hook"):
            self.guards.add(locations.entry(vars(module), "_initialize_hook", "hook"), True, _is_present)
            self.act(f"it calls a {type(module).__name__} that has yet to make its parameters")
        if context.grad_enabled and any(
            [self._has_any(module._backward_hooks), self._has_any(module._backward_pre_hooks)]
        ):
            self.act(f"it calls a {type(module).__name__} that has a backward hook, which must run")

    def _has_any(self, hooks: dict[int, Any]) -> bool:
        return bool(self.read(locations.computed((id(hooks), len), "hooks", hooks.__len__)))

    def act(self, reason: str) -> None:
        super().act(reason)
        raise Stopped

    def local_locations(self) -> list[Location]:
        return list(self.locals.values())

    def _stores(self) -> list[Write]:
        return [write for write in self.journal.changes() if write.location.identity not in self.locals]

    def first_store(self) -> Refusal | None:
        """That is not to a local attribute."""
        return next((write.refusal for write in self._stores()), None)

    def leaked(self) -> Refusal | None:
        """A store of something that was given a symbolic tensor afterwards."""
        return next((write.refusal for write in self._stores() if _holds_symbolic(write.after)), None)

    def other_local(self, earlier: StepObserver) -> Refusal | None:
        """A store to a local attribute that this step has and the `earlier` one had not, or the other way round."""
        added = [write for write in self.journal.changes() if write.location.identity not in earlier.locals]
        left = [write for write in earlier.journal.changes() if write.location.identity not in self.locals]
        return next((write.refusal for write in (*added, *(w for w in left if _holds_symbolic(w.after)))), None)

"""Symbols, and the scope in which one recording gives them values and collects its guards."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rnnx.backends.symbolic.nested import found_in, replaced

SIZES, HOSTS, DATA = "sizes", "hosts", "data"  # the names of a call's inputs: see runtime/binding.py

_next_number = itertools.count().__next__
_GUARD_FRAMES = 24  # that are kept, among which a message finds the user's line


class Family(dict[Hashable, "Symbol"]):
    """The symbols of one recording, by their expressions."""

    def __init__(self) -> None:
        self.numbers = itertools.count()


class Symbolic:
    """Outside the scopes of its `family`, it is a constant: the `example` that it was when it was made."""

    __slots__ = ("example", "family")
    example: Any
    family: Family

    @property
    def scope(self) -> Scope | None:
        """The scope in which it is a variable, if this thread is in one."""
        scope = current.scope
        return scope if scope is not None and scope.family is self.family else None

    @property
    def source(self) -> str:
        """Its expression in Python, over the names of its `symbols`."""
        raise NotImplementedError

    def symbols(self) -> Iterable[Symbol]:
        raise NotImplementedError

    def value_in(self, scope: Scope) -> Any:
        raise NotImplementedError


class Symbol(Symbolic):
    """`function(*operands)`, or without a function an input of each replay. `inputs` names those that it depends on."""

    __slots__ = ("function", "inputs", "lowest", "name", "operands")

    def __init__(self, family: Family, name: str, function: Callable[..., Any] | None, operands: tuple[Any, ...]):
        self.family, self.name, self.function, self.operands = family, name, function, operands
        self.lowest: int | None = None  # a bound, if it is a factor of sizes
        inputs = [symbol.inputs for symbol in symbols_in(operands)]
        self.inputs: frozenset[str] = frozenset().union(*inputs) if inputs else frozenset([name])

    @property
    def source(self) -> str:
        return self.name

    def symbols(self) -> Iterable[Symbol]:
        return (self,)

    def value_in(self, scope: Scope) -> Any:
        if self.name not in scope.values:
            assert self.function is not None
            scope.values[self.name] = self.function(*value_of(self.operands))
        return scope.values[self.name]


def symbols_in(value: Any) -> list[Symbol]:
    return [symbol for part in found_in(value, Symbolic) for symbol in part.symbols()]


def depends_on_data(value: Symbolic) -> bool:
    """Whether it is a variable that the sizes of a call's arguments do not decide."""
    return value.scope is not None and any(symbol.inputs != {SIZES} for symbol in value.symbols())


def _value(part: Symbolic) -> Any:
    scope = part.scope
    return part.example if scope is None else part.value_in(scope)


def value_of(value: Any) -> Any:
    """With this call's value for all that is symbolic in it. This leaves no guard."""
    return replaced(value, Symbolic, _value)


def with_constants(value: Any) -> Any:
    """With the example of each symbolic part that is not a variable here."""
    return replaced(value, Symbolic, lambda part: part.example if part.scope is None else part)


def _identity(value: Any) -> Any:
    if isinstance(value, Symbolic):
        return Symbolic, value.source
    if isinstance(value, tuple):
        return type(value), *map(_identity, value)
    return (type(value), value) if isinstance(value, (int, str)) else id(value)


class Guard(NamedTuple):
    symbol: Symbol
    outcome: bool
    frames: traceback.StackSummary


class Scope:
    """A backward pass is recorded in a scope of its own, with the `family` and the `values` of a forward call."""

    def __init__(self, family: Family | None = None, values: Mapping[str, Any] | None = None) -> None:
        self.family = Family() if family is None else family
        self.values = dict(values or {})  # by the symbols' names
        self.guards: dict[str, Guard] = {}
        self.pinned: set[str] = set()  # the names of arrays whose values are guarded
        self.tensors: list[weakref.ref[Any]] = []  # made in it. Those that outlive it must be given plain shapes
        self.number = _next_number()

    def input(self, name: str, value: Any) -> Symbol:
        symbol = Symbol(self.family, name, None, ())
        symbol.example = self.values[name] = value
        return symbol

    def symbol(self, function: Callable[..., Any], *operands: Any) -> Symbol:
        """Equal expressions are one symbol. One that has no symbolic operand is evaluated anew for each replay."""
        operands = with_constants(operands)
        key = id(function), _identity(operands)
        if key not in self.family:
            symbol = Symbol(self.family, f"v{next(self.family.numbers)}", function, operands)
            symbol.example = symbol.value_in(self)
            self.family[key] = symbol
        return self.family[key]

    def known(self, value: Any, function: Callable[..., Any], *operands: Any) -> Symbol:
        """`symbol`, for one whose value in this call is at hand."""
        symbol = Symbol(self.family, f"v{next(self.family.numbers)}", function, operands)
        symbol.example = self.values[symbol.name] = value
        return self.family.setdefault(symbol.name, symbol)

    def guard(self, test: Callable[..., Any], *operands: Any) -> bool:
        """Whether the test holds now. A replay is valid only where it has the same outcome."""
        symbol = self.symbol(test, *operands)
        outcome = bool(symbol.value_in(self))
        if symbol.name not in self.guards:
            calls = traceback.walk_stack(sys._getframe(1))
            frames = traceback.StackSummary.extract(calls, limit=_GUARD_FRAMES, lookup_lines=False)
            frames.reverse()
            self.guards[symbol.name] = Guard(symbol, outcome, frames)
        return outcome


@contextlib.contextmanager
def inside(scope: Scope | None) -> Iterator[None]:
    outer = current.scope
    try:
        open_scopes.append(None)
        current.scope = scope
        yield
    finally:
        current.scope = outer
        open_scopes.pop()


class _Current(threading.local):
    scope: Scope | None = None


current = _Current()
open_scopes: list[None] = []  # an entry for each thread that is in one, since this is quicker to test than `current`

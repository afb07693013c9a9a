"""Pointwise programs: the language of kernels' bodies and of the gradient rules in `functions.py`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Expr:
    """One number for each element. Equal expressions are one object, so a whole program hashes and compares at once."""

    __slots__ = ("__weakref__", "operands")
    operands: tuple[Expr, ...]

    def __add__(self, other: Term) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: Term) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Term) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Term) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Term) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: Term) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: Term) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: Term) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __lt__(self, other: Term) -> Expr:
        return call("lt", self, other)

    def __le__(self, other: Term) -> Expr:
        return call("le", self, other)

    def __gt__(self, other: Term) -> Expr:
        return call("lt", other, self)

    def __ge__(self, other: Term) -> Expr:
        return call("le", other, self)


class Const(Expr):
    __slots__ = ("value",)
    value: float


class Arg(Expr):
    """An argument of the program. If it has an operand, the argument is a table, and the operand an index into it."""

    __slots__ = ("number",)
    number: int


class Call(Expr):
    __slots__ = ("function",)
    function: str  # a key of FUNCTIONS


Term = Expr | float
Program = tuple[Expr, ...]  # an expression for each output

E = TypeVar("E", bound=Expr)


def _intern(kind: type[E], field: str, value: Hashable, operands: tuple[Expr, ...] = ()) -> E:
    key: Any = (kind, value, operands)
    expr: E | None = _interned.get(key)
    if expr is None:
        expr = kind()
        expr.operands = operands
        setattr(expr, field, value)
        _interned[key] = expr
    return expr


def lift(term: Term) -> Expr:
    return term if isinstance(term, Expr) else _intern(Const, "value", float(term))


def arg(number: int, index: Expr | None = None) -> Expr:
    return _intern(Arg, "number", number, () if index is None else (index,))


def call(function: str, *terms: Term) -> Expr:
    return _intern(Call, "function", function, tuple(map(lift, terms)))


def where(condition: Term, a: Term, b: Term) -> Expr:
    return call("where", condition, a, b)


class _HasOperands(Protocol):
    @property
    def operands(self) -> tuple[Any, ...]: ...


N = TypeVar("N", bound=_HasOperands)


def walk(roots: Iterable[N], stop: Callable[[N], bool] | None = None) -> list[N]:
    """Every node under `roots`, each after its operands. A node that `stop` accepts is listed but not entered."""
    order: dict[N, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if node in order:
            continue
        if entered or (stop is not None and stop(node)):
            order[node] = None
        else:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return list(order)


def program(function: Callable[..., Term | tuple[Term, ...]]) -> Program:
    """The program that `function` spells out, with its parameters as the arguments."""
    result = function(*map(arg, range(function.__code__.co_argcount)))
    return tuple(map(lift, result if isinstance(result, tuple) else (result,)))


@functools.lru_cache(maxsize=4096)
def nodes(outputs: Program) -> list[Expr]:
    """A program's expressions, in an order in which they can be computed."""
    return walk(outputs)


def arguments_read(outputs: Program) -> set[int]:
    return {expr.number for expr in nodes(outputs) if isinstance(expr, Arg)}


def renumbered(outputs: Program, numbers: Sequence[int]) -> Program:
    """The program that takes only the arguments with these `numbers`, in this order."""
    new: dict[Expr, Expr] = {}
    for expr in nodes(outputs):
        operands = [new[operand] for operand in expr.operands]
        if isinstance(expr, Arg):
            new[expr] = arg(numbers.index(expr.number), *operands)
        else:
            new[expr] = call(expr.function, *operands) if isinstance(expr, Call) else expr
    return tuple(new[output] for output in outputs)


COPY = program(lambda x: x)
ADD = program(lambda a, b: a + b)
MULTIPLY = program(lambda a, b: a * b)

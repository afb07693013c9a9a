"""Expression graphs: the language of pointwise kernels, gradient rules and traced cells."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


class Expr:
    """A node. Equal nodes are one object, so comparing and hashing a whole graph costs nothing.

    `op` is a row of `functions.FUNCTIONS`, "const" or "arg" (whose number is in `attr`), or one of the
    cell compiler's own operations. `width` counts a row's features in a traced cell, and is 1 elsewhere.
    """

    __slots__ = ("__weakref__", "args", "attr", "op", "width")
    op: str
    args: tuple[Expr, ...]
    attr: Any
    width: int

    def __new__(cls, op: str, args: tuple[Expr, ...] = (), attr: Hashable = None, width: int = 1) -> Expr:
        key = (op, args, attr, width)
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = object.__new__(cls)
            node.op, node.args, node.attr, node.width = key
        return node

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


Term = Expr | float
Program = tuple[Expr, ...]  # a pointwise kernel: one expression over "arg" leaves for each output


def lift(term: Term) -> Expr:
    return term if isinstance(term, Expr) else Expr("const", attr=float(term))


def arg(number: int) -> Expr:
    return Expr("arg", attr=number)


def call(op: str, *terms: Term) -> Expr:
    args = tuple(map(lift, terms))
    return Expr(op, args, width=max(a.width for a in args))


def where(condition: Term, a: Term, b: Term) -> Expr:
    return call("where", condition, a, b)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node under `roots`, arguments first. A node that `stop` accepts is listed but not entered."""
    order: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if node in order:
            continue
        if entered or (stop is not None and stop(node)):
            order[node] = None
        else:
            stack.append((node, True))
            stack.extend((a, False) for a in reversed(node.args))
    return list(order)


def rewritten(roots: Iterable[Expr], replace: Callable[[Expr], Expr]) -> dict[Expr, Expr]:
    """What each node under `roots` becomes. `replace` gets it with its arguments replaced already."""
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        new[node] = replace(Expr(node.op, tuple([new[a] for a in node.args]), node.attr, node.width))
    return new


def program(function: Callable[..., Term | tuple[Term, ...]]) -> Program:
    """The program that `function` spells out, with its parameters as the arguments."""
    result = function(*map(arg, range(function.__code__.co_argcount)))
    return tuple(map(lift, result if isinstance(result, tuple) else (result,)))


@functools.lru_cache(maxsize=4096)
def nodes(outputs: Program) -> list[Expr]:
    """A program's nodes in an order in which they can be computed."""
    return walk(outputs)


COPY = program(lambda x: x)
ADD = program(lambda a, b: a + b)

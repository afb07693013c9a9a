"""Traced values as polynomials, so that two spellings of one equation are equal.

Sums and products lose their order and their brackets, and a slice moves inward until it meets a captured tensor.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rnnx._compiler.ir import build
from rnnx.backends.ir.expr import Expr

ACTIVATIONS = ("sigmoid", "tanh", "relu")
_ARITHMETIC: dict[str, Callable[..., Polynomial]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}
_MOST_TERMS = 64  # multiplying out could otherwise take exponential time


class NoPolynomialError(Exception):
    """The value holds an operation that is no factor, a square, or too many terms."""


class Factor(NamedTuple):
    op: str  # "input", "state", "vector" or "product", as in a graph, or one of ACTIVATIONS
    number: int = 0  # of the state, or of the captured tensor
    column: int = 0  # the first that is read of that tensor
    argument: Polynomial | None = None


Term = tuple[frozenset[Factor], int]  # with its coefficient


@dataclass(frozen=True)
class Polynomial:
    terms: frozenset[Term]

    @staticmethod
    def sum(terms: Iterable[Term]) -> Polynomial:
        totals: collections.Counter[frozenset[Factor]] = collections.Counter()
        for factors, coefficient in terms:
            totals[factors] += coefficient
        if len(totals) > _MOST_TERMS:
            raise NoPolynomialError
        return Polynomial(frozenset((factors, total) for factors, total in totals.items() if total))

    @staticmethod
    def of(factor: Factor) -> Polynomial:
        return Polynomial.sum([(frozenset([factor]), 1)])

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.sum([*self.terms, *other.terms])

    def __neg__(self) -> Polynomial:
        return Polynomial.sum((factors, -coefficient) for factors, coefficient in self.terms)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        if self.factors() & other.factors():
            raise NoPolynomialError
        return Polynomial.sum((a | b, m * n) for a, m in self.terms for b, n in other.terms)

    def factors(self) -> set[Factor]:
        return {factor for factors, _ in self.terms for factor in factors}

    def nested_factors(self) -> Iterator[Factor]:
        """With those inside the factors' arguments."""
        for factor in self.factors():
            yield factor
            if factor.argument is not None:
                yield from factor.argument.nested_factors()


ONE = Polynomial.sum([(frozenset(), 1)])


def activate(op: str, x: Polynomial) -> Polynomial:
    if op == "sigmoid" and x.terms and all(coefficient < 0 for _, coefficient in x.terms):
        return ONE - activate(op, -x)
    return Polynomial.of(Factor(op, argument=x))


def polynomial(root: Expr, ones: frozenset[int]) -> Polynomial:
    """`ones` numbers the trace's scalars that are 1. Raises NoPolynomialError."""

    @functools.cache
    def convert(node: Expr) -> Polynomial:
        start, whole = (node.attr, node.args[0]) if node.op == "slice" else (0, node)
        if whole.op == "scalar" and whole.attr in ones:
            return ONE
        if node.op in ("input", "state"):
            return Polynomial.of(Factor(node.op, node.attr or 0))
        if whole.op == "vector":
            return Polynomial.of(Factor("vector", whole.attr, start))
        if whole.op == "product":
            return Polynomial.of(Factor("product", whole.attr.tensor, start, convert(whole.args[0])))
        if whole.op not in (*_ARITHMETIC, *ACTIVATIONS):
            raise NoPolynomialError
        if any(x.width != whole.width and x.op != "scalar" for x in whole.args):  # it is broadcast
            raise NoPolynomialError
        operands = [convert(x if x.op == "scalar" else build.columns(x, start, node.width)) for x in whole.args]
        return activate(whole.op, *operands) if whole.op in ACTIVATIONS else _ARITHMETIC[whole.op](*operands)

    return convert(root)

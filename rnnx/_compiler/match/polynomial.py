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

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.node import Node
from rnnx.backends.thresholds import compiler as thresholds

ACTIVATIONS = ("sigmoid", "tanh", "relu")
_ARITHMETIC: dict[str, Callable[..., Polynomial]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


class NoPolynomialError(Exception):
    """The value holds an operation that is no factor, a square, or too many terms."""


class Factor(NamedTuple):
    kind: str  # "input", "state", "bias" or "matmul", or one of ACTIVATIONS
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
        if len(totals) > thresholds.MAX_POLYNOMIAL_TERMS:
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


def polynomial(root: Node, ones: frozenset[int]) -> Polynomial:
    """`ones` numbers the trace's scalars that are 1. Raises NoPolynomialError."""

    @functools.cache
    def convert(node: Node) -> Polynomial:
        start, whole = (node.op.start, node.operands[0]) if isinstance(node.op, ops.Slice) else (0, node)
        match whole.op:
            case ops.Scalar(index) if index in ones:
                return ONE
            case ops.Input() if node is whole:
                return Polynomial.of(Factor("input"))
            case ops.State(index) if node is whole:
                return Polynomial.of(Factor("state", index))
            case ops.Shared(tensor):
                return Polynomial.of(Factor("bias", tensor, start))
            case ops.Contract() if weight := ops.weight_of(whole):
                return Polynomial.of(Factor("matmul", weight.tensor, start, convert(whole.operands[0])))
            case ops.Pointwise(function) if function in (*_ARITHMETIC, *ACTIVATIONS):
                operands = [convert(columns_of(x, whole, start, node.width)) for x in whole.operands]
                return activate(function, *operands) if function in ACTIVATIONS else _ARITHMETIC[function](*operands)
        raise NoPolynomialError

    def columns_of(operand: Node, result: Node, start: int, width: int) -> Node:
        if isinstance(operand.op, ops.Scalar):
            return operand
        if operand.width != result.width:  # it is broadcast
            raise NoPolynomialError
        return build.columns(operand, start, width)

    return convert(root)

"""Symbolic sizes: polynomials of symbols, which behave as integers."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rnnx.backends.symbolic.scope import Scope, Symbol, Symbolic, value_of

Terms = dict[tuple[Symbol, ...], int]  # the coefficient of each product of symbols, which are sorted by name

_NAME = operator.attrgetter("name")
_INTEGERS = (int, np.integer)


def _terms(value: Any) -> Terms:
    if type(value) is Size and value.scope is not None:
        return value.terms
    return {(): operator.index(value)}


def _size(scope: Scope, terms: Terms) -> Any:
    """An int if it has no symbol."""
    terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
    return Size(scope, terms) if any(terms) else terms.get((), 0)


def size_of(scope: Scope, symbol: Symbol, lowest: int = 0) -> Any:
    """The size that is this integer symbol, which is guarded to be at least `lowest`. If it is less, it is an int."""
    if not scope.guard(operator.ge, symbol, lowest):
        value = symbol.value_in(scope)
        scope.guard(operator.eq, symbol, value)
        return value
    symbol.lowest = lowest
    return Size(scope, {(symbol,): 1})


def _sum(a: Terms, b: Terms, sign: int = 1) -> Terms:
    return {factors: a.get(factors, 0) + sign * b.get(factors, 0) for factors in a | b}


def _product(a: Terms, b: Terms) -> Terms:
    terms: Terms = collections.defaultdict(int)
    for left, first in a.items():
        for right, second in b.items():
            terms[tuple(sorted(left + right, key=_NAME))] += first * second
    return terms


def _exact_quotient(a: Terms, b: Terms) -> Terms | None:
    """If b is one term, which is never zero and divides each of a's."""
    if len(b) != 1:
        return None
    ((divisors, divisor),) = b.items()
    if not (divisor and all(symbol.lowest for symbol in divisors)):
        return None
    quotient: Terms = {}
    for factors, coefficient in a.items():
        left = collections.Counter(factors)
        left.subtract(divisors)
        if coefficient % divisor or (coefficient and min(left.values(), default=0) < 0):
            return None
        quotient[tuple(left.elements())] = coefficient // divisor
    return quotient


def _bounds(terms: Terms) -> tuple[float, float]:
    """No symbol is negative, so a polynomial whose terms have one sign is nearest to zero where all are lowest."""
    signs = {coefficient > 0 for factors, coefficient in terms.items() if factors and coefficient}
    corner = sum(coefficient * math.prod(s.lowest or 0 for s in factors) for factors, coefficient in terms.items())
    return -math.inf if False in signs else corner, math.inf if True in signs else corner


def _symbolic(
    plain: Callable[[Any, Any], Any], rule: Callable[[Scope, Any, Any], Any], swap: bool = False
) -> Callable[[Size, Any], Any]:
    """An operator's method. With anything but an integer, the size is pinned."""

    def method(self: Size, other: Any) -> Any:
        a, b = (other, self) if swap else (self, other)
        if isinstance(other, (Size, *_INTEGERS)):
            scope = self.scope or getattr(other, "scope", None)
            return plain(value_of(a), value_of(b)) if scope is None else rule(scope, a, b)
        if isinstance(other, (float, np.floating, np.ndarray)):
            return plain(other, int(self)) if swap else plain(int(self), other)
        return NotImplemented

    return method


def _both_ways(plain: Callable[[Any, Any], Any], rule: Callable[[Scope, Any, Any], Any]) -> tuple[Any, Any]:
    return _symbolic(plain, rule), _symbolic(plain, rule, swap=True)


def _pinning(plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _both_ways(plain, lambda scope, a, b: plain(int(a), int(b)))


def _negated_quotient(a: int, b: int) -> int:
    return -(a // b)


def _floor_divide(scope: Scope, a: Any, b: Any) -> Any:
    if (quotient := _exact_quotient(_terms(a), _terms(b))) is not None:
        return _size(scope, quotient)
    if value_of(a) < 0:  # as in rounding up
        return -size_of(scope, scope.symbol(_negated_quotient, a, b))
    return size_of(scope, scope.symbol(operator.floordiv, a, b))


def _remainder(scope: Scope, a: Any, b: Any) -> Any:
    if _exact_quotient(_terms(a), _terms(b)) is not None:
        return 0
    return size_of(scope, scope.symbol(operator.mod, a, b))


def _comparison(test: Callable[[Any, Any], bool]) -> Callable[[Size, Any], Any]:
    def rule(scope: Scope, a: Any, b: Any) -> bool:
        low, high = _bounds(_sum(_terms(a), _terms(b), -1))
        outcomes = {test(low, 0), test(high, 0), *([test(0, 0)] if low <= 0 <= high else [])}
        return outcomes.pop() if len(outcomes) == 1 else scope.guard(test, a, b)

    with_integers = _symbolic(test, rule)

    def method(self: Size, other: Any) -> Any:
        if isinstance(other, (float, np.floating)) and self.scope is not None:
            return self.scope.guard(test, self, float(other))
        return with_integers(self, other)

    return method


class Size(Symbolic):
    """It is no `int`, so that compiled code cannot read its value unseen, but must ask `__index__`, which pins it."""

    __slots__ = ("terms",)
    __array_priority__ = 1  # NumPy's integers leave their operators to it

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.family, self.terms = scope.family, terms
        self.example = self.value_in(scope)

    @property
    def source(self) -> str:
        products = [
            " * ".join([*map(_NAME, factors), *([str(coefficient)] if coefficient != 1 or not factors else [])])
            for factors, coefficient in self.terms.items()
        ]
        return products[0] if len(products) == 1 else f"({' + '.join(sorted(products))})"

    def symbols(self) -> Iterable[Symbol]:
        return (symbol for factors in self.terms for symbol in factors)

    def value_in(self, scope: Scope) -> int:
        return sum(c * math.prod(symbol.value_in(scope) for symbol in factors) for factors, c in self.terms.items())

    def __index__(self) -> int:
        value: int = value_of(self)
        if self.scope is not None:
            self.scope.guard(operator.eq, self, value)
        return value

    __int__ = __trunc__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(int(self), dtype)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __hash__(self) -> int:
        """Never an int's, nor that of another scope's size. So a cache gives no result whose guards it has lost."""
        scope = self.scope
        return hash((self.example,) if scope is None else (scope.number, self.source))

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    __add__, __radd__ = _both_ways(operator.add, lambda scope, a, b: _size(scope, _sum(_terms(a), _terms(b))))
    __sub__, __rsub__ = _both_ways(operator.sub, lambda scope, a, b: _size(scope, _sum(_terms(a), _terms(b), -1)))
    __mul__, __rmul__ = _both_ways(operator.mul, lambda scope, a, b: _size(scope, _product(_terms(a), _terms(b))))
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _both_ways(operator.mod, _remainder)
    __truediv__, __rtruediv__ = _pinning(operator.truediv)
    __divmod__, __rdivmod__ = _pinning(divmod)
    __pow__, __rpow__ = _pinning(operator.pow)
    __lshift__, __rlshift__ = _pinning(operator.lshift)
    __rshift__, __rrshift__ = _pinning(operator.rshift)
    __and__, __rand__ = _pinning(operator.and_)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def bit_length(self) -> int:
        return int(self).bit_length()


def are_same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every replay. It leaves no guard, and so suits a shortcut that may be missed."""
    if type(a) is not Size and type(b) is not Size:
        return bool(a == b)
    return not any(_sum(_terms(a), _terms(b), -1).values())

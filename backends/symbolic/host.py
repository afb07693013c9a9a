"""What the host computes from a call's sizes and masks, and computes again before each replay."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from rnnx.backends.symbolic.nested import replaced
from rnnx.backends.symbolic.scope import Scope, Symbol, Symbolic, value_of
from rnnx.backends.symbolic.size import Size, size_of


class HostArray(Symbolic, NDArrayOperatorsMixin):
    """A NumPy array that is a symbol. `reshape` keeps it one, and all else that an array can do pins it."""

    __slots__ = ("shape", "symbol")

    def __init__(self, symbol: Symbol, shape: tuple[Any, ...]) -> None:
        self.family, self.example, self.symbol, self.shape = symbol.family, symbol.example, symbol, shape

    @property
    def source(self) -> str:
        return self.symbol.name

    def symbols(self) -> Iterable[Symbol]:
        return (self.symbol,)

    def value_in(self, scope: Scope) -> Any:
        return self.symbol.value_in(scope)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.example.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def reshape(self, *shape: Any) -> Any:
        shape = shape[0] if isinstance(shape[0], tuple) else shape
        if shape == (-1,):
            return self if self.ndim == 1 else self.reshape(self.size)
        if -1 in shape:
            return pinned(self).reshape(pinned(shape))
        return derive_array(shape, np.ndarray.reshape, self, shape)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self if dtype == self.dtype else derive_array(self.shape, np.ndarray.astype, self, np.dtype(dtype))

    def copy(self) -> HostArray:
        """Itself, since each replay has a new one, to which nothing writes."""
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(pinned(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*pinned(inputs), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(pinned(self), name)

    def __getitem__(self, key: Any) -> Any:
        return pinned(self)[pinned(key)]

    def __iter__(self) -> Iterator[Any]:
        yield from pinned(self)

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __bool__(self) -> bool:
        return bool(pinned(self))


def _pinned(part: Any) -> Any:
    if isinstance(part, Size):
        return int(part)
    value = value_of(part)
    if (scope := part.scope) is not None and part.source not in scope.pinned:
        scope.pinned.add(part.source)
        if isinstance(part, HostArray):
            scope.guard(np.array_equal, part, np.copy(value))
        else:
            scope.guard(operator.is_, part, value)
    return value


def pinned(value: Any) -> Any:
    """With plain sizes and arrays. A replay is then valid only for these very values."""
    return replaced(value, Symbolic, _pinned)


def _scope_of(operands: tuple[Any, ...]) -> Scope | bool:
    """The scope in which one of them is a variable; or else whether any is symbolic at all."""
    is_symbolic = False
    for operand in operands:
        if isinstance(operand, Symbolic):
            found: Scope | bool = operand.scope or True
        elif isinstance(operand, tuple):
            found = _scope_of(operand)
        else:
            continue
        if isinstance(found, Scope):
            return found
        is_symbolic |= found
    return is_symbolic


def _derived(wrap: Callable[[Scope, Symbol], Any], function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    scope = _scope_of(operands)
    if isinstance(scope, Scope):
        return wrap(scope, scope.symbol(function, *operands))
    return function(*(value_of(operands) if scope else operands))


def _size_of_axis(array: Any, axis: int) -> int:
    return int(array.shape[axis])


def _by_kind(scope: Scope, symbol: Symbol) -> Any:
    value = symbol.example
    if isinstance(value, (bool, np.bool_)):
        return scope.guard(bool, symbol)
    if isinstance(value, int):
        return size_of(scope, symbol)
    if isinstance(value, np.ndarray):
        return HostArray(symbol, tuple([derive_count(_size_of_axis, symbol, axis) for axis in range(value.ndim)]))
    return symbol


def derive(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, for a function that only computes. It gets plain values, also within tuples.

    If an operand is symbolic, then so is the result: a `Size` for an int, a `HostArray` for an array, and a bare
    `Symbol` for any other object. A bool stays one, and leaves a guard.
    """
    return _derived(_by_kind, function, operands)


def derive_count(function: Callable[..., int], *operands: Any) -> Any:
    """`derive`, for a number of things. Zero is a case of its own, so that a symbolic count is known to be positive."""
    return _derived(lambda scope, symbol: size_of(scope, symbol, lowest=1), function, operands)


def derive_array(shape: tuple[Any, ...], function: Callable[..., Any], *operands: Any) -> Any:
    """`derive`, for an array that is known to have this shape."""
    return _derived(lambda scope, symbol: HostArray(symbol, shape), function, operands)


def derive_arrays(shapes: Sequence[tuple[Any, ...]], function: Callable[..., Any], *operands: Any) -> Sequence[Any]:
    """`derive`, for a tuple of arrays that are known to have these shapes."""
    arrays = derive_object(function, *operands)
    return [derive_array(shape, operator.getitem, arrays, index) for index, shape in enumerate(shapes)]


def derive_object(function: Callable[..., Any], *operands: Any) -> Any:
    """`derive`, for a result that only other such functions look at."""
    return _derived(lambda scope, symbol: symbol, function, operands)


def counting(count: Any) -> Any:
    """`np.arange(count)`."""
    return derive_array((count,), np.arange, count)

"""Strided views of device memory. Making a view moves no data and is the same on every backend."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from rnnx.backends.symbolic import Size, are_same, open_scopes, value_of

Shape = tuple[int, ...]
DType = np.dtype[Any]
AnyDevice = Any  # a `device.Device`, whose every method takes or returns arrays

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))

next_serial = itertools.count().__next__


class Version:
    """Counts the writes to a storage. It is an object of its own so that holding it keeps no memory alive."""

    writes = 0
    is_in_graph = False  # autograd has recorded an operation that read or made the storage
    is_saved = True  # that operation's backward pass may read it. One that is sure not to says so


class _CachedStorages:
    """Those that keep a cache, as parameters do. Until one is written, no packed weights can be stale."""

    last_write = object()


cached_storages = _CachedStorages()


class Storage:
    """One allocation of `size` elements."""

    __slots__ = ("__weakref__", "cache", "data", "device", "serial", "size", "version")

    def __init__(self, device: AnyDevice, data: Any, size: int) -> None:
        self.device = device
        self.data = data
        self.size = size
        self.serial = next_serial()  # the order of allocation
        self.version = Version()
        # Things computed from the contents, such as packed weights. None where keeping them would not pay.
        self.cache: dict[Hashable, Any] | None = None

    def whole(self, dtype: DType) -> Array:
        return Array(self, dtype, (self.size,), (1,))

    def touch(self) -> None:
        """Note a write in place, which is about to be launched."""
        self.device.note_write(self)
        self.version.writes += 1
        if self.cache is not None:
            self.cache.clear()
            cached_storages.last_write = object()


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=1024)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return all(are_same(own, dense) or size == 1 or own == dense for size, own, dense in axes)


def are_same_shape(a: Shape, b: Shape) -> bool:
    """`a == b` in every replay. It leaves no guard, and so suits a shortcut that may be missed."""
    if not open_scopes:
        return a == b
    return len(a) == len(b) and all(map(are_same, a, b))


def is_one(size: int, beside: int) -> bool:
    """Whether a size is 1, and so is broadcast. One that is symbolic, and the same as that `beside` it, never is."""
    return size == 1 if type(size) is int else not are_same(size, beside) and size == 1


class Array:
    """A view of a storage. Strides and the offset count elements; a stride may be zero or negative."""

    __slots__ = ("dtype", "offset", "shape", "storage", "strides")

    def __init__(self, storage: Storage, dtype: DType, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.storage = storage
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset

    @property
    def device(self) -> AnyDevice:
        return self.storage.device

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        return _is_dense(self.shape, self.strides)

    @property
    def is_surely_dense(self) -> bool:
        """`contiguous` at every value of its symbolic sizes. This leaves no guard."""
        if not open_scopes:
            return _is_dense(self.shape, self.strides)
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(are_same(own, dense) or are_same(size, 1) for size, own, dense in axes)

    @property
    def view_key(self) -> Hashable:
        """Equal for the views of the very same elements."""
        return self.storage.serial, self.offset, self.shape, self.strides

    @property
    def mT(self) -> Array:  # noqa: N802 (NumPy's name)
        """The last two axes swapped."""
        shape, strides = self.shape, self.strides
        return self.view((*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))

    def view(self, shape: Shape, strides: Shape, shift: int = 0) -> Array:
        return Array(self.storage, self.dtype, shape, strides, self.offset + shift)

    def alias(self) -> Array:
        """The same memory, under a storage of its own."""
        storage = Storage(self.device, self.storage.data, self.storage.size)
        return Array(storage, self.dtype, self.shape, self.strides, self.offset)

    def permute(self, axes: Sequence[int]) -> Array:
        shape, strides = self.shape, self.strides
        return self.view(tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]))

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> Array:
        shape, strides = list(self.shape), list(self.strides)
        shift = start * strides[axis] if count else 0
        shape[axis] = count
        if step != 1 and count > 1:  # a step past the end may have any size
            strides[axis] *= step
        return self.view(tuple(shape), tuple(strides), shift)

    def broadcast(self, shape: Shape) -> Array:
        """The caller has checked that the shapes agree."""
        if are_same_shape(shape, self.shape):
            return self
        new = len(shape) - len(self.shape)
        axes = zip(self.shape, shape[new:], self.strides, strict=True)
        kept = [0 if is_one(size, wanted) else stride for size, wanted, stride in axes]
        return self.view(shape, (*(0,) * new, *kept))

    def reshaped(self, shape: Shape) -> Array | None:
        """The same elements in another shape, or None where that takes a copy."""
        if self.is_surely_dense or 0 in shape:
            return self.view(shape, dense_strides(shape))
        runs, (run_strides,) = collapse(self.shape, [self.strides])
        strides, left, step = [], 1, 0
        for size in reversed(shape):
            if are_same(left, 1) and not are_same(size, 1) and runs:
                left, step = runs.pop(), run_strides.pop()
            if not are_same(left % size, 0):
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.view(shape, tuple(reversed(strides)))


def is_symbolic(array: Array) -> bool:
    return Size in map(type, (*array.shape, *array.strides, array.offset, array.storage.size))


def plain(array: Array, value: Callable[[Any], Any] = value_of) -> Array:
    """The same view with the `value` of each symbolic size."""
    if not is_symbolic(array):
        return array
    storage = array.storage
    if isinstance(storage.size, Size):
        storage = copy.copy(storage)
        storage.size = value(storage.size)
    return Array(storage, array.dtype, *value((array.shape, array.strides, array.offset)))


def start_of(array: Array, axes: int = 0) -> Array:
    """For an operation that needs only its address and its last few axes, and so should not depend on its size."""
    if not isinstance(array.storage.size, Size):
        return array
    others = len(array.shape) - axes
    return array.view((1,) * others + array.shape[others:], array.strides)


def collapse(shape: Shape, strides: Sequence[Shape]) -> tuple[list[int], list[list[int]]]:
    """Drop the axes of size one, and merge neighbours that all the arrays walk as a single axis."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if are_same(size, 1):
            continue
        if sizes and all(are_same(new[-1], old[axis] * size) for new, old in zip(merged, strides, strict=True)):
            size *= sizes.pop()
            for new in merged:
                new.pop()
        sizes.append(size)
        for new, old in zip(merged, strides, strict=True):
            new.append(old[axis])
    return sizes, merged

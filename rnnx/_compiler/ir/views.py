"""Axes. A node's elements lie in a row, and a view says where an index into some axes lies in that row."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Shape, collapse, dense_strides


class Split(Exception):  # noqa: N818 (not an error: the caller tries again)
    """An axis has to become two, of which the inner one has `size`."""

    def __init__(self, axis: int, size: int) -> None:
        self.axis, self.size = axis, size


class View(NamedTuple):
    """The element at an index is number `start + sum(index * strides)`. Only a stride of 0 repeats any.

    The one exception is the view through which a contraction reads the windows of a convolution.
    """

    sizes: Shape
    strides: Shape
    start: int = 0

    @staticmethod
    def dense(sizes: Sequence[int]) -> View:
        return View(tuple(sizes), dense_strides(tuple(sizes)))

    @staticmethod
    def repeating(sizes: Sequence[int], axes: Collection[int]) -> View:
        """The broadcast of a dense array that has size 1 along these axes."""
        return View.over(sizes, [axis for axis in range(len(sizes)) if axis not in axes])

    @staticmethod
    def over(sizes: Sequence[int], axes: Sequence[int]) -> View:
        """The broadcast of a dense array that has only these axes, in this order."""
        strides = dict(zip(axes, dense_strides(tuple(sizes[axis] for axis in axes)), strict=True))
        return View(tuple(sizes), tuple(strides.get(axis, 0) for axis in range(len(sizes))))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def repeated(self) -> list[int]:
        """The axes along which it is broadcast."""
        return [axis for axis, stride in enumerate(self.strides) if not stride and self.sizes[axis] > 1]

    @property
    def distinct(self) -> int:
        """How many different elements it has."""
        return math.prod(size for size, stride in zip(self.sizes, self.strides, strict=True) if stride)

    def is_transposition_of(self, width: int) -> bool:
        """Whether it has each of so many elements once, and reverses no axis."""
        return width == self.size == self.distinct and min(self.strides) > 0

    def lies_within(self, width: int) -> bool:
        spans = [(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)]
        lowest = self.start + sum(span for span in spans if span < 0)
        highest = self.start + sum(span for span in spans if span > 0)
        return lowest >= 0 and highest < width

    def offsets(self) -> NDArray[np.int64]:
        """The number of each of its elements, in their order."""
        indices = np.indices(self.sizes).reshape(len(self.sizes), -1)
        return np.asarray(self.start + np.dot(self.strides, indices))

    def simplest(self) -> View:
        """With as few axes as can be, but at least one."""
        sizes, (strides,) = collapse(self.sizes, [self.strides])
        return View(tuple(sizes or [1]), tuple(strides or [1]), self.start)

    def permuted(self, axes: Sequence[int]) -> View:
        return View(tuple(self.sizes[a] for a in axes), tuple(self.strides[a] for a in axes), self.start)

    def axes_by_stride(self) -> list[int]:
        """The outermost in memory first."""
        return sorted(range(len(self.sizes)), key=self.strides.__getitem__, reverse=True)

    def narrowed(self, axis: int, start: int, count: int, step: int = 1) -> View:
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[axis], strides[axis] = count, strides[axis] * step
        return View(tuple(sizes), tuple(strides), self.start + start * self.strides[axis])

    def split(self, axis: int, size: int) -> View:
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[axis : axis + 1] = sizes[axis] // size, size
        strides.insert(axis, strides[axis] * size)
        return View(tuple(sizes), tuple(strides), self.start)

    def through(self, inner: View) -> View | None:
        """This view of the view `inner`, as one; or None if no strides can say that. Raises Split.

        Each of its axes has to move along a single axis of `inner`, and never past either end.
        """
        spans = dense_strides(inner.sizes)
        origin = [self.start // span % size for span, size in zip(spans, inner.sizes, strict=True)]
        lowest, highest, strides = list(origin), list(origin), []
        for axis, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            if not stride or size == 1:
                strides.append(0)
                continue
            along = next(k for k, span in enumerate(spans) if span <= abs(stride))
            step, length = stride // spans[along], inner.sizes[along]
            if stride % spans[along]:
                return None
            if (size - 1) * abs(step) >= length:
                if length % step or size % (length // abs(step)):
                    return None
                raise Split(axis, length // abs(step))
            (highest if step > 0 else lowest)[along] += (size - 1) * step
            strides.append(step * inner.strides[along])
        if min(lowest) < 0 or any(high >= size for high, size in zip(highest, inner.sizes, strict=True)):
            return None
        start = inner.start + sum(index * stride for index, stride in zip(origin, inner.strides, strict=True))
        return View(self.sizes, tuple(strides), start)

"""A sum of products of two strided operands, taken as a stack of matmuls.

Each of a matmul's dimensions may be several axes, and windows may overlap, so a convolution is one too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Shape
from rnnx.backends.thresholds import compiler as thresholds


class Axis(NamedTuple):
    """Its size, and its stride in each of the three arrays."""

    size: int
    left: int
    right: int
    result: int

    @property
    def dimension(self) -> int:
        """The field of `Contraction` to which it belongs."""
        if not self.result:
            return INNER
        if self.right:
            return GROUPS if self.left else COLUMNS
        return ROWS

    def swapped(self) -> Axis:
        return self._replace(left=self.right, right=self.left)


GROUPS, ROWS, COLUMNS, INNER = range(4)


class Contraction(NamedTuple):
    """`result[group, row, column]` sums `left[group, row, inner] * right[group, inner, column]` over `inner`."""

    groups: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    inner: tuple[Axis, ...]

    @staticmethod
    def of(sizes: Shape, left: Shape, right: Shape, result: Shape) -> Contraction:
        """From the strides of the three arrays. The result has a stride of 0 along the axes that are summed."""
        return Contraction._sorted(map(Axis, sizes, left, right, result))

    @staticmethod
    def _sorted(axes: Iterable[Axis]) -> Contraction:
        ordered = sorted((axis for axis in axes if axis.size > 1), key=lambda axis: -abs(axis.result))
        return Contraction(*(tuple(axis for axis in ordered if axis.dimension == number) for number in range(4)))

    @property
    def sizes(self) -> Shape:
        """Of its four dimensions."""
        return tuple(math.prod(axis.size for axis in axes) for axes in self)

    def swapped(self) -> Contraction:
        """The same, with each operand in the other's place."""
        return Contraction._sorted(axis.swapped() for axes in self for axis in axes)

    def fills_tiles(self, left_is_shared: bool, right_is_shared: bool) -> bool:
        """Whether this, the work of one row of a batch, is faster as a matmul than as plain loops.

        If all the rows share an operand, the batch lengthens the other one's side of the matmul.
        """
        groups, rows, columns, inner = self.sizes
        if left_is_shared or right_is_shared:
            min_side, min_macs = thresholds.MIN_SHARED_CONTRACTION_SIDE, thresholds.MIN_SHARED_CONTRACTION_MACS
            sides = [inner, rows if left_is_shared else columns]
        else:
            min_side, min_macs = thresholds.MIN_CONTRACTION_SIDE, thresholds.MIN_CONTRACTION_MACS
            sides = [inner, rows, columns]
        return min(sides) >= min_side and groups * rows * columns * inner >= min_macs


def offsets(axes: Sequence[Axis]) -> NDArray[np.int64]:
    """(3, indices): where each index into these axes lies in the left operand, the right one and the result."""
    found = np.zeros((3, 1), np.int64)
    for size, *strides in axes:
        found = (found[:, :, None] + np.multiply.outer(strides, np.arange(size))[:, None]).reshape(3, -1)
    return found

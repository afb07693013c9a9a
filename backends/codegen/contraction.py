"""What the schedules share to run a contraction: the table by which a kernel finds its elements."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array, Shape
from rnnx.backends.ir.contraction import Axis, Contraction, offsets
from rnnx.backends.ir.loop import At, Loop, Ref, Stage

# The header of a table: each dimension's size, where its offsets start, the batch's dimension, and the batch's strides.
TABLE_DEFINES = {"SIZES": 0, "STARTS": 4, "BATCH_DIMENSION": 8, "BATCH_STRIDES": 9}
_HEADER_INTS = 12


class Batched(NamedTuple):
    """A contraction with one more axis, whose size comes at run time. It is the outermost of its dimension."""

    each: Contraction
    batch: Axis

    @staticmethod
    def of_stage(stage: Stage, loop: Loop) -> Batched:
        """Over the live rows of a step."""
        assert stage.contraction is not None
        strides = [0 if ref.at is At.SHARED else loop.widths[ref.slot] for ref in stage.refs]
        return Batched(stage.contraction, Axis(0, *strides))

    def swapped(self) -> Batched:
        return Batched(self.each.swapped(), self.batch.swapped())

    def sizes(self, batch: int) -> Shape:
        return tuple(size * batch if d == self.batch.dimension else size for d, size in enumerate(self.each.sizes))

    @property
    def macs(self) -> int:
        """For one of the batch."""
        return math.prod(self.each.sizes)

    def table(self) -> NDArray[np.int64]:
        """The header, and then for each dimension its offsets in the left operand, the right one and the result."""
        sizes = self.each.sizes
        starts = _HEADER_INTS + 3 * np.cumsum([0, *sizes[:-1]])
        header = [*sizes, *starts, self.batch.dimension, *self.batch[1:]]
        return np.concatenate([header, *(offsets(axes).reshape(-1) for axes in self.each)])


def fills_tiles(stage: Stage) -> bool:
    """Whether it is a contraction that is worth running as a matmul."""
    return stage.contraction is not None and stage.contraction.fills_tiles(*map(is_shared, stage.loads))


def is_shared(ref: Ref) -> bool:
    return ref.at is At.SHARED


def over_first_axis(shape: Shape, left: Shape, right: Shape, summed: int) -> tuple[Batched, Shape]:
    """For `Device.contract`, with its first axis as the batch. `shape` leaves that out, and the strides do not.

    Also gives the strides of the result, which is dense as (groups, rows, columns).
    """
    kept = range(summed - 1, len(shape))
    result, stride = [0] * len(shape), 1
    for axis in sorted(kept, key=lambda axis: (Axis(0, left[1 + axis], right[1 + axis], 1).dimension, axis))[::-1]:
        result[axis], stride = stride, stride * shape[axis]
    each = Contraction.of(shape, left[1:], right[1:], tuple(result))
    return Batched(each, Axis(0, left[0], right[0], 0)), tuple(result[summed - 1 :])


def located(array: Array) -> tuple[object, int]:
    """As a kernel takes it."""
    return array.storage.data, array.offset

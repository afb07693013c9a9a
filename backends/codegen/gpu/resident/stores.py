"""The stores of a loop of nests, and the dependences between them."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Shape
from rnnx.backends.ir.expr import Expr, arguments_read
from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Store


class MisfitError(Exception):
    """The step cannot be written over the state's axes in this way."""


def columns_of(ref: Ref, sizes: Shape) -> NDArray[np.integer]:
    columns = np.array(ref.column)
    for size, stride in zip(sizes, ref.strides, strict=True):
        if stride:
            columns = np.add.outer(columns, stride * np.arange(size))
    return columns


class Site(NamedTuple):
    """A store, in the stage with this number."""

    number: int
    stage: Stage
    store: Store
    result: Expr

    @property
    def loads(self) -> list[Ref]:
        return [self.stage.loads[number] for number in sorted(arguments_read((self.result,)))]

    @property
    def kept(self) -> list[int]:
        return [axis for axis, size in enumerate(self.stage.axes) if size > 1 and self.store.target.strides[axis]]

    @property
    def reduced(self) -> list[int]:
        others = [axis for axis, size in enumerate(self.stage.axes) if size > 1 and axis not in self.kept]
        return others if self.store.reduce else []

    @property
    def size(self) -> int:
        return math.prod(self.stage.axes[axis] for axis in self.kept)


class Stores:
    """A loop's stores in their order, and which of them a load sees."""

    def __init__(self, nests: Loop) -> None:
        self.backward, self.scratch, self.widths = nests.backward, nests.scratch_slots, nests.widths
        self.sites = [
            Site(number, stage, store, result)
            for number, stage in enumerate(nests.stages)
            for store, result in zip(stage.stores, stage.program, strict=True)
        ]
        self.overlapping = functools.cache(self._overlapping)

    def _overlapping(self, ref: Ref, sizes: Shape) -> list[int]:
        """The stores that write any of the columns of `ref`, in whichever rows of its slot."""
        return [
            index
            for index, (_, stage, store, _) in enumerate(self.sites)
            if store.target.slot == ref.slot
            and np.isin(columns_of(store.target, stage.axes), columns_of(ref, sizes)).any()
        ]

    def is_final(self, index: int) -> bool:
        """Whether what this store writes outlives the step."""
        site = self.sites[index]
        target = site.store.target
        if target.slot in self.scratch:
            return False
        if target.at not in (At.STEP, At.ROW, At.PONG, *(() if self.backward else (At.NEW, At.AFTER))):
            raise MisfitError
        last = self.sites[self.overlapping(target, site.stage.axes)[-1]]
        if last is site:
            return True
        overwritten = np.isin(columns_of(target, site.stage.axes), columns_of(last.store.target, last.stage.axes))
        if last.store.target.at is not target.at or last.number == site.number or not overwritten.all():
            raise MisfitError
        return False

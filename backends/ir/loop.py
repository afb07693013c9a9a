"""A time loop as a device receives it: stages that read and write slots, row by row.

Rows are independent of each other. They are sorted longest first, so at step t the first
`Steps.counts[t]` of them are live. Stages run in order, and each may read what earlier ones wrote.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Shape
from rnnx.backends.ir.contraction import Contraction
from rnnx.backends.ir.expr import MULTIPLY, Program
from rnnx.backends.ir.solver import Solver


class At(enum.IntEnum):
    """Where row r of step t lies in a slot. With R rows, and N live positions over all the steps:"""

    SHARED = enum.auto()  # 1 row, the same for all
    ROW = enum.auto()  # R rows, the same at every step
    STEP = enum.auto()  # N rows, step after step
    OLD = enum.auto()  # R + N rows, a state's history with the initial state first: before step t...
    NEW = enum.auto()  # ...and after it
    PING = enum.auto()  # 2R rows, a state without a history: the half that step t reads...
    PONG = enum.auto()  # ...and the half that it writes
    BEFORE = enum.auto()  # like OLD, for a state of which `Steps` may keep only some steps...
    AFTER = enum.auto()  # ...and like NEW


class Table(NamedTuple):
    """An axis along which the program itself computes an index."""

    size: int
    stride: int


class Ref(NamedTuple):
    """A run of columns in a slot, which is a dense matrix.

    In a nest, it is the columns `column + sum(index * strides)` instead, which lie among `width` neighbouring ones.
    """

    slot: int
    at: At
    column: int
    width: int
    strides: Shape = ()
    table: Table | None = None


class Matmul(NamedTuple):
    """`left @ weights[weight][:, column : column + gates * units]`, cut into its gates."""

    left: Ref
    weight: int
    column: int
    gates: int


class Store(NamedTuple):
    """What becomes of one output of a stage's program."""

    target: Ref
    add: bool = False  # added to what the target holds
    reduce: str | None = None  # a key of REDUCTIONS, over all the units; in a nest, over the axes of stride 0


class Stage(NamedTuple):
    """Matmuls, then a pointwise epilogue over `units` columns.

    The program's arguments are the gates of all the matmuls, then the loads. A load of width 1 is broadcast over the
    units. A stage never reads what it writes, but to add to it.

    A stage with `axes` is a nest of loops over them, and has no matmuls. There, the argument of a load with a table
    has an operand: the index into that table. An index outside it gives zero.

    A stage with a `solver` has that in place of a program. Its loads are the solver's operands, with their own axes,
    and its one axis runs over the result.
    """

    units: int
    matmuls: tuple[Matmul, ...]
    loads: tuple[Ref, ...]
    program: Program
    stores: tuple[Store, ...]
    axes: Shape = ()
    solver: Solver | None = None

    @property
    def contraction(self) -> Contraction | None:
        """If it is a nest that only sums the products of its two loads. A device may then run it as a matmul."""
        if not self.axes or self.program != MULTIPLY or self.stores[0].reduce != "sum":
            return None
        return Contraction.of(self.axes, *(ref.strides for ref in self.refs))

    @property
    def refs(self) -> list[Ref]:
        return [*self.loads, *(matmul.left for matmul in self.matmuls), *(store.target for store in self.stores)]

    def reduces(self, axis: int) -> bool:
        return any(store.reduce and not (self.axes and store.target.strides[axis]) for store in self.stores)


@dataclass(frozen=True, eq=False)
class Loop:
    stages: tuple[Stage, ...]
    widths: tuple[int, ...]  # of each slot
    backward: bool  # runs from the last step to the first
    built: dict[Hashable, Any] = field(default_factory=dict)  # what each device made of this loop

    @property
    def is_flat(self) -> bool:
        """Whether it has only vectors, and the whole history of those that it keeps."""
        is_checkpointed = any(ref.at in (At.BEFORE, At.AFTER) for stage in self.stages for ref in stage.refs)
        return not is_checkpointed and not any(stage.axes for stage in self.stages)

    @property
    def scratch_slots(self) -> set[int]:
        """Those that only pass values between the stages of a step. A device need not write them at all."""
        stores = [store for stage in self.stages for store in stage.stores]
        return {store.target.slot for store in stores if store.target.at is At.ROW and not store.add}


class Steps:
    """How many rows are live at each step, which never grows."""

    def __init__(self, counts: NDArray[np.integer], rows: int) -> None:
        self.rows = rows
        self.counts = counts
        self.starts: NDArray[np.integer] = counts.cumsum() - counts
        self.total = int(counts.sum())
        self.built: dict[Hashable, Any] = {}  # what each device made of these steps

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def dense(length: int, rows: int) -> Steps:
        """Equal calls share theirs, and so the tables that a device makes of them."""
        return Steps(np.full(length if rows else 0, rows), rows)

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def length(self) -> int:
        return len(self.counts)

    @property
    def started(self) -> int:
        """How many rows have any step."""
        return int(self.counts[0]) if len(self) else 0

    def lengths(self) -> NDArray[np.integer]:
        """How many steps each row is live for."""
        return (-self.counts).searchsorted(np.arange(0, -self.rows, -1))

    def first_rows(self, at: At) -> NDArray[np.integer]:
        """The index of row 0 in a slot, for each step."""
        return self.table[at]

    @functools.cached_property
    def table(self) -> dict[At, NDArray[np.integer]]:
        """All the `first_rows`."""
        new, zeros = self.rows + self.starts, np.zeros(len(self), np.int64)
        old, ping = zeros.copy(), zeros.copy()
        old[1:], ping[1::2] = new[:-1], self.rows
        moving = {At.STEP: self.starts, At.NEW: new, At.AFTER: new, At.OLD: old, At.BEFORE: old}
        return {At.SHARED: zeros, At.ROW: zeros, At.PING: ping, At.PONG: self.rows - ping, **moving}

    def height(self, at: At) -> int:
        """The number of rows in a slot."""
        if at in (At.OLD, At.NEW, At.BEFORE, At.AFTER):
            return self.rows + self.total
        if at is At.STEP:
            return self.total
        return 1 if at is At.SHARED else self.rows if at is At.ROW else 2 * self.rows

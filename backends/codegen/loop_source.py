"""What the schedules share when they turn a loop into C."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import DType
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.codegen.source import statements
from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Steps

_MOVING = (At.STEP, At.OLD, At.NEW, At.PING, At.PONG, At.BEFORE, At.AFTER)

# The columns of the table that `step_table` makes.
STEP_DEFINES = {"LIVE": 0, **{at.name: 1 + i for i, at in enumerate(_MOVING)}, "STEP_FIELDS": 1 + len(_MOVING)}


def step_lines(steps: Steps) -> NDArray[np.int32]:
    """A line for each step: the number of live rows, then where row 0 lies in each kind of slot."""
    return np.array([steps.counts, *map(steps.table.__getitem__, _MOVING)], np.int32).T


def step_table(device: Launcher, steps: Steps) -> Any:
    """A buffer with the `step_lines`."""
    if device not in steps.built:
        steps.built[device] = device.ints(step_lines(steps))
    return steps.built[device]


class LoopSource:
    """Collects a loop's sizes in a table, `dims`, so that the C holds only its structure."""

    def __init__(self, loop: Loop, dtype: DType) -> None:
        self.loop = loop
        self.dtype = dtype
        self.dims: list[int] = []

    def dim(self, value: int) -> str:
        self.dims.append(value)
        return f"dims[{len(self.dims) - 1}]"

    def slot_parameters(self) -> list[str]:
        return [f"GLOBAL real *slot{i}" for i in range(len(self.loop.widths))]

    def row_stride(self, ref: Ref) -> str:
        return self.dim(0 if ref.at is At.SHARED else self.loop.widths[ref.slot])

    def offset(self, ref: Ref, row: str, step: str = "step") -> str:
        """Within its slot, of the first column of `ref` in a row of a step."""
        if ref.at in _MOVING:
            row = f"({step}[{ref.at.name}] + {row})"
        return f"{row} * {self.row_stride(ref)} + {self.dim(ref.column)}"

    def address(self, ref: Ref, row: str, step: str = "step") -> str:
        """A pointer to that column."""
        return f"slot{ref.slot} + ({self.offset(ref, row, step)})"

    def locate(self, stage: Stage) -> list[str]:
        """Declares the pointers that `epilogue` uses, for the current `row`."""
        lines = [f"GLOBAL const real *const in{i} = {self.address(ref, 'row')};" for i, ref in enumerate(stage.loads)]
        for i, store in enumerate(stage.stores):
            lines.append(f"GLOBAL real *const out{i} = {self.address(store.target, 'row')};")
        return lines

    def epilogue(self, stage: Stage, gates: list[str], totals: dict[int, str]) -> list[str]:
        """The pointwise program for `n` units from `unit` on. Store i, if a reduction, is gathered in `totals[i]`."""
        loads = [f"K(*in{i})" if ref.width == 1 else f"load(in{i} + unit, n)" for i, ref in enumerate(stage.loads)]
        lines, results = statements(stage.program, [*gates, *loads], self.dtype)
        for i, (result, store) in enumerate(zip(results, stage.stores, strict=True)):
            if store.reduce:
                kept = f"keep_lanes({result}, n, {START[store.reduce]})"
                lines.append(f"{totals[i]} = rx_{store.reduce}({totals[i]}, {kept});")
            elif store.add:
                lines.append(f"store(load(out{i} + unit, n) + {result}, out{i} + unit, n);")
            else:
                lines.append(f"store({result}, out{i} + unit, n);")
        return lines


START = {"sum": "K(0)", "max": "K(-INFINITY)"}


def unit_by_unit(last: Stage, first: Stage) -> bool:
    """Whether each unit of the stage `first` depends only on the same unit of `last`, so they need no barrier."""
    if first.axes or last.axes:
        return False
    if first.matmuls or first.units != last.units or any(s.reduce for s in (*last.stores, *first.stores)):
        return False
    for writer, other in ((last, first), (first, last)):
        for written in (store.target for store in writer.stores if store.target.at is not At.STEP):
            operands = [matmul.left for matmul in other.matmuls]
            aligned = [*other.loads, *(store.target for store in other.stores)]
            columns = written.column, written.width
            risky = operands + [ref for ref in aligned if (ref.column, ref.width) != columns]
            start, end = written.column, written.column + written.width
            if any(ref.slot == written.slot and ref.column < end and start < ref.column + ref.width for ref in risky):
                return False
    return True

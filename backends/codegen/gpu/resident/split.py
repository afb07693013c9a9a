"""Divides a step between the loop and a kernel that follows it.

Warps never wait for each other. So where an axis is spread over several, a reduction along it is only partial in the
loop. Each warp exports its part, and whatever needs the whole is finished afterwards, for all the steps at once.
"""

from __future__ import annotations

from typing import NamedTuple

from rnnx.backends.codegen.gpu.resident.dataflow import Axes, Constant, Dataflow, Reduction, Value, Write
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.loop import At


class Split(NamedTuple):
    values: list[Value]  # that the loop computes, each after its operands
    levels: dict[Value, int]  # how many reductions, one after another, each has to wait for
    writes: list[Write]  # in the loop
    exports: list[Value]  # from the loop, for...
    deferred: list[Write]  # ...the writes that follow it


def reduced_axes(value: Value) -> Axes:
    return value.reduced if isinstance(value, Reduction) else Axes()


def split_step(flow: Dataflow, spread: Axes) -> Split | None:
    """For a layout that spreads these axes over warps. None if the recurrence itself reduces one of them."""
    partial: set[Value] = set()
    late: set[Value] = set()  # computed from partial ones
    for value in walk([*flow.updates.values(), *(write.value for write in flow.writes)]):
        if any(operand in partial or operand in late for operand in value.operands):
            if isinstance(value, Reduction):
                return None
            late.add(value)
        elif reduced_axes(value) & spread:
            partial.add(value)
    unfinished = partial | late
    writes = [write for write in flow.writes if write.value not in unfinished]
    deferred = [write for write in flow.writes if write.value in unfinished]
    if unfinished.intersection(flow.updates.values()) or any(ref.at not in (At.STEP, At.NEW) for ref, _ in deferred):
        return None
    after = walk([write.value for write in deferred], stop=lambda value: value not in late)
    exports = [value for value in after if value not in late and not isinstance(value, Constant)]
    values = walk([*flow.updates, *flow.updates.values(), *(write.value for write in writes), *exports])
    levels: dict[Value, int] = {}
    for value in values:
        levels[value] = max((levels[operand] for operand in value.operands), default=0) + isinstance(value, Reduction)
    return Split(values, levels, writes, exports, deferred)

"""Divides a step between the loop and a kernel that follows it.

A warp's state never waits for another warp. So where an axis is spread over several, a reduction along it is only
partial in the loop. The parts are exported, and whatever needs the whole is finished afterwards, for all the steps at
once.
"""

from __future__ import annotations

from typing import NamedTuple

from rnnx.backends.codegen.gpu.resident.dataflow import Axes, Constant, Dataflow, Reduction, Value, Write
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.loop import At


class Split(NamedTuple):
    values: list[Value]  # that the loop computes, each after its operands
    levels: dict[Value, int]  # after how many rounds of reductions each is there
    writes: list[Write]  # in the loop
    exports: list[Value]  # from the loop, for...
    deferred: list[Write]  # ...the writes that follow it

    def computed_at(self, value: Value) -> int:
        """A reduction is there only in the level after the one that adds it up."""
        return self.levels[value] - isinstance(value, Reduction)


def reduced_axes(value: Value) -> Axes:
    return value.reduced if isinstance(value, Reduction) else Axes()


def _levels(values: list[Value]) -> dict[Value, int]:
    """Each value is computed as late as it can be without adding a pass over the state, so that few are held."""
    earliest: dict[Value, int] = {}  # in which it can be computed. A reduction is there one level later
    for value in values:
        earliest[value] = max((earliest[each] + isinstance(each, Reduction) for each in value.operands), default=0)
    _, last_pass = max((len(value.axes | reduced_axes(value)), earliest[value]) for value in values)
    latest: dict[Value, int] = {}
    for value in reversed(values):
        level = latest.setdefault(value, max(earliest[value], last_pass))
        for operand in value.operands:
            needed_by = level - isinstance(operand, Reduction)
            latest[operand] = min(latest.get(operand, needed_by), needed_by)
    return {value: latest[value] + isinstance(value, Reduction) if value.operands else 0 for value in values}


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
    return Split(values, _levels(values), writes, exports, deferred)

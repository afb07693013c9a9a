"""Finds the heads or channels of a loop that do not depend on each other, and so can run in parallel, as rows do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from rnnx.backends.array import Shape
from rnnx.backends.ir.expr import MULTIPLY
from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Store


def _along_units(ref: Ref) -> Ref:
    return ref._replace(strides=(int(ref.width > 1),))


def epilogue_as_nest(stage: Stage, gates: Sequence[Ref] = ()) -> Stage:
    """A stage's pointwise work, as a nest of one axis. `gates` says where the results of its matmuls are."""
    stores = tuple(store._replace(target=_along_units(store.target)) for store in stage.stores)
    loads = tuple(map(_along_units, [*gates, *stage.loads]))
    return Stage(stage.units, (), loads, stage.program, stores, (stage.units,))


def as_nests(loop: Loop) -> Loop:
    """The same loop with only nests. Its added slots are the matmuls' results, then each matmul's weight columns."""
    widths, stages, gates_slot = [*loop.widths, 1], [], len(loop.widths)
    for stage in loop.stages:
        if stage.axes:
            stages.append(stage)
            continue
        units, gates = stage.units, list[Ref]()
        for left, _, _, count in stage.matmuls:
            columns = count * units
            weight = Ref(len(widths), At.SHARED, 0, left.width * columns, (columns, 1))
            results = Ref(gates_slot, At.ROW, len(gates) * units, columns, (0, 1))
            loads, store = (left._replace(strides=(1, 0)), weight), Store(results, reduce="sum")
            stages.append(Stage(weight.width, (), loads, MULTIPLY, (store,), (left.width, columns)))
            widths.append(weight.width)
            gates += [Ref(gates_slot, At.ROW, results.column + gate * units, units) for gate in range(count)]
        widths[gates_slot] = max(widths[gates_slot], len(gates) * units)
        stages.append(epilogue_as_nest(stage, gates))
    return Loop(tuple(stages), tuple(widths), loop.backward)


class Footprint(NamedTuple):
    """The columns from `low` to `high` of its slot that a ref may touch."""

    low: int
    high: int
    split: Hashable  # equal for refs whose first axes split these columns alike; None if that axis does not split them


def footprint(ref: Ref, stage: Stage) -> Footprint:
    moves = [(size - 1) * stride for size, stride in zip(stage.axes, ref.strides, strict=True)]
    moves += [(ref.table.size - 1) * ref.table.stride] if ref.table else []
    if min(moves) >= 0 and sum(moves[1:]) < ref.strides[0]:
        return Footprint(ref.column, ref.column + stage.axes[0] * ref.strides[0], "in runs")
    low = ref.column + sum(move for move in moves if move < 0)
    high = ref.column + sum(move for move in moves if move > 0) + 1
    is_split = ref.strides[0] and not ref.table
    return Footprint(low, high, (stage.axes, ref.strides) if is_split else None)


def footprints(stages: Iterable[Stage]) -> dict[tuple[Ref, Shape], Footprint]:
    """By a nest's ref and axes. A slice of every head, as a key is of a packed projection, gets that of the heads."""
    found = {(ref, stage.axes): footprint(ref, stage) for stage in stages for ref in stage.refs}
    whole: dict[tuple[int, int], Footprint] = {}  # the latest to start, by its slot and its length
    for (ref, axes), own in sorted(found.items(), key=lambda item: item[1].low):
        if own.split == "in runs" and not ref.table:
            around = whole.get((ref.slot, own.high - own.low), own)
            last = ref.column + sum((size - 1) * stride for size, stride in zip(axes[1:], ref.strides[1:], strict=True))
            is_inside = last < around.low + ref.strides[0]
            whole[ref.slot, own.high - own.low] = found[ref, axes] = around if is_inside else own
    return found


def independent_parts(nests: Loop) -> int:
    """Into how many equal parts the first axis of every stage can be split, with no dependence between them."""
    if any(stage.solver for stage in nests.stages):
        return 1
    found = footprints(nests.stages)
    written = {(store.target.slot, found[store.target, stage.axes]) for stage in nests.stages for store in stage.stores}
    touched = {(ref.slot, columns) for (ref, _), columns in found.items()}
    for (slot, a), (other, b) in itertools.product(written, touched):
        if slot == other and a.low < b.high and b.low < a.high and not (a == b and a.split):
            return 1
    return math.gcd(*(stage.axes[0] for stage in nests.stages))

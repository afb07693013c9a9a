"""The cost model that orders a nest's loops: which axis is vectorised, and which runs just outside that one."""

from __future__ import annotations

from collections.abc import Sequence

from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.expr import arguments_read, nodes, renumbered
from rnnx.backends.ir.loop import Ref, Stage, Store
from rnnx.backends.thresholds import cpu as thresholds


def _is_summed_in_registers(store: Store, lane: int, line: int) -> bool:
    return bool(store.reduce and store.target.strides[lane] and not store.target.strides[line])


def sums_lines(stage: Stage, lane: int, line: int) -> bool:
    """Whether a store reduces the axis `line` and keeps the vectorised one."""
    return any(_is_summed_in_registers(store, lane, line) for store in stage.stores)


def line_axis(stage: Stage, lane: int) -> int:
    others = [axis for axis in range(len(stage.axes)) if axis != lane]
    return max(reversed(others), key=lambda axis: (stage.axes[axis] > 1, sums_lines(stage, lane, axis)))


def _cost(stage: Stage, lane: int, lanes: int) -> float:
    """For each element, in loads of a vector. A sum that stays in registers is stored once for all its lines."""
    line, vectors = line_axis(stage, lane), ceil_div(stage.axes[lane], lanes)

    def move(ref: Ref) -> int:
        return 1 if ref.strides[lane] in (0, 1) else thresholds.GATHER_LOADS_PER_LANE * lanes

    moves = sum(map(move, stage.loads)) + sum(
        move(store.target) / (stage.axes[line] if _is_summed_in_registers(store, lane, line) else 1)
        for store in stage.stores
    )
    reductions = thresholds.LANE_REDUCTION_LOADS * stage.reduces(lane) / vectors
    return vectors / stage.axes[lane] * (moves + reductions + len(nodes(stage.program)))


def lane_axis(stage: Stage, lanes: int) -> int:
    return min(reversed(range(len(stage.axes))), key=lambda axis: _cost(stage, axis, lanes))


def _with_stores(stage: Stage, numbers: Sequence[int]) -> Stage:
    program = tuple(stage.program[number] for number in numbers)
    read = sorted(arguments_read(program))
    loads, stores = tuple(stage.loads[number] for number in read), tuple(stage.stores[number] for number in numbers)
    return stage._replace(loads=loads, program=renumbered(program, read), stores=stores)


def separated(stage: Stage, lanes: int) -> list[Stage]:
    """The stage as several nests, if its reductions want different vectors, as a small matmul's two gradients do."""

    def cost(nest: Stage) -> float:
        return _cost(nest, lane_axis(nest, lanes), lanes)

    numbers = range(len(stage.stores))
    for number, store in enumerate(stage.stores):
        if store.reduce and len(numbers) > 1:
            alone = _with_stores(stage, [number])
            rest = _with_stores(stage, [other for other in numbers if other != number])
            if cost(alone) + cost(rest) < cost(stage):
                return [alone, *separated(rest, lanes)]
    return [stage]

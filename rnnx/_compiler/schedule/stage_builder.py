"""Builds a loop's stages from what each must write."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rnnx._compiler.ir import lowered_ops, ops
from rnnx._compiler.ir.lowered_ops import Read
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx._compiler.schedule.buffers import BufferRef, SlotName, Slots
from rnnx._compiler.schedule.column_blocks import Fold, Load, MatmulColumns
from rnnx.backends.array import Shape
from rnnx.backends.ir.expr import Expr, arg, call, lift, walk
from rnnx.backends.ir.loop import At, Loop, Matmul, Ref, Stage, Store
from rnnx.backends.thresholds import compiler as thresholds

_ARITHMETIC = ("add", "sub", "mul", "neg", "where", "lt", "le", "eq", "ne")


class Scheduled(NamedTuple):
    """A loop, and what to give it."""

    loop: Loop
    slots: tuple[tuple[SlotName, At], ...]  # the name and the layout of each
    weights: tuple[lowered_ops.Matmul, ...]  # the captured tensor of each, and whether it is transposed


class Write(NamedTuple):
    value: Node  # a column block, or a nest's term
    target: BufferRef
    add: bool = False
    reduce: str | None = None


@dataclass
class StageBuilder:
    """It is given its writes first, and then finds its loads."""

    units: int
    axes: Shape
    writes: list[Write] = field(default_factory=list)
    loads: dict[Node, BufferRef] = field(default_factory=dict)

    def needs(self, is_known: Callable[[Node], bool]) -> list[Node]:
        """All that its writes are made of, down to what is known. A read from a table still needs its index."""
        values = (write.value for write in self.writes)
        return walk(values, lambda value: not isinstance(value.op, Read) and is_known(value))


@functools.lru_cache(maxsize=4096)
def _is_cheaper_than_a_load(term: Node) -> bool:
    work = [node for node in walk([term]) if node.operands]
    return len(work) <= thresholds.MAX_RECOMPUTED_OPERATIONS and all(ops.is_call(node, *_ARITHMETIC) for node in work)


def find_loads(
    stages: Sequence[StageBuilder],
    given: dict[Node, BufferRef],
    locate: Callable[[Node], BufferRef],
    scratch: Callable[[int], BufferRef],
) -> None:
    """A stage loads what an earlier one computed. The earlier one then writes it, unless it does already."""
    written = dict(given)
    computed_by: dict[Node, StageBuilder] = {}

    def is_known(value: Node) -> bool:
        return value in written or value in computed_by or isinstance(value.op, (Load, Read))

    for stage in stages:
        needed = stage.needs(is_known)
        for value in filter(is_known, needed):
            if isinstance(value.op, (Load, Read)):
                written[value] = locate(value)
            elif value not in written:
                spill = scratch(value.width)
                written[value] = spill.viewed(View.dense(stage.axes)) if stage.axes else spill
                computed_by[value].writes.append(Write(value, written[value]))
            stage.loads[value] = written[value]

        for value in [value for value in needed if value.width > 1 and not is_known(value)]:
            if not (stage.axes and _is_cheaper_than_a_load(value)):
                computed_by[value] = stage

        for value, target, add, reduction in stage.writes:
            is_whole = bool(stage.axes) or value.width == target.width
            if reduction and not stage.axes:
                written[Node(Fold(reduction, stage.units), (value,), (), value.dtype)] = target
            elif is_whole and not (add or reduction or isinstance(value.op, ops.Constant)):
                written.setdefault(value, target)


class _Assembler:
    """Numbers the slots and the weights of one loop as its stages first use them."""

    def __init__(self, operand_of: Callable[[Node], BufferRef]) -> None:
        self._operand_of = operand_of
        self.slots: dict[SlotName, tuple[int, At]] = {}
        self.weights: dict[lowered_ops.Matmul, int] = {}

    def _ref(self, buffer: BufferRef) -> Ref:
        number, _ = self.slots.setdefault(buffer.slot, (len(self.slots), buffer.at))
        return Ref(number, buffer.at, buffer.column, buffer.width, buffer.strides, buffer.table)

    def _matmuls(self, gates: Sequence[MatmulColumns], units: int) -> tuple[Matmul, ...]:
        """Neighbouring gates share one."""
        found: list[Matmul] = []
        for before, gate in zip([None, *gates], gates, strict=False):
            if before == MatmulColumns(gate.source, gate.start - units):
                found[-1] = found[-1]._replace(gates=found[-1].gates + 1)
                continue
            assert isinstance(gate.source.op, lowered_ops.Matmul)
            weight = self.weights.setdefault(gate.source.op, len(self.weights))
            found.append(Matmul(self._ref(self._operand_of(gate.source)), weight, gate.start, 1))
        return tuple(found)

    def stage(self, builder: StageBuilder) -> Stage:
        first = builder.writes[0]
        if isinstance(first.value.op, ops.Solve) and first.value not in builder.loads:
            operands = tuple(self._ref(builder.loads[read]) for read in first.value.operands)
            result = Store(self._ref(first.target))
            return Stage(builder.units, (), operands, (), (result,), builder.axes, solver=first.value.op.solver)
        needed = builder.needs(builder.loads.__contains__)
        gates = {x: x.op for x in needed if isinstance(x.op, MatmulColumns) and x not in builder.loads}
        sources = list(dict.fromkeys(gate.source for gate in gates.values()))
        in_order = sorted(gates, key=lambda value: (sources.index(gates[value].source), gates[value].start))
        arguments = {value: number for number, value in enumerate([*in_order, *builder.loads])}

        program: dict[Node, Expr] = {}
        for value in needed:
            match value.op:
                case Read():
                    program[value] = arg(arguments[value], *(program[index] for index in value.operands))
                case _ if value in arguments:
                    program[value] = arg(arguments[value])
                case ops.Constant(number):
                    program[value] = lift(number)
                case ops.Pointwise(function):
                    program[value] = call(function, *(program[operand] for operand in value.operands))
        return Stage(
            units=builder.units,
            matmuls=self._matmuls([gates[value] for value in in_order], builder.units),
            loads=tuple(map(self._ref, builder.loads.values())),
            program=tuple(program[write.value] for write in builder.writes),
            stores=tuple(Store(self._ref(write.target), write.add, write.reduce) for write in builder.writes),
            axes=builder.axes,
        )


def assemble(
    builders: Sequence[StageBuilder], operand_of: Callable[[Node], BufferRef], slots: Slots, backward: bool
) -> Scheduled:
    """`operand_of` gives where a matmul's operand is."""
    assembler = _Assembler(operand_of)
    stages = tuple(map(assembler.stage, builders))
    loop = Loop(stages, tuple(slots.widths[name] for name in assembler.slots), backward)
    names = tuple((name, at) for name, (_, at) in assembler.slots.items())
    return Scheduled(loop, names, tuple(assembler.weights))

"""Orders column blocks and nests into the stages of a loop.

A stage ends where a whole row is needed at once: before a matmul or a nest reads it, or a reduction's result is read.
A value's level counts the stage ends that it must wait for. What is written at one level and shape shares a stage.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.lowered_ops import Nest, Read
from rnnx._compiler.ir.node import Node
from rnnx._compiler.schedule.buffers import BufferRef, Internal, Slots
from rnnx._compiler.schedule.column_blocks import ColumnBlocks, Fold, Load, MatmulColumns
from rnnx._compiler.schedule.stage_builder import Scheduled, StageBuilder, Write, assemble, find_loads
from rnnx.backends.array import Shape
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.loop import At


class Stored(NamedTuple):
    buffer: BufferRef
    level: int  # from which it can be read


class _StageKey(NamedTuple):
    level: int
    units: int
    axes: Shape
    only: Write | None  # of a stage that nothing else may join


def as_state(node: Node) -> tuple[Node, int] | None:
    """The state that a node is, or is a slice of, and its first column there."""
    whole, column = (node.operands[0], node.op.start) if isinstance(node.op, ops.Slice) else (node, 0)
    return (whole, column) if isinstance(whole.op, ops.State) else None


class LoopBuilder:
    def __init__(self, blocks: ColumnBlocks, slots: Slots, locate_leaf: Callable[[Node], BufferRef], name: str) -> None:
        self._blocks, self._slots, self._locate_leaf, self._name = blocks, slots, locate_leaf, name
        self.given: dict[Node, BufferRef] = {}  # blocks and nests that are in memory when a step starts
        self.targets: dict[Node, BufferRef] = {}  # where a node or a fold should go, if it is written at all
        self._stages: dict[_StageKey, StageBuilder] = {}
        self._levels: dict[Node, int] = {}
        self._in_memory: dict[Node, Stored] = {}
        self._operands: dict[Node, Stored] = {}  # where nests and loads find nodes
        self._single_numbers: dict[Node, BufferRef] = {}  # folds and matmuls of width 1, which later stages broadcast

    def _scratch(self, width: int) -> BufferRef:
        return self._slots.allocate(Internal("scratch", self._name), At.ROW, width)

    def _add(self, level: int, units: int, write: Write, axes: Shape = (), is_alone: bool = False) -> None:
        key = _StageKey(level, units, axes, write if is_alone else None)
        self._stages.setdefault(key, StageBuilder(units, axes)).writes.append(write)

    def write(self, node: Node, target: BufferRef, add: bool = False) -> int:
        """Write a whole node. Returns the level from which it can be read."""
        if isinstance(node.op, Nest) and node not in self.given:
            level = max((self._operand(operand).level for operand in node.operands), default=0)
            for term, into, reduction, is_tiled in node.op.statements:
                is_alone = is_tiled or isinstance(term.op, ops.Solve)
                self._add(level, into.size, Write(term, target.viewed(into), add, reduction), into.sizes, is_alone)
            if not add and node not in self.targets:
                self._in_memory.setdefault(node, Stored(target, level + 1))
            return level + 1
        levels = []
        for block, column, width in self._blocks.of(node):
            levels.append(self._level(block))
            self._add(levels[-1], width, Write(block, target.part(column, width), add))
        return max(levels) + 1

    def save(self, value: Node) -> None:
        """Write a block or a nest to its target."""
        if isinstance(value.op, Nest):
            self.in_memory(value)
            return
        level = self._level(value)
        if value not in self._single_numbers:
            self._add(level, value.width, Write(value, self.targets[value]))

    def in_memory(self, node: Node) -> Stored:
        """Where a whole node can be read. It is written to its target, if it has one."""
        if node not in self._in_memory:
            if node not in self.targets and (found := as_state(node)):
                state, column = found
                self._in_memory[node] = Stored(self._locate_leaf(state).part(column, node.width), 0)
            else:
                target = self.targets.get(node) or self._scratch(node.width)
                self._in_memory[node] = Stored(target, self.write(node, target))
        return self._in_memory[node]

    def _operand(self, node: Node) -> Stored:
        if node not in self._operands:
            self._operands[node] = self._find(node)
        return self._operands[node]

    def _find(self, node: Node) -> Stored:
        """Like `in_memory`, but with no copy of what lies anywhere already."""
        (block, _, width), *others = self._blocks.of(node)
        is_one_block = not others and block.width == width
        if node in self.given:
            return Stored(self.given[node], 0)
        if is_one_block and block in self.given:
            return Stored(self.given[block], 0)
        if isinstance(node.op, ops.Leaf) and not isinstance(node.op, ops.Constant):
            return Stored(self._locate_leaf(node), 0)
        if is_one_block and isinstance(block.op, Fold):
            level = self._level(block)
            return Stored(self._single_numbers[block], level)
        return self.in_memory(node)

    def _level(self, root: Node) -> int:
        for block in walk([root], lambda block: block in self._levels or block in self.given):
            if block not in self._levels:
                self._levels[block] = 0 if block in self.given else self._schedule(block)
        return self._levels[root]

    def _schedule(self, block: Node) -> int:
        """The level of a block whose operands have theirs."""
        op = block.op
        if isinstance(op, MatmulColumns):
            level = self.in_memory(op.source.operands[0]).level
        elif isinstance(op, Load):
            level = self._operand(op.source).level
        else:
            level = max((self._levels[operand] for operand in block.operands), default=0)

        if isinstance(op, Fold) or (isinstance(op, MatmulColumns) and block.width == 1):
            target = self._single_numbers[block] = self.targets.get(block) or self._scratch(1)
            if isinstance(op, Fold):
                self._add(level, op.units, Write(block.operands[0], target, reduce=op.kind))
            else:
                self._add(level, 1, Write(block, target))
            return level + 1
        return level

    def _locate(self, value: Node) -> BufferRef:
        op = value.op
        assert isinstance(op, (Load, Read))
        whole = self._operands[op.source].buffer
        return whole.part(op.start, value.width) if isinstance(op, Load) else whole.viewed(op.view, op.table)

    def finish(self) -> Scheduled:
        # Within a level, stages keep the order in which they were first asked for, which no size affects.
        stages = [self._stages[key] for key in sorted(self._stages, key=lambda key: key.level)]
        find_loads(stages, self.given, self._locate, self._scratch)

        def operand_of(matmul: Node) -> BufferRef:
            return self._in_memory[matmul.operands[0]].buffer

        return assemble(stages, operand_of, self._slots, backward=self._name == "backward")

"""Orders pieces and nests into the stages of a loop.

A stage ends where a whole row is needed at once: before a product or a nest reads it, or a reduction's result is read.
A value's level counts the stage ends that it must wait for. What is written at one level and shape shares a stage.
"""

from __future__ import annotations

from collections.abc import Callable

from rnnx._compiler.schedule.buffers import Place, Slots
from rnnx._compiler.schedule.segments import Pieces
from rnnx._compiler.schedule.stage_builder import Compiled, Draft, Write, compiled, find_loads
from rnnx.backends.array import Shape
from rnnx.backends.ir.expr import Expr, walk
from rnnx.backends.ir.loop import At


class LoopBuilder:
    def __init__(self, pieces: Pieces, slots: Slots, leaf_place: Callable[[Expr], Place], name: str) -> None:
        self._pieces, self._slots, self._leaf_place, self._name = pieces, slots, leaf_place, name
        self.given: dict[Expr, Place] = {}  # pieces and nests that are in memory when a step starts
        self.homes: dict[Expr, Place] = {}  # where a node or a fold should go, if it is written at all
        self._drafts: dict[tuple[int, int, Shape], Draft] = {}
        self._levels: dict[Expr, int] = {}
        self._in_memory: dict[Expr, tuple[Place, int]] = {}  # nodes, and the level from which they can be read
        self._narrow: dict[Expr, Place] = {}  # folds and gates of width 1, which later stages broadcast
        self._operands: dict[Expr, tuple[Place, int]] = {}  # where nests and loads find nodes, and from which level

    def _scratch(self, width: int) -> Place:
        return self._slots.allocate(("scratch", self._name), At.ROW, width)

    def _add(self, level: int, units: int, write: Write, axes: Shape = ()) -> None:
        self._drafts.setdefault((level, units, axes), Draft(units, axes)).writes.append(write)

    def write(self, node: Expr, place: Place, add: bool = False) -> int:
        """Write a whole node. Returns the level from which it can be read."""
        if node.op == "nest" and node not in self.given:
            level = max((self._operand(operand)[1] for operand in node.args), default=0)
            for term, into, reduction in node.attr:
                self._add(level, into.size, Write(term, place.viewed(into), add, reduction), into.sizes)
            if not add and node not in self.homes:
                self._in_memory.setdefault(node, (place, level + 1))
            return level + 1
        levels = []
        for piece, column, width in self._pieces.of(node):
            levels.append(self._level(piece))
            self._add(levels[-1], width, Write(piece, place.part(column, width), add))
        return max(levels) + 1

    def keep(self, value: Expr) -> None:
        """Write a piece or a nest to its home."""
        if value.op == "nest":
            self.in_memory(value)
            return
        level = self._level(value)
        if value not in self._narrow:
            self._add(level, value.width, Write(value, self.homes[value]))

    @staticmethod
    def is_state(node: Expr) -> bool:
        return (node.args[0] if node.op == "slice" else node).op == "state"

    def in_memory(self, node: Expr) -> tuple[Place, int]:
        """Where a whole node can be read, and from which level. It is written to its home, if it has one."""
        if node not in self._in_memory:
            if self.is_state(node) and node not in self.homes:
                whole, column = (node.args[0], node.attr) if node.args else (node, 0)
                self._in_memory[node] = self._leaf_place(whole).part(column, node.width), 0
            else:
                place = self.homes.get(node) or self._scratch(node.width)
                self._in_memory[node] = place, self.write(node, place)
        return self._in_memory[node]

    def _operand(self, node: Expr) -> tuple[Place, int]:
        """Like `in_memory`, but with no copy of what lies anywhere already."""
        if node not in self._operands:
            (piece, _, width), *others = self._pieces.of(node)
            single = piece if not others and piece.width == width else None
            if node in self.given or single in self.given:
                found = self.given[node if node in self.given else piece], 0
            elif not node.args and node.op not in ("const", "nest"):
                found = self._leaf_place(node), 0
            elif single is not None and piece.op == "fold":
                level = self._level(piece)
                found = self._narrow[piece], level
            else:
                found = self.in_memory(node)
            self._operands[node] = found
        return self._operands[node]

    def _level(self, root: Expr) -> int:
        levels = self._levels
        for piece in walk([root], lambda p: p in levels or p in self.given):
            if piece in levels:
                continue
            if piece in self.given:
                levels[piece] = 0
                continue
            if piece.op == "gate":
                level = self.in_memory(piece.attr.node.args[0])[1]
            elif piece.op == "load":
                level = self._operand(piece.attr.node)[1]
            else:
                level = max((levels[a] for a in piece.args), default=0)
            if piece.op == "fold" or (piece.op == "gate" and piece.width == 1):
                place = self._narrow[piece] = self.homes.get(piece) or self._scratch(1)
                value, (reduction, units) = (piece.args[0], piece.attr) if piece.args else (piece, (None, 1))
                self._add(level, units, Write(value, place, reduce=reduction))
                level += 1
            levels[piece] = level
        return levels[root]

    def _locate(self, value: Expr) -> Place:
        place = self._operands[value.attr.node][0]
        if value.op == "load":
            return place.part(value.attr.start, value.width)
        return place.viewed(value.attr.view, value.attr.table)

    def finish(self) -> Compiled:
        # Within a level, stages keep the order in which they were first asked for, which no size affects.
        drafts = [self._drafts[key] for key in sorted(self._drafts, key=lambda key: key[0])]
        find_loads(drafts, self.given, self._locate, self._scratch)
        return compiled(drafts, lambda node: self._in_memory[node.args[0]][0], self._slots, self._name == "backward")

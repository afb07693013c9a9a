"""Orders pieces into the stages of a loop.

A stage ends where a whole row is needed at once: before a product's left factor is read, or a reduction's result.
A piece's level counts the stage ends that it must wait for. What is written at one level and width shares a stage.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rnnx._compiler.pieces import Pieces
from rnnx.backends.expr import Expr, arg, call, walk
from rnnx.backends.loop import At, Loop, Product, Ref, Stage, Store

SlotName = tuple[str, Any]


class Place(NamedTuple):
    """Like a Ref, in a slot that goes by name."""

    slot: SlotName
    at: At
    column: int
    width: int

    def part(self, column: int, width: int) -> Place:
        return Place(self.slot, self.at, self.column + column, width)


class Slots:
    """The slots of a plan. A slot grows as runs of its columns are handed out."""

    def __init__(self) -> None:
        self.widths: dict[SlotName, int] = {}

    def allocate(self, slot: SlotName, at: At, width: int) -> Place:
        column = self.widths.get(slot, 0)
        self.widths[slot] = column + width
        return Place(slot, at, column, width)


class Compiled(NamedTuple):
    loop: Loop
    slots: tuple[tuple[SlotName, At], ...]  # what each of the loop's slots is called, and how it is laid out
    weights: tuple[tuple[int, bool], ...]  # likewise its weights, as graph.Weight


class _Write(NamedTuple):
    piece: Expr
    place: Place
    add: bool = False
    reduce: str | None = None


@dataclass
class _Draft:
    units: int
    writes: list[_Write] = field(default_factory=list)
    loads: dict[Expr, Place] = field(default_factory=dict)


class LoopBuilder:
    def __init__(self, pieces: Pieces, slots: Slots, leaf_place: Callable[[Expr], Place], backward: bool) -> None:
        self._pieces, self._slots, self._leaf_place, self._backward = pieces, slots, leaf_place, backward
        self.given: dict[Expr, Place] = {}  # pieces that are in memory when a step starts
        self.homes: dict[Expr, Place] = {}  # where a node or a fold should go, if it is written at all
        self._drafts: dict[tuple[int, int], _Draft] = {}
        self._levels: dict[Expr, int] = {}
        self._in_memory: dict[Expr, tuple[Place, int]] = {}  # nodes, and the level from which they can be read
        self._narrow: dict[Expr, Place] = {}  # folds and gates of width 1, which later stages broadcast

    def _scratch(self, width: int) -> Place:
        return self._slots.allocate(("scratch", self._backward), At.ROW, width)

    def _draft(self, level: int, units: int) -> _Draft:
        return self._drafts.setdefault((level, units), _Draft(units))

    def write(self, node: Expr, place: Place, add: bool = False) -> int:
        """Write a whole node. Returns the level from which it can be read."""
        levels = []
        for piece, column, width in self._pieces.of(node):
            levels.append(self._level(piece))
            self._draft(levels[-1], width).writes.append(_Write(piece, place.part(column, width), add))
        return max(levels) + 1

    def keep(self, piece: Expr) -> None:
        """Write a piece to its home."""
        level = self._level(piece)
        if piece not in self._narrow:
            self._draft(level, piece.width).writes.append(_Write(piece, self.homes[piece]))

    @staticmethod
    def is_state(node: Expr) -> bool:
        return (node.args[0] if node.op == "slice" else node).op == "state"

    def in_memory(self, node: Expr) -> tuple[Place, int]:
        """Where a whole node can be read, and from which level. It is written there if need be."""
        if node not in self._in_memory:
            if self.is_state(node):
                whole, column = (node.args[0], node.attr) if node.args else (node, 0)
                self._in_memory[node] = self._leaf_place(whole).part(column, node.width), 0
            else:
                place = self.homes.get(node) or self._scratch(node.width)
                self._in_memory[node] = place, self.write(node, place)
        return self._in_memory[node]

    def _level(self, root: Expr) -> int:
        levels = self._levels
        for piece in walk([root], lambda p: p in levels or p in self.given):
            if piece in levels:
                continue
            if piece in self.given:
                levels[piece] = 0
                continue
            if piece.op == "gate":
                level = self.in_memory(piece.attr[0].args[0])[1]
            else:
                level = max((levels[a] for a in piece.args), default=0)
            if piece.op == "fold" or (piece.op == "gate" and piece.width == 1):
                place = self._narrow[piece] = self.homes.get(piece) or self._scratch(1)
                value, (reduction, units) = (piece.args[0], piece.attr) if piece.args else (piece, (None, 1))
                self._draft(level, units).writes.append(_Write(value, place, reduce=reduction))
                level += 1
            levels[piece] = level
        return levels[root]

    def _find_loads(self, drafts: list[_Draft]) -> None:
        """A stage loads what an earlier one computed. The earlier one then writes it, unless it does already."""
        written = dict(self.given)
        computed: dict[Expr, _Draft] = {}

        def is_known(piece: Expr) -> bool:
            return piece in written or piece in computed or piece.op == "load"

        for draft in drafts:
            needed = walk((write.piece for write in draft.writes), is_known)
            for piece in filter(is_known, needed):
                if piece.op == "load":
                    written[piece] = self._leaf_place(piece.attr[0]).part(piece.attr[1], piece.width)
                elif piece not in written:
                    written[piece] = self._scratch(piece.width)
                    computed[piece].writes.append(_Write(piece, written[piece]))
                draft.loads[piece] = written[piece]
            computed.update((piece, draft) for piece in needed if piece.width > 1 and not is_known(piece))
            for piece, place, add, reduction in draft.writes:
                if reduction:
                    written[Expr("fold", (piece,), (reduction, draft.units))] = place
                elif not add and piece.width == place.width and piece.op != "const":
                    written.setdefault(piece, place)

    def finish(self) -> Compiled:
        # Within a level, stages keep the order in which they were first asked for, which no size affects.
        drafts = [self._drafts[key] for key in sorted(self._drafts, key=lambda key: key[0])]
        self._find_loads(drafts)
        slots: dict[SlotName, tuple[int, At]] = {}
        weights: dict[tuple[int, bool], int] = {}

        def ref(place: Place) -> Ref:
            return Ref(slots.setdefault(place.slot, (len(slots), place.at))[0], *place[1:])

        def stage(draft: _Draft) -> Stage:
            needed = walk((write.piece for write in draft.writes), draft.loads.__contains__)
            gates = [piece for piece in needed if piece.op == "gate" and piece not in draft.loads]
            order = list(dict.fromkeys(gate.attr[0] for gate in gates))
            gates.sort(key=lambda gate: (order.index(gate.attr[0]), gate.attr[1]))
            products: list[Product] = []
            for before, gate in zip([None, *gates], gates, strict=False):
                node, column = gate.attr
                if before is not None and before.attr == (node, column - draft.units):
                    products[-1] = products[-1]._replace(gates=products[-1].gates + 1)
                else:
                    left = ref(self._in_memory[node.args[0]][0])
                    products.append(Product(left, weights.setdefault(node.attr, len(weights)), column, 1))
            values = {piece: arg(i) for i, piece in enumerate([*gates, *draft.loads])}
            for piece in needed:
                if piece not in values:
                    values[piece] = call(piece.op, *(values[a] for a in piece.args)) if piece.args else piece
            loads = tuple(map(ref, draft.loads.values()))
            stores = tuple(Store(ref(write.place), write.add, write.reduce) for write in draft.writes)
            return Stage(draft.units, tuple(products), loads, tuple(values[w.piece] for w in draft.writes), stores)

        stages = tuple(map(stage, drafts))
        loop = Loop(stages, tuple(self._slots.widths[name] for name in slots), self._backward)
        return Compiled(loop, tuple((name, at) for name, (_, at) in slots.items()), tuple(weights))

"""Removes slices and concatenations from a lowered graph, by cutting its nodes into blocks of columns.

An LSTM's one node of 4H gates becomes four blocks of H, which then meet, unit by unit, in one epilogue. A block is a
node too: a constant, a pointwise function of other blocks, or one of the three operations here.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.lowered_ops import Matmul, Nest
from rnnx._compiler.ir.node import Node, Operation
from rnnx._compiler.passes.cuts import aligned_operands, find_cuts
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.functions import REDUCTIONS


@dataclass(frozen=True, slots=True)
class Load(ops.Leaf):
    """Columns of a leaf, which is in memory, or of a nest, which must be there first."""

    source: Node
    start: int


@dataclass(frozen=True, slots=True)
class MatmulColumns(ops.Leaf):
    """Columns of a matmul, such as one gate. Its operand must be in memory first."""

    source: Node
    start: int


@dataclass(frozen=True, slots=True)
class Fold(Operation):
    """Its operand, over so many units, reduced to one number."""

    kind: str
    units: int


class Placed(NamedTuple):
    """A block in a node. One of width 1 may stand for more columns, over which it is broadcast."""

    block: Node
    column: int
    width: int


def _pointwise(function: str, *blocks: Node) -> Node:
    return Node(ops.Pointwise(function), blocks, (max(block.width for block in blocks),), blocks[0].dtype)


class ColumnBlocks:
    def __init__(self, roots: Sequence[Node]) -> None:
        self._cuts = find_cuts(roots)
        self._block = functools.cache(self._make_block)
        self.all_of(self._cuts)  # operands first, which keeps the recursion shallow

    def of(self, node: Node) -> list[Placed]:
        spans = itertools.pairwise(sorted(self._cuts[node]))
        return [Placed(self._block(node, start, end - start), start, end - start) for start, end in spans]

    def all_of(self, nodes: Iterable[Node]) -> list[Node]:
        return [placed.block for node in nodes for placed in self.of(node)]

    def reachable(self, nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda block: False) -> list[Node]:
        """Every block that these nodes need, also through what matmuls and nests read, but not through `stop`."""
        found: dict[Node, None] = {}
        while blocks := self.all_of(nodes):
            new = [block for block in walk(blocks, lambda b: b in found or stop(b)) if block not in found]
            found.update(dict.fromkeys(new))
            sources = [b.op.source for b in new if isinstance(b.op, (Load, MatmulColumns)) and not stop(b)]
            nodes = dict.fromkeys(operand for source in sources for operand in source.operands)
        return list(found)

    def _make_block(self, node: Node, start: int, width: int) -> Node:
        """The columns lie between two neighbouring cuts of the node, and so of every operand that it lines up with."""
        match node.op:
            case ops.Constant():
                return node
            case ops.Leaf() | Nest():
                return Node(Load(node, start), (), (width,), node.dtype)
            case Matmul():
                return Node(MatmulColumns(node, start), (), (width,), node.dtype)
            case ops.Slice() | ops.Concat():
                operand, shift = next((x, at) for x, at in aligned_operands(node) if at <= start < at + x.width)
                return self._block(operand, start - shift, width)
            case ops.Strided():  # the broadcast of one number, since any other view is in a nest
                return self._block(node.operands[0], 0, 1)
            case ops.Reduce(kind):  # to one number, likewise
                folds = [
                    Node(Fold(kind, units), (block,), (), node.dtype) if units > 1 else block
                    for block, _, units in self.of(node.operands[0])
                ]
                return functools.reduce(functools.partial(_pointwise, REDUCTIONS[kind][0]), folds)
            case ops.Pointwise(function):
                blocks = [self._block(x, start, width) if x.width > 1 else self._block(x, 0, 1) for x in node.operands]
                zero = build.constant(0, node.dtype)
                if function == "add" and zero in blocks:  # from the gradients of slices
                    return blocks[1] if blocks[0] is zero else blocks[0]
                return _pointwise(function, *blocks)
        raise NotImplementedError(f"{type(node.op).__name__} should have been lowered.")

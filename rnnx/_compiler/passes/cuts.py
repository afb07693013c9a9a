"""Where slices and concatenations cut a graph's nodes into blocks of columns that can be computed apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.node import Node
from rnnx.backends.ir.expr import walk
from rnnx.backends.thresholds import compiler as thresholds


def aligned_operands(node: Node) -> Iterator[tuple[Node, int]]:
    """The operands whose columns line up with the node's, each with the node's column at which it starts."""
    match node.op:
        case ops.Slice(start):
            yield node.operands[0], -start
        case ops.Concat(lines=1):
            starts = itertools.accumulate((operand.width for operand in node.operands), initial=0)
            yield from zip(node.operands, starts, strict=False)
        case ops.Pointwise():
            yield from ((operand, 0) for operand in node.operands if operand.width == node.width)


def find_cuts(roots: Sequence[Node]) -> dict[Node, set[int]]:
    """The columns at which to cut each node, its two ends included.

    Only the last sweep is needed for right results. The others make all the readers of a matmul agree on its blocks,
    so that it is computed once. They stop short of a fixed point, which for a shifted slice is every column.
    """
    order = walk(roots)
    cuts = {node: {0, node.width} for node in order}

    def spread(source: Node, target: Node, shift: int) -> None:
        cuts[target].update(cut + shift for cut in cuts[source] if 0 < cut + shift < target.width)

    for _ in range(2):
        for node in reversed(order):
            for operand, start in aligned_operands(node):
                spread(node, operand, -start)
        for node in order:
            for operand, start in aligned_operands(node):
                spread(operand, node, start)
    return cuts


def has_too_many_blocks(nodes: Sequence[Node]) -> bool:
    """Slices that are shifted against each other, as by `roll`, cut everything into many small blocks."""
    blocks = sum(len(cuts) - 1 for cuts in find_cuts(nodes).values())
    return blocks > thresholds.FREE_COLUMN_BLOCKS + thresholds.COLUMN_BLOCKS_PER_NODE * len(nodes)

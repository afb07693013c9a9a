"""Decides what the forward loop saves for the backward one, and what that computes again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.lowered_ops import Nest
from rnnx._compiler.ir.node import Node
from rnnx._compiler.schedule.buffers import BufferRef
from rnnx._compiler.schedule.column_blocks import ColumnBlocks, Fold, Load, MatmulColumns
from rnnx.backends.ir.expr import walk


class Residuals(NamedTuple):
    kept: dict[Node, BufferRef]  # blocks and nests that outlast their step anyway
    saved: list[Node]  # those that need room on the tape


def _loaded_nest(block: Node) -> Node | None:
    return block.op.source if isinstance(block.op, Load) and isinstance(block.op.source.op, Nest) else None


def _is_maximum(node: Node) -> bool:
    if isinstance(node.op, Nest):
        return node.op.statements[0].reduction == "max"
    return isinstance(node.op, Fold) and node.op.kind == "max"


def _kept_anyway(blocks: ColumnBlocks, lasting: Mapping[Node, BufferRef]) -> dict[Node, BufferRef]:
    kept = {node: buffer for node, buffer in lasting.items() if isinstance(node.op, Nest)}
    for node, buffer in lasting.items():
        for block, column, width in blocks.of(node):
            if block.width == width and not isinstance(block.op, (Load, ops.Constant)):
                kept[block] = buffer.part(column, width)
    return kept


def choose(
    blocks: ColumnBlocks,
    outputs: Sequence[Node],
    lasting: Mapping[Node, BufferRef],
    roots: Sequence[Node],
    is_bulky: Callable[[Node], bool],
) -> Residuals:
    """The forward values from which `roots` can be computed, given that the nodes `lasting` are there.

    A value is computed again if it is a pointwise function of others that are kept anyway, or if it is bulky.
    """
    kept = _kept_anyway(blocks, lasting)
    forward_nodes, forward_blocks = set(walk(outputs)), set(blocks.reachable(outputs))

    def can_be_saved(block: Node) -> bool:
        if nest := _loaded_nest(block):
            # A maximum cannot, since it has to equal one of the candidates as they are computed again.
            return nest in kept or (nest in forward_nodes and not _is_maximum(nest) and not is_bulky(nest))
        if isinstance(block.op, ops.Pointwise):  # one of width 1 would need a stage of its own
            return block in kept or (block in forward_blocks and block.width > 1 and not is_bulky(block))
        # Shifted slices can make the backward step ask for columns of a matmul that the forward one cut otherwise.
        return block in forward_blocks or (isinstance(block.op, MatmulColumns) and block.op.source in forward_nodes)

    needed = blocks.reachable(roots, stop=can_be_saved)
    wanted = dict.fromkeys(filter(can_be_saved, needed))
    # Computed again, the largest of a maximum's candidates might differ from it in the last bit.
    compared = {operand for block in needed if ops.is_call(block, "eq") for operand in block.operands}
    candidates = compared & {block.operands[0] for block in forward_blocks if _is_maximum(block)}

    available: set[Node] = set()  # to the backward step

    def costs_nothing(block: Node) -> bool:
        if nest := _loaded_nest(block):
            return nest in kept
        if isinstance(block.op, Load):  # a result of the prologue is kept alive only if it is needed itself
            return not isinstance(block.op.source.op, ops.PerStep) or block in wanted
        if block in kept:
            return True
        is_costly = isinstance(block.op, (MatmulColumns, Fold)) or block in candidates
        return not is_costly and available.issuperset(block.operands)

    saved: dict[Node, None] = {}
    for block in walk(wanted):
        if costs_nothing(block):
            available.add(block)
        elif block in wanted:
            saved[_loaded_nest(block) or block] = None
            available.add(block)
    return Residuals(kept, list(saved))

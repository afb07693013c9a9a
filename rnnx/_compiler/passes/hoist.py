"""Loop-invariant code motion: what needs no state is computed for all the steps at once, before the loop."""

from __future__ import annotations

import functools
from dataclasses import replace

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.node import Node
from rnnx._compiler.passes.decompose import as_lowered, lower_contractions
from rnnx.backends.ir.expr import walk
from rnnx.backends.thresholds import compiler as thresholds

# Pointwise work on these stays in the loop, where it is fused and costs no pass over memory.
_WORTH_HOISTING = (ops.Input, ops.PerRow, ops.Noise, ops.Embed, ops.ExactPointwise, ops.Convolution)
_ONLY_IN_A_LOOP = (ops.State, ops.Gather, ops.Solve, ops.CustomGradient, ops.Cotangent)


def _pins_to_loop(node: Node) -> bool:
    """Whether whatever reads it has to be in the loop. A large broadcast would be written out for every step."""
    if (definition := as_lowered(node)) is not node:
        parts = walk([definition], node.operands.__contains__)
        return any(_pins_to_loop(part) for part in parts if part not in node.operands)
    if isinstance(node.op, ops.Convolution):
        return not isinstance(node.operands[1].op, ops.Shared)
    is_broadcast = isinstance(node.op, ops.Strided) and node.width > node.operands[0].width > 1
    is_repeated = is_broadcast or isinstance(node.op, ops.PerRow)
    return isinstance(node.op, _ONLY_IN_A_LOOP) or (is_repeated and node.width > thresholds.MAX_HOISTED_COPIES)


@functools.lru_cache(maxsize=4096)
def needs_loop(node: Node) -> bool:
    """Whether it is computed inside the loop, whatever reads it."""
    return any(map(_pins_to_loop, walk([node])))


def hoist(graph: Graph) -> Graph:
    """Moves into the prologue the inputs and the costly work on them, above all their matmuls, which become one.

    Before:  a = contract[j,jk->k] input weight0
             b = add a state0
    After:   prologue  a = matmul[tensor=0] input      in (per_step0=a)
             step      a = add per_step0 state0
    """
    pinned: set[Node] = set()
    for node in walk(graph.outputs):
        if not pinned.isdisjoint(node.operands) or _pins_to_loop(node):
            pinned.add(node)

    def is_hoisted(node: Node) -> bool:
        is_worth_it = isinstance(node.op, _WORTH_HOISTING) or ops.weight_of(node) is not None
        return is_worth_it and (node not in pinned or not node.operands)

    hoisted: dict[ops.PerStep | ops.PerSegment, Node] = {}
    inside: dict[Node, Node] = {}
    for node in walk(graph.outputs, is_hoisted):
        if is_hoisted(node):
            leaf = ops.PerSegment(len(hoisted)) if isinstance(node.op, ops.PerRow) else ops.PerStep(len(hoisted))
            hoisted[leaf] = node
            inside[node] = Node(leaf, (), node.shape, graph.dtype)
        else:
            inside[node] = node.with_operands(inside[operand] for operand in node.operands)

    values = lower_contractions(Graph(tuple(hoisted.values()), graph.dtype)).outputs
    return replace(graph.with_roots(inside.__getitem__), prologue=dict(zip(hoisted, values, strict=True)))

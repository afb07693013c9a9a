"""Drops from a graph what no loop needs."""

from __future__ import annotations

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.node import Node


def value_of(node: Node) -> Node:
    """Without what only matters to gradients."""
    return node.operands[0] if isinstance(node.op, ops.CustomGradient) or ops.is_call(node, "detach") else node


def flatten(graph: Graph) -> Graph:
    """Makes every node a vector of floats, as a loop holds it, and removes `detach` and custom gradients.

    Nodes that differed only in those become one.

    Before:  a:f32[2,4] = detach state0
             b:bool[2,4] = lt a scalar0
    After:   a:f32[8] = lt state0 scalar0
    """
    return graph.rewritten(lambda node: value_of(Node(node.op, node.operands, (node.width,), graph.dtype)))

"""Passes that replace one node by several simpler ones."""

from __future__ import annotations

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.composites import Composite
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.lowered_ops import Matmul
from rnnx._compiler.ir.node import Node, rewritten
from rnnx._compiler.ir.views import View


def _decomposed(node: Node) -> Node:
    if not isinstance(node.op, Composite):
        return node
    definition = node.op.decomposed(node)
    return rewritten([definition], _decomposed)[definition]  # which may use other composites


def decompose_composites(graph: Graph) -> Graph:
    """Replaces each composite operation by its definition.

    Before:  a:i64[] = bad_id ids low size
    After:   a:bool[] = le low ids
             ...
             f:i64[] = where c 0 e
    """
    return graph.rewritten(_decomposed)


def _lowered(node: Node) -> Node:
    op = node.op
    if not isinstance(op, ops.Contract):
        return node
    left, right = node.operands
    if isinstance(right.op, ops.Weight):
        is_transposed = op.right[-1] not in op.result
        return Node(Matmul(right.op.tensor, is_transposed), (left,), node.shape, node.dtype)

    def spread(operand: Node, axes: tuple[int, ...]) -> Node:
        return operand if operand.width == 1 else build.view(operand, View.over(op.sizes, axes))

    into = View.over(op.sizes, op.result)
    products = build.pointwise("mul", spread(left, op.left), spread(right, op.right), dtype=node.dtype)
    return build.reduce("sum", build.broadcast(products, into.size), into)


def lower_contractions(graph: Graph) -> Graph:
    """Makes each remaining contraction a matmul if it has a weight, and otherwise a sum over two broadcasts.

    Before:  a:f32[8] = contract[j,jk->k] state0 weight0
             b:f32[4] = contract[ij,j->i] state1 a
    After:   a:f32[8] = matmul[tensor=0] state0
             b:f32[4,8] = strided[view=(4:0,8:1)] a
             c:f32[4,8] = mul state1 b
             d:f32[4] = reduce[kind=sum into=(4:1,8:0)] c
    """
    return graph.rewritten(_lowered)


def as_lowered(node: Node) -> Node:
    """What both passes would make of one node, over the same operands."""
    definition = _decomposed(node)
    return _lowered(node) if definition is node else rewritten([definition], _lowered)[definition]

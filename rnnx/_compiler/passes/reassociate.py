"""Changes the order of a contraction with an outer product, so that the product is never formed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import Split, View


class _Factor(NamedTuple):
    node: Node
    view: View  # over all the axes of the contraction

    @property
    def axes(self) -> set[int]:
        return {axis for axis, stride in enumerate(self.view.strides) if stride and self.view.sizes[axis] > 1}


def _factors(node: Node, view: View) -> list[_Factor]:
    """Those whose product is this view of a node."""
    if node.width == 1:
        return [_Factor(node, View.over(view.sizes, ()))]
    if ops.is_call(node, "mul") and all(operand.dtype == node.dtype for operand in node.operands):
        return [factor for operand in node.operands for factor in _factors(operand, view)]
    try:
        inner = view.through(node.op.view) if isinstance(node.op, ops.Strided) else None
    except Split:
        inner = None
    if inner is None:
        return [_Factor(node, view)]
    (operand,) = node.operands
    return _factors(operand, inner) if operand.width == node.width else [_Factor(operand, inner)]


def _product(factors: Sequence[_Factor], axes: Sequence[int]) -> Node:
    """Dense over these axes."""
    views = [build.view(node, view.permuted(axes)) for node, view in factors]
    return functools.reduce(functools.partial(build.pointwise, "mul"), views)


def _factored(node: Node, op: ops.Contract, side: int) -> Node | None:
    """With the factors of one operand that are not summed over taken out of the sum, if it then loses an axis."""
    own, others = (op.left, op.right) if side == 0 else (op.right, op.left)
    factors = _factors(node.operands[side], View.over(op.sizes, own))
    outer = [factor for factor in factors if factor.axes <= set(op.result)]
    inner = [factor for factor in factors if not factor.axes <= set(op.result)]
    inner_axes = tuple(axis for axis in own if any(axis in factor.axes for factor in inner))
    lost = {axis for axis in own if op.sizes[axis] > 1} - {*inner_axes, *others}
    if not inner or not outer or not lost or not lost <= set(op.result):
        return None
    kept = tuple(axis for axis in op.result if axis not in lost)
    sizes = tuple(1 if axis in lost else size for axis, size in enumerate(op.sizes))
    smaller = ops.Contract(sizes, others, inner_axes, kept)
    total = _reassociated(build.contract(smaller, node.operands[1 - side], _product(inner, inner_axes), node.dtype))
    return _product([_Factor(total, View.over(op.sizes, kept)), *outer], op.result)


def _reassociated(node: Node) -> Node:
    if not isinstance(node.op, ops.Contract) or ops.weight_of(node):
        return node
    if any(operand.dtype != node.dtype for operand in node.operands):
        return node
    return _factored(node, node.op, 0) or _factored(node, node.op, 1) or node


def reassociate(graph: Graph) -> Graph:
    """Makes `s @ (a @ b)`, with a column and a row as RWKV-7 has it, `(s @ a) @ b`: n * n products for n * n * n.

    Before:  c:f32[8,8] = mul a_in_columns b_in_rows
             d:f32[4,8] = contract[ij,jk->ik] state0 c
    After:   c:f32[4] = contract[ij,j->i] state0 a
             d:f32[4,8] = mul c_in_columns b_in_rows
    """
    return graph.rewritten(_reassociated)

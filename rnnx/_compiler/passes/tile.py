"""Picks the contractions that are large enough to be matmuls, though their axes are not those of a vector cell."""

from __future__ import annotations

import collections
from dataclasses import replace

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.lowered_ops import StridedContract
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import Split, View
from rnnx._compiler.passes import convolutions
from rnnx.backends.ir.expr import walk


def as_strided(node: Node) -> Node:
    """A convolution, or a contraction that fills tiles, as a `StridedContract`. Any other node stays as it is."""
    op = node.op
    if isinstance(op, ops.Convolution):
        return convolutions.as_contraction(node, op)
    if not isinstance(op, ops.Contract) or ops.weight_of(node):
        return node
    left, right, into = (View.over(op.sizes, axes) for axes in (op.left, op.right, op.result))
    strided = StridedContract.node((node.operands[0], left), (node.operands[1], right), into, node.dtype)
    return strided if isinstance(strided.op, StridedContract) and strided.op.is_tiled else node


def _written_transposed(node: Node) -> Node:
    """If it is a contraction's transpose: a contraction that writes that at once."""
    if not (isinstance(node.op, ops.Strided) and node.op.view.is_transposition_of(node.operands[0].width)):
        return node
    view, (source,) = node.op.view, node.operands
    if not isinstance(source.op, StridedContract):
        return node
    try:
        into = source.op.into.through(View.dense(view.sizes).permuted(view.axes_by_stride()))
    except Split:
        return node
    return Node(replace(source.op, into=into), source.operands, node.shape, node.dtype) if into else node


def tile_contractions(graph: Graph) -> Graph:
    """Gives each convolution, and each large contraction that has no packed weight, the strides of its three arrays.

    It becomes a stage of its own, which a device runs on its tiles. If only its transpose is read, it writes that.

    Before:  a:f32[32,20] = contract[ij,jk->ik] x shared0
             b:f32[20,32] = strided[view=(20:1,32:20)] a
    After:   a:f32[20,32] = strided_contract[left=(32:20,20:1,20:0) right=(32:0,20:20,20:1) into=(32:1,20:0,20:32)] ...
    """
    graph = graph.rewritten(as_strided)
    order = walk(graph.roots)
    readers = collections.Counter([*graph.roots, *(operand for node in order for operand in node.operands)])
    new: dict[Node, Node] = {}
    for node in order:
        new[node] = node.with_operands(new[operand] for operand in node.operands)
        if node.operands and readers[node.operands[0]] == 1:
            new[node] = _written_transposed(new[node])
    return graph.with_roots(new.__getitem__)

"""A layout transform, for devices with explicit vectors."""

from __future__ import annotations

from dataclasses import replace

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.lowered_ops import Nest
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx._compiler.passes.decompose import lower_contractions
from rnnx._compiler.passes.flatten import flatten
from rnnx._compiler.passes.nests import form_nests
from rnnx._compiler.passes.tile import tile_contractions
from rnnx._compiler.passes.unroll import unroll_short_axes
from rnnx.backends.array import Shape
from rnnx.backends.ir.expr import walk


def _transposed(matrix: Node, lines: int, length: int) -> Node:
    return build.view(matrix, View.dense([lines, length]).permuted([1, 0]))


def _shape_if_lines_are_short(new_state: Node, lanes: int) -> Shape | None:
    """Of a lowered state that is one pointwise nest over many short lines."""
    if not isinstance(new_state.op, Nest) or len(new_state.op.statements) > 1:
        return None
    (statement,) = new_state.op.statements
    if statement.reduction or len(statement.into.sizes) != 2:
        return None
    for operand in new_state.operands:
        if operand.width == new_state.width and not isinstance(operand.op, (ops.State, ops.Shared)):
            return None  # it would have to be transposed at every step
    lines, length = statement.into.sizes
    return (lines, length) if length <= lanes and lines >= 2 * length else None


def _states_to_transpose(graph: Graph) -> dict[int, Shape]:
    """Never the first, which is the output."""
    if not graph.vector_lanes or len(graph.outputs) == 1:
        return {}
    try:
        lowered = form_nests(unroll_short_axes(flatten(lower_contractions(tile_contractions(graph)))))
    except RecursionError:  # of which the planner will say more
        return {}
    shapes = {index: _shape_if_lines_are_short(new, graph.vector_lanes) for index, new in enumerate(lowered.outputs)}
    return {index: shape for index, shape in shapes.items() if index and shape}


def transpose_states(graph: Graph) -> Graph:
    """Stores a state of many short lines, such as Mamba's (channels, 8), transposed, so that it fills whole vectors.

    The captured tensors of that size are transposed with it. The engine does both outside the loop. Inside it, the
    views fold into the nests that read them. Without it, Mamba on (256, 8) takes 2.3 times as long on a Zen 5.

    Before:  a:f32[64,8] = mul state1 shared0                       in (y, a)
    After:   a:f32[64,8] = strided[view=(64:1,8:64)] state1
             b:f32[64,8] = strided[view=(64:1,8:64)] shared1
             c:f32[64,8] = mul a b
             d:f32[8,64] = strided[view=(8:1,64:8)] c               in (y, d)
    """
    states = _states_to_transpose(graph)
    if not states:
        return graph
    by_width = {lines * length: (lines, length) for lines, length in states.values()}
    tensors: dict[int, Shape] = {}
    for node in walk(graph.outputs):
        if isinstance(node.op, ops.Shared) and node.width in by_width:
            tensors[node.op.tensor] = by_width[node.width]

    def as_the_cell_sees_it(node: Node) -> Node:
        if isinstance(node.op, ops.State) and node.op.index in states:
            lines, length = states[node.op.index]
            return _transposed(node, length, lines)
        if isinstance(node.op, ops.Shared) and node.op.tensor in tensors:
            lines, length = tensors[node.op.tensor]
            copy = ops.Shared(graph.captured + list(tensors).index(node.op.tensor))
            return _transposed(Node(copy, (), (length, lines), node.dtype), length, lines)
        return node

    outputs = list(graph.rewritten(as_the_cell_sees_it).outputs)
    for index, shape in states.items():
        outputs[index] = _transposed(outputs[index], *shape)
    return replace(graph, outputs=tuple(outputs), transposed_states=states, transposed_tensors=tensors)

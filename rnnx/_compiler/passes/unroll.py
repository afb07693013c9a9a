"""Loop unrolling over a row's short axes."""

from __future__ import annotations

import functools

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.lowered_ops import Matmul, StridedContract
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx._compiler.passes.cuts import has_too_many_blocks
from rnnx._compiler.passes.flatten import flatten
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.functions import REDUCTIONS
from rnnx.backends.thresholds import compiler as thresholds


def _line_starts(view: View) -> list[int]:
    """A line is the elements along its last axis."""
    starts: list[int] = view.narrowed(len(view.sizes) - 1, 0, 1).offsets().tolist()
    return starts


def _has_few_lines(node: Node) -> bool:
    match node.op:
        case ops.Strided(view) | ops.Reduce(into=view):
            return view.strides[-1] in (0, 1) and view.size <= thresholds.MAX_UNROLLED_LINES * view.sizes[-1]
        case ops.Concat(lines):
            return lines <= thresholds.MAX_UNROLLED_LINES
    return not isinstance(node.op, (ops.Gather, ops.Embed, ops.Solve, StridedContract))


def _compares_with_maxima(node: Node) -> bool:
    """As `argmax` does. Only a nest is sure to compute the candidates once, so that one of them equals the maximum."""
    if not ops.is_call(node, "eq"):
        return False
    broadcast = [operand.operands[0] for operand in node.operands if isinstance(operand.op, ops.Strided)]
    return any(isinstance(x.op, ops.Reduce) and x.op.kind == "max" and x.width > 1 for x in broadcast)


def _reduced_line_by_line(x: Node, kind: str, into: View) -> Node:
    length = into.sizes[-1]
    by_target: dict[int, list[Node]] = {}
    for number, target in enumerate(_line_starts(into)):
        line = build.columns(x, number * length, length)
        by_target.setdefault(target, []).append(line if into.strides[-1] else build.reduce(kind, line))
    combine = functools.partial(build.pointwise, REDUCTIONS[kind][0])
    return build.concat([functools.reduce(combine, by_target[target]) for target in sorted(by_target)])


def _line_by_line(node: Node) -> Node:
    match node.op:
        case ops.Strided(view):
            length = view.sizes[-1]
            distinct = length if view.strides[-1] else 1
            lines = [build.columns(node.operands[0], start, distinct) for start in _line_starts(view)]
            return build.concat([build.broadcast(line, length) for line in lines])
        case ops.Reduce(kind, into):
            return _reduced_line_by_line(node.operands[0], kind, into)
        case ops.Concat(count) if count > 1:
            lengths = [(part, part.width // count) for part in node.operands]
            return build.concat([build.columns(x, line * n, n) for line in range(count) for x, n in lengths])
    return node


def unroll_short_axes(graph: Graph) -> Graph:
    """Keeps a cell with recurrent weights free of nests if its only axes are a few long lines, as from `stack`.

    Then a matmul's epilogue is in the same stage as the matmul, and on a GPU its weights stay on the chip.

    Before:  b:f32[64] = reduce[kind=sum into=(2:0,64:1)] a
    After:   b:f32[64] = slice[start=0] a
             c:f32[64] = slice[start=64] a
             d:f32[64] = add b c
    """
    order = walk(graph.roots)
    has_matmul = any(isinstance(node.op, Matmul) for node in order)
    if not has_matmul or not all(map(_has_few_lines, order)) or any(map(_compares_with_maxima, order)):
        return graph
    unrolled = flatten(graph.rewritten(_line_by_line))
    return graph if has_too_many_blocks(walk(unrolled.roots)) else unrolled

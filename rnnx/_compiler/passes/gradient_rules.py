"""The gradient of each primitive operation. Those of the pointwise functions are in FUNCTIONS."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.lowered_ops import StridedContract, is_shared
from rnnx._compiler.ir.node import Node, rewritten
from rnnx._compiler.ir.views import View
from rnnx._compiler.passes import convolutions
from rnnx._compiler.passes.tile import as_strided
from rnnx.backends.ir.expr import Expr, arg
from rnnx.backends.ir.functions import FUNCTIONS


def _through_gather(g: Node, node: Node, gather: ops.Gather) -> Node:
    """A scatter without atomics: every entry of the table looks for the elements that chose it."""
    source, indices = node.operands
    sizes = (node.width, gather.table.size)
    indices, g = (build.view(x, View.repeating(sizes, [1])) for x in (indices, g))
    entries = build.view(Node(ops.Iota(), (), (gather.table.size,), g.dtype), View.repeating(sizes, [0]))
    chosen = build.pointwise("where", build.pointwise("eq", indices, entries), g, 0)
    return build.scattered(chosen, gather.reachable, source.width)


def _through_contraction(g: Node, node: Node, op: ops.Contract) -> Sequence[Node | None]:
    """A weight's gradient is one large matmul after the loop."""
    left, right = node.operands
    of_left = build.contract(ops.Contract(op.sizes, op.result, op.right, op.left), g, right, g.dtype)
    if isinstance(right.op, ops.Weight):
        return [of_left, None]
    of_right = build.contract(ops.Contract(op.sizes, op.result, op.left, op.right), g, left, g.dtype)
    strided = as_strided(node)
    if not (isinstance(strided.op, StridedContract) and (is_shared(left) or is_shared(right))):
        return [of_left, of_right]
    if is_shared(left):
        return [_of_factor(g, strided.op.swapped(), right), of_right]
    return [of_left, _of_factor(g, strided.op, left)]


def _of_factor(g: Node, op: StridedContract, left: Node) -> Node:
    """Of the right operand, which has no overlapping windows. It is tiled if the contraction itself is."""
    return Node(StridedContract(op.left, op.into, op.right, op.is_tiled), (left, g), (op.right.distinct,), g.dtype)


def _through_convolution(g: Node, node: Node, op: ops.Convolution) -> Sequence[Node]:
    strided = convolutions.as_contraction(node, op)
    assert isinstance(strided.op, StridedContract)
    return [convolutions.input_gradient(g, node, op), _of_factor(g, strided.op.swapped(), strided.operands[1])]


def _through_maximum(g: Node, node: Node, into: View) -> Node:
    """Ties share it equally."""
    is_largest = build.pointwise("eq", node.operands[0], build.view(node, into))
    share = build.pointwise("div", g, build.reduce("sum", is_largest, into))
    return build.pointwise("where", is_largest, build.view(share, into), 0)


@functools.cache
def _pointwise_rule(function: str, arity: int) -> tuple[Expr | None, ...]:
    """Over (gradient, result, *operands)."""
    rule = FUNCTIONS[function].gradient
    return (None,) * arity if rule is None else rule(*map(arg, range(arity + 2)))


def operand_gradients(node: Node, g: Node) -> Sequence[Node | None]:
    """Given the node's own. That of an operand which a pointwise function broadcasts is still to be summed."""
    first = node.operands[0]
    match node.op:
        case ops.Pointwise(function):
            arguments = [g, node, *node.operands]
            rule = _pointwise_rule(function, len(node.operands))
            return [None if part is None else build.inline((part,), arguments, g.dtype)[0] for part in rule]
        case ops.Contract():
            return _through_contraction(g, node, node.op)
        case ops.Convolution():
            return _through_convolution(g, node, node.op)
        case ops.Embed() | ops.Solve():
            return [None] * len(node.operands)
        case ops.Slice(start):
            return [build.scattered(g, View((node.width,), (1,), start), first.width)]
        case ops.Strided(view):
            return [build.scattered(g, view, first.width)]
        case ops.Concat(lines):
            return [build.view(g, part) for part in build.concatenated_views(node, lines)]
        case ops.Reduce("sum", into):
            return [build.view(g, into)]
        case ops.Reduce("max", into):
            return [_through_maximum(g, node, into)]
        case ops.Gather():
            return [_through_gather(g, node, node.op), None]
        case ops.CustomGradient(number):
            written = node.op.gradients(node)
            given = rewritten(written, lambda part: g if part.op == ops.Cotangent(number) else part)
            return [None, *(given[part] for part in written), *[None] * len(written)]
    raise NotImplementedError(f"{type(node.op).__name__} has no gradient rule.")

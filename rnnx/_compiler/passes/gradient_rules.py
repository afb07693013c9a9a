"""The gradient of each primitive operation. Those of the pointwise functions are in FUNCTIONS."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.node import Node, rewritten
from rnnx._compiler.ir.views import View
from rnnx.backends.ir.expr import Expr, arg
from rnnx.backends.ir.functions import FUNCTIONS


def _padded(x: Node, lines: int, before: int, length: int) -> Node:
    """Each of its lines, put `before` into a line of zeros of that length. Any excess is zeros, and is dropped."""
    own = min(x.width // lines, length - before)
    after = length - before - own
    parts = [build.view(x, View.dense([lines, x.width // lines]).narrowed(1, 0, own))]
    if before:
        parts.insert(0, build.zeros(lines * before, x.dtype))
    if after:
        parts.append(build.zeros(lines * after, x.dtype))
    return build.concat(parts, lines)


def _through_view(g: Node, view: View, width: int) -> Node:
    """The transpose of a view: each element of g is added to the one of `width` from which it would have come."""
    g = build.reduce("sum", g, View.repeating(view.sizes, view.repeated))
    view = view.permuted([axis for axis, stride in enumerate(view.strides) if stride and view.sizes[axis] > 1])

    # Put g's elements in the order in which they lie in the operand.
    own = View.dense(view.sizes)
    for axis, size in enumerate(view.sizes):
        if view.strides[axis] < 0:
            view, own = view.narrowed(axis, size - 1, size, -1), own.narrowed(axis, size - 1, size, -1)
    order = view.axes_by_stride()
    g, view = build.view(g, own.permuted(order)), view.permuted(order)

    # From the innermost axis out, pad each line to its stride.
    strides = (width, *view.strides)
    starts = list(itertools.accumulate(view.strides, operator.mod, initial=view.start))
    offset = 0
    for axis in reversed(range(len(strides))):
        g = _padded(g, math.prod(view.sizes[:axis]), starts[axis] - offset, strides[axis])
        offset = starts[axis]
    return g


def _through_gather(g: Node, node: Node, gather: ops.Gather) -> Node:
    """A scatter without atomics: every entry of the table looks for the elements that chose it."""
    source, indices = node.operands
    sizes = (node.width, gather.table.size)
    indices, g = (build.view(x, View.repeating(sizes, [1])) for x in (indices, g))
    entries = build.view(Node(ops.Iota(), (), (gather.table.size,), g.dtype), View.repeating(sizes, [0]))
    chosen = build.pointwise("where", build.pointwise("eq", indices, entries), g, 0)
    return _through_view(chosen, gather.reachable, source.width)


def _through_contraction(g: Node, node: Node, op: ops.Contract) -> Sequence[Node | None]:
    """A weight's gradient is one large matmul after the loop."""
    left, right = node.operands
    of_left = build.contract(ops.Contract(op.sizes, op.result, op.right, op.left), g, right, g.dtype)
    if isinstance(right.op, ops.Weight):
        return [of_left, None]
    return [of_left, build.contract(ops.Contract(op.sizes, op.result, op.left, op.right), g, left, g.dtype)]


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
        case ops.Embed():
            return [None]
        case ops.Slice(start):
            return [_through_view(g, View((node.width,), (1,), start), first.width)]
        case ops.Strided(view):
            return [_through_view(g, view, first.width)]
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

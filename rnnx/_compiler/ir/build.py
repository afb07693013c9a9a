"""Makes nodes, each in its simplest form, so that equal values are more often one node."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx.backends.array import BOOL, INT64, DType, Shape
from rnnx.backends.ir.expr import Arg, Call, Const, Expr, Program, nodes
from rnnx.backends.ir.functions import FUNCTIONS


def constant(value: float, dtype: DType) -> Node:
    return Node(ops.Constant(float(value)), (), (), dtype)


def zeros(width: int, dtype: DType) -> Node:
    return broadcast(constant(0, dtype), width)


def _widest_dtype(parts: Sequence[Node]) -> DType:
    return max((part.dtype for part in parts), key=lambda dtype: ("bif".index(dtype.kind), dtype.itemsize))


def pointwise(function: str, *operands: Node | float, dtype: DType | None = None) -> Node:
    """A comparison gives booleans. Otherwise the dtype is by default the widest of the operands'."""
    given = [operand for operand in operands if isinstance(operand, Node)]
    dtype = _widest_dtype(given) if dtype is None else dtype
    lifted = tuple(operand if isinstance(operand, Node) else constant(operand, dtype) for operand in operands)
    shape = max(lifted, key=lambda operand: (operand.width, len(operand.shape))).shape
    return Node(ops.Pointwise(function), lifted, shape, BOOL if FUNCTIONS[function].result == "bool" else dtype)


def add(a: Node, b: Node) -> Node:
    return pointwise("add", a, b)


def inline(program: Program, arguments: Sequence[Node], dtype: DType) -> list[Node]:
    """The outputs of a pointwise program, such as a gradient's rule, on these nodes."""
    values: dict[Expr, Node] = {}
    for expr in nodes(program):
        match expr:
            case Arg():
                values[expr] = arguments[expr.number]
            case Const():
                values[expr] = constant(expr.value, dtype)
            case Call():
                values[expr] = pointwise(expr.function, *(values[x] for x in expr.operands), dtype=dtype)
    return [values[output] for output in program]


def columns(x: Node, start: int, width: int) -> Node:
    """Consecutive elements."""
    if width == x.width:
        return x
    if isinstance(x.op, ops.Slice):
        return columns(x.operands[0], x.op.start + start, width)
    if isinstance(x.op, ops.Concat) and x.op.lines == 1:
        before = 0
        for part in x.operands:
            if before <= start and start + width <= before + part.width:
                return columns(part, start - before, width)
            before += part.width
    return Node(ops.Slice(start), (x,), (width,), x.dtype)


def view(x: Node, elements: View) -> Node:
    simplest = elements.simplest()
    if simplest.strides == (1,):
        return columns(x, simplest.start, simplest.size)
    return Node(ops.Strided(simplest), (x,), elements.sizes, x.dtype)


def view_of(node: Node) -> View | None:
    """Which elements of its operand a slice or a strided view has."""
    if isinstance(node.op, ops.Slice):
        return View((node.width,), (1,), node.op.start)
    return node.op.view if isinstance(node.op, ops.Strided) else None


def broadcast(x: Node, width: int) -> Node:
    """Of one element."""
    return x if x.width == width else view(x, View((width,), (0,)))


def concat(parts: Sequence[Node], lines: int = 1) -> Node:
    op = ops.Concat(lines)
    flat = tuple(inner for part in parts for inner in (part.operands if part.op == op else (part,)))
    if len(flat) == 1:
        return flat[0]
    return Node(op, flat, (lines, sum(part.width for part in flat) // lines), _widest_dtype(flat))


def concatenated_views(node: Node, lines: int) -> list[View]:
    """Where each operand of a concatenation lies in it."""
    start, views = 0, []
    for part in node.operands:
        views.append(View((lines, part.width // lines), (node.width // lines, 1), start))
        start += part.width // lines
    return views


def reduce(kind: str, x: Node, into: View | None = None) -> Node:
    """By default, into one number."""
    into = into or View((x.width,), (0,))
    if not into.repeated:
        return x
    shape = tuple(size for size, stride in zip(into.sizes, into.strides, strict=True) if stride)
    return Node(ops.Reduce(kind, into.simplest()), (x,), shape, INT64 if (kind, x.dtype) == ("sum", BOOL) else x.dtype)


def contract(op: ops.Contract, left: Node, right: Node, dtype: DType) -> Node:
    return Node(op, (left, right), tuple(op.sizes[axis] for axis in op.result), dtype)


def matmul(left: Node, right: Node, matrix: Shape) -> Node:
    """`left`, as lines of the matrix's height, times `right`, which has the shape `matrix`."""
    depth, width = matrix
    op = ops.Contract((left.width // depth, depth, width), left=(0, 1), right=(1, 2), result=(0, 2))
    return contract(op, left, right, right.dtype)


def _padded(x: Node, lines: int, before: int, length: int) -> Node:
    """Each of its lines, put `before` into a line of zeros of that length. Any excess is zeros, and is dropped."""
    own = min(x.width // lines, length - before)
    after = length - before - own
    parts = [view(x, View.dense([lines, x.width // lines]).narrowed(1, 0, own))]
    if before:
        parts.insert(0, zeros(lines * before, x.dtype))
    if after:
        parts.append(zeros(lines * after, x.dtype))
    return concat(parts, lines)


def scattered(g: Node, elements: View, width: int) -> Node:
    """The transpose of a view: each element of g is added to the one of `width` from which it would have come."""
    g = reduce("sum", g, View.repeating(elements.sizes, elements.repeated))
    elements = elements.permuted(
        [axis for axis, stride in enumerate(elements.strides) if stride and elements.sizes[axis] > 1]
    )

    # Put g's elements in the order in which they lie in the operand.
    own = View.dense(elements.sizes)
    for axis, size in enumerate(elements.sizes):
        if elements.strides[axis] < 0:
            elements, own = elements.narrowed(axis, size - 1, size, -1), own.narrowed(axis, size - 1, size, -1)
    order = elements.axes_by_stride()
    g, elements = view(g, own.permuted(order)), elements.permuted(order)

    # From the innermost axis out, pad each line to its stride.
    strides = (width, *elements.strides)
    starts = list(itertools.accumulate(elements.strides, operator.mod, initial=elements.start))
    offset = 0
    for axis in reversed(range(len(strides))):
        g = _padded(g, math.prod(elements.sizes[:axis]), starts[axis] - offset, strides[axis])
        offset = starts[axis]
    return g

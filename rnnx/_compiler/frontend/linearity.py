"""Whether a `Function` of values that no step changes, such as weights, may be applied once for a whole call.

Its backward pass then gets the sum of the steps' gradients. That equals a pass for each step only if it is linear.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rnnx._compiler.frontend import custom
from rnnx._compiler.frontend.captures import Captures
from rnnx._compiler.frontend.symbolic import Symbolic, Untraceable
from rnnx._compiler.ir import ops
from rnnx._compiler.ir.node import Node
from rnnx._core.context import context, setting
from rnnx._ops.function import FunctionContext
from rnnx.backends.array import Array
from rnnx.backends.ir.expr import walk


def _is_linear(node: Node, linear: set[Node], fixed: set[Node], scalars: Sequence[float]) -> bool:
    """Given which of its operands are linear in the cotangents, as zero is too, and which never change."""
    match node.op, node.operands:
        case ops.Cotangent(), _:
            return True
        case ops.Scalar(index), _:
            return scalars[index] == 0
        case ops.Pointwise("mul") | ops.Contract() | ops.Convolution(), (a, b):
            return (a in linear and b in fixed) or (a in fixed and b in linear)
        case ops.Pointwise("div") | ops.Gather(), (a, b):
            return a in linear and b in fixed
        case ops.Pointwise("where"), (condition, *branches):
            return condition in fixed and linear.issuperset(branches)
        case ops.Pointwise("add" | "sub" | "neg" | "detach") | ops.Reduce("sum"), _:
            return linear.issuperset(node.operands)
        case ops.Concat() | ops.Slice() | ops.Strided(), _:
            return linear.issuperset(node.operands)
    return False


def _is_linear_in_cotangents(root: Node, scalars: Sequence[float]) -> bool:
    fixed: set[Node] = set()
    linear: set[Node] = set()
    for node in walk([root]):
        if not isinstance(node.op, (ops.Cotangent, ops.Noise)) and fixed.issuperset(node.operands):
            fixed.add(node)
        if _is_linear(node, linear, fixed, scalars):
            linear.add(node)
    return root in linear


def has_linear_backward(scratch: Captures, function: Any, ctx: FunctionContext, outputs: Sequence[Array]) -> bool:
    """`scratch` is a new trace with a batch of one, in which a tensor of any shape can be symbolic."""
    try:
        with setting(context, "cell", scratch):
            cotangents = [
                scratch.symbolic(Node(ops.Cotangent(number), (), y.shape, y.dtype), y.shape, y.dtype)
                for number, y in enumerate(outputs)
            ]
            returned = custom.traced_backward(scratch, function, ctx, cotangents)
    except Untraceable:
        return False
    gradients = [g for g, needed in zip(returned, ctx.needs_input_grad, strict=True) if needed and g is not None]
    return scratch.failure is None and all(
        isinstance(g, Symbolic) and _is_linear_in_cotangents(g._node, scratch.scalars) for g in gradients
    )

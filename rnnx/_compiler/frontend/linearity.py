"""Whether a `Function` of values that no step changes, such as weights, may be applied once for a whole call.

Its backward pass then gets the sum of the steps' gradients. That equals a pass for each step only if it is linear.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rnnx._compiler.frontend import custom
from rnnx._compiler.frontend.captures import Captures
from rnnx._compiler.frontend.symbolic import Symbolic, Untraceable
from rnnx._core.context import context, setting
from rnnx._ops.function import FunctionContext
from rnnx.backends.array import Array
from rnnx.backends.ir.expr import Expr, walk

_LINEAR_IN_ALL = ("add", "sub", "neg", "concat", "slice", "view", "detach", "product")


def _is_linear_in_seeds(root: Expr, scalars: Sequence[float]) -> bool:
    fixed: set[Expr] = set()  # the same at every step
    linear: set[Expr] = set()  # which zero is too
    for node in walk([root]):
        if node.op not in ("seed", "noise") and fixed.issuperset(node.args):
            fixed.add(node)
        match node.op, node.args:
            case "seed", _:
                holds = True
            case "scalar", _:
                holds = scalars[node.attr] == 0
            case "mul", (a, b):
                holds = (a in linear and b in fixed) or (a in fixed and b in linear)
            case "div" | "gather", (a, b):
                holds = a in linear and b in fixed
            case "where", (condition, *branches):
                holds = condition in fixed and linear.issuperset(branches)
            case "reduce", (a,):
                holds = node.attr.kind == "sum" and a in linear
            case _:
                holds = node.op in _LINEAR_IN_ALL and linear.issuperset(node.args)
        if holds:
            linear.add(node)
    return root in linear


def has_linear_backward(scratch: Captures, function: Any, ctx: FunctionContext, outputs: Sequence[Array]) -> bool:
    """`scratch` is a new trace with a batch of one, in which a tensor of any shape can be symbolic."""
    try:
        with setting(context, "cell", scratch):
            seeds = [
                scratch.symbolic(Expr("seed", attr=number, width=math.prod(y.shape)), y.shape, y.dtype)
                for number, y in enumerate(outputs)
            ]
            returned = custom.traced_backward(scratch, function, ctx, seeds)
    except Untraceable:
        return False
    gradients = [g for g, needed in zip(returned, ctx.needs_input_grad, strict=True) if needed and g is not None]
    return scratch.failure is None and all(
        isinstance(g, Symbolic) and _is_linear_in_seeds(g._node, scratch.scalars) for g in gradients
    )

"""Traces a `rnnx.Function`: its forward pass for the values, and its backward pass for the gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from rnnx._compiler.frontend.captures import Captures
from rnnx._compiler.frontend.row_sums import RowSum
from rnnx._compiler.frontend.symbolic import Symbolic, Untraceable
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.node import Node
from rnnx._core import Tensor
from rnnx._core.context import context, no_grad, setting
from rnnx._ops.function import FunctionContext


def _parts(whole: Node, likes: Sequence[Symbolic]) -> list[Symbolic]:
    starts = itertools.accumulate((like._node.width for like in likes), initial=0)
    return [x._like(build.columns(whole, start, x._node.width)) for x, start in zip(likes, starts, strict=False)]


def traced_backward(
    trace: Captures, function: Any, ctx: FunctionContext, cotangents: Sequence[Tensor]
) -> Sequence[Any]:
    """Whatever else is wrong with it shows step by step, in a backward pass."""
    try:
        with no_grad(), setting(trace, "in_backward", True):
            returned = function.backward(ctx, *cotangents)
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"{function.__name__}.backward raises {type(error).__name__}") from error
    returned = returned if isinstance(returned, (tuple, list)) else (returned,)
    if len(returned) != len(ctx.needs_input_grad):
        raise Untraceable(f"{function.__name__}.backward does not return a gradient for each argument")
    return returned


def _with_gradient(trace: Captures, name: str, x: Tensor, g: Any) -> tuple[Node, Node]:
    """The nodes of an argument and of its gradient, or of one row's term in that."""
    is_shared = not isinstance(x, Symbolic)
    fits = isinstance(g, Tensor) and g.shape == x.shape
    if not fits or (isinstance(g, RowSum) and not is_shared) or (is_shared and not isinstance(g, Symbolic)):
        raise Untraceable(
            f"{name}.backward gives a gradient that is neither one for each row of the batch nor their sum"
        )
    g = g.terms if isinstance(g, RowSum) else g
    axis = trace.batch_axis(g.ndim, x, g)
    return trace.broadcast(x, g.shape, axis), trace.broadcast(g, g.shape, axis)


def apply(trace: Captures, function: Any, args: Sequence[Any], number: int) -> Any:
    """`number` tells its cotangent from those of the other calls."""
    name, records = function.__name__, trace.records_gradients and context.grad_enabled
    floats = [isinstance(x, Tensor) and x.dtype.kind == "f" and records for x in args]
    ctx = FunctionContext(
        tuple(f and (isinstance(x, Symbolic) or x.requires_grad) for f, x in zip(floats, args, strict=True))
    )
    with no_grad():
        result = function.forward(ctx, *args)
    outputs = list(result) if isinstance(result, tuple) else [result]
    if not all(isinstance(y, Symbolic) for y in outputs):
        raise Untraceable(f"{name}.forward returns something that does not depend on the step")
    node = build.pointwise("detach", build.concat([y._node for y in outputs]))
    if any(ctx.needs_input_grad):
        cotangent = Node(ops.Cotangent(number), (), node.shape, trace.dtype)
        returned = traced_backward(trace, function, ctx, _parts(cotangent, outputs))
        given = zip(args, returned, ctx.needs_input_grad, strict=True)
        pairs = [_with_gradient(trace, name, x, g) for x, g, needed in given if needed and g is not None]
        operands = (node, *(x for x, _ in pairs), *(g for _, g in pairs))
        node = Node(ops.CustomGradient(number), operands, node.shape, node.dtype)
    results = [new if y.dtype.kind == "f" else y for y, new in zip(outputs, _parts(node, outputs), strict=True)]
    return tuple(results) if isinstance(result, tuple) else results[0]

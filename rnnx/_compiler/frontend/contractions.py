"""Traces a value times a captured matrix, in a form that leaves as little as can be inside the loop."""

from __future__ import annotations

import functools
import itertools

from rnnx._compiler.frontend.captures import Captures
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx._compiler.passes.hoist import needs_loop
from rnnx._core import Tensor


def _with_weight(trace: Captures, left: Node, weight: Tensor) -> Node:
    return build.matmul(left, Node(ops.Weight(trace.capture(weight)), (), weight.shape, weight.dtype), weight.shape)


def _of_concatenation(trace: Captures, left: Node, lines: int, weight: Tensor) -> Node:
    """cat([x, h]) @ w is x @ w[:k] + h @ w[k:], of which the first can be hoisted."""
    parts = list(left.operands)
    if lines == 1:
        parts = [build.concat(list(alike)) for _, alike in itertools.groupby(parts, needs_loop)]
    if len(parts) == 1:
        return _with_weight(trace, left, weight)
    bounds = itertools.pairwise(itertools.accumulate((part.width // lines for part in parts), initial=0))
    terms = [times_matrix(trace, part, weight[low:high]) for part, (low, high) in zip(parts, bounds, strict=True)]
    return functools.reduce(build.add, terms)


def times_matrix(trace: Captures, left: Node, weight: Tensor) -> Node:
    """`left` is some lines, each as long as the weight is high."""
    depth, columns = weight.shape
    lines = left.width // depth
    match left.op:
        case ops.Concat() if left.op.lines == lines:
            return _of_concatenation(trace, left, lines, weight)
        case ops.PerRow(tensor) | ops.Shared(tensor):  # such as an attention's memory, where it was joined to a query
            result = trace.tensors[tensor].to(dtype=weight.dtype).reshape(-1, depth) @ weight
            return Node(type(left.op)(trace.capture(result)), (), (lines, columns), result.dtype)
        case ops.Strided(view) if lines > 1 and view == View.repeating((lines, depth), [0]):  # and that query
            return build.view(times_matrix(trace, left.operands[0], weight), View.repeating((lines, columns), [0]))
    if lines > 1 and needs_loop(left):  # a loop's matmuls take one line for each row
        return build.matmul(left, trace.shared(weight), weight.shape)
    return _with_weight(trace, left, weight)

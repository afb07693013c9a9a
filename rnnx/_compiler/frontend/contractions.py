"""Traces a value times a captured matrix, in a form that leaves as little as can be inside the loop."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from rnnx._compiler.frontend.captures import Captures
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx._compiler.passes.hoist import needs_loop
from rnnx._core import Tensor


def _with_weight(trace: Captures, left: Node, weight: Tensor) -> Node:
    return build.matmul(left, Node(ops.Weight(trace.capture(weight)), (), weight.shape, weight.dtype), weight.shape)


def _is_cheaper_apart(part: Node, lines: int) -> bool:
    """Whether its share of a matmul is the same at every step, or in every line."""
    is_repeated = isinstance(part.op, ops.Strided) and part.op.view == View.repeating((lines, part.width // lines), [0])
    return is_repeated or isinstance(part.op, (ops.PerRow, ops.Shared))


def _parts(joined: Node, lines: int) -> list[Node]:
    """Those of a concatenation that are better multiplied one by one.

    cat([x, h]) @ w is x @ w[:k] + h @ w[k:], of which the first can be hoisted. With several lines a step's matmul is
    large already, and hoisting would only move its result through memory.
    """
    if lines == 1:
        return [build.concat(list(alike)) for _, alike in itertools.groupby(joined.operands, needs_loop)]
    parts: list[Node] = []
    for is_apart, alike in itertools.groupby(joined.operands, lambda part: _is_cheaper_apart(part, lines)):
        neighbours = list(alike)
        parts += neighbours if is_apart else [build.concat(neighbours, lines)]
    return parts


def _sum_over_parts(trace: Captures, parts: Sequence[Node], lines: int, weight: Tensor) -> Node:
    bounds = itertools.pairwise(itertools.accumulate((part.width // lines for part in parts), initial=0))
    terms = [times_matrix(trace, part, weight[low:high]) for part, (low, high) in zip(parts, bounds, strict=True)]
    return functools.reduce(build.add, terms)


def _with_shared(trace: Captures, left: Node, weight: Tensor) -> Node:
    """A transposed weight, such as a `Linear`'s, is captured as it lies in memory, which saves a copy."""
    depth, columns = weight.shape
    is_transposed = weight._array.mT.contiguous
    op = ops.Contract((left.width // depth, depth, columns), (0, 1), (2, 1) if is_transposed else (1, 2), (0, 2))
    return build.contract(op, left, trace.shared(weight.T if is_transposed else weight), weight.dtype)


def times_matrix(trace: Captures, left: Node, weight: Tensor) -> Node:
    """`left` is some lines, each as long as the weight is high."""
    depth, columns = weight.shape
    lines = left.width // depth
    match left.op:
        case ops.Concat() if left.op.lines == lines and len(parts := _parts(left, lines)) > 1:
            return _sum_over_parts(trace, parts, lines, weight)
        case ops.PerRow(tensor) | ops.Shared(tensor):  # such as an attention's memory, where it was joined to a query
            result = trace.tensors[tensor].to(dtype=weight.dtype).reshape(-1, depth) @ weight
            return Node(type(left.op)(trace.capture(result)), (), (lines, columns), result.dtype)
        case ops.Strided(view) if lines > 1 and view == View.repeating((lines, depth), [0]):  # and that query
            return build.view(times_matrix(trace, left.operands[0], weight), View.repeating((lines, columns), [0]))
    if lines > 1 and needs_loop(left):  # a packed weight takes one line for each row
        return _with_shared(trace, left, weight)
    return _with_weight(trace, left, weight)

"""A traced value times a captured matrix, with as little as can be left inside the loop."""

from __future__ import annotations

import functools
import itertools

from rnnx._compiler.frontend.captures import Captures
from rnnx._compiler.ir import build
from rnnx._compiler.ir.views import View
from rnnx._compiler.passes.hoist import stays
from rnnx._core import Tensor
from rnnx.backends.ir.expr import Expr


def _of_parts(trace: Captures, left: Expr, weight: Tensor) -> Expr:
    """cat([x, h]) @ w is x @ w[:k] + h @ w[k:], of which the first leaves the loop."""
    lines = left.attr
    runs = left.args if lines > 1 else [build.concat(list(run)) for _, run in itertools.groupby(left.args, stays)]
    if len(runs) == 1:
        return build.product(left, build.Weight(trace.capture(weight)), weight.shape[1])
    bounds = itertools.pairwise(itertools.accumulate((run.width // lines for run in runs), initial=0))
    terms = [product(trace, run, weight[low:high]) for run, (low, high) in zip(runs, bounds, strict=True)]
    return functools.reduce(Expr.__add__, terms)


def product(trace: Captures, left: Expr, weight: Tensor) -> Expr:
    """`left` is some lines, each as long as the weight is high."""
    depth, columns = weight.shape
    lines = left.width // depth
    if left.op == "concat" and left.attr == lines:
        return _of_parts(trace, left, weight)
    if left.op in ("rows", "vector"):  # such as the memory, where it was joined to a query
        result = trace.tensors[left.attr].to(dtype=weight.dtype).reshape(-1, depth) @ weight
        return Expr(left.op, attr=trace.capture(result), width=lines * columns)
    if lines > 1 and left.op == "view" and left.attr == View.repeating((lines, depth), [0]):  # and that query
        return build.view(product(trace, left.args[0], weight), View.repeating((lines, columns), [0]))
    if lines == 1 or not stays(left):
        return build.product(left, build.Weight(trace.capture(weight)), lines * columns)
    sizes, matrix = (lines, depth, columns), Expr("vector", attr=trace.capture(weight), width=depth * columns)
    terms = build.view(left, View.repeating(sizes, [2])) * build.view(matrix, View.repeating(sizes, [0]))
    return build.reduce("sum", terms, View.repeating(sizes, [1]))

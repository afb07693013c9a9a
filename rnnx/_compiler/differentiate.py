"""The graph of one backward step, from the rules that eager autograd uses."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from rnnx._compiler import graph
from rnnx.backends.expr import Expr, call, lift, walk, where
from rnnx.backends.functions import FUNCTIONS

ZERO = lift(0)


def zeros(width: int) -> Expr:
    return graph.broadcast(ZERO, width)


def _to_arguments(node: Expr, g: Expr) -> Sequence[Expr | None]:
    x = node.args[0]
    match node.op:
        case "product":
            return [graph.product(g, node.attr._replace(transposed=True), x.width)]
        case "slice":
            parts = zeros(node.attr), g, zeros(x.width - node.attr - node.width)
            return [graph.concat([part for part in parts if part.width])]
        case "concat":
            starts = itertools.accumulate((part.width for part in node.args), initial=0)
            return [graph.columns(g, start, part.width) for part, start in zip(node.args, starts, strict=False)]
        case "broadcast":
            return [graph.reduce("sum", g)]
        case "reduce" if node.attr == "sum":
            return [graph.broadcast(g, x.width)]
        case "reduce":
            hit = call("eq", x, node)
            return [where(hit, g / graph.reduce("sum", hit), 0)]
    rule = FUNCTIONS[node.op].gradient
    if rule is None:
        return [None] * len(node.args)
    pairs = zip(rule(g, node, *node.args), node.args, strict=True)
    return [graph.reduce("sum", part) if part is not None and a.width == 1 else part for part, a in pairs]


def differentiate(outputs: Sequence[Expr], seeds: Sequence[Expr]) -> dict[Expr, Expr]:
    """The gradient of each node that has one, given those of the outputs."""
    gradients: dict[Expr, Expr] = {}

    def add(node: Expr, part: Expr | None) -> None:
        if part is not None:
            gradients[node] = gradients[node] + part if node in gradients else part

    for output, seed in zip(outputs, seeds, strict=True):
        add(output, seed)
    for node in reversed(walk(outputs)):
        if node in gradients and node.args:
            for argument, part in zip(node.args, _to_arguments(node, gradients[node]), strict=True):
                add(argument, part)
    return gradients

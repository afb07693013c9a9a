"""The graph of one backward step, from the rules that eager autograd uses."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from rnnx._compiler.ir import build
from rnnx._compiler.ir.views import View
from rnnx.backends.ir.expr import Expr, Program, call, lift, rewritten, walk, where
from rnnx.backends.ir.functions import FUNCTIONS

ZERO = lift(0)


def zeros(width: int) -> Expr:
    return build.broadcast(ZERO, width)


def _padded(x: Expr, lines: int, before: int, length: int) -> Expr:
    """Each of its lines among zeros, `before` into a line of that length. Any excess is zeros, and is dropped."""
    own = min(x.width // lines, length - before)
    x = build.view(x, View.dense([lines, x.width // lines]).narrowed(1, 0, own))
    parts = [
        zeros(lines * before) if before else None,
        x,
        zeros(lines * after) if (after := length - before - own) else None,
    ]
    return build.concat([part for part in parts if part], lines)


def _unviewed(g: Expr, view: View, width: int) -> Expr:
    """The transpose of a view: each element of g is added to the place from which it would have come."""
    g = build.reduce("sum", g, View.repeating(view.sizes, view.repeated))
    view = view.permuted([axis for axis, stride in enumerate(view.strides) if stride and view.sizes[axis] > 1])
    own = View.dense(view.sizes)
    for axis, size in enumerate(view.sizes):
        if view.strides[axis] < 0:
            view, own = (each.narrowed(axis, size - 1, size, -1) for each in (view, own))
    order = sorted(range(len(view.sizes)), key=view.strides.__getitem__, reverse=True)
    g, view = build.view(g, own.permuted(order)), view.permuted(order)
    # The elements are in order now. From the innermost axis out, each line is given its stride as its length.
    strides = (width, *view.strides)
    starts = list(itertools.accumulate(view.strides, operator.mod, initial=view.start))
    placed = 0
    for axis in reversed(range(len(strides))):
        g = _padded(g, math.prod(view.sizes[:axis]), starts[axis] - placed, strides[axis])
        placed = starts[axis]
    return g


def _ungathered(g: Expr, node: Expr) -> Expr:
    """Without atomics: every place in the table looks for the elements that chose it."""
    (source, places), (firsts, table) = node.args, node.attr
    sizes = (node.width, table.size)
    places, g = (build.view(x, View.repeating(sizes, [1])) for x in (places, g))
    candidates = build.view(Expr("count", width=table.size), View.repeating(sizes, [0]))
    reach = View((*firsts.sizes, table.size), (*firsts.strides, table.stride), firsts.start)
    return _unviewed(where(call("eq", places, candidates), g, 0), reach, source.width)


def _to_arguments(node: Expr, g: Expr) -> Sequence[Expr | None]:
    """That of an argument which a pointwise function broadcasts is still to be summed."""
    x = node.args[0]
    match node.op:
        case "product":
            return [build.product(g, node.attr._replace(transposed=True), x.width)]
        case "embed":
            return [None]
        case "slice" | "view":
            return [_unviewed(g, build.view_of(node), x.width)]
        case "concat":
            return [build.view(g, part) for part in build.parts_of(node)]
        case "reduce" if node.attr.kind == "sum":
            return [build.view(g, node.attr.into)]
        case "reduce":
            into = node.attr.into
            hit = call("eq", x, build.view(node, into))
            return [where(hit, build.view(g / build.reduce("sum", hit, into), into), 0)]
        case "gather":
            return [_ungathered(g, node), None]
        case "custom":
            seed, written = Expr("seed", attr=node.attr, width=node.width), node.args[1 + len(node.args) // 2 :]
            given = rewritten(written, lambda part: g if part is seed else part)
            return [None, *(given[part] for part in written), *[None] * len(written)]
    rule = FUNCTIONS[node.op].gradient
    return [None] * len(node.args) if rule is None else rule(g, node, *node.args)


def _silenced(node: Expr, g: Expr, part: Expr | None) -> Expr | None:
    """An argument's gradient that is zero wherever g is, even if the node has no finite slope there.

    The terms of a matrix product are left alone, like a product's own.
    """
    if part is None or part is g or node.op not in FUNCTIONS or node.op in ("sub", "neg", "where"):
        return part
    if node.op == "mul" and g.op == "view" and g.args[0].width > 1:
        return part
    return where(call("eq", g, 0), 0, part)


def differentiate(outputs: Sequence[Expr], seeds: Sequence[Expr]) -> dict[Expr, Expr]:
    """The gradient of each node that has one, given those of the outputs.

    Autograd never enters the part of a step that feeds only unused states. A loop does, with gradients of zero, which
    must stay zero there.
    """
    gradients: dict[Expr, Expr] = {}
    always_used = set.intersection(*(differentiable_under([output]) for output in outputs))

    def add(node: Expr, part: Expr | None) -> None:
        if part is not None:
            gradients[node] = gradients[node] + part if node in gradients else part

    for output, seed in zip(outputs, seeds, strict=True):
        add(output, seed)
    for node in reversed(walk(outputs)):
        if node in gradients and node.args:
            g = gradients[node]
            for argument, part in zip(node.args, _to_arguments(node, g), strict=True):
                part = part if node in always_used else _silenced(node, g, part)
                add(argument, build.reduce("sum", part) if part is not None and argument.width == 1 else part)
    return gradients


def differentiable_under(outputs: Sequence[Expr]) -> set[Expr]:
    """The nodes that get a gradient from these."""
    reached = set(outputs)
    for node in reversed(walk(outputs)):
        if node in reached and node.args:
            reached.update(a for a, part in zip(node.args, _to_arguments(node, node), strict=True) if part is not None)
    return reached


@functools.lru_cache(maxsize=512)
def in_use(outputs: Program, used: frozenset[int]) -> set[Expr]:
    """The nodes that get a gradient at some step, if only the states `used` have one from outside the loop."""
    while True:  # which ends, since `used` only grows
        reached = differentiable_under([outputs[k] for k in sorted(used)])
        read = {node.attr for node in reached if node.op == "state"}
        if read <= used:
            return reached
        used |= read

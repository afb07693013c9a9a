"""Reverse-mode differentiation of one step, by the rules that eager autograd uses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Gradient, Graph, source_of
from rnnx._compiler.ir.node import Node, Outputs
from rnnx._compiler.passes.gradient_rules import operand_gradients
from rnnx.backends.ir.expr import walk
from rnnx.backends.thresholds import compiler as thresholds


def _differentiable_under(outputs: Sequence[Node]) -> set[Node]:
    """The nodes that get a gradient from these."""
    reached = set(outputs)
    for node in reversed(walk(outputs)):
        if node in reached and node.operands:
            parts = zip(node.operands, operand_gradients(node, node), strict=True)
            reached.update(operand for operand, part in parts if part is not None)
    return reached


@functools.lru_cache(maxsize=512)
def nodes_with_gradients(outputs: Outputs, used: frozenset[int]) -> set[Node]:
    """Those that get one at some step, if only the states `used` have one from outside the loop."""
    while True:  # which ends, since `used` only grows
        reached = _differentiable_under([outputs[index] for index in sorted(used)])
        read = {node.op.index for node in reached if isinstance(node.op, ops.State)}
        if read <= used:
            return reached
        used |= read


def _may_have_infinite_slope(node: Node, g: Node) -> bool:
    """A matmul's terms are left alone, however it is written, as eager autograd leaves them."""
    if isinstance(node.op, ops.Contract):
        return node.width == 1 and ops.weight_of(node) is None
    if ops.is_call(node, "mul"):
        return not (isinstance(g.op, ops.Strided) and g.operands[0].width > 1)
    return isinstance(node.op, ops.Pointwise) and not ops.is_call(node, "sub", "neg", "where")


def _gradients_of_all(outputs: Outputs, seeds: Sequence[Node]) -> dict[Node, Node]:
    """Autograd never enters the part of a step that feeds only unused states. A loop does, with gradients of zero,
    which must stay zero there even where a slope is infinite."""
    gradients: dict[Node, Node] = {}
    always_used = set.intersection(*(_differentiable_under([output]) for output in outputs))

    def accumulate(node: Node, part: Node) -> None:
        gradients[node] = build.add(gradients[node], part) if node in gradients else part

    for output, seed in zip(outputs, seeds, strict=True):
        accumulate(output, seed)
    for node in reversed(walk(outputs)):
        if node not in gradients or not node.operands:
            continue
        g = gradients[node]
        keeps_zeros = node not in always_used and _may_have_infinite_slope(node, g)
        for operand, part in zip(node.operands, operand_gradients(node, g), strict=True):
            if part is None:
                continue
            if keeps_zeros and part is not g:
                part = build.pointwise("where", build.pointwise("eq", g, 0), 0, part)
            accumulate(operand, build.reduce("sum", part) if operand.width == 1 else part)
    return gradients


def _terms_of(total: Node) -> tuple[Node, ...]:
    """What it is the sum of."""
    terms, waiting = list[Node](), [total]
    while waiting and len(terms) < thresholds.MAX_GRADIENT_TERMS:
        node = waiting.pop()
        if ops.is_call(node, "add") and all(operand.width == node.width for operand in node.operands):
            waiting += node.operands
        else:
            terms.append(node)
    return (*terms, *waiting)


def differentiate(graph: Graph) -> Graph:
    """Adds the backward step: the gradients of the old states, and this step's part in those that are wanted.

    Before:  a = add per_step0 state0
             b = tanh a                      in (b)
    After:   ...
             c = add carry0 output_gradient
             d = mul b b
             e = sub 1 d
             f = mul c e                     in (b, d_state0=f, d_per_step0=f)
    """
    if graph.wanted is None:
        return graph

    def leaf(op: ops.Leaf, like: Node) -> Node:
        return Node(op, (), (like.width,), graph.dtype)

    outputs = graph.outputs
    seeds = [leaf(ops.Carry(index), output) for index, output in enumerate(outputs)]
    seeds[0] = build.add(seeds[0], leaf(ops.OutputGradient(), outputs[0]))
    found = _gradients_of_all(outputs, seeds)

    states = [leaf(ops.State(index), output) for index, output in enumerate(outputs)]
    of_states = tuple(found.get(state) or build.zeros(state.width, graph.dtype) for state in states)
    of_sources = []
    for node in walk(outputs):
        if node in found and source_of(node) in graph.wanted:
            terms = _terms_of(found[node]) if isinstance(node.op, ops.Shared) else ()
            of_sources.append(Gradient(node, found[node], terms, node.operands[0] if node.operands else None))
    return replace(graph, state_gradients=of_states, gradients=tuple(of_sources))

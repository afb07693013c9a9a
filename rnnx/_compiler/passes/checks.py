"""Checks of ids inside a loop, which cannot raise."""

from __future__ import annotations

from dataclasses import replace

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.node import Node


def keep_checks_in_a_state(graph: Graph) -> Graph:
    """Has each check keep the last bad id that it saw in a column of one more state, at which the device looks later.

    The state starts at zero, an id that every table has. Only live steps run, so only they count.

    Before:  b = checked h a                  in (b)
    After:   b = eq a 0
             c = where b state1 a             in (h, c)
    """
    first, *others = graph.outputs
    if not isinstance(first.op, ops.Checked):
        return graph
    output, *bad_ids = first.operands
    found = build.pointwise("detach", build.concat(bad_ids))
    earlier = build.pointwise("detach", Node(ops.State(len(graph.outputs)), (), (found.width,), graph.dtype))
    latest = build.pointwise("where", build.pointwise("eq", found, 0), earlier, found)
    return replace(graph, outputs=(output, *others, latest), checks=first.op.bounds)

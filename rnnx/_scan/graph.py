"""A traced step's graph, in the forms that the engine runs.

The engine has only flat floats as states, and its output is the first state's history. So a step's outputs are joined
into a first state that no step reads, and its own states follow.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.node import Node, Outputs, rewritten
from rnnx.backends.array import DType


def _unchecked(first: Node) -> tuple[Node, Sequence[Node]]:
    """The output, and the bad ids that its checks look at."""
    return (first.operands[0], first.operands[1:]) if isinstance(first.op, ops.Checked) else (first, ())


def _with_output(first: Node, output: Node, bad_ids: Sequence[Node]) -> Node:
    return Node(first.op, (output, *bad_ids), output.shape, output.dtype) if bad_ids else output


@functools.lru_cache(maxsize=512)
def with_largest(graph: Outputs, integers: tuple[Node, ...], dtype: DType) -> Outputs:
    """With one more column of the output: the largest magnitude among these nodes' elements."""
    output, bad_ids = _unchecked(graph[0])
    largest = [build.reduce("max", build.pointwise("abs", node, dtype=dtype)) for node in integers]
    column = build.pointwise("detach", functools.reduce(functools.partial(build.pointwise, "maximum"), largest))
    return (_with_output(graph[0], build.concat([output, column]), bad_ids), *graph[1:])


@functools.lru_cache(maxsize=512)
def without_copied_state(graph: Outputs) -> tuple[Outputs, int | None]:
    """If the output is also a state, as an LSTM's is, the graph with that state first, and the index that it had."""
    output, _ = _unchecked(graph[0])
    if output not in graph[1:]:
        return graph, None
    moved = graph.index(output, 1)

    def renumbered(node: Node) -> Node:
        if not isinstance(node.op, ops.State) or node.op.index < moved:
            return node
        return Node(ops.State(0 if node.op.index == moved else node.op.index - 1), (), node.shape, node.dtype)

    kept = [*graph[:moved], *graph[moved + 1 :]]
    return tuple(map(rewritten(kept, renumbered).__getitem__, kept)), moved


@functools.lru_cache(maxsize=512)
def stopping(graph: Outputs, stop: Node, dtype: DType) -> Outputs:
    """For inference. Once `stop` has been true, a row's states stay, its output is zero, and its checks pass.

    One more column of the output is 1 at the step that stops it, and one more state is 1 from then on.
    """

    def state(index: int, width: int) -> Node:
        return Node(ops.State(index), (), (width,), dtype)

    def unless_stopped(new: Node, otherwise: Node | float) -> Node:
        return build.pointwise("where", has_stopped, otherwise, new, dtype=dtype)

    has_stopped = build.pointwise("ne", state(len(graph), 1), 0)
    output, bad_ids = _unchecked(graph[0])
    output = build.concat([unless_stopped(output, 0), unless_stopped(stop, 0)])
    bad_ids = [build.pointwise("where", has_stopped, 0, ids) for ids in bad_ids]
    states = [unless_stopped(new, state(index, new.width)) for index, new in enumerate(graph[1:], 1)]
    return (_with_output(graph[0], output, bad_ids), *states, unless_stopped(stop, 1))

"""One step of a module, traced on the values of an ONNX graph.

A value's name stands for (steps, batch, all of its shape flattened). A context has no steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.frontend.tracing import traced
from rnnx._compiler.ir import ops
from rnnx._compiler.ir.node import Node, Outputs
from rnnx._core import Tensor
from rnnx._engine import inputs
from rnnx.backends.array import DType
from rnnx.backends.device import Device
from rnnx.backends.ir.expr import walk
from rnnx.interop._exporting import Value, Values
from rnnx.interop._onnx.graph import Graph, IntegerInput, Leaves

_TRACED_BATCH = 3


class _OfContext(NamedTuple):
    """Tells a context's leaf from the input's of the same key."""

    key: Any


def _named(x: Values, context: Values | None) -> dict[Any, Value]:
    of_context = {} if context is None else inputs.named(context)
    return {**inputs.named(x), **{_OfContext(key): value for key, value in of_context.items()}}


class Step(NamedTuple):
    graph: Outputs
    trace: Trace
    results: Sequence[Tensor]
    given: dict[Any, Value]  # by the names of their leaves

    def leaves(self, g: Graph) -> Leaves:
        leaves: Leaves = {}
        for key, value in self.given.items():
            leaves[ops.Input(key)] = g.cast(value.name) if value.kind == "i" else value.name
            if value.kind == "i":
                leaves[IntegerInput(key)] = value.name
        return leaves

    def passed_on(self, index: int) -> Value | None:
        """The input that a result merely is."""
        op, result = self.graph[index].op, self.results[index]
        if isinstance(op, ops.Input) and self.given[op.name].kind == result.dtype.kind:
            return self.given[op.name]._replace(shape=result.shape[1:])
        return None

    def with_context_written(self, g: Graph, like: str) -> tuple[Outputs, Leaves]:
        """Writes once what depends only on the context. To the rest, each such node is a state that never changes.

        `like` is any value of (batch, width).
        """
        of_context: set[Node] = set()  # the nodes that read it
        varying: set[Node] = set()  # and those that read the input or a state
        for node in walk(self.graph):
            if isinstance(node.op, ops.Input) and isinstance(node.op.name, _OfContext):
                of_context.add(node)
            elif isinstance(node.op, (ops.Input, ops.State)) or not varying.isdisjoint(node.operands):
                varying.add(node)
            elif not of_context.isdisjoint(node.operands):
                of_context.add(node)

        leaves, rest = self.leaves(g), dict[Node, Node]()
        order = walk(self.graph, of_context.__contains__)
        fixed = tuple(node for node in order if node in of_context)
        values = g.write(fixed, self.trace, leaves, like)
        for index, (node, value) in enumerate(zip(fixed, values, strict=True), len(self.graph)):
            rest[node] = Node(ops.State(index), (), node.shape, node.dtype)
            leaves[ops.State(index)] = value
        for node in order:
            if node not in rest:
                rest[node] = node.with_operands(rest[operand] for operand in node.operands)
        return tuple(rest[node] for node in self.graph), leaves


def trace_step(
    module: Any,
    call: Callable[[Trace, Any, Any], Sequence[Tensor]],
    x: Values,
    context: Values | None,
    dtype: DType,
    device: Device,
) -> Step:
    """`call` runs the module on a trace's input and context, each a tensor or a dict of them."""
    given = _named(x, context)

    def step(trace: Trace) -> Sequence[Tensor]:
        def symbolic(values: Values, name: Callable[[Any], Any]) -> Any:
            named = inputs.named(values).items()
            made = {k: trace.input(name(k), (trace.batch, *v.shape), v.dtype(dtype)) for k, v in named}
            return made if isinstance(values, dict) else made[None]

        results = call(trace, symbolic(x, lambda key: key), context and symbolic(context, _OfContext))
        if not all(isinstance(result, Tensor) for result in results):
            raise Untraceable("it does not return tensors")
        if trace.noises:
            raise Untraceable("it draws random numbers, even in eval mode")
        return results

    found = traced(module, object(), lambda: Trace(_TRACED_BATCH, dtype, device), step)
    return Step(found.graph, found.trace, found.results, given)

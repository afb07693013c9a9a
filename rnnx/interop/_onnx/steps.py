"""One step of a module, traced on the values of an ONNX graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.frontend.tracing import traced
from rnnx._core import Tensor
from rnnx._engine import inputs
from rnnx.backends.array import BOOL, INT64, DType, Shape
from rnnx.backends.device import Device
from rnnx.backends.ir.expr import Expr, Program, walk
from rnnx.interop._onnx.graph import Graph

_TRACED_BATCH = 3

Leaves = dict[Expr, str]


class Value(NamedTuple):
    name: str  # (steps, batch, all of `shape` flattened); a context has no steps. Booleans are held as floats
    shape: Shape
    kind: str = "f"  # or "i" or "b"

    def dtype(self, floats: DType) -> DType:
        return {"i": INT64, "b": BOOL}.get(self.kind, floats)


Values = Value | dict[Any, Value]


class _OfContext(NamedTuple):
    """Tells a context's leaf from the input's of the same key."""

    key: Any


def _named(x: Values, context: Values | None) -> dict[Any, Value]:
    of_context = {} if context is None else inputs.named(context)
    return {**inputs.named(x), **{_OfContext(key): value for key, value in of_context.items()}}


class Step(NamedTuple):
    graph: Program
    trace: Trace
    results: Sequence[Tensor]
    given: dict[Any, Value]  # by the names of their leaves

    def leaves(self, g: Graph) -> Leaves:
        leaves = {}
        for key, value in self.given.items():
            leaf = Expr("input", attr=key, width=math.prod(value.shape))
            leaves[leaf] = value.name
            if value.kind == "i":
                leaves[leaf], leaves[Expr("ids", attr=key)] = g.cast(value.name), value.name
        return leaves

    def passed_on(self, place: int) -> Value | None:
        """The input that a result merely is."""
        node, result = self.graph[place], self.results[place]
        if node.op == "input" and self.given[node.attr].kind == result.dtype.kind:
            return self.given[node.attr]._replace(shape=result.shape[1:])
        return None

    def with_context_written(self, g: Graph, like: str) -> tuple[Program, Leaves]:
        """Writes once what depends only on the context. To the rest, each such node is a state that never changes.

        `like` is any value of (batch, width).
        """
        sources: dict[Expr, frozenset[bool]] = {}  # of the leaves under a node: whether each is the context's
        for node in walk(self.graph):
            own = [isinstance(node.attr, _OfContext)] if node.op in ("input", "state") else []
            sources[node] = frozenset(own).union(*(sources[arg] for arg in node.args))

        def is_fixed(node: Expr) -> bool:
            return sources[node] == {True}

        leaves, rest = self.leaves(g), dict[Expr, Expr]()
        fixed = tuple(filter(is_fixed, walk(self.graph, is_fixed)))
        for node, value in zip(fixed, g.write(fixed, self.trace, leaves, like), strict=True):
            rest[node] = Expr("state", attr=value, width=node.width)
            leaves[rest[node]] = value
        for node in walk(self.graph, is_fixed):
            if node not in rest:
                rest[node] = Expr(node.op, tuple(rest[arg] for arg in node.args), node.attr, node.width)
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
            made = {k: trace.leaf("input", name(k), (trace.batch, *v.shape), v.dtype(dtype)) for k, v in named}
            return made if isinstance(values, dict) else made[None]

        results = call(trace, symbolic(x, lambda key: key), context and symbolic(context, _OfContext))
        if not all(isinstance(result, Tensor) for result in results):
            raise Untraceable("it does not return tensors")
        if trace.noises:
            raise Untraceable("it draws random numbers, even in eval mode")
        return results

    return Step(*traced(module, object(), lambda: Trace(_TRACED_BATCH, dtype, device), step), given)

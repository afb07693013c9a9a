"""Compiles a traced cell, and runs it over a layout as one node of the autograd graph."""

from __future__ import annotations

from collections.abc import Sequence

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.ir import ops
from rnnx._compiler.ir.graph import Graph, Source
from rnnx._compiler.ir.node import Operation, Outputs
from rnnx._compiler.passes import pipeline
from rnnx._compiler.schedule.plan import Plan
from rnnx._compiler.schedule.planner import plan
from rnnx._core import Tensor, compute
from rnnx._core.autograd import record_many, wants_gradient
from rnnx._engine import prologue
from rnnx._engine.executor import Executor
from rnnx._engine.inputs import Inputs
from rnnx._engine.layout import Layout
from rnnx.backends.array import Array


def _transposed(x: Tensor, lines: int, length: int) -> Tensor:
    """Each row of x, taken as a matrix."""
    return x.reshape(x.numel() // (lines * length), lines, length).transpose(1, 2).reshape(x.shape)


def _planned(graph: Graph, trace: Trace, wanted: frozenset[Source] | None) -> Plan:
    planned = plan(graph.outputs, graph.dtype, wanted)
    if isinstance(planned, str):
        raise Untraceable(planned)
    for scheduled in planned.loops:
        if reason := trace.device.declines(scheduled.loop, trace.dtype):
            raise Untraceable(reason)
    return planned


def run(
    outputs: Outputs, trace: Trace, x: Inputs, layout: Layout, states: Sequence[Tensor | None]
) -> tuple[Tensor, list[Tensor]]:
    """Returns the output at every position, and the final states. A state of None is zeros."""
    lanes = trace.device.vector_bytes // trace.dtype.itemsize
    graph = pipeline.prepared(outputs, trace.dtype, len(trace.tensors), lanes)

    hoisted = prologue.compute(graph, trace, x, layout)
    transposes = [_transposed(trace.tensors[number], *shape) for number, shape in graph.transposed_tensors.items()]
    captured = [*trace.tensors, *transposes]
    sources = hoisted | {ops.Shared(number): tensor for number, tensor in enumerate(captured)}
    starts = [*states, None] if graph.checks else [*states]
    for index, shape in graph.transposed_states.items():
        if (state := starts[index]) is not None:
            starts[index] = _transposed(state, *shape)

    inputs: list[tuple[Operation, Tensor]] = [*sources.items()]
    inputs += [(ops.State(index), state) for index, state in enumerate(starts) if state is not None]
    learning = [name if wants_gradient(tensor) else None for name, tensor in inputs]
    wanted = frozenset(name for name in learning if isinstance(name, Source)) if any(learning) else None

    executor = Executor(graph, _planned(graph, trace, wanted), layout, trace.device, [t._array for t in captured])
    given = [None if state is None else state._array for state in starts]
    arrays = executor.forward({name: tensor._array for name, tensor in hoisted.items()}, trace.scalars, given)

    def backward(of_output: Array | None, *of_finals: Array | None) -> list[Array | None]:
        found = executor.backward(of_output, of_finals)
        for name in learning:
            if isinstance(name, ops.State) and name in found and not layout.is_dense:
                found[name] = compute.scatter_add(found[name], layout.start_rows, layout.batch)
        return [None if name is None else found.get(name) for name in learning]

    output, *finals = record_many(arrays, [tensor for _, tensor in inputs], backward)
    for index, (lines, length) in graph.transposed_states.items():
        finals[index] = _transposed(finals[index], length, lines)
    return output, finals[: len(states)]

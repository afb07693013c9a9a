"""A call of traced cells as a function of a flat list of tensors, which can be run again or as a graph of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rnnx._compiler.frontend.tracing import Traced
from rnnx._compiler.ir import ops
from rnnx._compiler.passes import pipeline
from rnnx._core import Tensor
from rnnx._core.autograd import detach, gradients_of, record_many
from rnnx._core.context import context, setting
from rnnx._engine import inputs
from rnnx._engine.layout import Layout
from rnnx._engine.stacked import Results, States
from rnnx.backends.array import Array

# Runs the cells over all of a layout at once. The rows of a state are on its last axis but one.
Body = Callable[[Any, Layout, States], Results]
Sources = Sequence[Tensor | None]  # the input's parts, the states, and then what the cells captured
Arrays = Sequence[Array | None]  # None is zeros
Backward = Callable[[Arrays], Arrays]  # from the gradients of the output and the final states to the sources'


def _numbers_per_position(cell: Traced) -> int:
    graph = pipeline.prepared(cell.graph, cell.trace.dtype, len(cell.trace.tensors), 0)
    per_step = [node.width for leaf, node in graph.prologue.items() if isinstance(leaf, ops.PerStep)]
    return graph.outputs[0].width + sum(per_step)


class Bound:
    def __init__(self, body: Body, cells: Sequence[Traced], x: Any, states: States) -> None:
        self.body, self.cells = body, cells
        self.names = tuple(x) if isinstance(x, dict) else None
        self.parts: list[Tensor] = list(inputs.named(x).values())
        self.states = states
        self.captured = [tensor for cell in cells for tensor in cell.trace.tensors]
        self.sources: Sources = [*self.parts, *states, *self.captured]
        learns = context.grad_enabled
        self.wanted = [learns and source is not None and source._requires_grad for source in self.sources]

    def position_bytes(self) -> list[int]:
        """What each cell holds for a position, in inference: what is computed before its loop, and its output."""
        return [_numbers_per_position(cell) * cell.trace.dtype.itemsize for cell in self.cells]

    def __call__(self, parts: Sources, layout: Layout, states: States) -> Results:
        return self.body(parts[0] if self.names is None else dict(zip(self.names, parts, strict=True)), layout, states)

    @contextlib.contextmanager
    def reading(self, captured: Sequence[Tensor], keys: Sequence[Any] | None = None) -> Iterator[None]:
        """Inside it, the cells take these in place of the tensors that they captured, and of their noise's keys."""
        traces, own = [cell.trace for cell in self.cells], self.captured
        before = [(trace.tensors, trace.noises) for trace in traces]
        tensors, noises = iter(captured), iter(keys or ())
        try:
            self.captured = list(captured)
            for trace in traces:
                trace.tensors = [next(tensors) for _ in trace.tensors]
                trace.noises = [next(noises, key) for key in trace.noises]
            yield
        finally:
            self.captured = own
            for trace, held in zip(traces, before, strict=True):
                trace.tensors, trace.noises = held

    def apart(self, sources: Sources, wanted: Sequence[bool], layout: Layout) -> tuple[list[Array], Backward]:
        """The output and the final states, and a backward pass that ends at `sources` and can be taken once."""
        leaves: list[Any] = [source if source is None else detach(source) for source in sources]
        for leaf, learns in zip(leaves, wanted, strict=True):
            if learns:
                leaf._requires_grad = True
        parts, first_captured = len(self.parts), len(self.parts) + len(self.states)
        with self.reading(leaves[first_captured:]), setting(context, "grad_enabled", any(wanted)):
            output, finals = self(leaves[:parts], layout, leaves[parts:first_captured])
        results = [output, *finals]
        return [result._array for result in results], lambda seeds: gradients_of(results, seeds, leaves)


def as_node(results: Sequence[Array], sources: Sources, backward: Backward) -> Results:
    given = [number for number, source in enumerate(sources) if source is not None]

    def to_those_given(*seeds: Array | None) -> Arrays:
        gradients = backward(seeds)
        return [gradients[number] for number in given]

    output, *finals = record_many(results, [source for source in sources if source is not None], to_those_given)
    return output, finals

"""Traces a step that has any number of outputs and states, of any dtype, and runs it on the engine."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnx._compiler.frontend import local_attributes
from rnnx._compiler.frontend.symbolic import Symbolic, Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.frontend.tracing import Traced, Tracer
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.node import Node, Outputs
from rnnx._core import Tensor, random
from rnnx._core.autograd import wants_gradient
from rnnx._core.context import context, setting
from rnnx._engine import dispatch, inputs, row_count
from rnnx._engine.inputs import Inputs
from rnnx._engine.layout import Layout
from rnnx._engine.step_scope import SiteKey
from rnnx._ops.creation import zeros
from rnnx._ops.indexing import take
from rnnx._ops.shapes import cat, narrowed, reshaped
from rnnx._scan import graph, until
from rnnx._scan.recurrence import Spec
from rnnx.backends.array import DType
from rnnx.backends.device import Device

# From symbolic tensors for the input and the states to the outputs, the next states and what `until` says of those.
Step = Callable[[Any, Sequence[Tensor], int], tuple[Sequence[Tensor], Sequence[Tensor], Tensor | None]]


def _as(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype=dtype)


class FusedCall:
    """One call. Making it traces the step, or raises Untraceable.

    x        (steps, batch, ...), or a dict of any number of such tensors
    states   each of its spec, or None for zeros
    locals   the attributes that the step sets before it reads them
    """

    def __init__(
        self,
        tracer: Tracer,
        step: Step,
        x: Inputs,
        states: Sequence[Tensor | None],
        specs: Sequence[Spec],
        batch: int,
        dtype: DType,
        device: Device,
        site_key: SiteKey,
    ) -> None:
        self._step, self._x, self._states, self._specs = step, x, states, specs
        self._dtype, self._device, self._site_key = dtype, device, site_key
        self._outputs: Sequence[Spec] = ()
        self._has_until = False
        self._integers: list[Node] = []
        self.traced = tracer.traced(functools.partial(self._new_trace, batch), self._first_step)
        self.locals = self.traced.locals

    def _new_trace(self, batch: int) -> Trace:
        trace = Trace(batch, self._dtype, self._device, self._site_key)
        trace.can_raise = True
        if any(spec.dtype.kind == "i" for spec in self._specs):  # of which nothing is known before the loop has run
            trace.integers.watched = []
        return trace

    def _first_step(self, trace: Trace) -> Sequence[Tensor]:
        """The joined outputs, the states, and then the flags of `until`."""
        batch, dtype = trace.batch, self._dtype
        x = {
            name: trace.input(name, (batch, *part.shape[2:]), part.dtype)
            for name, part in inputs.named(self._x).items()
        }
        states = [
            trace.symbolic(Node(ops.State(index), (), (math.prod(shape),), dtype), (batch, *shape), kind)
            for index, (shape, kind) in enumerate(self._specs, 1)
        ]
        outputs, new, stop = self._step(x if isinstance(self._x, dict) else x[None], states, batch)
        self._outputs, self._has_until = [Spec(y.shape[1:], y.dtype) for y in outputs], stop is not None
        for result in (*outputs, *new):
            if 0 in result.shape[1:] or (result.dtype.kind == "f" and result.dtype != dtype):
                raise Untraceable(
                    f"it returns a tensor of shape {result.shape} in {result.dtype}, and computes in {dtype}"
                )
        if not (outputs or new):
            raise Untraceable("it has neither a state nor an output")

        rows = {id(result): trace.row(result) for result in (*outputs, *new)}
        integers = [rows[id(result)] for result in (*outputs, *new) if result.dtype.kind == "i"]
        self._integers = [*(trace.integers.watched or ()), *filter(trace.integers.may_be_large, integers)]
        # Without outputs, the narrowest state has the history that costs least.
        joined = [rows[id(y)] for y in outputs] or [min(rows.values(), key=lambda node: node.width)]
        nodes = [
            build.concat(joined),
            *(rows[id(state)] for state in new),
            *([] if stop is None else [trace.row(stop)]),
        ]
        return trace.with_checks([Symbolic(trace, node, (batch, node.width), dtype) for node in nodes])

    def _graph(self) -> tuple[Outputs, list[int], bool]:
        """With the local attributes' states and their indices, and whether its output ends in the largest integer."""
        found, trace = self.traced.graph, self.traced.trace
        found, indices = local_attributes.with_states(found[: 1 + len(self._specs)], self.locals, first=1)
        kept = [leaf.node for leaf in local_attributes.computed(self.locals) if leaf.dtype.kind == "i"]
        integers = tuple(dict.fromkeys([*self._integers, *filter(trace.integers.may_be_large, kept)]))
        return graph.with_largest(found, integers, self._dtype) if integers else found, indices, bool(integers)

    def _trace_on(self, rows: int) -> object:
        """Traces the step for a batch of another size."""
        call = copy.copy(self)
        call._site_key = random.Key().under
        with setting(context, "cell", trace := call._new_trace(rows)):
            return call._first_step(trace)

    def _packed_input(self, layout: Layout) -> Inputs:
        if inputs.named(self._x):
            packed: Inputs = layout.pack(self._x)
            return packed
        return zeros(layout.steps.total, 1, dtype=self._dtype, device=self._device)  # which no step reads

    def _run(
        self, owner: object, found: Outputs, layout: Layout, starts: list[Tensor | None]
    ) -> tuple[Tensor, list[Tensor]]:
        """The output at each position, and the finals of `starts`, which leave out the graph's first state."""
        found, moved = graph.without_copied_state(found)
        starts = starts.copy()
        first = None if moved is None else starts.pop(moved - 1)
        traced = Traced(found, self.traced.trace, ())
        output, (final, *finals) = dispatch.run_traced(
            owner, traced, self._packed_input(layout), layout, [first, *starts]
        )
        if moved is not None:
            finals.insert(moved - 1, final)
        return output, finals

    def _run_until(
        self, owner: object, found: Outputs, layout: Layout, starts: list[Tensor | None]
    ) -> tuple[Layout, Tensor, list[Tensor]]:
        """In training, the steps that the search has shown to be live are run again, under a mask. So nothing that a
        row computes after it has stopped, which may be NaN, is ever differentiated."""
        trace = self.traced.trace
        stopping = Traced(graph.stopping(found, self.traced.graph[-1], self._dtype), trace, ())
        searched = until.search(owner, stopping, self._packed_input(layout), layout, starts)
        sources = [*inputs.named(self._x).values(), *trace.tensors, *(start for start in starts if start is not None)]
        if layout.cuts.any() or any(map(wants_gradient, sources)):
            return searched.layout, *self._run(owner, found, searched.layout, starts)
        outputs = list(searched.outputs)
        if rest := layout.steps.total - sum(map(len, outputs)):
            outputs.append(zeros(rest, found[0].width, dtype=self._dtype, device=self._device))
        finals = [state if layout.is_dense else take(state, layout.final_segments) for state in searched.states]
        return layout, cat(outputs), finals

    def _check_exact(self, output: Tensor) -> None:
        """Inside the loop, integers are floats. This waits for the device."""
        given = [state for state in self._states if state is not None and state.dtype.kind == "i"]
        parts = [output[:, -1].detach(), *(_as(state, self._dtype).reshape(-1).abs() for state in given)]
        if not cat(parts).numpy().max(initial=0) < 2 ** (np.finfo(self._dtype).nmant + 1):
            raise Untraceable(
                f"its state or its output has integers that are too large for {self._dtype} to hold exactly"
            )

    def run(self, owner: object, layout: Layout) -> tuple[list[Tensor], list[Tensor], list[Tensor], Tensor]:
        """The outputs (steps, batch, ...), the final states, the local attributes' tensors, and the engine's output.

        The backward pass may read the last. Raises Untraceable, having changed nothing, if it cannot fuse after all.
        """
        batch, dtype = layout.batch, self._dtype
        if self._has_until or not layout.is_dense:
            row_count.refuse_if_counting(owner, self.traced.graph, self._trace_on, layout, self._has_until)
        found, local_indices, has_largest = self._graph()
        starts: list[Tensor | None] = [None] * (len(found) - 1)
        for index, state in enumerate(self._states):
            if state is not None:
                starts[index] = reshaped(_as(state, dtype), (batch, found[1 + index].width))
        if self._has_until and layout.steps.total:
            layout, output, finals = self._run_until(owner, found, layout.pinned(), starts)
        else:
            output, finals = self._run(owner, found, layout, starts)
        if has_largest or self.traced.trace.integers.watched is not None:
            self._check_exact(output if has_largest else output[:0])

        outputs, column = [], 0
        whole = layout.unpack(output) if self._outputs else output
        for shape, kind in self._outputs:
            part = narrowed(whole, 2, column, math.prod(shape))
            outputs.append(reshaped(_as(part, kind), (layout.length, batch, *shape)))
            column += math.prod(shape)
        shaped = [
            reshaped(_as(final, kind), (batch, *shape))
            for final, (shape, kind) in zip(finals, self._specs, strict=False)
        ]
        kept = []
        for leaf, index in zip(local_attributes.computed(self.locals), local_indices, strict=True):
            is_a_state = index <= len(shaped) and self._specs[index - 1] == (leaf.shape[1:], leaf.dtype)
            kept.append(shaped[index - 1] if is_a_state else leaf.from_state(finals[index - 1]))
        return outputs, shaped, kept, output

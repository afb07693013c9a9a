"""Writes the members of a Sequencer as ONNX nodes. Each member says what it is made of, in its `_write`."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnx import nn
from rnnx._compiler.symbolic import Untraceable
from rnnx._compiler.trace import Trace, state_leaves
from rnnx._compiler.tracing import traced
from rnnx._core import Tensor
from rnnx._core.creation import zeros
from rnnx.backends.array import FLOAT32, INT64, Shape
from rnnx.backends.expr import Expr, Program
from rnnx.backends.protocol import Device
from rnnx.interop import _onnx_recurrence as recurrence
from rnnx.interop._onnx_graph import Graph
from rnnx.interop._onnx_layers import OnnxLayer
from rnnx.interop._onnx_recurrence import Flags
from rnnx.nn._member import Member
from rnnx.nn._recurrent import RecurrentLayer

_TRACED_BATCH = 3

Sizes = Sequence[int | str]


class Value(NamedTuple):
    name: str  # (steps, batch, all of `shape` flattened)
    shape: Shape
    tokens: bool = False


class Refusal(ValueError):  # noqa: N818 (users see a ValueError)
    """The model cannot be written, whatever its input is."""


class OnnxWriter:
    """One for the other direction, or for other flags, is a copy that adds to the same graph and lists."""

    def __init__(self, g: Graph, device: Device, flags: Flags, given_state: bool) -> None:
        self.g, self.device, self.flags, self.given_state = g, device, flags, given_state
        self.reverse = False
        self.batch = g("Shape", flags.live, start=1, end=2)
        self.starts: list[Any] = []  # the model's inputs for its state
        self.finals: list[tuple[str, Sizes]] = []

    def _changed(self, **attributes: Any) -> OnnxWriter:
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def reversed(self) -> OnnxWriter:
        return self._changed(reverse=not self.reverse)

    def refusal(self, module: object, reason: str) -> Exception:
        return Refusal(f"{type(module).__name__} cannot be written as ONNX, because {reason}.")

    @contextlib.contextmanager
    def _refusing(self, module: nn.Module) -> Iterator[None]:
        try:
            yield
        except Untraceable as error:
            raise self.refusal(module, str(error)) from None

    def member(self, member: Member, x: Value) -> Any:
        g, writer = self.g, self
        if getattr(member, "mask_zero", False) and not self.flags.zero:
            nonzero = g("ReduceMax", g.cast(g.cast(x.name, bool), FLOAT32), axes=[-1])
            zero = g("And", self.flags.live, g("Not", g.cast(nonzero, bool)))
            writer = self._changed(flags=self.flags._replace(zero=zero))
        return member._write(writer, x)

    def _start(self, shape: Sizes, fixed: Tensor | None = None) -> str:
        """The next tensor of the initial state."""
        if not self.given_state:
            return self._filled(shape, fixed)
        name = f"state_{len(self.starts)}"
        self.starts.append(self.g.described(name, shape))
        return name

    def _sizes(self, shape: Sizes) -> str:
        return self.g("Concat", *(self.g.ints(n) if isinstance(n, int) else self.batch for n in shape), axis=0)

    def _filled(self, shape: Sizes, fixed: Tensor | None = None) -> str:
        return self.g("Expand", self.g.constant(0 if fixed is None else fixed.numpy()), self._sizes(shape))

    def _traced(self, module: nn.Module, x: Value, call: Callable[..., Any]) -> tuple[Program, Trace, Shape]:
        def step(trace: Trace) -> Sequence[Tensor]:
            given = trace.leaf("input", None, (trace.batch, *x.shape), INT64 if x.tokens else trace.dtype)
            results: Sequence[Tensor] = call(given, trace)
            if not all(isinstance(result, Tensor) and result.dtype == trace.dtype for result in results):
                raise Untraceable("it does not return floats")
            if trace.noises:
                raise Untraceable("it draws random numbers, even in eval mode")
            return results

        graph, trace, results = traced(module, lambda: Trace(_TRACED_BATCH, self.g.dtype, self.device), step)
        return graph, trace, results[0].shape[1:]

    def _leaves(self, x: Value) -> dict[Expr, str]:
        step = Expr("input", width=math.prod(x.shape))
        return {step: self.g.cast(x.name), Expr("ids"): x.name} if x.tokens else {step: x.name}

    def _cells(self, cells: Sequence[Any], x: Value, starts: Sequence[Sequence[str]]) -> tuple[Value, list[list[str]]]:
        """One cell, or two directions side by side."""
        g, flags, reverse, shape = self.g, self.flags, self.reverse, (len(cells) * cells[0]._loop_widths[0],)
        traces = [
            self._traced(
                cell,
                x,
                lambda step, trace, cell=cell: cell._step_as_called(step, state_leaves(trace, cell._loop_widths)),
            )
            for cell in cells
        ]
        found = (recurrence.native_side(cell, *own[:2]) for cell, own in zip(cells, traces, strict=True))
        sides = list(filter(None, found))
        if len(sides) == len(cells) and not flags.zero and not (reverse and len(cells) == 2):
            y, finals = recurrence.native(g, sides, reverse, x.name, starts, flags)
            return Value(y, shape), finals
        results = [
            recurrence.scan(g, graph, trace, self._leaves(x), reverse != bool(side), starts[side], flags)
            for side, (graph, trace, _) in enumerate(traces)
        ]
        return Value(g("Concat", *(y for y, _ in results), axis=-1), shape), [finals for _, finals in results]

    def cell(self, cell: nn.Cell, x: Value) -> Value:
        if cell._takes_context() and inspect.signature(cell.forward).parameters["context"].default is not None:
            raise self.refusal(cell, "it takes a context")
        shapes = [("batch", width) for width in cell._widths]
        unread = [] if cell._output_width is None else [self._filled(("batch", cell._output_width))]
        with self._refusing(cell):
            x, (finals,) = self._cells([cell], x, [[*unread, *map(self._start, shapes)]])
        self.finals += zip(finals[len(unread) :], shapes, strict=True)
        return x

    def layer(self, layer: RecurrentLayer, x: Value) -> Value:
        g, sides = self.g, 1 + bool(layer.bidirectional)
        writer = self.reversed() if getattr(layer, "reverse", False) else self
        shapes = [(layer.num_layers * sides, "batch", width) for width in layer._cell("_l0")._widths]
        fixed = layer.initial_states() if isinstance(layer, OnnxLayer) else [None] * len(shapes)
        states, finals = list(map(self._start, shapes, fixed)), list[list[str]]()
        for number in range(layer.num_layers):
            places = [g.constant(number * sides + side, np.int64) for side in range(sides)]
            starts = [[g("Gather", state, place) for state in states] for place in places]
            cells = list(map(layer._cell, layer._suffixes(number)))
            with self._refusing(layer):
                x, own = writer._cells(cells, x, starts)
            finals += own
        for shape, parts in zip(shapes, zip(*finals, strict=True), strict=True):
            self.finals.append((g("Concat", *(g("Unsqueeze", part, g.ints(0)) for part in parts), axis=0), shape))
        return x

    def _scanned_conv(self, conv: nn.CausalConv, x: Value, start: str) -> tuple[str, str]:
        widths = (conv.output_size, conv.state_size)
        graph, trace, _ = self._traced(conv, x, lambda step, t: conv._row_by_row(step, state_leaves(t, widths)[1]))
        starts = [self._filled(("batch", conv.output_size)), start]
        y, (_, final) = recurrence.scan(self.g, graph, trace, self._leaves(x), self.reverse, starts, self.flags)
        return y, final

    def _sliding_conv(self, conv: nn.CausalConv, x: Value, start: str) -> tuple[str, str]:
        g, reach, lengths = self.g, conv.kernel - 1, self.flags.lengths
        steps = g("Transpose", x.name, perm=[1, 0, 2])  # (batch, steps, inputs)
        if reach:
            steps = g("Concat", g("Reshape", start, g.ints(0, reach, conv.input_size)), steps, axis=1)
        weights = [g.constant(parameter.numpy()) for parameter in (conv.weight, conv.bias) if parameter is not None]
        y = g("Conv", g("Transpose", steps, perm=[0, 2, 1]), *weights, group=conv.groups, kernel_shape=[conv.kernel])
        y = g("Transpose", y, perm=[2, 0, 1])
        if not reach:
            return y, start
        if not lengths:
            return y, g("Flatten", g("Slice", steps, g.ints(-reach), g.ints(np.iinfo(INT64).max), g.ints(1)))
        places = g("Add", g("Unsqueeze", lengths, g.ints(1, 2)), g.constant(np.arange(reach)[:, None], INT64))
        return y, g("Flatten", g("GatherND", steps, places, batch_dims=1))

    def causal_conv(self, conv: nn.CausalConv, x: Value) -> Value:
        """A Conv node serves where each row's live steps are its first. Otherwise a Scan shifts the window along."""
        conv._check_rows(zeros(1, *x.shape, dtype=INT64 if x.tokens else self.g.dtype, device=self.device))
        shape = ("batch", conv.state_size)
        scans = conv.state_size and (self.reverse or self.flags.zero)
        y, final = (self._scanned_conv if scans else self._sliding_conv)(conv, x, self._start(shape))
        self.finals.append((final, shape))
        return Value(y, (conv.output_size,))

    def plain(self, module: nn.Module, x: Value) -> Value:
        with self._refusing(module):
            graph, trace, shape = self._traced(module, x, lambda step, _: [module(step)])
            return Value(self.g.write(graph, trace, self._leaves(x), x.name)[0], shape)

    def add(self, module: nn.Module, a: Value, b: Value) -> Value:
        if a.shape != b.shape:
            raise ValueError(f"{type(module).__name__} adds steps of one shape; got {a.shape} and {b.shape}.")
        return Value(self.g("Add", *(self.g.cast(v.name) if v.tokens else v.name for v in (a, b))), a.shape)

    def concat(self, module: nn.Module, a: Value, b: Value) -> Value:
        if len(a.shape) != 1:
            raise self.refusal(module, "it joins outputs that are not vectors")
        return Value(self.g("Concat", a.name, b.name, axis=-1), (a.shape[0] + b.shape[0],))

    def masked(self, x: Value) -> Value:
        """With zeros at the dead steps."""
        g, flags = self.g, self.flags
        kept = g("And", flags.live, g("Not", flags.zero)) if flags.zero else flags.lengths and flags.live
        return x._replace(name=g("Where", kept, x.name, g.constant(0, INT64 if x.tokens else None))) if kept else x

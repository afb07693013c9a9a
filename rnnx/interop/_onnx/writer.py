"""Writes the members of a Sequencer as ONNX nodes. Each member says what it is made of, in its `_export_to`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rnnx import nn
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._core import Tensor
from rnnx._core.frames import is_ours
from rnnx._engine import inputs
from rnnx._ops.creation import zeros
from rnnx.backends.array import FLOAT32, INT64
from rnnx.backends.device import Device
from rnnx.interop._exporting import Refusal, Value, Values, needs_context
from rnnx.interop._onnx import recurrence
from rnnx.interop._onnx.graph import Graph
from rnnx.interop._onnx.layers import OnnxLayer
from rnnx.interop._onnx.recurrence import Flags
from rnnx.interop._onnx.steps import Step, trace_step
from rnnx.nn._module.member import Member
from rnnx.nn._recurrent.layers import RecurrentLayer

Sizes = Sequence[int | str]


class OnnxWriter:
    """Writes in one direction, under one mask. A writer for another is a copy that adds to the same graph."""

    def __init__(self, g: Graph, device: Device, flags: Flags, context: Values | None, given_state: bool) -> None:
        self.g, self.device, self.flags, self.context, self.given_state = g, device, flags, context, given_state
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

    def member(self, member: Member, x: Values) -> Any:
        g, writer = self.g, self
        if getattr(member, "mask_zero", False) and not self.flags.zero:
            x = self._single(member, x)
            nonzero = g("ReduceMax", g.cast(g.cast(x.name, bool), FLOAT32), axes=[-1])
            zero = g("And", self.flags.live, g("Not", g.cast(nonzero, bool)))
            writer = self._changed(flags=self.flags._replace(zero=zero))
        return member._export_to(writer, x)

    def _single(self, taker: object, x: Values) -> Value:
        if isinstance(x, dict):
            raise self.refusal(taker, f"it takes one array, and gets a dict of {list(x)}")
        return x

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

    def _traced(self, module: nn.Module, x: Values, call: Callable[[Trace, Any, Any], Sequence[Tensor]]) -> Step:
        context = self.context if module._takes_context() else None
        return trace_step(module, call, x, context, self.g.dtype, self.device)

    def _traced_cell(self, cell: nn.Cell, x: Values) -> Step:
        def call(trace: Trace, x: Any, context: Any) -> Sequence[Tensor]:
            options = {} if context is None else {"context": context}
            return cell._step_as_called(x, trace.states(cell._loop_widths), **options)

        return self._traced(cell, x, call)

    def _scan(self, step: Step, starts: Sequence[str], reverse: bool) -> tuple[str, list[str]]:
        graph, leaves = step.with_context_written(self.g, starts[0])
        return recurrence.scan(self.g, graph, step.trace, leaves, reverse, starts, self.flags)

    def _cells(self, cells: Sequence[Any], x: Values, starts: Sequence[Sequence[str]]) -> tuple[Value, list[list[str]]]:
        """One cell, or two directions side by side."""
        g, flags, reverse, shape = self.g, self.flags, self.reverse, (len(cells) * cells[0]._loop_widths[0],)
        steps = [self._traced_cell(cell, x) for cell in cells]
        is_plain = len(steps[0].given) == 1 and not flags.zero and not (reverse and len(cells) == 2)
        if is_plain and isinstance(x, Value) and not g.is_double:
            found = [recurrence.native_side(cell, s.graph, s.trace) for cell, s in zip(cells, steps, strict=True)]
            if len(sides := list(filter(None, found))) == len(cells):
                y, finals = recurrence.native(g, sides, reverse, x.name, starts, flags)
                return Value(y, shape), finals
        results = [self._scan(step, starts[side], reverse != bool(side)) for side, step in enumerate(steps)]
        return Value(g("Concat", *(y for y, _ in results), axis=-1), shape), [finals for _, finals in results]

    def cell(self, cell: nn.Cell, x: Values) -> Value:
        if self.context is None and needs_context(cell):
            raise self.refusal(cell, "it takes a context. Pass an example of one as context=")
        shapes = [("batch", width) for width in cell._widths]
        unread = [] if cell._output_width is None else [self._filled(("batch", cell._output_width))]
        with self._refusing(cell):
            y, (finals,) = self._cells([cell], x, [[*unread, *map(self._start, shapes)]])
        self.finals += zip(finals[len(unread) :], shapes, strict=True)
        return y

    def layer(self, layer: RecurrentLayer, x: Values) -> Value:
        x = self._single(layer, x)
        g, sides = self.g, 1 + bool(layer.bidirectional)
        writer = self.reversed() if getattr(layer, "reverse", False) else self
        shapes = [(layer.num_layers * sides, "batch", width) for width in layer._cell("_l0")._widths]
        fixed = layer.initial_states() if isinstance(layer, OnnxLayer) else [None] * len(shapes)
        states, finals = list(map(self._start, shapes, fixed)), list[list[str]]()
        for number in range(layer.num_layers):
            indices = [g.constant(number * sides + side, np.int64) for side in range(sides)]
            starts = [[g("Gather", state, index) for state in states] for index in indices]
            cells = list(map(layer._cell, layer._suffixes(number)))
            with self._refusing(layer):
                x, own = writer._cells(cells, x, starts)
            finals += own
        for shape, parts in zip(shapes, zip(*finals, strict=True), strict=True):
            self.finals.append((g("Concat", *(g("Unsqueeze", part, g.ints(0)) for part in parts), axis=0), shape))
        return x

    def _scanned_conv(self, conv: nn.CausalConv, x: Value, start: str) -> tuple[str, str]:
        if not conv.state_size:
            step = self._traced(conv, x, lambda trace, x, _: conv._row_by_row(x, x)[:1])
            return self.g.write(step.graph, step.trace, step.leaves(self.g), x.name)[0], start
        widths = (conv.output_size, conv.state_size)
        step = self._traced(conv, x, lambda trace, x, _: conv._row_by_row(x, trace.states(widths)[1]))
        y, (_, final) = self._scan(step, [self._filled(("batch", conv.output_size)), start], self.reverse)
        return y, final

    def _sliding_conv(self, conv: nn.CausalConv, x: Value, start: str) -> tuple[str, str]:
        g, history, lengths = self.g, conv.kernel - 1, self.flags.lengths
        steps = g("Transpose", x.name, perm=[1, 0, 2])  # (batch, steps, inputs)
        if history:
            steps = g("Concat", g("Reshape", start, g.ints(0, history, conv.input_size)), steps, axis=1)
        weights = [g.constant(parameter.numpy()) for parameter in (conv.weight, conv.bias) if parameter is not None]
        y = g("Conv", g("Transpose", steps, perm=[0, 2, 1]), *weights, group=conv.groups, kernel_shape=[conv.kernel])
        y = g("Transpose", y, perm=[2, 0, 1])
        if not history:
            return y, start
        if not lengths:
            return y, g("Flatten", g("Slice", steps, g.ints(-history), g.ints(np.iinfo(INT64).max), g.ints(1)))
        indices = g("Add", g("Unsqueeze", lengths, g.ints(1, 2)), g.constant(np.arange(history)[:, None], INT64))
        return y, g("Flatten", g("GatherND", steps, indices, batch_dims=1))

    def causal_conv(self, conv: nn.CausalConv, x: Values) -> Value:
        """A Conv node serves in float32, if each row's live steps are its first. Otherwise a Scan shifts a window."""
        x = self._single(conv, x)
        conv._check_rows(zeros(1, *x.shape, dtype=x.dtype(self.g.dtype), device=self.device))
        shape = ("batch", conv.state_size)
        scans = self.g.is_double or (conv.state_size and (self.reverse or self.flags.zero))
        y, final = (self._scanned_conv if scans else self._sliding_conv)(conv, x, self._start(shape))
        self.finals.append((final, shape))
        return Value(y, (conv.output_size,))

    def plain(self, module: nn.Module, x: Values) -> Values:
        keys: list[Any] = []

        def call(trace: Trace, x: Any, context: Any) -> Sequence[Tensor]:
            results = inputs.named(module(x))
            keys[:] = results
            return list(results.values())

        if is_ours(type(module).forward):
            self._single(module, x)
        with self._refusing(module):
            step = self._traced(module, x, call)
            names = self.g.write(step.graph, step.trace, step.leaves(self.g), inputs.first(x).name)
        values = {}
        for index, (key, name, result) in enumerate(zip(keys, names, step.results, strict=True)):
            if result.dtype.kind == "i" and not step.passed_on(index):
                raise self.refusal(module, "it does not return floats")
            values[key] = step.passed_on(index) or Value(name, result.shape[1:], result.dtype.kind)
        return values.get(None) or values

    def add(self, module: nn.Module, a: Values, b: Values) -> Value:
        a, b = self._single(module, a), self._single(module, b)
        if a.shape != b.shape:
            raise ValueError(f"{type(module).__name__} adds steps of one shape; got {a.shape} and {b.shape}.")
        return Value(self.g("Add", *(self.g.cast(v.name) if v.kind == "i" else v.name for v in (a, b))), a.shape)

    def concat(self, module: nn.Module, a: Values, b: Values) -> Value:
        a, b = self._single(module, a), self._single(module, b)
        if len(a.shape) != 1:
            raise self.refusal(module, "it joins outputs that are not vectors")
        return Value(self.g("Concat", a.name, b.name, axis=-1), (a.shape[0] + b.shape[0],))

    def masked(self, x: Values) -> Any:
        """x, with zeros at the masked steps."""
        g, flags = self.g, self.flags
        kept = g("And", flags.live, g("Not", flags.zero)) if flags.zero else flags.lengths and flags.live
        if not kept:
            return x

        def zeroed(part: Value) -> Value:
            return part._replace(name=g("Where", kept, part.name, g.constant(0, INT64 if part.kind == "i" else None)))

        return inputs.each(zeroed, x)

"""Adds the members of a Sequencer to a program, one after another. Each says what it is made of in `_export_to`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from numpy.typing import NDArray

from rnnx import nn
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.frontend.tracing import traced
from rnnx._core import Tensor
from rnnx._core.frames import is_ours
from rnnx._engine import inputs
from rnnx._ops.creation import zeros
from rnnx.backends import registry
from rnnx.backends.array import DType
from rnnx.backends.ir.loop import Ref
from rnnx.interop._c.lowering import add_step
from rnnx.interop._c.program import Program
from rnnx.interop._exporting import Refusal, Value, Values, needs_context
from rnnx.interop._onnx.layers import OnnxLayer
from rnnx.nn._module.member import Member
from rnnx.nn._recurrent.layers import RecurrentLayer
from rnnx.nn._recurrent.sequence import SequenceModule

_LOOKS_AHEAD = "it looks ahead: its reverse direction starts at the end of the sequence, which a stream has not seen"

Call = Callable[[Trace, Any], Sequence[Tensor]]  # from a trace and its input to the outputs
Starts = Sequence[NDArray[Any] | None]


class CWriter:
    """An export is one stream, so each member is traced on a batch of one."""

    def __init__(self, model: SequenceModule, dtype: DType, in_int8: bool) -> None:
        like = model._any_parameter()
        self.program, self._dtype, self._in_int8 = Program(), dtype, in_int8
        self._device = registry.device() if like is None else like.device
        self._names = {id(module): name.rstrip(".") for name, module in model._named_modules()}
        self._member: Member = model
        self._cleared: Ref | None = None  # the flag of mask_zero

    def refusal(self, module: object, reason: str) -> Exception:
        place = f" (the member {name!r})" if (name := self._names.get(id(module))) else ""
        return Refusal(f"{type(module).__name__}{place} cannot be written as C, because {reason}.")

    def reversed(self) -> NoReturn:
        raise self.refusal(self._member, _LOOKS_AHEAD)

    def _single(self, taker: object, x: Values) -> Value:
        if isinstance(x, dict):
            raise self.refusal(taker, f"it takes one array, and gets a dict of {list(x)}")
        return x

    def _step(self, module: Any, x: Values, call: Call, starts: Starts = ()) -> list[Value]:
        """Traces `call`, which runs the code of `module`, and adds it to the program."""
        given = inputs.named(x)

        def step(trace: Trace) -> Sequence[Tensor]:
            trace.can_raise = True
            symbolic = {key: trace.input(key, (1, *v.shape), v.dtype(self._dtype)) for key, v in given.items()}
            results = call(trace, symbolic if isinstance(x, dict) else symbolic[None])
            if not results or not all(isinstance(result, Tensor) and result.shape[:1] == (1,) for result in results):
                raise Untraceable("it does not return tensors that have the batch first")
            if trace.noises:
                raise Untraceable("it draws random numbers, even in eval mode")
            return trace.with_checks(results)

        try:
            found = traced(module, object(), lambda: Trace(1, self._dtype, self._device), step)
            refs = add_step(
                self.program,
                found.graph,
                found.trace,
                {key: value.name for key, value in given.items()},
                cleared=self._cleared,
                starts=starts,
                in_int8=self._in_int8,
            )
        except Untraceable as error:
            raise self.refusal(module, str(error)) from None
        except RecursionError:
            raise self.refusal(module, "its step is too long a chain of operations") from None
        return [Value(ref, y.shape[1:], y.dtype.kind) for ref, y in zip(refs, found.results, strict=True)]

    def _computed(self, x: Values, function: Callable[[Any], Tensor]) -> Value:
        return self._step(nn.Identity(), x, lambda _, x: [function(x)])[0]

    def member(self, member: Member, x: Values) -> Any:
        writer = copy.copy(self)
        writer._member = member
        if getattr(member, "mask_zero", False) and not self._cleared:
            flag = self._computed(self._single(member, x), lambda x: (x == 0).reshape(1, -1).all(1))
            writer._cleared = flag.name
        return member._export_to(writer, x)

    def _cell(self, owner: nn.Module, cell: nn.Cell, x: Values, starts: Starts = ()) -> Value:
        def call(trace: Trace, x: Any) -> Sequence[Tensor]:
            return cell._step_as_called(x, trace.states(cell._loop_widths))

        return self._step(owner, x, call, starts)[0]

    def cell(self, cell: nn.Cell, x: Values) -> Value:
        if needs_context(cell):
            raise self.refusal(cell, "it needs a context. Make that a part of its input, or a buffer of the cell")
        return self._cell(cell, cell, x)

    def _like(self, x: Value) -> Tensor:
        """For a member's own check of its input."""
        return zeros(1, *x.shape, dtype=x.dtype(self._dtype), device=self._device)

    def layer(self, layer: RecurrentLayer, x: Values) -> Value:
        if layer._looks_ahead():
            raise self.refusal(layer, _LOOKS_AHEAD)
        x = self._single(layer, x)
        layer._check_input(self._like(x)[None])
        fixed = layer.initial_states() if isinstance(layer, OnnxLayer) else []
        if any(state is not None and state.shape[1] > 1 for state in fixed):
            raise self.refusal(layer, "its initial state has a row for each row of a batch")
        for number in range(layer.num_layers):
            starts = [None if state is None else state.numpy()[number] for state in fixed]
            x = self._cell(layer, layer._cell(f"_l{number}"), x, starts)
        return x

    def causal_conv(self, conv: nn.CausalConv, x: Values) -> Value:
        conv._check_rows(self._like(self._single(conv, x)))
        if not conv.state_size:
            return self._step(conv, x, lambda _, x: conv._row_by_row(x, x)[:1])[0]
        widths = (conv.output_size, conv.state_size)
        return self._step(conv, x, lambda trace, x: conv._row_by_row(x, trace.states(widths)[1]))[0]

    def plain(self, module: nn.Module, x: Values) -> Values:
        keys: list[Any] = []

        def call(trace: Trace, x: Any) -> Sequence[Tensor]:
            results = inputs.named(module(x))
            keys[:] = results
            return list(results.values())

        if is_ours(type(module).forward) and not self._single(module, x).shape and module._needs_features:
            raise ValueError(
                f"{type(module).__name__} works on features, but gets one number to a step and row. The example must "
                "be (steps, batch, features): for a single sequence, add a batch axis with x[:, None]."
            )
        values = self._step(module, x, call)
        return values[0] if keys == [None] else dict(zip(keys, values, strict=True))

    def add(self, module: nn.Module, a: Values, b: Values) -> Value:
        a, b = self._single(module, a), self._single(module, b)
        if a.shape != b.shape:
            raise ValueError(f"{type(module).__name__} adds steps of one shape; got {a.shape} and {b.shape}.")
        return self._computed({"a": a, "b": b}, lambda x: x["a"] + x["b"])

    def concat(self, module: nn.Module, a: Values, b: Values) -> NoReturn:
        raise self.refusal(module, _LOOKS_AHEAD)  # only the two directions of a BiSequencer are joined

    def masked(self, x: Values) -> Any:
        return inputs.each(lambda part: self._computed(part, lambda x: x), x) if self._cleared else x


def program_of(model: SequenceModule, x: Values, dtype: DType, in_int8: bool) -> Program:
    """`x` has the specs of the input."""
    writer = CWriter(model, dtype, in_int8)
    given = {key: writer.program.add_input(key, spec) for key, spec in inputs.named(x).items()}
    y = writer.member(model._as_member(), given if isinstance(x, dict) else given[None])
    for key, value in inputs.named(y).items():
        writer.program.add_output(key, value)
    return writer.program

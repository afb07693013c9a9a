"""The base of all cells."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from rnnx._core import Tensor
from rnnx._core.context import context, setting
from rnnx._core.convert import as_tensors
from rnnx._core.frames import is_ours
from rnnx._engine import dispatch, inputs
from rnnx._engine.inputs import Inputs
from rnnx._engine.layout import Layout
from rnnx._ops.creation import zeros
from rnnx._ops.shapes import reshaped
from rnnx.backends.array import FLOAT32, DType, Shape
from rnnx.backends.symbolic.nested import replaced
from rnnx.nn._module.checks import as_input, check_sizes
from rnnx.nn._module.member import Member, Writer
from rnnx.nn._module.module import Module
from rnnx.nn._module.state import check_like, checked_state, describe, map_state, parts_of_state, tensors_in


class Cell(Module, Member):
    """The base of a cell: one step of a recurrence. Subclass it, and write `forward(x, state)`.

    `forward` returns the next state, whose first tensor is the output. If it has a parameter named `context`, it gets
    the call's. In a `Sequencer`, `forward` is traced once for each call and runs fused over all the steps;
    `rnnx.explain` says if it cannot. Called directly, a cell takes one step, and a state of None is zeros.

    Args:
        state_size: An int for a state of one tensor, or a tuple for a tuple of them. An entry of that tuple may be a
            shape.
        output_size: The size of an output that is no part of the state. With one, `forward` returns `(output, state)`.

    Shapes:
        - x: (batch, ...), or a dict of such tensors.
        - state: each tensor is (batch, size). One that was given a shape is `(batch, *shape)` in `forward`, and flat
          everywhere else.
        - output: (batch, output_size), if there is one.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        class Elman(nn.Cell):
            def __init__(self, inputs, hidden):
                super().__init__(state_size=hidden)
                self.wx, self.wh = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)

            def forward(self, x, h):
                return (self.wx(x) + self.wh(h)).tanh()

        y, (h,) = nn.Sequencer(Elman(3, 8))(rnnx.randn(10, 4, 3))
        assert y.shape == (10, 4, 8) and h.shape == (4, 8)
        ```
    """

    _is_recurrent = True
    _output_width: int | None = None  # of an output that is no part of the state

    def __init__(self, state_size: int | Sequence[int | Sequence[int]], output_size: int | None = None) -> None:
        self.state_size: Any = state_size
        if isinstance(state_size, Sequence):
            self.state_size = tuple(tuple(size) if isinstance(size, Sequence) else size for size in state_size)
        for shape in self._state_shapes or [()]:
            for size in shape or [state_size]:
                check_sizes(self, state_size=size)
        self.state_size = replaced(self.state_size, Integral, int)  # such as NumPy's
        if output_size is not None:
            check_sizes(self, output_size=output_size)
            self.output_size = self._output_width = int(output_size)

    @property
    def _single(self) -> bool:
        if not hasattr(self, "state_size"):
            raise ValueError(f"{type(self).__name__}.__init__ must call super().__init__(state_size=...).")
        return not isinstance(self.state_size, tuple)

    @property
    def _state_shapes(self) -> list[Shape]:
        """The shape of one row of each tensor of the state, as `forward` sees it."""
        single = self._single
        return [size if isinstance(size, tuple) else (size,) for size in parts_of_state(self.state_size, single)]

    @property
    def _widths(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self._state_shapes))

    @property
    def _loop_widths(self) -> tuple[int, ...]:
        """The widths of a loop's states. Its output is the first, so a separate output is one that no step reads."""
        return self._widths if self._output_width is None else (self._output_width, *self._widths)

    def _takes_context(self) -> bool:
        return _has_context(getattr(self.forward, "__func__", self.forward))

    def _packed(self, parts: Sequence[Any]) -> Any:
        return parts[0] if self._single else tuple(parts)

    def _parts(self, state: Any) -> list[Tensor | None]:
        return [None] * len(self._widths) if state is None else parts_of_state(state, self._single)

    def _dtype_for(self, x: Inputs, owner: Module) -> DType:
        """The dtype of the state. An input must have it too, unless it holds token ids."""
        name, parts = type(owner).__name__, list(inputs.named(x).values())
        floats = [part for part in parts if part.dtype.kind == "f"]
        like = self._any_parameter()
        if like is None and not floats:
            return FLOAT32
        like_tensor = floats[0] if like is None else like
        for part in floats:
            check_like(part, like_tensor, f"{name}'s input")
        as_tensors([like_tensor, *parts], name)
        return like_tensor.dtype

    def _start(self, state: Any, batch: int) -> Any:
        if state is None:
            return None
        shapes = [(batch, width) for width in self._widths]
        return checked_state(self, state, shapes, self._single, "(batch, size)", self._any_parameter())

    def _is_state(self, result: Any, like: Sequence[Tensor]) -> bool:
        parts = parts_of_state(result, self._single)
        found = [(p.shape, p.dtype) if isinstance(p, Tensor) else None for p in parts]
        return found == [(s.shape, s.dtype) for s in like] and isinstance(result, Tensor) == self._single

    def _misreturned(self, result: Any, like: Sequence[Tensor]) -> ValueError:
        name, dtype = type(self).__name__, like[0].dtype
        state = f"with state_size={self.state_size}, that is {describe(self._packed(like))} in {dtype}"
        others = "".join(f" in {other}" for other in {str(t.dtype) for t in tensors_in(result)} - {str(dtype)})
        if self._output_width is None:
            return ValueError(
                f"{name}.forward must return its next state: {state}; got {describe(result)}{others}. The "
                "state's first tensor is the output. To return one separately, give the constructor an output_size."
            )
        return ValueError(
            f"{name}.forward must return an output of shape {(like[0].shape[0], self._output_width)}, and then its "
            f"next state: {state}; got {describe(result)}{others}."
        )

    def _step(self, x: Inputs, states: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
        """The output if it is apart from the state, and then the next state. States come and go flat."""
        shaped = [
            reshaped(state, (state.shape[0], *shape)) for state, shape in zip(states, self._state_shapes, strict=True)
        ]
        new = result = self._through_hooks(self.forward, x, self._packed(shaped), *args, **kwargs)
        outputs = []
        if self._output_width is not None:
            output, new = result if isinstance(result, (tuple, list)) and len(result) == 2 else (None, None)
            expected = (states[0].shape[0], self._output_width), states[0].dtype
            if not isinstance(output, Tensor) or (output.shape, output.dtype) != expected:
                raise self._misreturned(result, shaped)
            outputs.append(output)
        if not self._is_state(new, shaped):
            raise self._misreturned(result, shaped)
        parts = parts_of_state(new, self._single)
        return [*outputs, *(reshaped(part, state.shape) for part, state in zip(parts, states, strict=True))]

    def __call__(self, x: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        """One step, under eager autograd. A state of None is zeros."""
        if args or kwargs or context.cell is not None:
            return self._call_eagerly(as_input(x), state, *args, **kwargs)
        return self._call_or_replay(self._call_eagerly, as_input(x), state)

    def _keeps_rows_apart(self) -> bool:
        return True  # a cell that mixes rows runs step by step, which leaves the masked ones out

    def _call_eagerly(self, x: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        x = inputs.each(self._input, x)
        if not isinstance(x, dict) and (not x.ndim or (x.ndim == 1 and x.dtype.kind == "f")):  # no batch axis
            state = map_state(lambda part: part.unsqueeze(0), state)
            result = self._call_eagerly(x.unsqueeze(0), state, *args, **kwargs)
            return map_state(lambda part: part.squeeze(0), result)
        dtype, like = self._dtype_for(x, self), inputs.first(x)
        states = [
            zeros(like.shape[0], width, dtype=dtype, device=like.device) if part is None else part
            for part, width in zip(self._parts(self._start(state, like.shape[0])), self._widths, strict=True)
        ]
        if context.cell is None:
            dispatch.report(self, "stepwise", "it is called directly, a step at a time; an nn.Sequencer would fuse it")
        with setting(dispatch.options, "outcomes", None):  # the cells inside it are a part of it
            results = self._step(x, states, *args, **kwargs)
        return self._packed(results) if self._output_width is None else (results[0], self._packed(results[1:]))

    def _step_as_called(self, x: Inputs, states: Sequence[Tensor], **kwargs: Any) -> list[Tensor]:
        """A step of a loop, whose states have `_loop_widths`. It goes through `__call__` if the class has its own."""
        apart = self._output_width is not None
        if is_ours(type(self).__call__):
            return self._step(x, states[apart:], **kwargs)
        result = self(x, self._packed(states[apart:]), **kwargs)
        return tensors_in(result)

    def _as_member(self) -> Member:
        return self

    def _export_to(self, writer: Writer, x: Any) -> Any:
        return writer.cell(self, x)

    def _run(self, x: Inputs, layout: Layout, state: Any, zeros_masked: bool = False) -> tuple[Tensor, Any]:
        step: Any = self._step_as_called
        if layout.context is not None and self._takes_context():
            step = functools.partial(step, context=layout.live_context())
        apart = self._output_width is not None
        starts = [*[None] * apart, *self._parts(state)]
        y, finals = dispatch.run(self, step, x, layout, starts, self._loop_widths, self._dtype_for(x, self))
        return y, self._packed(finals[apart:])


@functools.lru_cache(maxsize=256)
def _has_context(forward: Callable[..., Any]) -> bool:
    return "context" in inspect.signature(forward).parameters

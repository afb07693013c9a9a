"""The module that `fuse` returns."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rnnx._compiler.frontend.effect_cache import HasEffectCache
from rnnx._engine import dispatch, inputs
from rnnx._engine.layout import Layout
from rnnx._scan.recurrence import Recurrence
from rnnx.backends import registry
from rnnx.backends.array import Shape
from rnnx.backends.registry import DeviceSpec
from rnnx.interop._torch import checks, graphs, packed, plain, stacks, whole_layer
from rnnx.interop._torch.call import TorchCall, layout_for, with_padding_in_mind
from rnnx.interop._torch.checks import Precision
from rnnx.interop._torch.masks import TracedLayout
from rnnx.interop._torch.recurrence import CellContract, CellResults, Inputs, States
from rnnx.interop._torch.wrapper import Wrapper
from rnnx.nn._recurrent.cell import Cell
from rnnx.nn._recurrent.masks import Grid

_LAYERS = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
_CELLS = (torch.nn.LSTMCell, torch.nn.GRUCell, torch.nn.RNNCell)

RunCell = Callable[[Recurrence, Any, bool, States], CellResults]


def _state_size(module: torch.nn.Module, given: Any, output_size: int | None) -> Any:
    name = type(module).__name__
    if isinstance(module, torch.nn.RNNBase):
        if not any(type(module).forward is layer.forward for layer in _LAYERS):
            raise ValueError(f"{name} has its own forward over whole sequences. Fuse a cell that takes one step of it.")
        sizes = tuple(size for (size,) in stacks.state_shapes(module))
        own: Any = sizes if len(sizes) > 1 else sizes[0]
        if given not in (None, own) or output_size is not None:
            raise ValueError(f"This {name} has a state_size of {own} and no output_size. Leave both out.")
        return own
    if given is not None:
        return given
    if isinstance(module, torch.nn.RNNCellBase):
        return (module.hidden_size,) * 2 if isinstance(module, torch.nn.LSTMCell) else module.hidden_size
    raise ValueError(
        f"fuse needs the state_size of a {name}: an int if its state is one (batch, size) tensor, or else a tuple with "
        "a size or a shape for each tensor."
    )


def _takes_context(module: torch.nn.Module) -> bool:
    try:
        return "context" in inspect.signature(module.forward).parameters
    except ValueError:  # as for TorchScript
        return False


class Fused(Wrapper, HasEffectCache):
    """Runs `module`, a PyTorch cell or recurrent layer, over whole sequences. See `rnnx.interop.fuse`."""

    _framework = "torch"

    def __init__(
        self,
        module: torch.nn.Module,
        state_size: Any,
        output_size: int | None,
        batch_first: bool | None,
        reverse: bool,
        device: DeviceSpec,
    ) -> None:
        super().__init__()
        if isinstance(module, Fused):
            raise ValueError("This module is fused already. To fuse it with other settings, pass its .module.")
        self.training = module.training
        self._name, self._is_stack = f"The fused {type(module).__name__}", isinstance(module, torch.nn.RNNBase)
        sizes = Cell(_state_size(module, state_size, output_size), output_size)  # which checks them
        self.state_size, self.output_size, self._shapes = sizes.state_size, output_size, tuple(sizes._state_shapes)
        self.batch_first = self._is_stack and bool(module.batch_first) if batch_first is None else batch_first
        self.reverse, self._runs_on = reverse, None if device is None else registry.device(device)
        self._takes_context = _takes_context(module)
        self.module = module  # last, since its attributes may share names with those above

    def extra_repr(self) -> str:
        options = {name: getattr(self, name) for name in ("state_size", "output_size", "batch_first", "reverse")}
        options["device"] = self._runs_on and self._runs_on._spec
        return ", ".join(f"{name}={value!r}" for name, value in options.items() if value)

    def _context(self, context: Any, batch: int) -> dict[Any, torch.Tensor]:
        if context is None:
            return {}
        if not self._takes_context:
            raise ValueError(f"{self._name} got a context, but its forward has no parameter of that name.")
        if checks.tensors(self._name, "a context", context, ["batch"]) != (batch,):
            raise ValueError(
                f"{self._name} expects a context with the batch, of {batch}, as its first axis; got shape "
                f"{tuple(inputs.first(context).shape)}. Transpose it, even without batch_first."
            )
        return inputs.named(context)

    def _check_features(self, x: Any) -> None:
        if self._is_stack and (isinstance(x, dict) or x.ndim != 3 or x.shape[-1] != self.module.input_size):
            got = f"a dict of {list(x)}" if isinstance(x, dict) else f"steps of shape {tuple(x.shape[1:])}"
            raise ValueError(
                f"{self._name} expects a tensor with steps of shape (batch, {self.module.input_size}); got {got}. "
                "Features go on the last axis."
            )

    def _checked(self, x: Inputs, state: Any, context: Any, batch: int) -> tuple[States, Precision]:
        cells: Shape = (stacks.cell_count(self.module),) if self._is_stack else ()
        shapes = [(*cells, batch, *shape) for shape in self._shapes]
        states = checks.state_parts(self._name, state, shapes, not isinstance(self.state_size, tuple))
        given = [
            *(("the input", part) for part in inputs.named(x).values()),
            *(("the state", part) for part in states if part is not None),
            *(("the context", part) for part in self._context(context, batch).values()),
            *self.module.named_parameters(),
        ]
        return states, checks.precision(self._name, given)

    def _run(self, run_cell: RunCell, x: Any, states: States, context: Any, precision: Precision) -> tuple[Any, Any]:
        single = not isinstance(self.state_size, tuple)
        with contextlib.ExitStack() as stack:
            if precision.autocast:
                stack.enter_context(torch.autocast(inputs.first(x).device.type, enabled=False))
                x, context = (inputs.each(precision.widened, given) for given in (x, context))
                states = [precision.widened(state) for state in states]
            if self._is_stack:
                y, finals = stacks.run(self.module, run_cell, x, states)
            else:
                name, users_cell = type(self.module).__name__, None if type(self.module) in _CELLS else self.module
                contract = CellContract(name, self._shapes, precision.dtype, single, self.output_size)
                recurrence = Recurrence(name, self.module, contract, context=context, module=users_cell)
                y, finals = run_cell(recurrence, x, False, states)
        return y, finals[0] if single else tuple(finals)

    def _over(
        self, recurrence: Recurrence, x: Inputs, layout: Layout | TracedLayout, states: States, precision: Precision
    ) -> CellResults:
        """A scan of the cell."""
        call = TorchCall(self, recurrence, x, layout, states, precision=precision, device=self._runs_on)
        is_lazy = any(map(torch.nn.parameter.is_lazy, self.module.parameters()))  # this call makes them; the next fuses
        (y,), finals = call.looped(keeps_rows_apart=False) if is_lazy else call.run()
        return y, finals

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        context: Any = None,
        hx: Any = None,
    ) -> tuple[Any, Any]:
        """x (steps, batch, ...), or a dict of such tensors -> the outputs (steps, batch, ...) and the final state.

        x may be a PackedSequence, and the outputs then are one too. `hx` is PyTorch's name for `state`.

        lengths  (batch,): right padding, in any order; 0 is allowed
        mask     (steps, batch): at a False step the output is zero, the state passes through, and x is never read
        reset    (steps, batch): at a True step a new sequence starts, from a zero state
        context  (batch, ...), or a dict of such tensors, for a `forward` that has a parameter of that name
        """
        state = self._state_or_hx(state, hx)
        if isinstance(x, PackedSequence):
            return self._packed(x, state, lengths, {"mask": mask, "reset": reset, "context": context})
        if self._is_stack and getattr(x, "ndim", None) == 2:
            self._context(context, 1)  # which such a layer refuses
            return self._unbatched(x, state, lengths, mask, reset)
        checks.tensors(self._name, "an input", x, ["batch", "steps"] if self.batch_first else ["steps", "batch"])
        if self.batch_first:
            x = inputs.each(lambda part: part.transpose(0, 1), x)
        is_unmasked = lengths is None and mask is None and reset is None
        if self._is_modules_own_call(x, is_unmasked):
            self._context(context, x.shape[1])  # which such a layer refuses
            flags = (
                None if is_unmasked else Grid(self._name, self.batch_first, *x.shape[:2]).masks(lengths, mask, reset)
            )
            y, state = whole_layer.run(self.module, x, state, flags, self.reverse)
        else:
            y, state = self._sequence(x, self._layout(inputs.first(x), lengths, mask, reset), state, context)
        return y.transpose(0, 1) if self.batch_first else y, state

    def _state_or_hx(self, state: Any, hx: Any) -> Any:
        if state is not None and hx is not None:
            raise TypeError(f"{self._name} got both a state and hx, which are two names for one argument. Pass one.")
        return state if hx is None else hx

    def _is_modules_own_call(self, x: Any, is_unmasked: bool) -> bool:
        """A graph then has the layer's own operator, for any number of steps. A quantised layer has no cells."""
        if not (self._is_stack and isinstance(x, torch.Tensor)):
            return False
        if whole_layer.is_quantised(self.module):
            reason: str | None = "it is quantised"
        else:
            reason = graphs.why_traced(x.device) if is_unmasked else None
        if reason:
            dispatch.report(self, "pytorch", reason)
        return bool(reason)

    def _packed(self, x: PackedSequence, state: Any, lengths: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """The state, the masks and the context have the rows in the caller's order, as before packing."""
        if lengths is not None:
            raise ValueError(f"{self._name} got lengths and a PackedSequence, which has its own. Leave out lengths.")
        if not self.reverse and self._is_modules_own_call(x.data, True) and all(v is None for v in options.values()):
            results: tuple[Any, Any] = self.module(x, state)
            return results
        padded, lengths = pad_packed_sequence(x, self.batch_first)
        y, state = self.forward(padded, state, lengths=lengths, **options)
        return packed.packed_like(x, y.transpose(0, 1) if self.batch_first else y, lengths), state

    def _layout(self, x: torch.Tensor, lengths: Any, mask: Any, reset: Any) -> Layout | TracedLayout:
        return layout_for(Grid(self._name, self.batch_first, *x.shape[:2]), x.device, lengths, mask, reset)

    def _sequence(self, x: Any, layout: Layout | TracedLayout, state: Any, context: Any) -> tuple[torch.Tensor, Any]:
        self._check_features(x)
        states, precision = self._checked(x, state, context, layout.batch)
        if context is not None and isinstance(layout, Layout) and not layout.is_dense:
            context = plain.without_idle_rows(context, layout)

        def run_cell(recurrence: Recurrence, x: Inputs, is_reverse: bool, states: States) -> CellResults:
            return self._over(
                recurrence, x, layout.reversed if is_reverse != self.reverse else layout, states, precision
            )

        return self._run(run_cell, x, states, context, precision)

    def _unbatched(self, x: torch.Tensor, state: Any, lengths: Any, mask: Any, reset: Any) -> tuple[torch.Tensor, Any]:
        def each(function: Callable[[torch.Tensor], torch.Tensor], state: Any) -> Any:
            return tuple(each(function, s) for s in state) if isinstance(state, Sequence) else function(state)

        def as_tensor(given: Any) -> torch.Tensor:  # torch.jit.trace may take torch.as_tensor's result for a constant
            return given if isinstance(given, torch.Tensor) else torch.as_tensor(given)

        axis = int(not self.batch_first)
        y, state = self.forward(
            x.unsqueeze(axis),
            each(lambda part: part.unsqueeze(1) if isinstance(part, torch.Tensor) else part, state),
            lengths=None if lengths is None else as_tensor(lengths).reshape(-1),
            mask=None if mask is None else as_tensor(mask).unsqueeze(axis),
            reset=None if reset is None else as_tensor(reset).unsqueeze(axis),
        )
        return y.squeeze(axis), each(lambda part: part.squeeze(1), state)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self, x: Any, state: Any = None, mask: Any = None, reset: Any = None, *, context: Any = None, hx: Any = None
    ) -> tuple[torch.Tensor, Any]:
        """One step: x (batch, ...) -> its output and the next state. There is no loop to fuse, so PyTorch takes it.

        mask   (batch,): in a False row the output is zero, the state passes through, and x is never read
        reset  (batch,): a True row starts from a zero state
        """
        if self.reverse or (self._is_stack and self.module.bidirectional):
            raise ValueError(
                f"{self._name} runs in reverse or is bidirectional, so it cannot take one step: it starts at the end "
                "of the sequence. Call it on whole sequences."
            )
        (batch,) = checks.tensors(self._name, "a step's input", x, ["batch"])
        live = checks.step_flags(self._name, "mask", mask, inputs.first(x))
        fresh = checks.step_flags(self._name, "reset", reset, inputs.first(x))
        if self._is_stack:
            self._check_features(inputs.each(lambda part: part[None], x))
        state = self._state_or_hx(state, hx)
        if self._is_stack and whole_layer.is_quantised(self.module):
            self._context(context, batch)
            return whole_layer.step(self.module, x, state, live, fresh)
        states, precision = self._checked(x, state, context, batch)

        def run_cell(recurrence: Recurrence, x: Inputs, is_reverse: bool, states: States) -> CellResults:
            starts = plain.filled(recurrence, x, states, batch)
            if live is not None and not graphs.why_traced(live.device):
                recurrence = with_padding_in_mind(self, recurrence, batch)
            (y,), new = plain.step(recurrence, x, starts, None if live is None else ~live, fresh)
            return y, new

        dispatch.report(self, "stepwise", "PyTorch takes a single step itself")
        return self._run(run_cell, x, states, context, precision)


# The names under which pickles hold these: see rnnx/_pickles.py, which cannot import them without importing PyTorch.
Fused.__module__, Fused.__qualname__ = "rnnx.interop", "_Fused"
for _hook in (Wrapper._save_under_own_keys, Wrapper._name_keys_as_given):
    _hook.__module__, _hook.__qualname__ = "rnnx.interop", f"_Fused.{_hook.__name__}"

"""What every sequence module shares: its call, its masks, `step` and `remember`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from rnnx._core import Tensor
from rnnx._core.context import context as current
from rnnx._core.context import side_effect, watcher
from rnnx._core.convert import as_tensor, booleans
from rnnx._engine import dispatch, inputs
from rnnx._engine.layout import Flags, Layout
from rnnx._engine.step_mask import StepMask
from rnnx.backends.symbolic import derive_array
from rnnx.nn._module.checks import as_context, as_input
from rnnx.nn._module.member import Member
from rnnx.nn._module.module import Module
from rnnx.nn._module.state import detach_state, map_state
from rnnx.nn._recurrent.adapters import Hooked, Overridden, SequenceMember
from rnnx.nn._recurrent.masks import Grid, is_zero, step_flags

S = TypeVar("S", bound="SequenceModule")

_REMEMBER_MODES = ("both", "train", "eval", "neither")
_MASKS = ("lengths", "mask", "reset")


class SequenceModule(SequenceMember):
    """A subclass checks a state in `_check_state`, and computes on laid-out data in `_compute`."""

    _is_recurrent = True
    mask_zero = False
    recompute = False
    _remember = "neither"
    _memory: tuple[int, Any] | None = None  # a batch size and a state

    def _check_state(self, state: Any, batch: int) -> Any:
        """The state that `_compute` takes. Members may resolve a None to what they remember."""
        raise NotImplementedError

    def _compute(self, x: Tensor, layout: Layout, state: Any, zeros_masked: bool) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def _as_member(self) -> Member:
        if self._has_own_forward():
            return Overridden(self)
        return Hooked(self) if self._forward_hooks else self

    def _check_input(self, x: Any) -> None:
        shapes = {key: part.shape for key, part in inputs.named(x).items()}
        got = shapes if isinstance(x, dict) else x.shape
        if any(len(shape) < 2 for shape in shapes.values()):
            raise ValueError(
                f"{type(self).__name__} expects an input of shape ({self._axes}, ...), got {got}. "
                "For a single sequence, add a batch axis of size 1."
            )
        if not shapes or any(shape[:2] != inputs.first(shapes)[:2] for shape in shapes.values()):
            raise ValueError(
                f"{type(self).__name__} expects a dict of arrays that share their first two axes, ({self._axes}); got "
                f"{got}. Pass what is the same at every step as context."
            )

    @property
    def _remembers(self) -> bool:
        return self._remember in ("both", "train" if self.training else "eval")

    def _refuse_looking_ahead(self, what: str) -> None:
        if self._looks_ahead():
            raise ValueError(
                f"This {type(self).__name__} is bidirectional, so it cannot {what}: its reverse direction starts at "
                "the end of the sequence. Call it on whole sequences."
            )

    def remember(self: S, mode: str = "both") -> S:
        """Starts each call from the last one's final state, detached, until `forget`. Returns the module.

        A state that is passed in wins over the remembered one. A bidirectional module refuses.

        Args:
            mode: When to remember: "both", "train", "eval" or "neither".

        Example:
            ```python
            import rnnx
            from rnnx import nn

            gru, x = nn.GRU(3, 8).remember(), rnnx.randn(6, 2, 3)
            gru(x[:3])
            continued, _ = gru(x[3:])
            assert rnnx.allclose(continued, gru.forget()(x)[0][3:], atol=1e-5)
            ```
        """
        if mode not in _REMEMBER_MODES:
            raise ValueError(f"remember's mode must be one of {', '.join(_REMEMBER_MODES)}; got {mode!r}.")
        if mode != "neither":
            self._refuse_looking_ahead("remember a state")
        self._remember = mode
        return self

    def forget(self: S) -> S:
        """Clear the remembered state, and those of the members."""
        self._memory = None
        self._visit_members(_forget)
        return self

    def _start(self, state: Any, batch: int) -> Any:
        if state is None and self._remembers and self._memory is not None:
            remembered_batch, state = self._memory
            if remembered_batch != batch:
                raise ValueError(
                    f"{type(self).__name__} remembers a state for a batch of {remembered_batch}, but got a batch of "
                    f"{batch}. Call forget() between sequences, or pass a state."
                )
            like = self._any_parameter()
            if like is not None:  # the module may have moved since
                state = map_state(lambda part: part.to(like.device, like.dtype), state)
        return self._check_state(state, batch)

    def _run(self, x: Tensor, layout: Layout, state: Any, zeros_masked: bool = False) -> tuple[Tensor, Any]:
        own = layout
        if self.mask_zero and not zeros_masked:
            zero = derive_array((layout.length, layout.batch), _on_grid, is_zero(x, 1), layout.operand)
            own = Layout(layout.masks.zeroed(zero), layout.reverse)
            own.context = layout.context
        with dispatch.recomputing(self.recompute):
            y, state = self._compute(own.repack(x, layout), own, state, zeros_masked or self.mask_zero)
        if self._remembers:
            self._memory = int(layout.batch), detach_state(state)
        return layout.repack(y, own), state

    def _with_context(self, layout: Layout, given: Any) -> Layout:
        if given is None:
            return layout
        name = type(self).__name__
        if not any(module._takes_context() for _, module in self._named_modules()):
            raise ValueError(f"This {name} has no cell whose forward has a parameter named context, but got a context.")
        tensors = inputs.each(self._input, as_context(given, name))
        for key, tensor in inputs.named(tensors).items():
            if tensor.shape[:1] != (layout.batch,):
                raise ValueError(
                    f"{name} expects a context with the batch, of {layout.batch}, as its first axis; got shape "
                    f"{tensor.shape}{'' if key is None else f' for {key!r}'}. Transpose it, even without batch_first."
                )
        return layout.changed(context=tensors)

    def forward(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        context: Any = None,
    ) -> tuple[Tensor, Any]:
        """Runs over a batch of sequences.

        With `batch_first`, x, the output, `mask` and `reset` have the batch before the steps.

        Args:
            x: (steps, batch, ...), or a dict of such arrays.
            state: A state like the one that it returns. None is zeros, or the state that it remembers.
            lengths: (batch,) integers, for right padding. They may be in any order, and 0 is allowed.
            mask: (steps, batch) booleans. At a False step the output is zero, the state passes through, and the input
                is never read.
            reset: (steps, batch) booleans. At a True step a new sequence starts, from a zero state.
            context: (batch, ...), or a dict of such arrays, for each cell whose `forward` has a parameter of that name.

        Returns:
            The outputs, (steps, batch, ...), and the final state.
        """
        side_effect("it runs a whole sequence inside one step")
        x = as_input(x)
        self._check_input(x)
        if self.batch_first:
            x = inputs.each(lambda part: part.transpose(0, 1) if isinstance(part, Tensor) else part.swapaxes(0, 1), x)
        length, batch = inputs.first(x).shape[:2]
        layout = Layout.plain(length, batch)
        if self.mask_zero or not (lengths is None and mask is None and reset is None):
            masks = Grid(type(self).__name__, self.batch_first, length, batch).masks(lengths, mask, reset)
            layout = Layout(masks.zeroed(is_zero(x, 2)) if self.mask_zero else masks)
        layout, state = self._with_context(layout, context), self._start(state, batch)

        y, state = self._run(inputs.each(self._input, layout.pack(x)), layout, state, self.mask_zero)
        y = layout.unpack(y)
        return inputs.each(lambda part: part.transpose(0, 1), y) if self.batch_first else y, state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._forward_hooks:
            return self._through_hooks(self.forward, *args, **kwargs)
        if not (args and isinstance(args[0], (Tensor, np.ndarray, dict))):
            return self.forward(*args, **kwargs)
        if kwargs and not self._has_own_forward():  # so that flags in a list are data to a replay too
            kwargs |= {name: as_input(kwargs[name]) for name in _MASKS if kwargs.get(name) is not None}
        return self._call_or_replay(self._forward_with, args[0], args[1:], kwargs)

    def _forward_with(self, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.forward(x, *args, **kwargs)

    def step(
        self, x: Any, state: Any = None, mask: Any = None, reset: Any = None, *, context: Any = None
    ) -> tuple[Tensor, Any]:
        """Takes one step, under autograd. A bidirectional module refuses.

        Args:
            x: One step's input, (batch, ...).
            state: The state from the last call or step. None is zeros, or the state that it remembers.
            mask: (batch,) booleans. In a False row the output is zero, the state passes through, and x is never read.
            reset: (batch,) booleans. A True row starts from a zero state.
            context: (batch, ...), or a dict of such arrays, for each cell whose `forward` has a parameter of that name.

        Returns:
            The step's output, (batch, ...), and the next state.

        Example:
            ```python
            import rnnx
            from rnnx import nn

            gru, x, state = nn.GRU(3, 8), rnnx.randn(5, 2, 3), None
            for frame in x:
                y, state = gru.step(frame, state)
            assert rnnx.allclose(y, gru(x)[0][-1], atol=1e-5)
            ```
        """
        if mask is not None or reset is not None:
            mask, reset = step_flags(mask, "mask"), step_flags(reset, "reset")
        result: tuple[Tensor, Any] = self._call_or_replay(self._take_step, as_input(x), state, mask, reset, context)
        return result

    def _take_step(self, x: Any, state: Any, mask: Any, reset: Any, context: Any) -> tuple[Tensor, Any]:
        self._refuse_looking_ahead("take one step")
        if not all(part.ndim for part in inputs.named(x).values()):
            raise ValueError("step expects an input of shape (batch, ...), got (). For one token, pass [token].")
        unbatched = self._is_unbatched(inputs.first(x)[None])
        axis = int(self.batch_first and not unbatched)
        steps = inputs.each(lambda part: part[:, None] if axis else part[None], x)
        flags = {name: value for name, value in (("mask", mask), ("reset", reset)) if value is not None}
        if (flags or self.mask_zero) and not unbatched and self._can_mask_on_device(x, flags.values()):
            self._check_input(steps)
            return self._step_masked_on_device(inputs.each(self._input, x), state, mask, reset, context)
        options = {name: np.expand_dims(booleans(value, name), axis) for name, value in flags.items()}
        if context is not None:
            options["context"] = context
        y, state = (self.forward if self._is_unchanged() else self)(steps, state, **options)
        return inputs.each(lambda part: as_tensor(part).squeeze(axis), y), state

    def _can_mask_on_device(self, x: Any, flags: Iterable[Any]) -> bool:
        """Whether a step can take its flags as a step mask on the device, so that other flags replay the same kernels.

        Every row is then computed, so each member must keep its rows apart.
        """
        shape = inputs.first(x).shape
        if (current.grad_enabled and watcher() is None) or 0 in shape or any(f.shape != shape[:1] for f in flags):
            return False
        if self.mask_zero:
            return not isinstance(x, dict) and self._keeps_rows_apart()
        return not any(getattr(m, "mask_zero", False) for _, m in self._named_modules()) and self._keeps_rows_apart()

    def _step_masked_on_device(self, x: Any, state: Any, mask: Any, reset: Any, context: Any) -> tuple[Tensor, Any]:
        like = inputs.first(x)
        step_mask = StepMask(
            *(None if flags is None else as_tensor(flags, like).to(like.device) for flags in (mask, reset))
        )
        safe = inputs.each(step_mask.input, x)
        step_mask = step_mask.zeroed(x) if self.mask_zero else step_mask
        layout = self._with_context(Layout.plain(1, like.shape[0]).changed(step_mask=step_mask), context)
        y, state = self._run(safe, layout, self._start(state, like.shape[0]), self.mask_zero)
        return inputs.each(step_mask.output, y), state

    def _is_unbatched(self, x: Any) -> bool:
        return False


def _on_grid(flags: Flags, layout: Layout) -> Flags:
    """(positions,) -> (steps, batch), with False at masked steps."""
    grid = np.zeros(layout.length * layout.batch, bool)
    grid[layout.positions] = flags
    return grid.reshape(layout.length, layout.batch)


def _forget(module: Module) -> None:
    if isinstance(module, SequenceModule):
        module.forget()
    else:
        module._visit_members(_forget)

"""Stacks of modules that run over time."""

from __future__ import annotations

from typing import Any

from rnnx._core import Tensor
from rnnx._engine.layout import Layout
from rnnx._ops.shapes import cat
from rnnx.nn._module.chain import Chain, Flat
from rnnx.nn._module.containers import Numbered, Sequential
from rnnx.nn._module.member import Writer
from rnnx.nn._module.module import Module
from rnnx.nn._module.state import describe
from rnnx.nn._recurrent.sequence import SequenceModule
from rnnx.nn._recurrent.twin import twin_of

_MERGES = ("concat", "sum")


class Sequencer(SequenceModule, Numbered, Flat):
    """Runs a stack of cells, recurrent layers and ordinary modules over time: `y, state = model(x, state)`.

    An ordinary module sees no time axis and no batch axis: it runs once, on a (live steps, ...) tensor with the steps
    of all the rows stacked. `forward` describes the masks.

    Args:
        *modules: The members, in the order in which they run. They are named 0, 1 and so on.
        batch_first: Whether the input, the output and the masks have the batch before the steps. The outermost module's
            setting governs.
        mask_zero: Whether a step whose input is all zeros, or token 0, gives a zero output and a zero state in every
            member.
        recompute: Whether to keep the states only at intervals, and compute the rest again in the backward pass. It
            trades time for memory.

    Shapes:
        - x: (steps, batch, ...), or a dict of such arrays.
        - y: (steps, batch, ...), which is zero at masked steps.
        - state: a flat tuple with one entry for each recurrent member, depth first. An entry of None is zeros.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        model = nn.Sequencer(nn.Embedding(100, 8), nn.GRUCell(8, 16), nn.Linear(16, 100))
        logits, state = model(rnnx.randint(100, (10, 4)), lengths=[10, 7, 2, 5])
        assert logits.shape == (10, 4, 100) and state[0].shape == (4, 16)
        ```
    """

    def __init__(
        self, *modules: Module, batch_first: bool = False, mask_zero: bool = False, recompute: bool = False
    ) -> None:
        self.batch_first, self.mask_zero, self.recompute = batch_first, mask_zero, recompute
        self._extend(modules)
        self._chain()  # which checks them

    def _settings(self) -> str:
        return self._shown(batch_first=False, mask_zero=False, recompute=False)

    def _chain(self) -> Chain:
        return Chain(self._members())

    def _entry_count(self) -> int:
        return self._chain()._entry_count()

    def _looks_ahead(self) -> bool:
        return self._chain()._looks_ahead()

    def _check_state(self, state: Any, batch: int) -> list[Any]:
        chain = self._chain()
        count = chain._entry_count()
        if state is not None and not (isinstance(state, (tuple, list)) and len(state) == count):
            raise ValueError(
                f"This {type(self).__name__} expects a state that is a tuple of {count}, with an entry for each "
                f"recurrent member; got {describe(state)}. Pass None, or a state that it returned; wrap one member's "
                "as (state,)."
            )
        return chain._start(state, batch)

    def _compute(self, x: Tensor, layout: Layout, state: Any, zeros_masked: bool) -> tuple[Tensor, Any]:
        return self._chain()._run(x, layout, state, zeros_masked)

    def _export_to(self, writer: Writer, x: Any) -> Any:
        return writer.masked(self._chain()._export_to(writer, x))


class Residual(Sequencer):
    """A `Sequencer` whose input is added to its output.

    Args:
        *modules: The members. Together they must keep the shape of a step.
        batch_first: Whether the input, the output and the masks have the batch before the steps.

    Shapes:
        - x and y: (steps, batch, ...), both alike.
        - state: a flat tuple with one entry for each recurrent member, depth first. An entry of None is zeros.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        block = nn.Residual(nn.LayerNorm(8), nn.CausalConv(8, 8, 4, groups=8), nn.GRUCell(8, 8))
        y, state = block(rnnx.randn(10, 4, 8))
        assert y.shape == (10, 4, 8) and len(state) == 2
        ```
    """

    def __init__(self, *modules: Module, batch_first: bool = False) -> None:
        super().__init__(*modules, batch_first=batch_first)

    def _compute(self, x: Tensor, layout: Layout, state: Any, zeros_masked: bool) -> tuple[Tensor, Any]:
        y, state = super()._compute(x, layout, state, zeros_masked)
        if isinstance(x, dict) or isinstance(y, dict) or x.shape != y.shape:
            given, got = (f"a dict of {list(v)}" if isinstance(v, dict) else v.shape[1:] for v in (x, y))
            raise ValueError(
                f"Residual adds its input to its output, so a step of each must be a tensor of one shape; got {given} "
                f"and {got}. End it with a Linear back to the input's size, or move what changes the size outside it."
            )
        return x + y, state

    def _export_to(self, writer: Writer, x: Any) -> Any:
        return writer.masked(writer.add(self, x, self._chain()._export_to(writer, x)))


class BiSequencer(SequenceModule):
    """Runs one module from the first step and another from the last, and joins their outputs.

    Args:
        fwd: A cell, a recurrent layer or a `Sequencer`, which runs from the first step.
        bwd: The one that runs from the last step. None makes a freshly initialised twin of `fwd`.
        merge: "concat" to join the outputs along their last axis, or "sum" to add them.
        batch_first: As in `Sequencer`. None takes the setting of `fwd`.
        mask_zero: As in `Sequencer`. None takes the setting of `fwd`.

    Shapes:
        - x: (steps, batch, ...).
        - y: (steps, batch, features), in the order of x.
        - state: the pair of the two directions' states.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        both = nn.BiSequencer(nn.GRUCell(3, 8))
        y, (forward_h, backward_h) = both(rnnx.randn(10, 4, 3), lengths=[10, 7, 2, 5])
        assert y.shape == (10, 4, 16) and backward_h.shape == (4, 8)
        ```
    """

    def __init__(
        self,
        fwd: Module,
        bwd: Module | None = None,
        merge: str = "concat",
        *,
        batch_first: bool | None = None,
        mask_zero: bool | None = None,
    ) -> None:
        if merge not in _MERGES:
            raise ValueError(f"BiSequencer's merge must be {' or '.join(map(repr, _MERGES))}; got {merge!r}.")
        self.merge = merge
        self.fwd: Any = self._runnable(fwd)
        self.bwd: Any = twin_of(self.fwd) if bwd is None else self._runnable(bwd)
        self.batch_first = getattr(fwd, "batch_first", False) if batch_first is None else batch_first
        self.mask_zero = getattr(fwd, "mask_zero", False) if mask_zero is None else mask_zero

    def _settings(self) -> str:
        return self._shown(merge="concat", batch_first=False, mask_zero=False)

    @staticmethod
    def _runnable(module: Module) -> Module:
        if getattr(module, "_is_recurrent", False):
            return module
        return Sequencer(*module) if type(module) is Sequential and module._is_unchanged() else Sequencer(module)

    def _looks_ahead(self) -> bool:
        return True

    def _check_state(self, state: Any, batch: int) -> Any:
        if state is not None and not (isinstance(state, (tuple, list)) and len(state) == 2):
            raise ValueError(
                f"BiSequencer expects a state that is the pair of its directions' states; got {describe(state)}."
            )
        first, second = state or (None, None)
        return self.fwd._as_member()._start(first, batch), self.bwd._as_member()._start(second, batch)

    def _compute(self, x: Tensor, layout: Layout, state: Any, zeros_masked: bool) -> tuple[Tensor, Any]:
        back = layout.reversed
        forward, first = self.fwd._as_member()._run(x, layout, state[0], zeros_masked)
        backward, second = self.bwd._as_member()._run(back.repack(x, layout), back, state[1], zeros_masked)
        backward = layout.repack(backward, back)
        if self.merge == "concat":
            return cat([forward, backward], -1), (first, second)
        if forward.shape != backward.shape:
            raise ValueError(
                f"merge='sum' needs outputs of one size; got {forward.shape[1:]} and {backward.shape[1:]}. "
                "Use merge='concat'."
            )
        return forward + backward, (first, second)

    def _export_to(self, writer: Writer, x: Any) -> Any:
        forward = writer.member(self.fwd._as_member(), x)
        backward = writer.reversed().member(self.bwd._as_member(), x)
        return (writer.concat if self.merge == "concat" else writer.add)(self, forward, backward)

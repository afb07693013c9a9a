"""Dropout that is the same at every step."""

from __future__ import annotations

import operator
from typing import Any

from rnnx._core import Tensor
from rnnx._core.context import context as current
from rnnx._engine import inputs
from rnnx._engine.layout import Layout
from rnnx._ops.creation import ones
from rnnx._ops.indexing import take
from rnnx.backends.errors import DTypeError
from rnnx.backends.symbolic import derive_array
from rnnx.nn._layers.basic import dropout
from rnnx.nn._module.checks import check_chances
from rnnx.nn._module.member import Writer
from rnnx.nn._module.state import describe
from rnnx.nn._recurrent.sequence import SequenceModule


class LockedDropout(SequenceModule):
    """In training, `Dropout` with one mask for all the steps of a row in a call (Gal and Ghahramani, 2016).

    It returns `(y, None)`, and has no entry in a `Sequencer`'s state.

    Args:
        p: The chance that an element is zeroed. The rest are scaled by 1 / (1 - p).
        batch_first: Whether the input, the output and the masks have the batch before the steps.

    Shapes:
        - x and y: (steps, batch, ...), both alike. Inside a cell, x is any tensor.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        y, _ = nn.LockedDropout(0.5)(rnnx.ones(10, 4, 8))
        assert rnnx.allclose(y[0], y[9])
        ```
    """

    def __init__(self, p: float, *, batch_first: bool = False) -> None:
        check_chances(self, p=p)
        self.p, self.batch_first = p, batch_first

    def _settings(self) -> str:
        return self._shown(self.p, batch_first=False)

    def _entry_count(self) -> int:
        return 0

    def _check_state(self, state: Any, batch: int) -> None:
        if state is not None:
            raise ValueError(f"LockedDropout has no state; got {describe(state)}. Pass None, and masks by keyword.")

    def _compute(self, x: Tensor, layout: Layout, state: Any, zeros_masked: bool) -> tuple[Tensor, Any]:
        if not (self.training and self.p):
            return x, None

        def dropped(part: Tensor) -> Tensor:
            if part.dtype.kind != "f":
                raise DTypeError(f"LockedDropout needs floats; got {part.dtype}. Put it after the Embedding.")
            mask = dropout(ones(layout.batch, *part.shape[1:], dtype=part.dtype, device=part.device), self.p)
            if not layout.is_dense:
                return part * take(
                    mask, derive_array(layout.positions.shape, operator.mod, layout.positions, layout.batch)
                )
            return (part.reshape(layout.length, *mask.shape) * mask).reshape(part.shape)

        return inputs.each(dropped, x), None

    def forward(self, x: Any, state: Any = None, **options: Any) -> tuple[Tensor, Any]:
        """As any sequence module's. Inside a cell x is any tensor, and its mask holds for the cell's whole call."""
        if current.cell is not None:
            return dropout(self._input(x), self.p if self.training else 0, locked_by=self), None
        return super().forward(x, state, **options)

    def _take_step(self, x: Any, state: Any, mask: Any, reset: Any, context: Any) -> tuple[Tensor, Any]:
        if current.cell is None or any(option is not None for option in (state, mask, reset, context)):
            return super()._take_step(x, state, mask, reset, context)
        result: tuple[Tensor, Any] = self(x)
        return result

    def _export_to(self, writer: Writer, x: Any) -> Any:
        return writer.masked(x)

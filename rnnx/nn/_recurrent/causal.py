"""A convolution over the steps so far."""

from __future__ import annotations

from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.context import context as current
from rnnx._engine.layout import Index, Layout
from rnnx._ops.creation import zeros
from rnnx._ops.indexing import take
from rnnx._ops.matmul import linear
from rnnx._ops.shapes import cat
from rnnx.backends.errors import DTypeError
from rnnx.backends.symbolic import derive_arrays
from rnnx.nn._layers.basic import blank, fill_uniform
from rnnx.nn._layers.convolutions import conv1d
from rnnx.nn._module.checks import check_sizes
from rnnx.nn._module.member import Writer
from rnnx.nn._module.state import check_like, checked_state
from rnnx.nn._recurrent.sequence import SequenceModule


def _line_of(layout: Layout, kernel: int) -> tuple[Index, Index, Index]:
    """Three indices, in which -1 stands for zeros.

    sources  for each step of the line, its row among the input's and then the given state's
    windows  for each position, where its window begins in the line
    ends     for each row of the batch, where its last steps lie in the line
    """
    steps, history, lags = layout.steps, kernel - 1, np.arange(kernel - 1)
    spans = layout.lengths + history
    offsets = np.cumsum(spans) - spans
    step_of = np.repeat(np.arange(len(steps.counts)), steps.counts)
    windows = offsets[np.arange(steps.total) - steps.starts[step_of]] + step_of

    sources = np.full(max(spans.sum(), kernel), -1)
    sources[windows + history] = np.arange(steps.total)
    is_given = layout.start_rows >= 0
    sources[offsets[is_given, None] + lags] = steps.total + layout.start_rows[is_given, None] * history + lags

    ends = np.append(offsets + layout.lengths, 0)[layout.final_segments, None] + lags
    return sources, windows, np.where(layout.final_segments[:, None] < 0, -1, ends)


class CausalConv(SequenceModule):
    """A convolution over a step and the `kernel - 1` live steps before it, since the last reset.

    ```math
    y[t] = bias + sum_k weight[:, :, k] x[t - (kernel - 1) + k]
    ```

    It has `Conv1d`'s weights and a recurrent layer's call. The earlier steps are its state, so `step`, and a sequence
    in chunks, equal one call.

    Args:
        inputs: The number of features in a step of the input.
        outputs: The number in a step of the output.
        kernel: How many steps an output sees, its own included.
        groups: Splits the inputs and the outputs into this many groups that are convolved apart. It must divide both.
        bias: Whether there is a bias.
        batch_first: Whether the input, the output and the masks have the batch before the steps.

    Shapes:
        - x: (steps, batch, inputs).
        - y: (steps, batch, outputs).
        - state: (batch, (kernel - 1) * inputs), oldest step first.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        y, state = nn.CausalConv(3, 8, kernel=4)(rnnx.randn(10, 2, 3))
        assert y.shape == (10, 2, 8) and state.shape == (2, 9)
        ```
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: int, groups: int = 1, bias: bool = True, *, batch_first: bool = False
    ) -> None:
        check_sizes(self, inputs=inputs, outputs=outputs, kernel=kernel, groups=groups)
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"CausalConv's groups must divide its {inputs} inputs and its {outputs} outputs; got {groups}."
            )
        self.input_size, self.output_size, self.state_size = inputs, outputs, (kernel - 1) * inputs
        self.kernel, self.groups, self.batch_first = kernel, groups, batch_first
        self.weight = blank(outputs, inputs // groups, kernel, device=None, dtype=None)
        self.bias = blank(outputs, device=None, dtype=None) if bias else None
        self._initialise()

    def _initialise(self) -> None:
        for _, parameter in self._own_parameters():
            fill_uniform(parameter, self.input_size // self.groups * self.kernel)

    def _settings(self) -> str:
        shown = self._shown(self.input_size, self.output_size, self.kernel, groups=1, batch_first=False)
        return shown + ", bias=False" * (self.bias is None)

    def _check_state(self, state: Any, batch: int) -> Any:
        return checked_state(
            self, state, [(batch, self.state_size)], True, "(batch, (kernel - 1) * inputs)", self.weight
        )

    def _check_rows(self, x: Any) -> None:
        if isinstance(x, dict):
            raise ValueError(f"CausalConv takes one array; got a dict of {list(x)}. Join them in a module before it.")
        if x.dtype.kind != "f":
            raise DTypeError(f"CausalConv expects floats; got {x.dtype}. Send token ids through an nn.Embedding.")
        if x.shape[1:] != (self.input_size,):
            raise ValueError(
                f"CausalConv expects an input of shape ({self._axes}, inputs = {self.input_size}); got one whose "
                f"further axes are {x.shape[1:]}. Features go on the last axis, unlike a Conv1d's. For a single "
                "sequence, add a batch axis of size 1."
            )
        check_like(x, self.weight, "CausalConv's input")

    def _convolved(self, lines: Tensor) -> Tensor:
        """(steps, lines, inputs) -> (steps - kernel + 1, lines, outputs)"""
        y: Tensor = conv1d(lines.permute(1, 2, 0), self.weight, self.bias, groups=self.groups).permute(2, 0, 1)
        return y

    def _over_rows(self, x: Tensor, layout: Layout, earlier: Tensor) -> tuple[Tensor, Tensor]:
        steps = cat([earlier.transpose(0, 1), x.reshape(layout.length, layout.batch, self.input_size)])
        return self._convolved(steps).reshape(x.shape[0], self.output_size), steps[layout.length :].transpose(0, 1)

    def _over_segments(self, x: Tensor, layout: Layout, earlier: Tensor) -> tuple[Tensor, Tensor]:
        """The segments are laid end to end in one line, each after the steps that it starts from."""
        steps, history = layout.steps, self.kernel - 1
        shapes = [(max(steps.total + steps.rows * history, self.kernel),), (steps.total,), (layout.batch, history)]
        sources, windows, ends = derive_arrays(shapes, _line_of, layout.operand, self.kernel)
        line = take(cat([x, earlier.reshape(layout.batch * history, self.input_size)]), sources)
        return take(self._convolved(line[:, None])[:, 0], windows), take(line, ends)

    def _or_zeros(self, state: Tensor | None, batch: int) -> Tensor:
        if state is not None:
            return state
        return zeros(batch, self.state_size, dtype=self.weight.dtype, device=self.weight.device)

    def _compute(self, x: Tensor, layout: Layout, state: Any, zeros_masked: bool) -> tuple[Tensor, Any]:
        self._check_rows(x)
        starts = layout.step_mask.starts([state])
        earlier = self._or_zeros(starts[0], layout.batch).reshape(layout.batch, self.kernel - 1, self.input_size)
        convolve = self._over_rows if layout.is_dense and x.shape[0] else self._over_segments
        y, last = convolve(x, layout, earlier)
        # A copy, since a view would keep the whole sequence alive.
        (final,) = layout.step_mask.finals([last.clone().reshape(layout.batch, self.state_size)], starts)
        return y, final

    def _row_by_row(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step, in operations that can be traced."""
        window = cat([state, x], -1) if self.state_size else x
        if self.groups == self.input_size == self.output_size:
            y: Any = sum(tap * self.weight[:, 0, k] for k, tap in enumerate(window.chunk(self.kernel, -1)))
        else:
            in_group = np.arange(self.output_size)[:, None] * self.groups // self.output_size == np.arange(self.groups)
            blocks = self.weight.transpose(1, 2)[:, :, None] * self._input(in_group[:, None, :, None].astype(float))
            y = linear(window, blocks.reshape(self.output_size, -1))
        next_state = window[:, self.input_size :] if self.state_size else state
        return (y if self.bias is None else y + self.bias), next_state

    def _take_step(self, x: Any, state: Any, mask: Any, reset: Any, context: Any) -> tuple[Tensor, Any]:
        """Inside a cell, it is a part of that cell's fused step."""
        is_plain = mask is None and reset is None and context is None and self._is_unchanged() and not self._remembers
        if current.cell is None or not is_plain:
            return super()._take_step(x, state, mask, reset, context)
        self._check_rows(x)
        return self._row_by_row(x, self._or_zeros(self._check_state(state, x.shape[0]), x.shape[0]))

    def _export_to(self, writer: Writer, x: Any) -> Any:
        return writer.masked(writer.causal_conv(self, x))

"""PyTorch's convolutions, transposed ones too, over one to three axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from rnnx._core import Tensor
from rnnx._ops.convolution import convolve
from rnnx._ops.shapes import narrowed
from rnnx._ops.windows import Window
from rnnx.nn import functional
from rnnx.nn._layers.convolutions import Sizes, _convolution, _for_each_axis


def _plain(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    return _convolution(f"conv{rank}d", rank, (x, weight, bias), stride, padding, dilation, groups)


def _by_phase(weight: Tensor, strides: Sequence[int], gaps: Sequence[int], groups: int) -> Tensor:
    """(channels, outputs / groups, taps...) -> (outputs * phases, channels / groups, taps of one phase...).

    An output's phase is its position modulo the stride. It meets only every stride-th tap, and those in reverse.
    """
    channels, outputs, *kernel = weight.shape
    for axis, (taps, stride, gap) in enumerate(zip(kernel, strides, gaps, strict=True), 2):
        line = weight.transpose(axis, -1)
        span = gap * (taps - 1) + 1
        if gap > 1:
            line = functional.pad(line.unsqueeze(-1), (0, gap - 1)).flatten(-2)[..., :span]
        weight = functional.pad(line, (0, -span % stride)).transpose(axis, -1)

    weight = weight.reshape(groups, channels // groups, outputs, *weight.shape[2:]).transpose(1, 2).flatten(0, 1)
    for axis, stride in enumerate(strides, 2):
        split = weight.unflatten(axis, (-1, stride)).flip(axis)
        others = [other for other in range(1, split.ndim) if other != axis + 1]
        weight = split.permute(0, axis + 1, *others).flatten(0, 1)
    return weight


def _transposed(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """A plain convolution with an output channel for each phase, so that no zeros go between the input's elements."""
    if x.ndim == rank + 1:
        return _transposed(rank, x[None], weight, bias, stride, padding, output_padding, groups, dilation).squeeze(0)
    what = f"conv_transpose{rank}d"
    strides, gaps = _for_each_axis(what, "stride", stride, rank), _for_each_axis(what, "dilation", dilation, rank)
    cuts = _for_each_axis(what, "padding", padding, rank, minimum=0)
    extras = _for_each_axis(what, "output_padding", output_padding, rank, minimum=0)
    _check_transposed(what, rank, x, weight, bias, groups)

    filters, windows, kept = _by_phase(weight, strides, gaps, groups), [], []
    for axis, (step, gap, cut, extra) in enumerate(zip(strides, gaps, cuts, extras, strict=True), 2):
        size, taps = x.shape[axis], filters.shape[axis]
        length = (size - 1) * step + gap * (weight.shape[axis] - 1) + 1 - 2 * cut + extra
        if length < 1 or extra >= max(step, gap):
            raise ValueError(
                f"{what} needs a padding that leaves an output, and an output_padding below the stride or the "
                f"dilation; got {padding} and {output_padding}. Make them smaller."
            )
        skipped = min(cut // step, taps - 1)  # whole strides that the padding cuts off
        after = max(0, (cut + length - 1) // step - (size - 1))
        windows.append(Window(size, taps, 1, 1, taps - 1 - skipped, after))
        kept.append((cut - skipped * step, length))

    positions, outputs = [window.positions for window in windows], len(filters) // math.prod(strides)
    y = convolve(x, filters, None, windows, groups).reshape(x.shape[0], outputs, *strides, *positions)
    y = y.permute(0, 1, *(axis for phase in range(2, 2 + rank) for axis in (phase + rank, phase)))
    y = y.reshape(x.shape[0], outputs, *(count * step for count, step in zip(positions, strides, strict=True)))
    for axis, (start, length) in enumerate(kept, 2):
        y = narrowed(y, axis, start, length)
    return y if bias is None else y + bias.reshape(outputs, *[1] * rank)


def _check_transposed(what: str, rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    has_axes = x.ndim == weight.ndim == rank + 2
    if not (has_axes and x.shape[1] == len(weight) and groups > 0 and len(weight) % groups == 0):
        raise ValueError(
            f"{what} needs an input of (batch, channels, ...) and a weight of (channels, outputs / groups, ...), with "
            f"{rank + 2} axes each; got {x.shape} and {weight.shape}, in {groups} groups."
        )
    if x.dtype != weight.dtype or (bias is not None and bias.shape != (weight.shape[1] * groups,)):
        raise ValueError(f"{what} needs an input and a weight of one dtype, and a bias for each output.")


BY_NAME: dict[str, Callable[..., Any]] = {
    **{f"conv{rank}d": functools.partial(_plain, rank) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": functools.partial(_transposed, rank) for rank in (1, 2, 3)},
}

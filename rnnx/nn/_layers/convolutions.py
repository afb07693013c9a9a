"""Convolutions with PyTorch's arguments and its axes: (batch, channels, ...)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from rnnx._core import Tensor
from rnnx._core.convert import as_tensors
from rnnx._engine.layout import Layout
from rnnx._ops.convolution import convolve
from rnnx._ops.windows import Window
from rnnx.backends.array import Shape
from rnnx.backends.errors import DTypeError
from rnnx.backends.registry import DeviceSpec
from rnnx.nn._layers.basic import blank, fill_uniform
from rnnx.nn._layers.padding import pad
from rnnx.nn._module.checks import check_sizes
from rnnx.nn._module.member import Member, Plain
from rnnx.nn._module.module import Module

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

Sizes = int | Sequence[int]  # one for all the axes, or one for each

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_AXES = {1: "steps", 2: "height, width", 3: "depth, height, width"}


def _for_each_axis(what: str, name: str, value: Any, rank: int, minimum: int = 1) -> Shape:
    given = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(given) not in (1, rank) or not all(isinstance(size, Integral) and int(size) >= minimum for size in given):
        raise ValueError(
            f"{what}'s {name} must be an integer of at least {minimum}, or one for each of ({_AXES[rank]}); "
            f"got {value!r}."
        )
    return tuple(map(int, given)) * (rank // len(given))


def _margins(what: str, padding: Sizes | str, kernel: Shape, stride: Shape, dilation: Shape) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if not isinstance(padding, str):
        return [(count, count) for count in _for_each_axis(what, "padding", padding, len(kernel), minimum=0)]
    if padding not in ("same", "valid"):
        raise ValueError(f"{what}'s padding must be a number, 'same' or 'valid'; got {padding!r}.")
    if padding == "same" and max(stride) > 1:
        raise ValueError(f"{what}'s padding='same' needs a stride of 1; got {stride}. Give the padding as a number.")
    totals = [(taps - 1) * gap if padding == "same" else 0 for taps, gap in zip(kernel, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _check_operands(what: str, rank: int, groups: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dtypes = [operand.dtype for operand in (x, weight, bias) if operand is not None]
    if len(set(dtypes)) > 1 or x.dtype.kind != "f":
        raise DTypeError(
            f"{what} needs floats of one dtype; got {', '.join(map(str, dtypes))}. Convert one with .to(dtype=...), "
            "and send token ids through an nn.Embedding."
        )
    if weight.ndim != rank + 2 or 0 in weight.shape:
        raise ValueError(f"{what} needs a weight of (outputs, channels / groups, {_AXES[rank]}); got {weight.shape}.")
    if not isinstance(groups, Integral) or groups < 1 or len(weight) % groups:
        raise ValueError(f"{what}'s groups must divide its {len(weight)} outputs; got {groups!r}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{what} needs a bias for each output, {weight.shape[:1]}; got shape {bias.shape}.")
    channels = weight.shape[1] * groups
    if x.ndim not in (rank + 1, rank + 2) or x.shape[-rank - 1] != channels:
        raise ValueError(
            f"{what} expects an input of shape (batch, {channels}, {_AXES[rank]}), with or without the batch; got "
            f"{x.shape}. The channels come before the {_AXES[rank]}: move them there with permute."
        )


def _convolution(
    what: str,
    rank: int,
    operands: tuple[TensorLike, TensorLike, TensorLike | None],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    mode: str = "zeros",
) -> Tensor:
    x, weight, *rest = as_tensors([operand for operand in operands if operand is not None], what)
    bias = rest[0] if rest else None
    _check_operands(what, rank, groups, x, weight, bias)
    strides, gaps = _for_each_axis(what, "stride", stride, rank), _for_each_axis(what, "dilation", dilation, rank)
    kernel, given = weight.shape[2:], x.shape
    around = _margins(what, padding, kernel, strides, gaps)
    if mode != "zeros":
        x, around = pad(x, [count for pair in reversed(around) for count in pair], mode), [(0, 0)] * rank
    settings = zip(x.shape[-rank:], kernel, strides, gaps, around, strict=True)
    windows = [Window(size, taps, step, gap, *pair) for size, taps, step, gap, pair in settings]
    if any(window.positions < 1 for window in windows):
        raise ValueError(
            f"{what}'s kernel spans {tuple(window.span for window in windows)}, which is more than the padded "
            f"({_AXES[rank]}) of an input of shape {given}. Give it a longer input, or more padding."
        )
    if x.ndim == rank + 1:
        return convolve(x[None], weight, bias, windows, groups).squeeze(0)
    return convolve(x, weight, bias, windows, groups)


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """What `nn.Conv1d` computes, with a weight of (outputs, channels / groups, kernel).

    As `torch.nn.functional.conv1d`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        assert F.conv1d(rnnx.ones(4, 3, 10), rnnx.ones(8, 3, 5)).shape == (4, 8, 6)
        ```
    """
    return _convolution("conv1d", 1, (input, weight, bias), stride, padding, dilation, groups)


class _WithinSteps(Plain):
    """A convolution in a Sequencer. Given too few axes, it would take the live steps for its channels."""

    module: Convolution

    def _run(self, x: Any, layout: Layout, state: Any, zeros_masked: bool = False) -> tuple[Any, Any]:
        if isinstance(x, Tensor) and x.ndim < self.module._rank + 2:
            raise ValueError(
                f"In a Sequencer, {type(self.module).__name__} works within each step, which therefore needs "
                f"{self.module._rank + 1} axes, the channels first; got steps of shape {x.shape[1:]}. To convolve over "
                "time, use nn.CausalConv, or call this before the Sequencer."
            )
        return super()._run(x, layout, state, zeros_masked)


class Convolution(Module):
    _rank: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name, rank = type(self).__name__, self._rank
        check_sizes(self, in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}'s groups must divide its {in_channels} inputs and its {out_channels} outputs; got {groups}."
            )
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"{name}'s padding_mode must be one of {', '.join(_PADDING_MODES)}; got {padding_mode!r}.")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = _for_each_axis(name, "kernel_size", kernel_size, rank)
        self.stride = _for_each_axis(name, "stride", stride, rank)
        self.dilation = _for_each_axis(name, "dilation", dilation, rank)
        around = _margins(name, padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else tuple(before for before, _ in around)
        self.padding_mode = padding_mode
        self.weight = blank(out_channels, in_channels // groups, *self.kernel_size, device=device, dtype=dtype)
        self.bias = blank(out_channels, device=device, dtype=dtype) if bias else None
        self._initialise()

    def _initialise(self) -> None:
        for _, parameter in self._own_parameters():
            fill_uniform(parameter, math.prod(self.weight.shape[1:]))

    def _settings(self) -> str:
        ones, zeros = (1,) * self._rank, (0,) * self._rank
        defaults = {"stride": ones, "padding": zeros, "dilation": ones, "groups": 1, "padding_mode": "zeros"}
        shown = self._shown(self.in_channels, self.out_channels, self.kernel_size, **defaults)
        return shown + ", bias=False" * (self.bias is None)

    def _as_member(self) -> Member:
        return _WithinSteps(self)

    def forward(self, x: Any) -> Tensor:
        """Maps (batch, in_channels, ...) to (batch, out_channels, ...). The batch axis may be left out."""
        settings = (self.stride, self.padding, self.dilation, self.groups, self.padding_mode)
        return _convolution(type(self).__name__, self._rank, (x, self.weight, self.bias), *settings)


class Conv1d(Convolution):
    """A convolution along the last axis, as `torch.nn.Conv1d`.

    To convolve over time in a `Sequencer`, use `CausalConv`.

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number in the output.
        kernel_size: The number of taps.
        stride: The distance between one window and the next.
        padding: How much to add at both ends; or "valid" for none; or "same" to keep the size, which needs a stride of
            1.
        dilation: The distance between taps.
        groups: Splits the channels into this many groups that are convolved apart. It must divide both counts.
        bias: Whether there is a bias.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.

    Shapes:
        - x: (batch, in_channels, steps), with or without the batch.
        - y: (batch, out_channels, new steps). There are `(steps + 2 * padding - dilation * (kernel_size - 1) - 1) //
          stride + 1` of those.
        - weight: (out_channels, in_channels / groups, kernel_size).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert nn.Conv1d(3, 8, 5, stride=2, padding=2)(rnnx.randn(4, 3, 20)).shape == (4, 8, 10)
        ```
    """

    _rank = 1


class Conv2d(Convolution):
    """A convolution along the last two axes, as `torch.nn.Conv2d`.

    `kernel_size`, `stride`, `padding` and `dilation` each take one number for both axes, or a pair.

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number in the output.
        kernel_size: The number of taps.
        stride: The distance between one window and the next.
        padding: How much to add at both ends; or "valid" for none; or "same" to keep the size, which needs a stride of
            1.
        dilation: The distance between taps.
        groups: Splits the channels into this many groups that are convolved apart. It must divide both counts.
        bias: Whether there is a bias.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.

    Shapes:
        - x: (batch, in_channels, height, width), with or without the batch.
        - y: (batch, out_channels, new height, new width), each of which follows `Conv1d`'s rule.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert nn.Conv2d(1, 8, 3, padding="same")(rnnx.randn(4, 1, 6, 5)).shape == (4, 8, 6, 5)
        ```
    """

    _rank = 2

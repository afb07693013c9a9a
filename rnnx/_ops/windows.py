"""The windows of a convolution: where they lie, and an input laid out for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rnnx._core import batch_rows, compute
from rnnx._core.autograd import record
from rnnx._core.tensor import Tensor
from rnnx._ops.shapes import narrowed
from rnnx.backends.array import Array, Shape, are_same_shape
from rnnx.backends.device import Device
from rnnx.backends.ir.expr import ADD, COPY


class Window(NamedTuple):
    """How a kernel moves along one axis of its input."""

    size: int  # of the input, without padding
    taps: int
    stride: int
    dilation: int
    before: int  # zeros
    after: int

    @property
    def span(self) -> int:
        """From the first tap to the last, with the gaps."""
        return self.dilation * (self.taps - 1) + 1

    @property
    def positions(self) -> int:
        """The size of the output along this axis."""
        return (self.before + self.size + self.after - self.span) // self.stride + 1

    @property
    def covered(self) -> int:
        """How much of the padded input lies between the first tap and the last."""
        return (self.positions - 1) * self.stride + self.span

    @property
    def overhang(self) -> int:
        """How many further strides a window reaches into."""
        return (self.span - 1) // self.stride

    def under(self, tap: int) -> tuple[int, int, int]:
        """The start, the count and the step of what a tap reads in the padded input."""
        return tap * self.dilation, self.positions, self.stride


def write_padded(x: Array, starts: Sequence[int], target: Array) -> None:
    """Write x into a new array at `starts`, and zeros around it."""
    for axis, (start, count) in enumerate(zip(starts, x.shape, strict=True)):
        for first, end in ((0, start), (start + count, target.shape[axis])):
            x.device.map(COPY, [0], [target.narrow(axis, first, end - first)], x.dtype)
        target = target.narrow(axis, start, count)
    x.device.assign(target, x)


def zero_padded(x: Array, starts: Sequence[int], shape: Shape) -> Array:
    """A dense array of zeros, with x at `starts`."""
    device: Device = x.device
    if are_same_shape(shape, x.shape):
        return device.dense(x)
    whole = device.empty(shape, x.dtype)
    write_padded(x, starts, whole)
    return whole


def _zero_padded(x: Tensor, starts: Sequence[int], shape: Shape) -> Tensor:
    before = x.shape

    def backward(g: Array) -> list[Array]:
        for axis, start in enumerate(starts):
            g = g.narrow(axis, start, before[axis])
        return [g]

    return record(zero_padded(x._array, starts, shape), [x], backward)


def padded(x: Tensor, first: int, windows: Sequence[Window], extra: int = 0) -> Tensor:
    """A dense x, whose axes from `first` are cut or padded to what the windows cover, plus `extra` zeros."""
    starts, shape = [0] * x.ndim, list(x.shape)
    for axis, window in enumerate(windows, first):
        starts[axis] = min(window.before, window.covered)
        shape[axis] = window.covered + extra
        x = narrowed(x, axis, 0, min(window.size, window.covered - starts[axis]))
    return _zero_padded(x, starts, tuple(shape))


def unfolded(x: Tensor, axis: int, window: Window, taps_at: int) -> Tensor:
    """A view of a padded x in which `axis` counts the window's positions, with a new axis for its taps."""
    before, first = x.shape, x._array.narrow(axis, *window.under(0))
    shape, strides = list(first.shape), list(first.strides)
    shape.insert(taps_at, window.taps)
    strides.insert(taps_at, x._array.strides[axis] * window.dilation)
    each = first.shape

    def backward(g: Array) -> list[Array]:
        total = g.device.full(before, 0, g.dtype)
        for tap in range(window.taps):
            part = total.narrow(axis, *window.under(tap))
            g.device.map(ADD, [part, compute.reshape(g.narrow(taps_at, tap, 1), each)], [part], g.dtype)
        return [total]

    result = record(first.view(tuple(shape), tuple(strides)), [x], backward)
    if x._rows_of is not None:
        batch_rows.after_adding_axis(result, x, taps_at)
    return result

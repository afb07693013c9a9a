"""Convolutions over any number of axes, as matrix products.

With the channels last, the windows along one axis are the overlapping rows of a strided matrix, which a product reads
where they lie. So only the windows along the other axes are ever copied out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rnnx._core import compute
from rnnx._core.autograd import record, wants_gradient
from rnnx._core.shapes import narrowed, permuted, reshaped
from rnnx._core.tensor import Tensor
from rnnx.backends.array import Array, Shape
from rnnx.backends.expr import ADD, COPY


class Window(NamedTuple):
    """How a kernel moves along one axis of its input."""

    size: int  # of the input, without padding
    taps: int
    stride: int
    dilation: int
    before: int  # zeros
    after: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def places(self) -> int:
        return (self.before + self.size + self.after - self.reach) // self.stride + 1

    @property
    def covered(self) -> int:
        """How much of the padded input lies between the first tap and the last."""
        return (self.places - 1) * self.stride + self.reach

    @property
    def overhang(self) -> int:
        """How many further strides a window reaches into."""
        return (self.reach - 1) // self.stride


def _frame(x: Array, starts: Sequence[int], shape: Shape) -> Array:
    """A dense array of zeros, with x at `starts`."""
    if shape == x.shape:
        return x.device.dense(x)
    device = x.device
    inside = whole = device.empty(shape, x.dtype)
    for axis, (start, count) in enumerate(zip(starts, x.shape, strict=True)):
        for first, end in ((0, start), (start + count, shape[axis])):
            device.map(COPY, [0], [inside.narrow(axis, first, end - first)], x.dtype)
        inside = inside.narrow(axis, start, count)
    device.assign(inside, x)
    return whole


def _padded(x: Tensor, windows: Sequence[Window], sizes: Sequence[int]) -> Tensor:
    """(groups, batch, ..., channels), with the middle axes padded to `sizes`. What no window reaches is left out."""
    starts = [0, 0, *(min(window.before, window.covered) for window in windows), 0]
    for axis, window in enumerate(windows, 2):
        x = narrowed(x, axis, 0, min(window.size, window.covered - starts[axis]))
    shape = x.shape

    def backward(g: Array) -> list[Array]:
        for axis, start in enumerate(starts):
            g = g.narrow(axis, start, shape[axis])
        return [g]

    return record(_frame(x._array, starts, (*shape[:2], *sizes, shape[-1])), [x], backward)


def _unfolded(x: Tensor, axis: int, window: Window) -> Tensor:
    """A view in which `axis` counts the window's places, and a new axis before the last its taps."""
    before, array = x.shape, x._array.narrow(axis, 0, window.places, window.stride)
    between_taps = x._array.strides[axis] * window.dilation
    shape, strides = array.shape, array.strides

    def backward(g: Array) -> list[Array]:
        total = g.device.full(before, 0, g.dtype)
        for tap in range(window.taps):
            part = total.narrow(axis, tap * window.dilation, window.places, window.stride)
            own = compute.reshape(g.narrow(len(before) - 1, tap, 1), shape)
            g.device.map(ADD, [part, own], [part], g.dtype)
        return [total]

    view = array.view((*shape[:-1], window.taps, shape[-1]), (*strides[:-1], between_taps, strides[-1]))
    return record(view, [x], backward)


def _overlapping(rows: Array, count: int, width: int) -> Array:
    """Of a dense (groups, rows, columns): the first `count` rows, each running on into the next ones for `width`."""
    return rows.view((rows.shape[0], count, width), (math.prod(rows.shape[1:]), rows.shape[2], 1))


def _slide(x: Tensor, weight: Tensor, bias: Tensor | None, places: int) -> Tensor:
    """x (groups, lines, strides, columns) and weight (groups, outputs, width) -> (groups, lines, places, outputs).

    A window is the `width` numbers from the start of a stride. The lines are taken as one, and the few windows that
    straddle two of them are dropped from the result.
    """
    device, shape, matrix = x.device, x.shape, weight._array
    (groups, lines, length, columns), (_, outputs, width) = shape, matrix.shape
    overhang, rows = length - places, lines * length
    windows = _overlapping(compute.reshape(device.dense(x._array), (groups, rows, columns)), rows - overhang, width)
    y = device.matmul(windows, matrix.mT, None if bias is None else device.dense(bias._array))
    inputs = [x, weight] if bias is None else [x, weight, bias]
    wanted = [wants_gradient(t) for t in inputs]
    saved = windows if wanted[1] else None

    def by_input(g: Array) -> Array:
        """Each stride is reached by the `overhang + 1` windows up to its own, whose gradients lie together."""
        filled = _frame(matrix, (0, 0, 0), (groups, outputs, (overhang + 1) * columns))
        by_stride = compute.reshape(filled, (groups, outputs, overhang + 1, columns)).permute((0, 2, 1, 3))
        depth = (overhang + 1) * outputs
        flipped = compute.reshape(by_stride.narrow(1, overhang, overhang + 1, -1), (groups, depth, columns))
        return compute.reshape(device.matmul(_overlapping(g, rows, depth), flipped), shape)

    def backward(g: Array) -> list[Array | None]:
        # The zeros before a line stand for the windows that were dropped after the one before it.
        spaced = _frame(g, (0, 0, overhang, 0), (groups, lines, length, outputs))
        spaced = compute.reshape(spaced, (groups, rows, outputs))
        own = spaced.narrow(1, overhang, rows - overhang)
        return [
            by_input(_frame(spaced, (0, 0, 0), (groups, rows + overhang, outputs))) if wanted[0] else None,
            None if saved is None else device.matmul(saved.mT, own).mT,
            *(compute.sum_to(spaced, (outputs,)) if want else None for want in wanted[2:]),
        ]

    kept = y.view((groups, lines, places, outputs), (y.strides[0], length * outputs, outputs, 1))
    return record(kept, inputs, backward)


def _sliding_axis(windows: Sequence[Window]) -> int | None:
    """The axis whose windows are read in place: the one that drops the fewest, if that is not too many."""
    waste = {
        axis: window.overhang / window.places
        for axis, window in enumerate(windows)
        if window.dilation == 1 and 0 < window.overhang <= window.places // 2
    }
    return min(waste, key=waste.__getitem__, default=None)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """x (batch, channels, ...) and weight (outputs, channels / groups, ...) -> (batch, outputs, ...), all checked."""
    batch, (outputs, channels), rank = len(x), weight.shape[:2], len(windows)
    sliding = _sliding_axis(windows) if batch else None
    copied = [axis for axis in range(rank) if axis != sliding]
    slid = [] if sliding is None else [sliding]
    sizes = [w.covered if axis in copied else (w.places + w.overhang) * w.stride for axis, w in enumerate(windows)]

    x = permuted(reshaped(x, (batch, groups, channels, *x.shape[2:])), (1, 0, *range(3, rank + 3), 2))
    x = _padded(x, windows, sizes)
    for axis in copied:
        x = _unfolded(x, 2 + axis, windows[axis])
    # (groups, batch, the copied axes' places, the sliding axis, the copied axes' taps, channels)
    x = permuted(x, (0, 1, *(2 + axis for axis in copied + slid), *range(2 + rank, x.ndim)))
    weight = permuted(weight, (0, *(2 + axis for axis in slid + copied), 1))
    matrix = reshaped(weight, (groups, outputs // groups, math.prod(weight.shape[1:])))

    lines = batch * math.prod(windows[axis].places for axis in copied)
    places, length, columns = 1, 1, matrix.shape[2]
    if sliding is not None:
        window = windows[sliding]
        places, length, columns = window.places, window.places + window.overhang, columns // window.taps * window.stride
    y = _slide(reshaped(x, (groups, lines, length, columns)), matrix, bias if groups == 1 else None, places)

    order = copied + slid
    y = reshaped(y, (groups, batch, *(windows[axis].places for axis in order), outputs // groups))
    y = permuted(y, (1, *(2 + order.index(axis) for axis in range(rank)), 0, rank + 2))
    y = reshaped(y, (*y.shape[: rank + 1], outputs))
    if bias is not None and groups > 1:
        y = y + bias
    return permuted(y, (0, rank + 1, *range(1, rank + 1)))

"""Convolutions over any number of axes. The work is done with the channels last, and the result is a view of that."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from rnnx._core import compute
from rnnx._core.autograd import record, wants_gradient
from rnnx._core.context import traced_as
from rnnx._core.products import linear
from rnnx._core.shapes import cat, expanded, permuted, reshaped
from rnnx._core.tensor import Tensor
from rnnx._core.windows import Window, frame, padded, unfolded
from rnnx.backends.array import Array
from rnnx.backends.expr import Program, arg, program

_TAPS_TO_A_PASS = 4  # of a depthwise convolution

_PRODUCT = program(lambda a, b: a * b)


def _channels_last(x: Tensor) -> Tensor:
    return permuted(x, (0, *range(2, x.ndim), 1))


def _channels_first(y: Tensor) -> Tensor:
    return permuted(y, (0, y.ndim - 1, *range(1, y.ndim - 1)))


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
        filled = frame(matrix, (0, 0, 0), (groups, outputs, (overhang + 1) * columns))
        by_stride = compute.reshape(filled, (groups, outputs, overhang + 1, columns)).permute((0, 2, 1, 3))
        depth = (overhang + 1) * outputs
        flipped = compute.reshape(by_stride.narrow(1, overhang, overhang + 1, -1), (groups, depth, columns))
        return compute.reshape(device.matmul(_overlapping(g, rows, depth), flipped), shape)

    def backward(g: Array) -> list[Array | None]:
        # The zeros before a line stand for the windows that were dropped after the one before it.
        spaced = frame(g, (0, 0, overhang, 0), (groups, lines, length, outputs))
        spaced = compute.reshape(spaced, (groups, rows, outputs))
        own = spaced.narrow(1, overhang, rows - overhang)
        return [
            by_input(frame(spaced, (0, 0, 0), (groups, rows + overhang, outputs))) if wanted[0] else None,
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


def _by_rows(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """With the channels last, the windows along one axis are the overlapping rows of a strided matrix, which a product
    reads where they lie. So only the windows along the other axes are copied out."""
    batch, (outputs, channels), rank = len(x), weight.shape[:2], len(windows)
    sliding = _sliding_axis(windows) if batch else None
    copied = [axis for axis in range(rank) if axis != sliding]
    slid = [] if sliding is None else [sliding]
    sizes = [w.covered if axis in copied else (w.places + w.overhang) * w.stride for axis, w in enumerate(windows)]

    x = permuted(reshaped(x, (batch, groups, channels, *x.shape[2:])), (1, 0, *range(3, rank + 3), 2))
    x = padded(x, 2, windows, sizes)
    for axis in copied:
        x = unfolded(x, 2 + axis, windows[axis], x.ndim - 1)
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
    return _channels_first(y if bias is None or groups == 1 else y + bias)


@functools.cache
def _add_products(count: int) -> Program:
    return (sum((arg(2 * i + 1) * arg(2 * i + 2) for i in range(count)), arg(0)),)


def _weigh_taps(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window]) -> Tensor:
    """x (batch, ..., channels), padded, and weight (taps, channels) -> (batch, places..., channels)."""
    device, dtype, source, scales = x.device, x.dtype, x._array, x.device.dense(weight._array)
    shape = (len(x), *(window.places for window in windows), x.shape[-1])
    taps = list(itertools.product(*(range(window.taps) for window in windows)))
    inputs = [x, weight] if bias is None else [x, weight, bias]
    wanted = [wants_gradient(t) for t in inputs]

    def under(array: Array, tap: int) -> Array:
        for axis, (window, own) in enumerate(zip(windows, taps[tap], strict=True), 1):
            array = array.narrow(axis, *window.under(own))
        return array

    def scale(tap: int) -> Array:
        return scales.narrow(0, tap, 1).broadcast(shape)

    def by_input(g: Array) -> Array:
        total = device.full(source.shape, 0, dtype)
        for tap in range(len(taps)):
            part = under(total, tap)
            device.map(_add_products(1), [part, g, scale(tap)], [part], dtype)
        return total

    def by_weight(g: Array) -> Array:
        total = device.empty(scales.shape, dtype)
        for tap in range(len(taps)):
            (products,) = compute.run(_PRODUCT, [g, under(source, tap)], shape, dtype)
            device.assign(total.narrow(0, tap, 1), compute.sum_to(products, (1, shape[-1])))
        return total

    def backward(g: Array) -> list[Array | None]:
        g = device.dense(g)
        ways = (by_input, by_weight, lambda g: compute.sum_to(g, shape[-1:]))
        return [way(g) if want else None for way, want in zip(ways, wanted, strict=False)]

    y = device.empty(shape, dtype)
    for first in range(0, len(taps), _TAPS_TO_A_PASS):
        some = range(len(taps))[first : first + _TAPS_TO_A_PASS]
        start = y if first else 0 if bias is None else bias._array.broadcast(shape)
        factors = [factor for tap in some for factor in (under(source, tap), scale(tap))]
        device.map(_add_products(len(some)), [start, *factors], [y], dtype)
    return record(y, inputs, backward)


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """Each output reads one channel, so a product would be a column wide. This is pointwise work instead."""
    outputs, x = len(weight), _channels_last(x)
    repeated = expanded(x.unsqueeze(-1), (*x.shape, outputs // groups))
    x = padded(reshaped(repeated, (*x.shape[:-1], outputs)), 1, windows)
    by_tap = permuted(reshaped(weight, (outputs, math.prod(weight.shape[1:]))), (1, 0))
    return _channels_first(_weigh_taps(x, by_tap, bias, windows))


def _in_a_cell(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """In operations that leave the rows apart, with every window spelled out."""
    x = padded(_channels_last(x), 1, windows)
    for axis, window in enumerate(windows, 1):
        x = unfolded(x, axis, window, x.ndim - 1)
    leading, weight = x.shape[: len(windows) + 1], _channels_last(weight)
    pairs = zip(x.chunk(groups, -1), weight.chunk(groups), strict=True)
    y = cat([linear(own.flatten(len(leading)), matrix.flatten(1)) for own, matrix in pairs], -1)
    return _channels_first(y if bias is None else y + bias)


@traced_as(_in_a_cell)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """x (batch, channels, ...) and weight (outputs, channels / groups, ...) -> (batch, outputs, ...), all checked."""
    way = _depthwise if groups > 1 and weight.shape[1] == 1 else _by_rows
    return way(x, weight, bias, windows, groups)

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
from rnnx._core.windows import Window, frame, padded, place, unfolded
from rnnx.backends.array import Array
from rnnx.backends.expr import COPY, Program, arg, program

_MOST_AT_ONCE = 1 << 27  # numbers in all the windows of a product, which a library wants copied out
_SMALL_RESULT, _LONG_SUM, _MOST_RUNS = 1 << 14, 1 << 12, 64  # of the product that gives a weight's gradient
_TAPS_TO_A_PASS = 4  # of a depthwise convolution

_PRODUCT = program(lambda a, b: a * b)


def _channels_last(x: Tensor) -> Tensor:
    return permuted(x, (0, *range(2, x.ndim), 1))


def _channels_first(y: Tensor) -> Tensor:
    return permuted(y, (0, y.ndim - 1, *range(1, y.ndim - 1)))


def _overlapping(rows: Array, count: int, width: int) -> Array:
    """Of a dense (groups, rows, columns): the first `count` rows, each running on into the next ones for `width`."""
    return rows.view((rows.shape[0], count, width), (math.prod(rows.shape[1:]), rows.shape[2], 1))


def _weight_gradient(windows: Array, g: Array, lines: int, length: int) -> Array:
    """(groups, rows, width) and (groups, rows, outputs) -> (groups, outputs, width).

    A small result has too few parts to share out, so runs of lines then get a product each, and those are summed.
    """
    device, (groups, rows, width), outputs = g.device, windows.shape, g.shape[2]
    runs = math.gcd(lines, _MOST_RUNS) if groups == 1 and width * outputs <= _SMALL_RESULT and rows > _LONG_SUM else 1
    if runs == 1:
        return device.matmul(windows.mT, g).mT
    apart = lines // runs * length
    left, right = (
        array.view((runs, rows - (runs - 1) * apart, array.shape[2]), (apart * array.strides[1], *array.strides[1:]))
        for array in (windows, g)
    )
    return compute.reduce("sum", device.matmul(left.mT, right), [0]).mT


def _slide(x: Tensor, weight: Tensor, bias: Tensor | None, places: int) -> Tensor:
    """x (groups, lines, strides, columns) and weight (groups, outputs, width) -> (groups, lines, places, outputs).

    A window is the `width` numbers from the start of a stride. So the windows are the overlapping rows of a matrix,
    which a product reads where they lie. The lines are taken as one, and the windows that straddle two are dropped.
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
        spaced = device.empty((groups, overhang + rows, outputs), g.dtype)  # with zeros before and after each line
        device.map(COPY, [0], [spaced.narrow(1, 0, overhang)], g.dtype)
        own = spaced.narrow(1, overhang, rows)
        place(g, (0, 0, 0, 0), compute.reshape(own, (groups, lines, length, outputs)))
        return [
            by_input(spaced) if wanted[0] else None,
            None if saved is None else _weight_gradient(saved, own.narrow(1, 0, rows - overhang), lines, length),
            *(compute.sum_to(own, (outputs,)) if want else None for want in wanted[2:]),
        ]

    kept = y.view((groups, lines, places, outputs), (y.strides[0], length * outputs, outputs, 1))
    return record(kept, inputs, backward)


def _along_lines(x: Tensor, matrix: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """x (groups, lines..., size, features) and matrix (groups, outputs, taps * features) -> as from `_slide`."""
    groups, lines, axis = len(x), math.prod(x.shape[1:-2]), x.ndim - 2
    if lines and window.dilation == 1 and window.overhang <= window.places // 2:
        length = window.places + window.overhang
        x = padded(x, axis, [window], length * window.stride - window.covered)
        return _slide(reshaped(x, (groups, lines, length, window.stride * x.shape[-1])), matrix, bias, window.places)
    # These windows have gaps, or too many would be dropped. So each is copied out, as a stride of its own.
    x = unfolded(padded(x, axis, [window]), axis, window, axis + 1)
    return _slide(reshaped(x, (groups, lines, window.places, matrix.shape[2])), matrix, bias, window.places)


def _by_products(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """As a convolution along the last axis alone, whose features are the other axes' taps and the channels."""
    (*others, last), batch, (outputs, channels) = windows, len(x), weight.shape[:2]
    rank, places, width = len(windows), [window.places for window in windows], math.prod(weight.shape[1:])
    x = reshaped(x, (batch, groups, channels, *x.shape[2:]))
    x = permuted(x, (1, 0, *range(3, rank + 2), 2, rank + 2))  # (groups, batch, others..., channels, last)
    if others:
        x = padded(x, 2, others)
    for axis, window in enumerate(others, 2):
        x = unfolded(x, axis, window, x.ndim - 2)
    x = reshaped(x, (groups, batch, *places[:-1], width // last.taps, last.size)).transpose(-1, -2)
    matrix = reshaped(permuted(weight, (0, rank + 1, *range(2, rank + 1), 1)), (groups, outputs // groups, width))
    y = _along_lines(x, matrix, bias if groups == 1 else None, last)
    y = reshaped(permuted(y, (1, 2, 0, 3)), (batch, *places, outputs))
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
    if groups > 1 and weight.shape[1] == 1:
        return _depthwise(x, weight, bias, windows, groups)
    under_windows = len(x) * x.shape[1] * math.prod(window.places * window.taps for window in windows)
    if under_windows <= _MOST_AT_ONCE:
        return _by_products(x, weight, bias, windows, groups)
    parts = x.chunk(math.ceil(under_windows / _MOST_AT_ONCE))
    return cat([_by_products(part, weight, bias, windows, groups) for part in parts])

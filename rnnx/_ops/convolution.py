"""Convolutions over any number of axes. The work is done with the channels last, and the result is a view of that."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rnnx._core import compute
from rnnx._core.autograd import record, wants_gradient
from rnnx._core.context import traced_as
from rnnx._core.tensor import Tensor
from rnnx._ops.matmul import linear, matmul
from rnnx._ops.shapes import cat, expanded, permuted, reshaped
from rnnx._ops.windows import Window, frame, padded, place, unfolded
from rnnx.backends.array import Array
from rnnx.backends.device import Device
from rnnx.backends.ir.expr import COPY

_MOST_AT_ONCE = 1 << 27  # numbers in all the windows of a product, which a library wants copied out
_SMALL_RESULT, _LONG_SUM, _MOST_RUNS = 1 << 14, 1 << 12, 64  # of the product that gives a weight's gradient
_FEW_CHANNELS = 4
_LEAST_COLUMNS = 64  # that fill a product's tiles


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
    device: Device = g.device
    (groups, rows, width), outputs = windows.shape, g.shape[2]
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


def _by_columns(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """With each window copied out as a column, so that the channels stay first and nothing is transposed."""
    x, places = padded(x, 2, windows), [window.places for window in windows]
    for number, window in enumerate(windows):
        x = unfolded(x, 2 + 2 * number, window, 2 + number)  # (batch, channels, taps..., places...)
    matrix = weight.flatten(1)
    y = matmul(matrix, reshaped(x, (len(x), matrix.shape[1], math.prod(places))))
    return reshaped(y if bias is None else y + bias[:, None], (len(x), len(weight), *places))


def _under_taps(x: Array, windows: Sequence[Window]) -> Array:
    """A view of a padded (batch, ..., channels) as (taps..., batch, places..., channels)."""
    axes = list(zip(windows, x.strides[1:-1], strict=True))
    shape = (*(window.taps for window in windows), x.shape[0], *(window.places for window in windows), x.shape[-1])
    taps, places = [w.dilation * stride for w, stride in axes], [w.stride * stride for w, stride in axes]
    return x.view(shape, (*taps, x.strides[0], *places, 1))


def _weighed(x: Array, weight: Array, bias: Array | None, windows: Sequence[Window]) -> Array:
    under, rank = _under_taps(x, windows), len(windows)
    scales = weight.view(under.shape, (*weight.strides[:-1], *[0] * (rank + 1), 1))
    device: Device = x.device
    return device.sum_products(under, scales, rank, bias)


def _weighed_back(g: Array, weight: Array, windows: Sequence[Window]) -> Array:
    """The padded input's gradient is a convolution too: of g, spaced by the strides, with the taps reversed."""
    back = [Window(w.covered - w.reach + 1, w.taps, 1, w.dilation, w.reach - 1, w.reach - 1) for w in windows]
    shape = (g.shape[0], *(window.covered for window in back), g.shape[-1])
    if all(window.stride == 1 for window in windows):
        spaced = frame(g, (0, *(window.before for window in back), 0), shape)
    else:
        spaced = own = g.device.full(shape, 0, g.dtype)
        for axis, window in enumerate(windows, 1):
            own = own.narrow(axis, window.reach - 1, window.places, window.stride)
        g.device.assign(own, g)
    for axis, window in enumerate(windows):
        weight = weight.narrow(axis, window.taps - 1, window.taps, -1)
    return _weighed(spaced, weight, None, back)


def _weigh_taps(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window]) -> Tensor:
    """x (batch, ..., channels), padded, and weight (taps..., channels) -> (batch, places..., channels)."""
    device, rank, source, scales = x.device, len(windows), x._array, x.device.dense(weight._array)
    inputs = [x, weight] if bias is None else [x, weight, bias]
    wanted = [wants_gradient(t) for t in inputs]

    def by_weight(g: Array) -> Array:
        places_first = (*range(rank, 2 * rank + 1), *range(rank), 2 * rank + 1)
        under = _under_taps(source, windows)
        return device.sum_products(
            under.permute(places_first), g.broadcast(under.shape).permute(places_first), rank + 1
        )

    def backward(g: Array) -> list[Array | None]:
        g = device.dense(g)
        return [
            _weighed_back(g, scales, windows) if wanted[0] else None,
            by_weight(g) if wanted[1] else None,
            *(compute.sum_to(g, g.shape[-1:]) if want else None for want in wanted[2:]),
        ]

    y = _weighed(source, scales, None if bias is None else device.dense(bias._array), windows)
    return record(y, inputs, backward)


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """Each output reads one channel, so a product would be a column wide. Vectors run along the channels instead."""
    outputs, x = len(weight), _channels_last(x)
    repeated = expanded(x.unsqueeze(-1), (*x.shape, outputs // groups))
    x = padded(reshaped(repeated, (*x.shape[:-1], outputs)), 1, windows)
    by_tap = permuted(reshaped(weight, (outputs, *weight.shape[2:])), (*range(1, len(windows) + 1), 0))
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
    places, taps = math.prod(window.places for window in windows), math.prod(weight.shape[2:])
    # A first layer, on sound or pixels, has so few channels that its output outweighs its windows.
    is_first = x.shape[1] <= _FEW_CHANNELS and x.shape[1] * taps <= 2 * len(weight)
    way = _by_columns if is_first and groups == 1 and places >= _LEAST_COLUMNS else _by_products
    under_windows = len(x) * x.shape[1] * places * taps
    if under_windows <= _MOST_AT_ONCE:
        return way(x, weight, bias, windows, groups)
    parts = x.chunk(math.ceil(under_windows / _MOST_AT_ONCE))
    return cat([way(part, weight, bias, windows, groups) for part in parts])

"""Convolutions over any number of axes. The work is done with the channels last, and the result is a view of that."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rnnx._core import compute
from rnnx._core.autograd import record, wants_gradient
from rnnx._core.context import traceable, traced_as
from rnnx._core.tensor import Tensor
from rnnx._ops.matmul import matmul
from rnnx._ops.shapes import cat, expanded, permuted, reshaped
from rnnx._ops.windows import Window, padded, unfolded, write_padded, zero_padded
from rnnx.backends.array import Array
from rnnx.backends.device import Device
from rnnx.backends.ir.expr import COPY
from rnnx.backends.thresholds import host as thresholds


def _channels_last(x: Tensor) -> Tensor:
    return permuted(x, (0, *range(2, x.ndim), 1))


def _channels_first(y: Tensor) -> Tensor:
    return permuted(y, (0, y.ndim - 1, *range(1, y.ndim - 1)))


def _overlapping(rows: Array, count: int, width: int) -> Array:
    """A view of the first `count` rows of a dense (groups, rows, columns), each `width` long, so they overlap."""
    return rows.view((rows.shape[0], count, width), (math.prod(rows.shape[1:]), rows.shape[2], 1))


def _weight_gradient(windows: Array, g: Array, lines: int, length: int) -> Array:
    """(groups, rows, width) and (groups, rows, outputs) -> (groups, outputs, width).

    A small result has too few tiles for all the threads. Then this is a split-K matmul: each split takes some whole
    lines of the inner dimension, and the splits' results are summed.
    """
    device: Device = g.device
    (groups, rows, width), outputs = windows.shape, g.shape[2]
    is_small = groups == 1 and width * outputs <= thresholds.CONV_SPLIT_K_MAX_RESULT
    is_long = rows > thresholds.CONV_SPLIT_K_MIN_INNER
    splits = math.gcd(lines, thresholds.CONV_MAX_SPLITS) if is_small and is_long else 1
    if splits == 1:
        return device.matmul(windows.mT, g).mT
    split_stride = lines // splits * length
    split_rows = rows - (splits - 1) * split_stride

    def split(array: Array) -> Array:
        return array.view((splits, split_rows, array.shape[2]), (split_stride * array.strides[1], *array.strides[1:]))

    return compute.reduce("sum", device.matmul(split(windows).mT, split(g)), [0]).mT


def _slide(x: Tensor, weight: Tensor, bias: Tensor | None, positions: int) -> Tensor:
    """x (groups, lines, strides, columns) and weight (groups, outputs, width) -> (groups, lines, positions, outputs).

    A window is the `width` numbers from the start of a stride. So the windows are the overlapping rows of a matrix,
    which a matmul reads where they lie. The lines are taken as one, and the windows that straddle two are dropped.
    """
    device, shape, matrix = x.device, x.shape, weight._array
    (groups, lines, length, columns), (_, outputs, width) = shape, matrix.shape
    overhang, rows = length - positions, lines * length
    windows = _overlapping(compute.reshape(device.dense(x._array), (groups, rows, columns)), rows - overhang, width)
    y = device.matmul(windows, matrix.mT, None if bias is None else device.dense(bias._array))
    inputs = [x, weight] if bias is None else [x, weight, bias]
    wanted = [wants_gradient(t) for t in inputs]
    saved = windows if wanted[1] else None

    def by_input(g: Array) -> Array:
        """Each stride is reached by the `overhang + 1` windows up to its own, whose gradients lie together."""
        filled = zero_padded(matrix, (0, 0, 0), (groups, outputs, (overhang + 1) * columns))
        by_stride = compute.reshape(filled, (groups, outputs, overhang + 1, columns)).permute((0, 2, 1, 3))
        depth = (overhang + 1) * outputs
        flipped = compute.reshape(by_stride.narrow(1, overhang, overhang + 1, -1), (groups, depth, columns))
        return compute.reshape(device.matmul(_overlapping(g, rows, depth), flipped), shape)

    def backward(g: Array) -> list[Array | None]:
        spaced = device.empty((groups, overhang + rows, outputs), g.dtype)  # with zeros before and after each line
        device.map(COPY, [0], [spaced.narrow(1, 0, overhang)], g.dtype)
        own = spaced.narrow(1, overhang, rows)
        write_padded(g, (0, 0, 0, 0), compute.reshape(own, (groups, lines, length, outputs)))
        return [
            by_input(spaced) if wanted[0] else None,
            None if saved is None else _weight_gradient(saved, own.narrow(1, 0, rows - overhang), lines, length),
            *(compute.sum_to(own, (outputs,)) if want else None for want in wanted[2:]),
        ]

    kept = y.view((groups, lines, positions, outputs), (y.strides[0], length * outputs, outputs, 1))
    return record(kept, inputs, backward)


def _along_lines(x: Tensor, matrix: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """x (groups, lines..., size, features) and matrix (groups, outputs, taps * features) -> as from `_slide`."""
    groups, lines, axis = x.shape[0], math.prod(x.shape[1:-2]), x.ndim - 2
    if lines and window.dilation == 1 and window.positions >= window.overhang / thresholds.CONV_MAX_DROPPED_SHARE:
        length = window.positions + window.overhang
        x = padded(x, axis, [window], length * window.stride - window.covered)
        return _slide(reshaped(x, (groups, lines, length, window.stride * x.shape[-1])), matrix, bias, window.positions)
    # These windows have gaps, or too many would be dropped. So each is copied out, as a stride of its own.
    x = unfolded(padded(x, axis, [window]), axis, window, axis + 1)
    return _slide(reshaped(x, (groups, lines, window.positions, matrix.shape[2])), matrix, bias, window.positions)


def _by_implicit_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """Convolves along the last axis alone, whose features are the other axes' taps and the channels."""
    (*others, last), batch, (outputs, channels) = windows, x.shape[0], weight.shape[:2]
    rank, positions, width = len(windows), [window.positions for window in windows], math.prod(weight.shape[1:])
    x = reshaped(x, (batch, groups, channels, *x.shape[2:]))
    x = permuted(x, (1, 0, *range(3, rank + 2), 2, rank + 2))  # (groups, batch, others..., channels, last)
    if others:
        x = padded(x, 2, others)
    for axis, window in enumerate(others, 2):
        x = unfolded(x, axis, window, x.ndim - 2)
    x = reshaped(x, (groups, batch, *positions[:-1], width // last.taps, last.size)).transpose(-1, -2)
    matrix = reshaped(permuted(weight, (0, rank + 1, *range(2, rank + 1), 1)), (groups, outputs // groups, width))
    y = _along_lines(x, matrix, bias if groups == 1 else None, last)
    y = reshaped(permuted(y, (1, 2, 0, 3)), (batch, *positions, outputs))
    return _channels_first(y if bias is None or groups == 1 else y + bias)


def _by_im2col(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """Copies each window out as a column, so that the channels stay first and nothing is transposed."""
    x, positions = padded(x, 2, windows), [window.positions for window in windows]
    for number, window in enumerate(windows):
        x = unfolded(x, 2 + 2 * number, window, 2 + number)  # (batch, channels, taps..., positions...)
    matrix = weight.flatten(1)
    y = matmul(matrix, reshaped(x, (x.shape[0], matrix.shape[1], math.prod(positions))))
    return reshaped(y if bias is None else y + bias[:, None], (x.shape[0], len(weight), *positions))


def _under_taps(x: Array, windows: Sequence[Window]) -> Array:
    """A view of a padded (batch, ..., channels) as (taps..., batch, positions..., channels)."""
    axes = list(zip(windows, x.strides[1:-1], strict=True))
    shape = (*(window.taps for window in windows), x.shape[0], *(window.positions for window in windows), x.shape[-1])
    taps, positions = [w.dilation * stride for w, stride in axes], [w.stride * stride for w, stride in axes]
    return x.view(shape, (*taps, x.strides[0], *positions, 1))


def _depthwise_forward(x: Array, weight: Array, bias: Array | None, windows: Sequence[Window]) -> Array:
    under, rank = _under_taps(x, windows), len(windows)
    scales = weight.view(under.shape, (*weight.strides[:-1], *[0] * (rank + 1), 1))
    device: Device = x.device
    return device.sum_products(under, scales, rank, bias)


def _depthwise_input_gradient(g: Array, weight: Array, windows: Sequence[Window]) -> Array:
    """The padded input's gradient is a convolution too: of g, spaced by the strides, with the taps reversed."""
    back = [Window(w.covered - w.span + 1, w.taps, 1, w.dilation, w.span - 1, w.span - 1) for w in windows]
    shape = (g.shape[0], *(window.covered for window in back), g.shape[-1])
    if all(window.stride == 1 for window in windows):
        spaced = zero_padded(g, (0, *(window.before for window in back), 0), shape)
    else:
        spaced = own = g.device.full(shape, 0, g.dtype)
        for axis, window in enumerate(windows, 1):
            own = own.narrow(axis, window.span - 1, window.positions, window.stride)
        g.device.assign(own, g)
    for axis, window in enumerate(windows):
        weight = weight.narrow(axis, window.taps - 1, window.taps, -1)
    return _depthwise_forward(spaced, weight, None, back)


def _depthwise_channels_last(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window]) -> Tensor:
    """x (batch, ..., channels), padded, and weight (taps..., channels) -> (batch, positions..., channels)."""
    device, rank, source, scales = x.device, len(windows), x._array, x.device.dense(weight._array)
    inputs = [x, weight] if bias is None else [x, weight, bias]
    wanted = [wants_gradient(t) for t in inputs]

    def by_weight(g: Array) -> Array:
        positions_first = (*range(rank, 2 * rank + 1), *range(rank), 2 * rank + 1)
        under = _under_taps(source, windows)
        return device.sum_products(
            under.permute(positions_first), g.broadcast(under.shape).permute(positions_first), rank + 1
        )

    def backward(g: Array) -> list[Array | None]:
        g = device.dense(g)
        return [
            _depthwise_input_gradient(g, scales, windows) if wanted[0] else None,
            by_weight(g) if wanted[1] else None,
            *(compute.sum_to(g, g.shape[-1:]) if want else None for want in wanted[2:]),
        ]

    y = _depthwise_forward(source, scales, None if bias is None else device.dense(bias._array), windows)
    return record(y, inputs, backward)


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """Each output reads one channel, so a matmul would be one column wide. Vectors run along the channels instead."""
    outputs, x = len(weight), _channels_last(x)
    repeated = expanded(x.unsqueeze(-1), (*x.shape, outputs // groups))
    x = padded(reshaped(repeated, (*x.shape[:-1], outputs)), 1, windows)
    by_tap = permuted(reshaped(weight, (outputs, *weight.shape[2:])), (*range(1, len(windows) + 1), 0))
    return _channels_first(_depthwise_channels_last(x, by_tap, bias, windows))


@traceable
def convolved(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """Without a bias. In a cell it is one operation."""
    return convolve(x, weight, None, windows, groups)


def _in_a_cell(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    y = convolved(x, weight, windows, groups)
    return y if bias is None else y + reshaped(bias, (len(bias), *[1] * len(windows)))


@traced_as(_in_a_cell)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """x (batch, channels, ...) and weight (outputs, channels / groups, ...) -> (batch, outputs, ...), all checked."""
    if groups > 1 and weight.shape[1] == 1:
        return _depthwise(x, weight, bias, windows, groups)
    positions, taps = math.prod(window.positions for window in windows), math.prod(weight.shape[2:])
    # A first layer, on sound or pixels, has so few channels that its output outweighs its windows.
    channels, outputs = x.shape[1], len(weight)
    has_few_channels = groups == 1 and channels <= thresholds.IM2COL_MAX_CHANNELS
    has_small_windows = channels * taps <= thresholds.IM2COL_MAX_WINDOW_PER_OUTPUT * outputs
    suits_im2col = has_few_channels and has_small_windows and positions >= thresholds.IM2COL_MIN_POSITIONS
    algorithm = _by_im2col if suits_im2col else _by_implicit_gemm
    window_elements = x.shape[0] * channels * positions * taps
    if window_elements <= thresholds.CONV_MAX_WINDOW_ELEMENTS:
        return algorithm(x, weight, bias, windows, groups)
    parts = x.chunk(math.ceil(window_elements / thresholds.CONV_MAX_WINDOW_ELEMENTS))
    return cat([algorithm(part, weight, bias, windows, groups) for part in parts])

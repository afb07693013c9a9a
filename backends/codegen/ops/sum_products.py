"""Launches kernels_cl/ops/sum_products.cl."""

from __future__ import annotations

import math

from rnnx.backends.array import Array, Shape, dense_strides
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.launcher import Launcher

_SUMMED, _KEPT = 3, 4  # the kernel's axes
_ROWS = 4  # of the result that a task holds in registers
_MAX_TERMS = 1024  # of a partial sum, which bounds a loop's length and its rounding error


def _padded(values: Shape, summed: int, fill: int) -> Shape:
    """An entry for each of the kernel's axes."""
    first, last = values[:summed], values[summed:]
    return (*[fill] * (_SUMMED - len(first)), *first, *[fill] * (_KEPT - len(last)), *last)


def run(device: Launcher, a: Array, b: Array, summed: int, bias: Array | None) -> Array:
    terms, shape, span = math.prod(a.shape[:summed]), a.shape[summed:], device.schedule.span
    sizes = _padded(a.shape, summed, 1)
    blocks, planes, height, width = sizes[_SUMMED:]
    # Short parts make many tasks, but a part with fewer terms than rows would write more than it reads.
    part_terms = min(_MAX_TERMS, max(device.schedule.reduce_span(width), blocks * planes * height))
    parts = ceil_div(terms, part_terms)
    y = device.empty((1, parts, math.prod(shape)), a.dtype)

    arguments: list[object] = [span, part_terms, *sizes]
    for operand in (a, b):
        arguments += (operand.storage.data, operand.offset, *_padded(operand.strides, summed, 0)[:-1])
    arguments += (a.storage.data, 0, False) if bias is None else (bias.storage.data, bias.offset, True)
    tasks = parts * blocks * planes * ceil_div(height, _ROWS) * ceil_div(width, span)
    kernel = device.file_kernel("ops/sum_products", a.dtype, ROWS=_ROWS)
    device.run_tasks(kernel, tasks, a.size, *arguments, y.storage.data)
    return (y if parts == 1 else device.reduce("sum", y)).view(shape, dense_strides(shape))

"""Launches the kernels that work with indices. What is launched depends on shapes alone, never on an index's values."""

from __future__ import annotations

import math

import numpy as np

from rnnx.backends.array import INT32, INT64, Array
from rnnx.backends.codegen.launch import ceil_div, index_type
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.runtime.ids import Bounds, Groups
from rnnx.backends.thresholds import host as thresholds

_RUNS = 32  # that one pass of a GPU's sort merges
_MIN_BLOCK = 256  # rows of a large group that are summed first, which bounds a loop's length and its rounding error


def locate(device: Launcher, ids: Array, bounds: Bounds, live: Array | None) -> Array:
    rows, faults, limits = device.empty(ids.shape, INT32), device.faults, np.iinfo(ids.dtype)
    ignores = bounds.ignored is not None and limits.min <= bounds.ignored <= limits.max
    flags = ids.view(ids.shape, (0,), -ids.offset) if live is None else live  # some drivers execute a guarded load
    device.run_tasks(
        device.file_kernel("ops/locate", ids.dtype),
        ids.size,
        ids.size,
        ids.storage.data,
        ids.offset,
        ids.strides[0],
        live is not None,
        flags.storage.data,
        flags.offset,
        flags.strides[0],
        bounds.size,
        bounds.low,
        ignores,
        bounds.ignored if ignores else 0,
        faults.number(bounds.rule),
        faults.record.storage.data,
        rows.storage.data,
    )
    return rows


def take(device: Launcher, x: Array, index: Array) -> Array:
    count, width, span = index.size, x.shape[-1], device.schedule.span
    if not x.size:
        return device.full((count, width), 0, x.dtype)
    y = device.empty((count, width), x.dtype)
    strides = x.strides if len(x.shape) == 3 else (0, *x.strides)
    arguments = (span, width, x.storage.data, x.offset, *strides, index.storage.data, y.storage.data)
    kernel = device.file_kernel("ops/take", x.dtype, INDEX=index_type(x.storage.size))
    device.run_tasks(kernel, count * ceil_div(width, span), y.size, *arguments)
    return y


def _group_by_counting(device: Launcher, index: Array, starts: Array) -> Array:
    order, kernel = device.empty(index.shape, INT32), device.file_kernel("cpu/group", INT32)
    kernel(1, index.size, starts.size - 1, index.storage.data, starts.storage.data, order.storage.data)
    return order


def _group_by_merging(device: Launcher, index: Array, starts: Array) -> Array:
    kernel, count = device.file_kernel("gpu/group", INT32, RUNS=_RUNS), index.size
    keys, order, run = index, index, 1
    while True:
        before = keys.storage.data, order.storage.data
        keys, order = device.empty((count,), INT32), device.empty((count,), INT32)
        device.run_tasks(kernel, count, count, count, run, *before, keys.storage.data, order.storage.data)
        run *= _RUNS
        if run >= count:
            break
    ordered, found = keys.storage.data, starts.storage.data
    device.run_tasks(kernel, starts.size, starts.size, count, 0, ordered, ordered, found, found)
    return order


def group(device: Launcher, index: Array, count: int) -> Groups:
    starts = device.empty((count + 1,), INT32)
    sort = _group_by_counting if device.schedule.name == "cpu" else _group_by_merging
    return Groups(index, starts, sort(device, index, starts))


def put(device: Launcher, x: Array, index: Array, y: Array) -> None:
    (count, lines, width), span, y = y.shape, device.schedule.span, device.whole(y)
    groups = group(device, index, x.shape[0])
    kernel = device.file_kernel("ops/put", x.dtype, LANES=1, INDEX=index_type(x.storage.size))
    arguments = (span, lines, width, x.storage.data, x.offset, *x.strides, *(a.storage.data for a in (*groups, y)))
    device.run_tasks(kernel, count * lines * ceil_div(width, span), y.size, *arguments)


def sum_groups(device: Launcher, x: Array, groups: Groups) -> Array:
    (count, width), kernel = x.shape, device.file_kernel("ops/sum_groups", x.dtype)
    block, vectors = max(_MIN_BLOCK, math.isqrt(count)), ceil_div(width, device.schedule.lanes(x.dtype))
    blocks, y = device.empty((count // block, width), x.dtype), device.empty((groups.starts.size - 1, width), x.dtype)
    inputs = (width, x.storage.data, x.offset, *(array.storage.data for array in groups), block)
    for target in (blocks, y):
        outputs = (target is blocks, blocks.storage.data, target.storage.data)
        device.run_tasks(kernel, target.shape[0] * vectors, x.size + target.size, *inputs, *outputs)
    return y


def top(device: Launcher, x: Array, k: int, largest: bool) -> Array:
    rows, size = x.shape
    reach = max(x.storage.size, 2 * size)  # the last run may be twice as long as a row
    kernel = device.file_kernel("ops/top", x.dtype, LANES=1, INDEX=index_type(reach))
    # The first pass sorts each run by selection, which takes k * run comparisons.
    run = thresholds.TOP_LONG_RUN if k <= thresholds.TOP_MAX_K_FOR_LONG_RUN else thresholds.TOP_SHORT_RUN
    halves = None  # the sorted runs of the pass before
    while True:
        runs = ceil_div(size, run)
        merged = device.empty((rows, runs * min(k, run)), INT64)
        tasks, before = (rows * runs, merged) if halves is None else (halves.size, halves)
        arguments = (size, k, largest, run, halves is not None, before.storage.data, merged.storage.data)
        device.run_tasks(kernel, tasks, x.size, x.storage.data, x.offset, *arguments)
        if runs == 1:
            return merged
        run, halves = 2 * run, merged

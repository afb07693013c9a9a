"""Launches the kernels of CTC. What is built depends on the dtype alone, and what is launched on shapes alone."""

from __future__ import annotations

from rnnx.backends.array import Array, Shape
from rnnx.backends.codegen.launch import LOOP_CAP, ceil_div, launches
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.ir.ctc import Transcripts

_SHIFT_EVERY = 8  # steps between the shifts that keep the lattice near zero, where floats are exact
_CELL_MACS = 64  # the cost of one cell, in multiply-accumulates, for the bound on a launch's length


def _inputs(x: Array, transcripts: Transcripts) -> tuple[object, ...]:
    labels, steps, lengths, blank = transcripts
    return x.storage.data, x.offset, *x.strides, blank, labels.storage.data, steps.storage.data, lengths.storage.data


def shapes(x: Array, transcripts: Transcripts, directions: int) -> tuple[Shape, Shape]:
    """Of the losses and the lattice."""
    (steps, rows, _), cells = x.shape, transcripts.labels.shape[1] + 1
    return (rows,), (directions, rows, steps + 1, 2 * cells + 1)


def paths(device: Launcher, x: Array, transcripts: Transcripts, directions: int) -> tuple[Array, Array]:
    (steps, rows, _), cells = x.shape, transcripts.labels.shape[1] + 1
    kernel = device.file_kernel("ops/ctc_paths", x.dtype, SHIFT_EVERY=_SHIFT_EVERY)
    lattice = device.empty(shapes(x, transcripts, directions)[1], x.dtype)
    shifts, losses = device.empty((directions * rows,), x.dtype), device.empty((directions * rows,), x.dtype)
    arrays = (*_inputs(x, transcripts), lattice.storage.data, shifts.storage.data, losses.storage.data)
    iterations = 4 * ceil_div(cells, device.schedule.group) + cells // _SHIFT_EVERY + 4  # of a work-item, in one step
    span = max(1, LOOP_CAP // 2 // iterations)
    for first in range(0, max(steps, 1), span):
        for first_line, lines in launches(directions * rows, min(span, steps) * cells * _CELL_MACS):
            kernel(lines, first_line, rows, steps, cells, first, min(first + span, steps), *arrays)
    return losses.narrow(0, 0, rows), lattice


def gradient(device: Launcher, x: Array, transcripts: Transcripts, lattice: Array, scales: Array) -> Array:
    (steps, rows, classes), cells, span = x.shape, transcripts.labels.shape[1] + 1, device.schedule.span
    kernel, result = device.file_kernel("ops/ctc_gradient", x.dtype), device.empty(x.shape, x.dtype)
    arrays = (*_inputs(x, transcripts), lattice.storage.data, scales.storage.data, result.storage.data)
    arguments = (rows, steps, cells, classes, *arrays)
    device.run_tasks(kernel, steps * rows * ceil_div(classes, span), x.size, span, *arguments)
    device.run_tasks(kernel, steps * rows, lattice.size, 0, *arguments)
    return result

"""Transposed operands of pointwise work, where vectors are explicit. `map` would gather them a number at a time."""

from __future__ import annotations

from rnnx.backends.array import Array, collapse
from rnnx.backends.codegen.launch import MAX_ELEMENTS, ceil_div
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.device import Operand
from rnnx.backends.thresholds import cpu as thresholds


def copy(device: Launcher, source: Operand, target: Array) -> bool:
    """Copies `source` if the two are dense along different axes. The result is whether it did."""
    lanes = device.schedule.lanes(target.dtype)
    if lanes == 1 or not isinstance(source, Array) or source.dtype != target.dtype:
        return False
    if max(source.storage.size, target.storage.size) > MAX_ELEMENTS:  # the kernel has 32-bit offsets
        return False
    sizes, (reads, writes) = collapse(target.shape, [source.strides, target.strides])
    if len(sizes) > 4 or 1 not in reads or 1 not in writes or reads.index(1) == writes.index(1):
        return False
    down, across = reads.index(1), writes.index(1)
    others = [(sizes[axis], reads[axis], writes[axis]) for axis in range(len(sizes)) if axis not in (down, across)]
    padding = [(1, 0, 0)] * (2 - len(others))
    (outer, middle), source_strides, target_strides = zip(*padding, *others, strict=True)
    device.run_tasks(
        device.file_kernel("cpu/transpose", target.dtype),
        outer * middle * ceil_div(sizes[down], lanes) * ceil_div(sizes[across], thresholds.TRANSPOSE_SPAN),
        target.size,
        thresholds.TRANSPOSE_SPAN,
        middle,
        sizes[down],
        sizes[across],
        source.storage.data,
        source.offset,
        *source_strides,
        reads[across],
        target.storage.data,
        target.offset,
        *target_strides,
        writes[down],
    )
    return True


def by_rows(device: Launcher, x: Operand) -> Operand:
    """A dense copy of x if it is transposed, and otherwise x."""
    if not isinstance(x, Array) or x.strides[-1] == 1 or 0 in x.strides or device.schedule.lanes(x.dtype) == 1:
        return x
    dense = device.empty(x.shape, x.dtype)
    return dense if copy(device, x, dense) else x

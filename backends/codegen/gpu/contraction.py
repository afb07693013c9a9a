"""Contractions on a GPU's tiles, between a loop's other stages and after it. See kernels_cl/gpu/contraction.cl."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from rnnx.backends.array import Array, DType, Shape
from rnnx.backends.codegen import source
from rnnx.backends.codegen.contraction import TABLE_DEFINES, Batched, located, over_first_axis
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu.matmul import MAX_DEPTH_PER_LAUNCH
from rnnx.backends.codegen.launch import Kernel, ceil_div, launches
from rnnx.backends.ir.contraction import Axis
from rnnx.backends.runtime import precision, recording
from rnnx.backends.thresholds import gpu as thresholds

_THREAD_SIDE = 4  # rows and columns of the result in a thread's registers
_MIN_TENSOR_TILE = 32  # so that each warp has whole fragments


def _step(axes: Sequence[Axis], array: str) -> float:
    """Between one index into these axes and the next."""
    stride: int = getattr(axes[-1], array) if axes else 0
    return abs(stride) or math.inf


class GpuContraction:
    """One contraction, for any size of batch. At a lower precision than the highest, it runs on tensor cores."""

    def __init__(self, device: KernelDevice, batched: Batched, dtype: DType, level: str) -> None:
        self.device, self.dtype = device, dtype
        # Neighbouring threads write neighbouring columns, so those should be the result's densest dimension.
        each = batched.each
        self.is_swapped = _step(each.rows, "result") < _step(each.columns, "result")
        self.batched = batched.swapped() if self.is_swapped else batched
        self.side = 1 << (device.schedule.group.bit_length() - 1) // 2  # a block is a square of threads
        self.tile = self.side * _THREAD_SIDE
        deep, shallow = thresholds.MATMUL_TILE_DEPTHS
        shared_bytes = 2 * (deep + 1) * (self.tile + 1) * dtype.itemsize + 2 * deep * 4
        self.tile_depth = deep if shared_bytes <= device.limits.local_bytes else shallow
        self.word_values = precision.WORD_VALUES.get(level, 0) if self.tile >= _MIN_TENSOR_TILE else 0
        if self.word_values:
            self.tile_depth = thresholds.TENSOR_TILE_WORDS * self.word_values

    def _build(self) -> Kernel:
        tile = {"SIDE": self.side, "THREAD_SIDE": _THREAD_SIDE, "TILE_DEPTH": self.tile_depth}
        tiles = source.read("gpu/contraction_tiles")
        if self.word_values:
            tile |= {"WORD_VALUES": self.word_values, "TIME_LOOP": 1}  # which may take the registers that it needs
            tiles = source.read("gpu/wmma") + source.read("gpu/wmma_contraction_tiles")
        body = source.read("ops/contraction_table") + source.fill("gpu/contraction", tiles=tiles)
        return self.device.compile("gpu_contract", body, self.dtype, GROUP=self.side**2, **tile, **TABLE_DEFINES)

    @functools.cached_property
    def _description(self) -> tuple[Any, ...]:
        """For each operand, whether it is densest along the inner dimension; and the table."""
        _, rows, columns, inner = self.batched.each
        sides = (rows, "left"), (columns, "right")
        along_inner = [_step(inner, array) < _step(axes, array) for axes, array in sides]
        with recording.unrecorded():
            return *along_inner, self.device.ints(self.batched.table())

    def blocks(self, batch: int) -> int:
        groups, rows, columns, _ = self.batched.sizes(batch)
        return groups * ceil_div(rows, self.tile) * ceil_div(columns, self.tile)

    def cycles(self, batch: int) -> int:
        """The cost model's estimate, without the launch."""
        cores, blocks = self.device.limits.cores, self.blocks(batch)
        tile_cycles = self.tile**2 * self.tile_depth // thresholds.MULTIPLICATIONS_PER_CYCLE
        if self.word_values:  # which leaves the time that it takes to gather the operands
            tile_cycles = 2 * self.tile * self.tile_depth // thresholds.GLOBAL_LOADS_PER_CYCLE
        multiplying = ceil_div(blocks, cores) * tile_cycles
        waiting = ceil_div(blocks, cores * thresholds.NEST_BLOCKS_PER_CORE) * thresholds.GLOBAL_LATENCY_CYCLES
        return ceil_div(self.batched.sizes(batch)[-1], self.tile_depth) * (multiplying + waiting)

    def __call__(self, batch: int, left: Array, right: Array, result: Array, add: bool, splits: int = 1) -> None:
        """Each array starts at the first of the batch. With `splits`, the result has a row for each."""
        kernel = self.device.kernel(("gpu_contract", self.dtype, self.word_values), self._build)
        left, right = (right, left) if self.is_swapped else (left, right)
        inner = self.batched.sizes(batch)[-1]
        span = min(ceil_div(inner, splits * self.tile_depth) * self.tile_depth, MAX_DEPTH_PER_LAUNCH)
        arrays = (*self._description, *located(left), *located(right), *located(result), result.strides[0])
        for first_k in range(0, inner, splits * span):
            for first_block, blocks in launches(self.blocks(batch) * splits, self.tile**2 * span):
                kernel(blocks, first_block, batch, first_k, span, splits, add, *arrays)


class GpuContractions:
    """`Device.contract`."""

    def __init__(self, device: KernelDevice) -> None:
        self.device = device
        self._cached_plan = functools.lru_cache(maxsize=256)(self._plan)

    def _plan(
        self, shape: Shape, left: Shape, right: Shape, summed: int, dtype: DType, level: str
    ) -> tuple[GpuContraction, Shape]:
        batched, strides = over_first_axis(shape, left, right, summed)
        return GpuContraction(self.device, batched, dtype, level), strides

    def __call__(self, a: Array, b: Array, summed: int) -> Array:
        device, count, size = self.device, a.shape[0], math.prod(a.shape[summed:])
        level = device.schedule.precision(precision.allowed(a.dtype))
        contraction, strides = self._cached_plan(a.shape[1:], a.strides, b.strides, summed, a.dtype, level)
        # A weight has too few tiles to fill the device, so the inner dimension is split as well.
        wanted = thresholds.SPLIT_K_BLOCKS_PER_CORE * device.limits.cores // contraction.blocks(count)
        splits = max(1, min(wanted, math.prod(a.shape[:summed]) // thresholds.SPLIT_K_MIN_DEPTH))
        out = device.empty((splits, size), a.dtype)
        contraction(count, a, b, out, add=False, splits=splits)
        total = device.reduce("sum", out.view((1, splits, size), (0, size, 1))) if splits > 1 else out
        return total.view(a.shape[summed:], strides)

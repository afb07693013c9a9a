"""Contractions on a CPU's register tiles, inside a loop and after it. See kernels_cl/cpu/contraction.cl."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnx.backends.array import Array, DType, Shape, collapse
from rnnx.backends.codegen import source
from rnnx.backends.codegen.contraction import TABLE_DEFINES, Batched, is_shared, located, over_first_axis
from rnnx.backends.codegen.cpu.cores import cores_for
from rnnx.backends.codegen.cpu.matmul import CpuMatmul
from rnnx.backends.codegen.launch import Kernel, ceil_div
from rnnx.backends.ir.contraction import Axis
from rnnx.backends.ir.loop import Loop, Ref, Stage
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.packed_weights import pack_cached
from rnnx.backends.thresholds import cpu as thresholds


class TiledStage(NamedTuple):
    """A loop's contraction, with the operand that is read in vectors on the right."""

    batched: Batched
    left: Ref
    right: Ref


class _Plan(NamedTuple):
    batched: Batched
    table: Any
    strides: Shape  # of the result
    is_swapped: bool


def _run_length(axes: Sequence[Axis], array: str) -> int:
    """How many consecutive indices into these axes are neighbours in that array."""
    sizes, (strides,) = collapse(tuple(axis.size for axis in axes), [tuple(getattr(axis, array) for axis in axes)])
    return sizes[-1] if strides[-1:] == [1] else 1


class CpuContractions:
    def __init__(self, matmuls: CpuMatmul) -> None:
        self.matmuls, self.device = matmuls, matmuls.device
        self._cached_plan = functools.lru_cache(maxsize=256)(self._plan)

    def source(self) -> str:
        return source.read("ops/contraction_table") + source.read("cpu/contraction")

    def defines(self) -> dict[str, int]:
        return {**TABLE_DEFINES, "BLOCK_ROWS": thresholds.BLOCK_ROWS}

    def compile(self, name: str, body: str, dtype: DType, packing: int = 1, **defines: object) -> Kernel:
        """Build a kernel that calls `contract`, or the micro-kernel of cpu/tile.cl."""
        body = self.source() + body
        return self.matmuls.compile_with_tile(name, body, dtype, packing, **{**self.defines(), **defines})

    def _kernel(self, dtype: DType) -> Kernel:
        def make() -> Kernel:
            return self.compile("cpu_contract", source.read("cpu/contract"), dtype)

        return self.device.kernel(("cpu/contract", dtype), make)

    def _panel_columns(self, dtype: DType) -> int:
        return self.matmuls.tile_vectors * self.matmuls.lanes(dtype)

    def scratch(self, threads: int, dtype: DType) -> tuple[Any, int]:
        """A buffer with the scratch that `contract` needs for each thread, and its stride."""
        rows, depth = thresholds.BLOCK_ROWS, thresholds.BLOCK_DEPTH
        each = (depth + 9) * self._panel_columns(dtype) + 2 * (rows + depth)  # a panel, a tile, and lists of offsets
        return self.device.empty((threads, each), dtype).storage.data, each

    def _cycles(self, batched: Batched, dtype: DType, right_is_packed: bool) -> float:
        """A rough count, for one group. It only has to tell which operand should be on the right."""
        lanes, each = self.matmuls.lanes(dtype), batched.each
        _, rows, columns, inner = batched.sizes(thresholds.CONTRACTION_TYPICAL_BATCH)

        def moving(axes: Sequence[Axis], array: str) -> float:
            """Of one element, in runs of up to a vector."""
            return 1 / min(lanes, _run_length(axes, array))

        multiplying = rows * inner * max(ceil_div(columns, lanes), thresholds.MIN_BUSY_TILE_VECTORS) / 2
        packing = min(moving(each.columns, "right"), thresholds.TRANSPOSE_MOVES * moving(each.inner, "right"))
        storing = rows * columns * moving(each.columns, "result")
        return multiplying + storing + (0 if right_is_packed else inner * columns * packing)

    def tiled(self, stage: Stage, loop: Loop, dtype: DType) -> TiledStage:
        batched, (left, right) = Batched.of_stage(stage, loop), stage.loads
        both = [TiledStage(batched, left, right), TiledStage(batched.swapped(), right, left)]
        return min(both, key=lambda tiled: self._cycles(tiled.batched, dtype, is_shared(tiled.right)))

    def packed(self, tiled: TiledStage, table: Any, slot: Array) -> Array:
        """The panels of a right operand that all rows share."""
        groups, _, columns, inner = tiled.batched.each.sizes
        device, width = self.device, self._panel_columns(slot.dtype)
        panels = groups * ceil_div(columns, width)

        def make() -> Kernel:
            return self.compile("cpu_pack_panels", source.read("cpu/pack_panels"), slot.dtype)

        def pack() -> Array:
            packed = device.empty((panels, inner, width), slot.dtype)
            kernel = device.kernel(("cpu/pack_panels", slot.dtype), make)
            arguments = (table, slot.storage.data, tiled.right.column, packed.storage.data)
            device.run_tasks(kernel, panels, packed.size, *arguments)
            return packed

        return pack_cached([slot], ("contraction", tiled.batched.each, tiled.right.column), pack)

    def _plan(self, shape: Shape, left: Shape, right: Shape, summed: int, dtype: DType) -> _Plan:
        both = [over_first_axis(shape, left, right, summed), over_first_axis(shape, right, left, summed)]
        cycles = [self._cycles(batched, dtype, right_is_packed=False) for batched, _ in both]
        is_swapped = cycles[1] < cycles[0]
        batched, strides = both[is_swapped]
        with recording.unrecorded():
            return _Plan(batched, self.device.ints(batched.table()), strides, is_swapped)

    def run(self, a: Array, b: Array, summed: int) -> Array:
        """`Device.contract`. The cores split the first axis, each into a result of its own, unless that is large."""
        device, dtype, limits, count = self.device, a.dtype, self.device.limits, a.shape[0]
        batched, table, strides, is_swapped = self._cached_plan(a.shape[1:], a.strides, b.strides, summed, dtype)
        left, right = (b, a) if is_swapped else (a, b)
        groups, rows, columns, inner = batched.each.sizes
        size = math.prod(a.shape[summed:])
        cores = cores_for(limits, count * batched.macs, limits.wake_macs)
        cached = int(limits.cache_bytes * thresholds.BLOCK_CACHE_FRACTION) // dtype.itemsize
        splits = min(cores, count) if size <= cached else 1
        parts = cores // splits
        # A block of the first axis has operands that stay in the cache, and a depth that is worth a tile's start.
        block = max(cached // (groups * (rows + columns) * inner), ceil_div(thresholds.BLOCK_DEPTH, inner))
        span = max(splits, thresholds.MAX_LAUNCH_MACS * cores // batched.macs)

        out = device.empty((splits, size), dtype)
        buffers = (table, *located(left), *located(right), out.storage.data, size, *self.scratch(cores, dtype))
        for first in range(0, count, span):
            self._kernel(dtype)(splits * parts, parts, first, min(first + span, count), block, *buffers)
        total = device.reduce("sum", out.view((1, splits, size), (0, size, 1))) if splits > 1 else out
        return total.view(a.shape[summed:], strides)

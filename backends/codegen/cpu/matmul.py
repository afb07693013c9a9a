"""Matmuls on a CPU, blocked as in BLIS: the right operand is packed into panels, and a micro-kernel computes a tile.

`packing` is the number of elements in a word of an operand: 1, or 2 for bfloat16. See kernels_cl/cpu/pairs.cl.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.cpu.cores import cores_for
from rnnx.backends.codegen.launch import Kernel, ceil_div
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.runtime import placement
from rnnx.backends.runtime.packed_weights import pack_cached
from rnnx.backends.thresholds import cpu as thresholds

_TILE_ROWS = 6  # as in cpu/tile.cl
_STRIP_ROWS = 48  # a multiple of the tile's rows and of any vector's lanes
_COPY_ROWS = 2 * _STRIP_ROWS  # of a transposed left operand, that are copied at once


class _Plan(NamedTuple):
    kernel: Kernel
    scratch_size: int
    launches: list[tuple[int, ...]]  # each one's number of groups, and its arguments before the buffers


class CpuMatmul:
    def __init__(self, device: Launcher) -> None:
        self.device = device
        limits = device.limits
        self._vector_bytes = limits.vector_bytes
        # Every processor with 64-byte vectors has 32 registers.
        self.tile_vectors = 4 if limits.vector_bytes == 64 or limits.vector_registers >= 32 else 2
        self._cached_plan = functools.lru_cache(maxsize=1024)(self._plan)

    def lanes(self, dtype: DType) -> int:
        return self._vector_bytes // dtype.itemsize if dtype.kind == "f" else 1

    def defines(self, packing: int) -> dict[str, int]:
        defines = {
            "TILE_VECTORS": self.tile_vectors,
            "STRIP_ROWS": _STRIP_ROWS,
            "COPY_ROWS": _COPY_ROWS,
            "BLOCK_DEPTH": thresholds.BLOCK_DEPTH,
            "PACK_DEPTH": thresholds.PACK_DEPTH,
            "PACKING": packing,
        }
        if packing > 1:
            defines[f"PAIRS_ON_{self.device.limits.bfloat16_pairs}"] = 1
        return defines

    def _compile(self, name: str, body: str, dtype: DType, packing: int, **defines: object) -> Kernel:
        return self.device.compile(name, source.read("cpu/pairs") + body, dtype, **self.defines(packing), **defines)

    def compile_with_tile(self, name: str, body: str, dtype: DType, packing: int, **defines: object) -> Kernel:
        """Build a kernel that calls the micro-kernel of cpu/tile.cl."""
        return self._compile(name, source.read("cpu/tile") + body, dtype, packing, **defines)

    def _file_kernel(self, name: str, dtype: DType, packing: int, build: Callable[..., Kernel]) -> Kernel:
        def make() -> Kernel:
            body = source.read(name)
            return build(source.kernel_name(body), body, dtype, packing)

        return self.device.kernel((name, dtype, packing), make)

    def pack(self, b: Array, gates: int = 1, packing: int = 1) -> Array:
        """(batch, inner, gates * units) as panels. A parameter keeps its panels until it is next written."""
        return pack_cached([b], ("panels", gates, packing), lambda: self._pack(b, gates, packing))

    def _pack(self, b: Array, gates: int, packing: int) -> Array:
        batch, inner, columns = b.shape
        lanes = self.lanes(b.dtype)
        units = columns // gates
        depth = ceil_div(inner, packing)
        panels = ceil_div(gates * ceil_div(units, lanes), self.tile_vectors)
        vectors = panels * self.tile_vectors
        packed = self.device.empty((batch, depth * vectors, lanes), b.dtype)
        kernel = self._file_kernel("cpu/pack", b.dtype, packing, self._compile)
        tasks = batch * vectors * ceil_div(depth, thresholds.PACK_DEPTH)
        arguments = (b.storage.data, b.offset, *b.strides, inner, gates, units, packed.storage.data)
        self.device.run_tasks(kernel, tasks, b.size, *arguments)
        return packed

    def _task_shape(self, batch: int, m: int, n: int, depth: int, dtype: DType, cores: int) -> tuple[int, int]:
        """The rows and the panels of the result that one task computes."""
        panel_columns = self.tile_vectors * self.lanes(dtype)
        panels = ceil_div(n, panel_columns)
        panel_bytes = min(depth, thresholds.BLOCK_DEPTH) * panel_columns * dtype.itemsize
        fraction = thresholds.BLOCK_CACHE_FRACTION
        if not placement.fast_shared_cache_bytes():
            fraction = thresholds.BLOCK_CACHE_FRACTION_SLOW_L3
        cached_panels = max(1, int(self.device.limits.cache_bytes * fraction) // panel_bytes)

        tasks_across = ceil_div(panels, cached_panels)
        tasks_down = ceil_div(m, thresholds.MAX_TASK_ROWS * cores) * cores
        tasks_down = min(tasks_down, ceil_div(m, 2 * _TILE_ROWS))
        if m <= thresholds.MAX_ROWS_SPLIT_BY_COLUMNS and panels >= thresholds.MIN_PANELS_PER_CORE * cores:
            tasks_down = 1  # each core then reads only its own part of the larger operand
        if batch * tasks_down < cores:
            tasks_across = min(panels, ceil_div(tasks_across, cores) * cores)
        return ceil_div(m, tasks_down), ceil_div(panels, tasks_across)

    def _plan(self, batch: int, m: int, n: int, inner: int, dtype: DType, packing: int, max_cores: int) -> _Plan:
        limits = self.device.limits
        panel_columns = self.tile_vectors * self.lanes(dtype)
        depth = ceil_div(inner, packing)
        macs = batch * max(m, thresholds.COMPUTE_BOUND_ROWS_L2) * n * depth
        cores = min(max_cores, cores_for(limits, macs, limits.wake_macs))
        task_rows, task_panels = self._task_shape(batch, m, n, depth, dtype, cores)
        tasks = batch * ceil_div(m, task_rows) * ceil_div(n, task_panels * panel_columns)

        # A long matmul is split into launches, by tasks and then along the inner dimension.
        task_area = max(task_rows, _TILE_ROWS) * task_panels * panel_columns
        launch_depth = min(depth, max(thresholds.BLOCK_DEPTH, thresholds.MAX_LAUNCH_MACS // task_area))
        launch_tasks = cores * max(1, thresholds.MAX_LAUNCH_MACS // (task_area * launch_depth))
        launches: list[tuple[int, ...]] = []
        for first_task in range(0, tasks, launch_tasks):
            count = min(launch_tasks, tasks - first_task)
            share = ceil_div(count, cores)
            work = (ceil_div(count, share), count, share, first_task, task_rows, task_panels, m, n, inner)
            launches += [(*work, k, min(k + launch_depth, depth)) for k in range(0, depth, launch_depth)]

        kernel = self._file_kernel("cpu/matmul", dtype, packing, self.compile_with_tile)
        scratch_per_core = _COPY_ROWS * thresholds.BLOCK_DEPTH + _TILE_ROWS * panel_columns
        return _Plan(kernel, cores * scratch_per_core, launches)

    def run(self, a: Array, b: Array, bias: Array | None, packing: int, max_cores: int = 1) -> Array:
        """`Device.matmul`."""
        device, dtype = self.device, a.dtype
        batch, m, inner = a.shape
        n = b.shape[2]
        is_shared = b.strides[0] == 0  # by the whole batch, so it is packed once
        packed = self.pack(b.narrow(0, 0, 1) if is_shared and batch > 1 else b, packing=packing)
        kernel, scratch_size, launches = self._cached_plan(batch, m, n, inner, dtype, packing, max_cores)
        out = device.empty((batch, m, n), dtype)
        scratch = device.empty((scratch_size,), dtype).storage.data
        left = (a.storage.data, a.offset, *a.strides)
        right = (packed.storage.data, 0 if is_shared else packed.shape[1])
        added = (a.storage.data, 0, False) if bias is None else (bias.storage.data, bias.offset, True)
        for work in launches:
            kernel(*work, *left, *right, *added, out.storage.data, scratch)
        return out

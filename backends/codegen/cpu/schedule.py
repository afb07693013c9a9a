"""The schedule for CPUs: work-groups of one, explicit vectors, packed weights, and many steps to a launch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.cpu import bfloat16
from rnnx.backends.codegen.cpu.loop import ROWS_TO_A_PASS, CpuLoop
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.launch import Kernel, ceil_div
from rnnx.backends.ir.loop import Loop
from rnnx.backends.runtime import placement, precision
from rnnx.backends.runtime.packed_weights import pack_cached

_TILE_ROWS = 6  # as in cpu/tile.cl
_STRIP_ROWS = 48  # a multiple of the tile's rows and of any vector's lanes
_COPY_ROWS = 2 * _STRIP_ROWS  # of a transposed factor, that are copied at once
_BLOCK_DEPTH = 256
_PACK_DEPTH = 64
_TERMS = {precision.HIGHEST: 1, precision.MEDIUM: 2}  # to a word of a factor: see kernels_cl/bfloat16.cl


class _Product(NamedTuple):
    kernel: Kernel
    scratch_size: int
    launches: list[tuple[int, ...]]  # each one's groups, and its arguments before the buffers


class CpuSchedule:
    name = "cpu"
    group = 1
    span = 4096
    own_math: tuple[str, ...] = ("exp", "expm1", "log", "log1p", "tanh")
    # Multiplications to a core in one launch: a fraction of a second, since Ctrl-C is seen only between launches.
    launch_cost = 1 << 32

    def __init__(self, device: KernelDevice) -> None:
        self.device = device
        self.vector_bytes = device.limits.vector_bytes
        # Every processor with 64-byte vectors has 32 registers.
        self.tile_vectors = 4 if self.vector_bytes == 64 or device.limits.vector_registers >= 32 else 2
        self.defines = {
            "TILE_VECTORS": self.tile_vectors,
            "STRIP_ROWS": _STRIP_ROWS,
            "COPY_ROWS": _COPY_ROWS,
            "BLOCK_DEPTH": _BLOCK_DEPTH,
            "PACK_DEPTH": _PACK_DEPTH,
        }
        self._planned = functools.lru_cache(maxsize=1024)(self._plan_product)

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize if dtype.kind == "f" else 1

    def reduce_span(self, inner: int) -> int:
        return 8192 if inner == 1 else 64

    def cores_for(self, work: int, least: int) -> int:
        """How many cores are worth waking for `work`, of which each needs `least`."""
        return max(1, min(self.device.limits.cores, work // least))

    def spread(self, tasks: int, elements: int) -> tuple[int, int]:
        share = ceil_div(tasks, self.cores_for(elements, self.device.limits.wake_elements))
        return ceil_div(tasks, share), share

    @functools.cached_property
    def _gains_by_pairs(self) -> bool:
        return bfloat16.are_quicker(self)

    def precision(self, allowed: str) -> str:
        return allowed if allowed == precision.MEDIUM and self._gains_by_pairs else precision.HIGHEST

    def product_defines(self, terms: int) -> dict[str, int]:
        instructions = {f"PAIRS_ON_{self.device.limits.bfloat16_pairs}": 1} if terms > 1 else {}
        return {**self.defines, "TERMS": terms, **instructions}

    def pack(self, b: Array, gates: int = 1, terms: int = 1) -> Array:
        """(batch, depth, gates * units) as panels. A parameter keeps its panels until it is next written."""
        return pack_cached([b], ("panels", gates, terms), lambda: self._packed(b, gates, terms))

    def _packed(self, b: Array, gates: int, terms: int) -> Array:
        (batch, depth, columns), lanes = b.shape, self.lanes(b.dtype)
        units, words = columns // gates, ceil_div(depth, terms)
        vectors = ceil_div(gates * ceil_div(units, lanes), self.tile_vectors) * self.tile_vectors
        packed = self.device.empty((batch, words * vectors, lanes), b.dtype)
        kernel = self._product_kernel("cpu/pack", b.dtype, terms, self._with_pairs)
        tasks = batch * vectors * ceil_div(words, _PACK_DEPTH)
        arguments = (b.storage.data, b.offset, *b.strides, depth, gates, units, packed.storage.data)
        self.device.run_tasks(kernel, tasks, b.size, *arguments)
        return packed

    def _with_pairs(self, name: str, body: str, dtype: DType, terms: int, **defines: object) -> Kernel:
        return self.device.compile(
            name, source.read("cpu/pairs") + body, dtype, **self.product_defines(terms), **defines
        )

    def _product_kernel(self, name: str, dtype: DType, terms: int, build: Callable[..., Kernel]) -> Kernel:
        body = source.read(name)
        return self.device.kernel((name, dtype, terms), lambda: build(source.kernel_name(body), body, dtype, terms))

    def with_tile(self, name: str, body: str, dtype: DType, terms: int = 1, **defines: object) -> Kernel:
        """Build a kernel that calls the `tile` of cpu/tile.cl."""
        return self._with_pairs(name, source.read("cpu/tile") + body, dtype, terms, **defines)

    def _cut_product(self, batch: int, m: int, n: int, depth: int, dtype: DType, cores: int) -> tuple[int, int]:
        """The rows and the panels of a task."""
        panel = self.tile_vectors * self.lanes(dtype)
        # Other lines push a part of a large block out, which costs much where the shared cache is slow.
        block_bytes = self.device.limits.cache_bytes // (2 if placement.quick_shared_bytes() else 4)
        panels = ceil_div(n, panel)
        across = ceil_div(panels, max(1, block_bytes // (min(depth, _BLOCK_DEPTH) * panel * dtype.itemsize)))
        down = min(ceil_div(m, 10 * _STRIP_ROWS * cores) * cores, ceil_div(m, 2 * _TILE_ROWS))
        if m <= _STRIP_ROWS and panels >= 4 * cores:  # each core then needs only its own part of the larger factor
            down = 1
        if batch * down < cores:
            across = min(panels, ceil_div(across, cores) * cores)
        return ceil_div(m, down), ceil_div(panels, across)

    def _plan_product(self, batch: int, m: int, n: int, inner: int, dtype: DType, terms: int, most: int) -> _Product:
        panel, depth = self.tile_vectors * self.lanes(dtype), ceil_div(inner, terms)
        cores = min(most, self.cores_for(batch * max(m, ROWS_TO_A_PASS) * n * depth, self.device.limits.wake_cost))
        task_rows, task_panels = self._cut_product(batch, m, n, depth, dtype, cores)
        tasks = batch * ceil_div(m, task_rows) * ceil_div(n, task_panels * panel)

        task_area = max(task_rows, _TILE_ROWS) * task_panels * panel
        launch_depth = min(depth, max(_BLOCK_DEPTH, self.launch_cost // task_area))
        launch_tasks = cores * max(1, self.launch_cost // (task_area * launch_depth))
        launches: list[tuple[int, ...]] = []
        for first_task in range(0, tasks, launch_tasks):
            count = min(launch_tasks, tasks - first_task)
            share = ceil_div(count, cores)
            work = (ceil_div(count, share), count, share, first_task, task_rows, task_panels, m, n, inner)
            launches += [(*work, k, min(k + launch_depth, depth)) for k in range(0, depth, launch_depth)]

        kernel = self._product_kernel("cpu/matmul", dtype, terms, self.with_tile)
        return _Product(kernel, cores * (_COPY_ROWS * _BLOCK_DEPTH + _TILE_ROWS * panel), launches)

    def matmul(self, a: Array, b: Array, bias: Array | None) -> Array:
        terms = _TERMS[self.precision(precision.allowed(a.dtype, b))]
        return self.multiply(a, b, bias, terms, self.device.limits.cores)

    def multiply(self, a: Array, b: Array, bias: Array | None, terms: int, most_cores: int = 1) -> Array:
        device, dtype = self.device, a.dtype
        (batch, m, depth), n = a.shape, b.shape[2]
        shared = b.strides[0] == 0
        packed = self.pack(b.narrow(0, 0, 1) if shared and batch > 1 else b, terms=terms)
        kernel, scratch_size, launches = self._planned(batch, m, n, depth, dtype, terms, most_cores)
        out, scratch = device.empty((batch, m, n), dtype), device.empty((scratch_size,), dtype).storage.data
        left = (a.storage.data, a.offset, *a.strides)
        right = (packed.storage.data, 0 if shared else packed.shape[1])
        added = (a.storage.data, 0, False) if bias is None else (bias.storage.data, bias.offset, True)
        for work in launches:
            kernel(*work, *left, *right, *added, out.storage.data, scratch)
        return out

    def build_loop(self, loop: Loop, dtype: DType, level: str) -> CpuLoop:
        return CpuLoop(self, loop, dtype, _TERMS[level])

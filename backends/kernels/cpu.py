"""The schedule for CPUs: work-groups of one, explicit vectors, packed weights, and a time loop in one launch."""

from __future__ import annotations

import functools

from rnnx.backends.array import Array, DType
from rnnx.backends.kernels import source
from rnnx.backends.kernels.cpu_loop import CpuLoop
from rnnx.backends.kernels.device import KernelDevice
from rnnx.backends.kernels.launch import Kernel, ceil_div
from rnnx.backends.loop import Loop

_TILE_ROWS = 6  # as in cpu_tile.cl
_STRIP_ROWS = 48  # a multiple of the tile's rows and of any vector's lanes
_BLOCK_DEPTH = 256
_PACK_DEPTH = 64
_ELEMENTS_TO_A_CORE = 1 << 16  # less pointwise work is not worth waking a core for
_PRODUCTS_TO_A_CORE = 1 << 21  # likewise for multiplications


class CpuSchedule:
    name = "cpu"
    group = 1
    span = 4096
    own_math: tuple[str, ...] = ("exp", "expm1", "log", "log1p", "tanh")

    def __init__(self, device: KernelDevice) -> None:
        self.device = device
        self.cores = device.limits.cores
        self.vector_bytes = device.limits.vector_bytes
        # Processors with 64-byte vectors have 32 registers. The others may have only 16.
        self.tile_vectors = 4 if self.vector_bytes == 64 else 2
        self.defines = {
            "TILE_VECTORS": self.tile_vectors,
            "STRIP_ROWS": _STRIP_ROWS,
            "BLOCK_DEPTH": _BLOCK_DEPTH,
            "PACK_DEPTH": _PACK_DEPTH,
        }
        self._planned = functools.lru_cache(maxsize=1024)(self._plan_product)

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize if dtype.kind == "f" else 1

    def reduce_span(self, inner: int) -> int:
        return 8192 if inner == 1 else 64

    def spread(self, tasks: int, elements: int) -> tuple[int, int]:
        share = ceil_div(tasks, max(1, min(self.cores, elements // _ELEMENTS_TO_A_CORE)))
        return ceil_div(tasks, share), share

    def pack(self, b: Array, gates: int = 1) -> Array:
        """(batch, depth, gates * units) as panels. A parameter keeps its panels until it is next written."""
        derived, key = b.storage.derived, (b.offset, b.shape, b.strides, gates)
        if derived is not None and key in derived:
            kept: Array = derived[key]
            return kept
        (batch, depth, columns), lanes = b.shape, self.lanes(b.dtype)
        units = columns // gates
        vectors = ceil_div(gates * ceil_div(units, lanes), self.tile_vectors) * self.tile_vectors
        packed = self.device.empty((batch, depth * vectors, lanes), b.dtype)
        self.device.run_tasks(
            self.device.file_kernel("cpu_pack", b.dtype, **self.defines),
            batch * vectors * ceil_div(depth, _PACK_DEPTH),
            b.size,
            *(b.storage.data, b.offset, *b.strides, depth, gates, units, packed.storage.data),
        )
        if derived is not None:
            derived[key] = packed
        return packed

    def _plan_product(
        self, batch: int, m: int, n: int, depth: int, dtype: DType
    ) -> tuple[Kernel, int, tuple[int, ...]]:
        """The kernel, the size of its scratch space, and how its work is cut up."""
        panel = self.tile_vectors * self.lanes(dtype)
        panels, block_bytes = ceil_div(n, panel), self.device.limits.cache_bytes // 2
        cores = max(1, min(self.cores, batch * m * n * depth // _PRODUCTS_TO_A_CORE))
        across = ceil_div(panels, max(1, block_bytes // (min(depth, _BLOCK_DEPTH) * panel * dtype.itemsize)))
        down = min(ceil_div(m, 10 * _STRIP_ROWS * cores) * cores, ceil_div(m, 2 * _TILE_ROWS))
        if batch * down < cores:
            across = min(panels, ceil_div(across, cores) * cores)
        task_rows, task_panels = ceil_div(m, down), ceil_div(panels, across)
        tasks = batch * ceil_div(m, task_rows) * ceil_div(panels, task_panels)
        share = ceil_div(tasks, cores)
        items = ceil_div(tasks, share)
        kernel = self.device.kernel(
            ("cpu_matmul", dtype),
            lambda: self.device.compile(
                "cpu_matmul", source.read("cpu_tile") + source.read("cpu_matmul"), dtype, **self.defines
            ),
        )
        scratch = items * (_STRIP_ROWS * _BLOCK_DEPTH + _TILE_ROWS * panel)
        return kernel, scratch, (items, tasks, share, task_rows, task_panels, m, n, depth)

    def matmul(self, a: Array, b: Array, bias: Array | None) -> Array:
        device, dtype = self.device, a.dtype
        (batch, m, depth), n = a.shape, b.shape[2]
        shared = b.strides[0] == 0
        packed = self.pack(b.narrow(0, 0, 1) if shared and batch > 1 else b)
        kernel, scratch, work = self._planned(batch, m, n, depth, dtype)
        out, added = device.empty((batch, m, n), dtype), a if bias is None else bias
        kernel(
            *(*work, a.storage.data, a.offset, *a.strides, packed.storage.data, 0 if shared else packed.shape[1]),
            *(added.storage.data, added.offset, bias is not None, out.storage.data, device.allocate(scratch, dtype)),
        )
        return out

    def build_loop(self, loop: Loop, dtype: DType) -> CpuLoop:
        return CpuLoop(self, loop, dtype)

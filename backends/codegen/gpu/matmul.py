"""Matmuls outside a time loop on a GPU: kernels_cl/gpu/matmul.cl, or a BLAS library."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import FLOAT32, Array, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.device import Blas, KernelDevice
from rnnx.backends.codegen.launch import Kernel, ceil_div, launches
from rnnx.backends.runtime import precision, tuner
from rnnx.backends.thresholds import gpu as thresholds

MAX_DEPTH_PER_LAUNCH = 1024  # of a thread: this stays under a driver's cap on loops even if nothing is unrolled
_THREAD_COLUMNS = 4

Candidate = Callable[[Array, Array, Array | None], Array]  # (a, b, bias) -> a @ b + bias


def _source() -> str:
    return source.read("gpu/load_tile") + source.read("gpu/matmul")


def _suits_blas(matrix: Array) -> bool:
    """Whether it is row-major or column-major, with a valid leading dimension."""
    _, rows, columns = matrix.shape
    _, row_stride, column_stride = matrix.strides
    return (column_stride == 1 and row_stride >= columns) or (row_stride == 1 and column_stride >= rows)


class GpuMatmul:
    def __init__(self, device: KernelDevice, block_size: int) -> None:
        self.device = device
        self.side = 1 << (block_size.bit_length() - 1) // 2  # a block is a square of threads

    def __call__(self, a: Array, b: Array, bias: Array | None) -> Array:
        (batch, m, depth), n = a.shape, b.shape[2]
        multiplications = m * n * depth
        if multiplications >= thresholds.BLAS_MIN_MULTIPLICATIONS and batch == 1 and a.dtype == FLOAT32:
            if self.blas and self.blas.tuned:
                return self.by_library(self.blas, a, b, bias)
            is_large = multiplications >= thresholds.MATMUL_AUTOTUNE_SIZE**3
            if is_large and min(m, n) >= thresholds.MATMUL_AUTOTUNE_MIN_SIDE:
                return self.autotuned(a, b, bias)
        return self.tiled(a, b, bias)

    def _build(self, dtype: DType, thread_rows: int, tile_depth: int) -> Kernel:
        tile = {"THREAD_ROWS": thread_rows, "THREAD_COLUMNS": _THREAD_COLUMNS, "TILE_DEPTH": tile_depth}
        return self.device.compile("gpu_matmul", _source(), dtype, GROUP=self.side**2, SIDE=self.side, **tile)

    def tiled(self, a: Array, b: Array, bias: Array | None, thread_rows: int = 4) -> Array:
        device, dtype = self.device, a.dtype
        (batch, m, depth), n = a.shape, b.shape[2]
        rows, columns = self.side * thread_rows, self.side * _THREAD_COLUMNS
        tile_depth, small_tile_depth = thresholds.MATMUL_TILE_DEPTHS
        if tile_depth * (rows + columns + 2) * dtype.itemsize > device.limits.local_bytes:
            tile_depth = small_tile_depth
        kernel = device.kernel(("gpu_matmul", dtype, thread_rows), lambda: self._build(dtype, thread_rows, tile_depth))

        # If the result has too few tiles to fill the device, the inner dimension is split as well.
        tiles = batch * ceil_div(m, rows) * ceil_div(n, columns)
        wanted_blocks = thresholds.SPLIT_K_BLOCKS_PER_CORE * device.limits.cores
        splits = max(1, min(wanted_blocks // tiles, depth // thresholds.SPLIT_K_MIN_DEPTH))
        span = min(ceil_div(depth, splits * tile_depth) * tile_depth, MAX_DEPTH_PER_LAUNCH)

        out = device.empty((batch, splits, m * n), dtype)
        operands = (a.storage.data, a.offset, *a.strides, b.storage.data, b.offset, *b.strides)
        added = (a.storage.data, a.offset, 0, 0) if bias is None else (bias.storage.data, bias.offset, 1, 1)
        for first_k in range(0, depth, splits * span):
            for first_block, blocks in launches(tiles * splits, rows * columns * span):
                kernel(blocks, first_block, m, n, depth, first_k, span, splits, *operands, *added, out.storage.data)
        total = device.reduce("sum", out) if splits > 1 else out
        return total.view((batch, m, n), (m * n, n, 1))

    def by_library(self, blas: Blas, a: Array, b: Array, bias: Array | None) -> Array:
        (_, m, depth), n = a.shape, b.shape[2]
        device = self.device
        level = device.schedule.precision(precision.allowed(FLOAT32, b))
        out = device.empty((1, m, n), FLOAT32) if bias is None else device.copy(bias.broadcast((1, m, n)))
        a, b = (x if _suits_blas(x) else device.copy(x) for x in (a, b))
        left, right, result = (x.view(x.shape[1:], x.strides[1:]) for x in (a, b, out))
        if blas.tuned:
            blas(left, right, result, bias is not None, level)
            return out
        # Any other library may be slow enough for a watchdog to end it, so each call gets a bounded part.
        span = max(thresholds.SPLIT_K_MIN_DEPTH, thresholds.MAX_MULTIPLICATIONS_PER_LAUNCH // (m * n))
        for k in range(0, depth, span):
            part_depth = min(span, depth - k)
            for first, rows in launches(m, n * part_depth):
                operands = left.narrow(0, first, rows).narrow(1, k, part_depth), right.narrow(0, k, part_depth)
                blas(*operands, result.narrow(0, first, rows), bias is not None or k > 0, level)
        return out

    @functools.cached_property
    def blas(self) -> Blas | None:
        return self.device.blas()

    def candidates(self) -> dict[str, Candidate]:
        found: dict[str, Candidate] = {
            f"{rows} x {_THREAD_COLUMNS}": functools.partial(self.tiled, thread_rows=rows) for rows in (4, 8)
        }
        if self.blas:
            found[self.blas.name] = functools.partial(self.by_library, self.blas)
        return found

    def _trial(self, candidate: Candidate) -> list[NDArray[Any]]:
        shapes, rng = [(1, 150, 170), (1, 140, 170), (140,)], np.random.default_rng(0)
        a, b, bias = (self.device.upload(rng.standard_normal(shape, np.float32)) for shape in shapes)
        return [self.device.download(candidate(a, b.mT, bias))]

    def _workload(self, candidate: Candidate) -> Callable[[], Array]:
        size = thresholds.MATMUL_AUTOTUNE_SIZE
        a, b = (self.device.full((1, size, size), 1, FLOAT32) for _ in range(2))
        return lambda: candidate(a, b.mT, None)

    @functools.cached_property
    def autotuned(self) -> Candidate:
        """The fastest candidate on one square matmul, which then runs all large ones."""
        candidates = self.candidates()
        reference = next(iter(candidates))
        problem = tuner.Problem("large matmuls", _source(), candidates, reference, self._trial, self._workload)
        return tuner.choose(self.device, problem)

"""Matrix products under the GPU schedule."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import FLOAT32, Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.device import Blas, KernelDevice
from rnnx.backends.codegen.gpu.launch import PRODUCTS_TO_A_LAUNCH, launches
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.runtime import precision, tuner

_TERMS_TO_A_LAUNCH = 1024  # for one work-item: below a cap on loops even if nothing is unrolled
_LEAST_SPAN = 128
_LEAST_FOR_A_LIBRARY = 1 << 22  # multiplications; fewer take less time than calling one
_TIMED_SIZE = 768  # products at least as large as this cube take the way that was fastest on it
_LEAST_TIMED_SIDE = 128

Way = Callable[[Array, Array, Array | None], Array]


def _suits_blas(matrix: Array) -> bool:
    (rows, columns), (down, across) = matrix.shape[1:], matrix.strides[1:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


class GpuMatmul:
    def __init__(self, device: KernelDevice, group: int) -> None:
        self.device = device
        self.side = 1 << (group.bit_length() - 1) // 2

    def __call__(self, a: Array, b: Array, bias: Array | None) -> Array:
        (batch, m, depth), n = a.shape, b.shape[2]
        if m * n * depth >= _LEAST_FOR_A_LIBRARY and batch == 1 and a.dtype == FLOAT32:
            if self.blas and self.blas.tuned:
                return self.by_library(self.blas, a, b, bias)
            if m * n * depth >= _TIMED_SIZE**3 and min(m, n) >= _LEAST_TIMED_SIDE:
                return self.fastest(a, b, bias)
        return self.tiled(a, b, bias)

    def tiled(self, a: Array, b: Array, bias: Array | None, item_rows: int = 4) -> Array:
        device, dtype, side = self.device, a.dtype, self.side
        (batch, m, depth), n = a.shape, b.shape[2]
        rows, columns = side * item_rows, side * 4
        slab = 16 if 16 * (rows + columns + 2) * dtype.itemsize <= device.limits.local_bytes else 4
        defines = {"GROUP": side * side, "SIDE": side, "ITEM_ROWS": item_rows, "ITEM_COLUMNS": 4, "SLAB": slab}
        kernel = device.kernel(
            ("gpu_matmul", dtype, item_rows),
            lambda: device.compile("gpu_matmul", source.read("gpu/slab") + source.read("gpu/matmul"), dtype, **defines),
        )
        tiles = batch * ceil_div(m, rows) * ceil_div(n, columns)
        parts = max(1, min(2 * device.limits.cores // tiles, depth // _LEAST_SPAN))
        span = min(ceil_div(depth, parts * slab) * slab, _TERMS_TO_A_LAUNCH)
        out = device.empty((batch, parts, m * n), dtype)
        added = (a.storage.data, a.offset, 0, 0) if bias is None else (bias.storage.data, bias.offset, 1, 1)
        arrays = (a.storage.data, a.offset, *a.strides, b.storage.data, b.offset, *b.strides, *added, out.storage.data)
        for first_term in range(0, depth, parts * span):
            for first, groups in launches(tiles * parts, rows * columns * span):
                kernel(groups, first, m, n, depth, first_term, span, parts, *arrays)
        total = device.reduce("sum", out) if parts > 1 else out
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
        span = max(_LEAST_SPAN, PRODUCTS_TO_A_LAUNCH // (m * n))
        for k in range(0, depth, span):
            terms = min(span, depth - k)
            for first, rows in launches(m, n * terms):
                factors = left.narrow(0, first, rows).narrow(1, k, terms), right.narrow(0, k, terms)
                blas(*factors, result.narrow(0, first, rows), bias is not None or k > 0, level)
        return out

    @functools.cached_property
    def blas(self) -> Blas | None:
        return self.device.blas()

    def ways(self) -> dict[str, Way]:
        ways: dict[str, Way] = {f"{rows} x 4": functools.partial(self.tiled, item_rows=rows) for rows in (4, 8)}
        if self.blas:
            ways[self.blas.name] = functools.partial(self.by_library, self.blas)
        return ways

    def _trial(self, way: Way) -> list[NDArray[Any]]:
        shapes, rng = [(1, 150, 170), (1, 140, 170), (140,)], np.random.default_rng(0)
        a, b, bias = (self.device.upload(rng.standard_normal(shape, np.float32)) for shape in shapes)
        return [self.device.download(way(a, b.mT, bias))]

    def _workload(self, way: Way) -> Callable[[], Array]:
        a, b = (self.device.full((1, _TIMED_SIZE, _TIMED_SIZE), 1, FLOAT32) for _ in range(2))
        return lambda: way(a, b.mT, None)

    @functools.cached_property
    def fastest(self) -> Way:
        ways, key = self.ways(), source.read("gpu/slab") + source.read("gpu/matmul")
        contest = tuner.Problem("large products", key, ways, next(iter(ways)), self._trial, self._workload)
        return tuner.choose(self.device, contest)

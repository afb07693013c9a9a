"""The operations that are the same under every schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import FLOAT32, Array, DType, Shape
from rnnx.backends.codegen import oversized
from rnnx.backends.codegen.contraction import fills_tiles
from rnnx.backends.codegen.launch import MAX_ELEMENTS, beyond_32_bits, ceil_div, index_type
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.codegen.ops import ctc, indices, sum_products
from rnnx.backends.codegen.ops.maps import Maps
from rnnx.backends.codegen.oversized import indexable
from rnnx.backends.codegen.schedule import RunLoop
from rnnx.backends.device import Job, Operand
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.ctc import Transcripts
from rnnx.backends.ir.expr import Program
from rnnx.backends.ir.loop import Loop, Steps
from rnnx.backends.runtime import precision, recording
from rnnx.backends.runtime.ids import Bounds, Groups
from rnnx.backends.thresholds import gpu as thresholds


class Blas(Protocol):
    """A library's matmul of dense or transposed float32 matrices: `out = a @ b`, or with `add`, `out += a @ b`."""

    name: str
    tuned: bool  # by the device's maker, so that it needs no timing

    def __call__(self, a: Array, b: Array, out: Array, add: bool, level: str) -> None:
        """At that precision, or a higher one."""


class KernelDevice(Launcher):
    """A device that runs the kernels of `kernels_cl/`. A subclass brings memory, `build`, `limits` and `schedule`."""

    def __init__(self) -> None:
        super().__init__()
        self._maps = Maps(self)

    def blas(self) -> Blas | None:
        """A library for large matmuls."""
        return None

    @property
    def vector_bytes(self) -> int:
        return self.limits.vector_bytes if self.schedule.group == 1 else 0

    @property
    def window_bytes(self) -> int:
        if self.limits.coherent:
            return super().window_bytes
        return min(thresholds.WINDOW_BYTES, self.limits.allocation_bytes // 4)

    def prove(self) -> None:
        """Even with everything cached, a device has to run a kernel before it is trusted."""
        if self.download(self.full((3,), 2.0, FLOAT32)).tolist() != [2.0] * 3:
            raise DeviceError("a test kernel ran, but its result was wrong.")

    def checked_bytes(self, size: int, dtype: DType) -> int:
        """The size of an allocation, unless the device or the kernels' indices cannot hold it."""
        size_bytes = max(1, size) * dtype.itemsize
        if size > MAX_ELEMENTS or size_bytes > self.limits.allocation_bytes:
            raise DeviceError(
                f"An array on {self} may have at most {MAX_ELEMENTS:,} elements and "
                f"{self.limits.allocation_bytes:,} bytes, but this one has {size:,} elements ({size_bytes:,} bytes). "
                "Use a smaller batch or shorter sequences."
            )
        return size_bytes

    def map(self, program: Program, inputs: Sequence[Operand], outputs: Sequence[Array], dtype: DType) -> None:
        self._maps.run(program, inputs, outputs, dtype)

    def map_many(self, program: Program, jobs: Sequence[Job], dtype: DType) -> None:
        self._maps.run_many(program, jobs, dtype)

    def reduce(self, reduction: str, x: Array) -> Array:
        outer, size, inner = x.shape
        if not (outer and size and inner):
            return self.full((outer, inner), 0, x.dtype)
        start = "0" if reduction == "sum" else "first"
        defines = {"COMBINE": f"rx_{reduction}", "START(first)": start, "INDEX": index_type(x.storage.size)}
        kernel = self.file_kernel("ops/reduce", x.dtype, **defines)
        span, vectors = self.schedule.reduce_span(inner), ceil_div(inner, self.schedule.lanes(x.dtype))
        while True:
            parts = ceil_div(size, span)
            y = self.empty((outer * parts, inner), x.dtype)
            arguments = (x.storage.data, x.offset, y.storage.data, size, inner, parts, span)
            self.run_tasks(kernel, outer * parts * vectors, outer * size * inner, *arguments)
            if parts == 1:
                return y
            x, size = y, parts

    def _empty_sums(self, shape: Shape, dtype: DType, bias: Array | None) -> Array:
        return self.full(shape, 0, dtype) if bias is None else self.copy(bias.broadcast(shape))

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        if 0 in a.shape or 0 in b.shape:
            return self._empty_sums((*a.shape[:2], b.shape[2]), a.dtype, bias)
        if a.shape[2] > MAX_ELEMENTS:
            raise beyond_32_bits(f"a matmul with an inner dimension of {a.shape[2]:,}")
        if max(a.storage.size, b.storage.size, bias.storage.size if bias else 0) > MAX_ELEMENTS:
            return oversized.matmul(self, a, b, bias)
        return self.schedule.matmul(a, b, bias)

    def sum_products(self, a: Array, b: Array, summed: int, bias: Array | None = None) -> Array:
        if not a.size:
            return self._empty_sums(a.shape[summed:], a.dtype, bias)
        if (terms := math.prod(a.shape[:summed])) > MAX_ELEMENTS:
            raise beyond_32_bits(f"a sum of {terms:,} products")
        return sum_products.run(self, indexable(a), indexable(b), summed, bias and indexable(bias))

    def contract(self, a: Array, b: Array, summed: int) -> Array:
        if not a.size or math.prod(a.shape[1:summed]) == 1:  # plain matrices
            return super().contract(a, b, summed)
        if (terms := math.prod(a.shape[:summed])) > MAX_ELEMENTS:
            raise beyond_32_bits(f"a sum of {terms:,} products")
        return self.schedule.contract(a, b, summed)

    def locate(self, ids: Array, bounds: Bounds, live: Array | None) -> Array:
        if bounds.size > MAX_ELEMENTS:
            raise beyond_32_bits(f"an index into {bounds.size:,} rows")
        return indices.locate(self, indexable(ids), bounds, live and indexable(live))

    def take(self, x: Array, index: Array | NDArray[np.integer]) -> Array:
        if x.shape[-2] > MAX_ELEMENTS:
            raise beyond_32_bits(f"an index into {x.shape[-2]:,} rows")
        return indices.take(self, x, index if isinstance(index, Array) else self.index(index))

    def group(self, index: Array, count: int) -> Groups:
        return indices.group(self, index, count)

    def sum_groups(self, x: Array, groups: Groups) -> Array:
        return indices.sum_groups(self, indexable(x), groups)

    def top(self, x: Array, k: int, largest: bool = True) -> Array:
        return indices.top(self, x, k, largest)

    def uniform(self, key: Callable[[], int], ids: NDArray[np.integer], width: int, dtype: DType) -> Array:
        kernel, noise = self.file_kernel("ops/uniform_noise", dtype, LANES=1), self.empty((len(ids), width), dtype)
        halves = recording.upload_each_replay(self, lambda: np.array([key()], "<u8").view("<i4"))
        span = self.schedule.span
        tasks = len(ids) * ceil_div(width, span)
        self.run_tasks(kernel, tasks, noise.size, span, width, halves.storage.data, self.ints(ids), noise.storage.data)
        return noise

    def ctc_paths(self, x: Array, transcripts: Transcripts, directions: int) -> tuple[Array, Array]:
        return ctc.paths(self, indexable(x), transcripts, directions)

    def ctc_gradient(self, x: Array, transcripts: Transcripts, lattice: Array, scales: Array) -> Array:
        return ctc.gradient(self, indexable(x), transcripts, lattice, scales)

    def declines(self, loop: Loop, dtype: DType) -> str | None:
        buffers = len(loop.widths) + sum(len(stage.matmuls) + 2 * fills_tiles(stage) for stage in loop.stages)
        max_buffers = self.limits.parameter_bytes // 8 - 16  # the kernels have parameters of their own too
        if buffers > max_buffers:
            return f"the cell needs {buffers} buffers in one kernel, and this device allows {max_buffers}"
        built = self._built(loop, dtype)
        return built if isinstance(built, str) else None

    def _built(self, loop: Loop, dtype: DType, weights: Sequence[Array] = ()) -> RunLoop | str:
        """What runs the loop at the present precision, or why nothing can."""
        level = self.schedule.precision(precision.allowed(dtype, *weights))
        key = (self, dtype, level)
        if key not in loop.built:
            try:
                loop.built[key] = self.schedule.build_loop(loop, dtype, level)
            except DeviceError as error:
                loop.built[key] = str(error)
        built: RunLoop | str = loop.built[key]
        return built

    def run_loop(self, loop: Loop, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        if steps.total:
            built = self._built(loop, slots[0].dtype, weights)
            if isinstance(built, str):  # the precision has changed since `declines`
                raise DeviceError(built)
            for slot in slots:
                if slot.storage.size > MAX_ELEMENTS and slot.size > MAX_ELEMENTS:
                    raise beyond_32_bits(f"a time loop over an array of {slot.size:,} elements")
            built(steps, slots, [indexable(weight) for weight in weights])

"""The operations that are the same under every schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import FLOAT32, Array, DType, Shape, start_of
from rnnx.backends.codegen import oversized
from rnnx.backends.codegen.contraction import fills_tiles
from rnnx.backends.codegen.cpu.loop import CpuLoop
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
from rnnx.backends.runtime.recording import operation
from rnnx.backends.symbolic.scope import Symbolic, depends_on_data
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

    def expect_work(self, multiplications: int) -> None:
        """Tells a device with a queue how much work is coming, so that a long wait can be interrupted."""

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

    @operation()
    def map(self, program: Program, inputs: Sequence[Operand], outputs: Sequence[Array], dtype: DType) -> None:
        self._maps.run(program, inputs, outputs, dtype)

    @operation()
    def map_many(self, program: Program, jobs: Sequence[Job], dtype: DType) -> None:
        self._maps.run_many(program, jobs, dtype)

    @operation(lambda self, reduction, x: [(x.shape[0], x.shape[2])])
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

    @operation(lambda self, a, b, bias=None: [(*a.shape[:2], b.shape[2])])
    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        if 0 in a.shape or 0 in b.shape:
            return self._empty_sums((*a.shape[:2], b.shape[2]), a.dtype, bias)
        if a.shape[2] > MAX_ELEMENTS:
            raise beyond_32_bits(f"a matmul with an inner dimension of {a.shape[2]:,}")
        if max(a.storage.size, b.storage.size, bias.storage.size if bias else 0) > MAX_ELEMENTS:
            return oversized.matmul(self, a, b, bias)
        self.expect_work(a.size * b.shape[2])
        return self.schedule.matmul(a, b, bias)

    @operation(lambda self, a, b, summed, bias=None: [a.shape[summed:]])
    def sum_products(self, a: Array, b: Array, summed: int, bias: Array | None = None) -> Array:
        if not a.size:
            return self._empty_sums(a.shape[summed:], a.dtype, bias)
        if (terms := math.prod(a.shape[:summed])) > MAX_ELEMENTS:
            raise beyond_32_bits(f"a sum of {terms:,} products")
        return sum_products.run(self, indexable(a), indexable(b), summed, bias and indexable(bias))

    def contract(self, a: Array, b: Array, summed: int) -> Array:
        if not a.size or math.prod(a.shape[1:summed]) == 1:  # plain matrices
            return super().contract(a, b, summed)
        return self._contract(a, b, summed)

    @operation(lambda self, a, b, summed: [a.shape[summed:]])
    def _contract(self, a: Array, b: Array, summed: int) -> Array:
        if (terms := math.prod(a.shape[:summed])) > MAX_ELEMENTS:
            raise beyond_32_bits(f"a sum of {terms:,} products")
        return self.schedule.contract(a, b, summed)

    @operation(lambda self, ids, bounds, live: [ids.shape])
    def locate(self, ids: Array, bounds: Bounds, live: Array | None) -> Array:
        if bounds.size > MAX_ELEMENTS:
            raise beyond_32_bits(f"an index into {bounds.size:,} rows")
        return indices.locate(self, indexable(ids), bounds, live and indexable(live))

    def take(self, x: Array, index: Array | NDArray[np.integer]) -> Array:
        x = start_of(x, 1) if len(x.shape) == 2 and x.shape[0] else x
        return self._take(x, index if isinstance(index, Array) else self.index(index))

    @operation(lambda self, x, index: [(index.size, x.shape[-1])])
    def _take(self, x: Array, index: Array) -> Array:
        if x.shape[-2] > MAX_ELEMENTS:
            raise beyond_32_bits(f"an index into {x.shape[-2]:,} rows")
        return indices.take(self, x, index)

    @operation()
    def put(self, x: Array, index: Array, y: Array) -> None:
        if x.size and y.size:
            indices.put(self, x, index, indexable(y))

    def group(self, index: Array, count: int) -> Groups:
        return Groups(index, *self._group(index, count))

    @operation(lambda self, index, count: [(count + 1,), index.shape])
    def _group(self, index: Array, count: int) -> tuple[Array, Array]:
        return indices.group(self, index, count)[1:]

    @operation(lambda self, x, groups: [(groups.starts.size - 1, x.shape[1])])
    def sum_groups(self, x: Array, groups: Groups) -> Array:
        return indices.sum_groups(self, indexable(x), groups)

    @operation(lambda self, x, k, largest=True: [(x.shape[0], k)])
    def top(self, x: Array, k: int, largest: bool = True) -> Array:
        return indices.top(self, x, k, largest)

    @operation(lambda self, key, ids, width, dtype: [(ids.size, width)])
    def uniform(self, key: Array, ids: Array, width: int, dtype: DType) -> Array:
        kernel, noise = self.file_kernel("ops/uniform_noise", dtype, LANES=1), self.empty((ids.size, width), dtype)
        span, buffers = self.schedule.span, (array.storage.data for array in (key, ids, noise))
        self.run_tasks(kernel, ids.size * ceil_div(width, span), noise.size, span, width, *buffers)
        return noise

    @operation(lambda self, *arguments: ctc.shapes(*arguments))
    def ctc_paths(self, x: Array, transcripts: Transcripts, directions: int) -> tuple[Array, Array]:
        return ctc.paths(self, indexable(x), transcripts, directions)

    @operation(lambda self, x, *others: [x.shape])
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
        if isinstance(steps, Symbolic) and depends_on_data(steps) and steps.total:
            with recording.unrecorded():
                built = self._built(loop, slots[0].dtype, weights)
            if isinstance(built, CpuLoop) and built.takes_any_steps:
                built.run(steps, slots, [indexable(weight) for weight in weights])
                return
        self._run_loop(loop, steps, slots, weights)

    @operation()
    def _run_loop(self, loop: Loop, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        if steps.total:
            built = self._built(loop, slots[0].dtype, weights)
            if isinstance(built, str):  # the precision has changed since `declines`
                raise DeviceError(built)
            for slot in slots:
                if slot.storage.size > MAX_ELEMENTS and slot.size > MAX_ELEMENTS:
                    raise beyond_32_bits(f"a time loop over an array of {slot.size:,} elements")
            rows = max(steps.total, thresholds.OPENCL_MIN_ROWS_PER_STEP * len(steps))
            self.expect_work(rows * sum(weight.size for weight in weights))
            built(steps, slots, [indexable(weight) for weight in weights])

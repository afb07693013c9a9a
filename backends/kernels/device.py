"""The operations that are the same under every schedule."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType, Shape, collapse
from rnnx.backends.errors import DeviceError
from rnnx.backends.expr import Program
from rnnx.backends.kernels import source
from rnnx.backends.kernels.pointwise import LEAST_RANK, SETS, many_source, map_source
from rnnx.backends.kernels.source import Defines
from rnnx.backends.loop import Loop, Steps
from rnnx.backends.protocol import Device, Groups, Job, Operand, dropout_scale

MAX_ELEMENTS = 2**31 - 2**25  # kernels index with ints, which may overshoot by a tile or a grid
LOOP_CAP = 65_535
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_LONGEST_GROUP = 256  # rows that one work-item sums


class Limits(NamedTuple):
    cores: int
    vector_bytes: int
    group_size: int
    local_bytes: int
    allocation_bytes: int
    parameter_bytes: int
    loops_are_capped: bool  # a work-item silently leaves its loops after LOOP_CAP iterations in all
    has_grid_barrier: bool = False  # sync_grid(), in a kernel built with WHOLE_GRID
    coherent: bool = False  # groups see each other's writes after an atomic operation, as a CPU's cores do
    cache_bytes: int = 512 << 10  # that a CPU's core has to itself


class Kernel(Protocol):
    def __call__(self, groups: int, *arguments: object) -> None:
        """Queue `groups` work-groups."""


class Schedule(Protocol):
    """How work is cut up for one kind of processor."""

    name: str
    group: int  # work-items to a group
    span: int  # neighbouring elements to a pointwise task
    own_math: tuple[str, ...]  # functions whose version in math.cl is the faster one

    def lanes(self, dtype: DType) -> int: ...

    def reduce_span(self, inner: int) -> int:
        """How many elements a work-item combines in one pass of a reduction."""

    def spread(self, tasks: int, elements: int) -> tuple[int, int]:
        """(work-groups, tasks to a work-item), for tasks that touch `elements` in all."""

    def matmul(self, a: Array, b: Array, bias: Array | None) -> Array: ...

    def build_loop(self, loop: Loop, dtype: DType) -> Callable[[Steps, Sequence[Array], Sequence[Array]], None]:
        """What runs the loop on (steps, slots, weights). Raises DeviceError if the device cannot."""


class Blas(Protocol):
    """A library's product of dense or transposed float32 matrices: `out = a @ b`, or with `add`, `out += a @ b`."""

    name: str
    tuned: bool  # by the device's maker, so that it needs no timing

    def __call__(self, a: Array, b: Array, out: Array, add: bool) -> None: ...


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _sorted_out(operands: Sequence[Any], dtype: DType) -> tuple[list[Array], list[float]]:
    """The arrays, and the numbers as a kernel that computes in `dtype` takes them."""
    arrays, numbers = [], []
    for x in operands:
        if type(x) is Array:
            arrays.append(x)
        elif dtype.kind == "f" and -_LARGEST_FLOAT32 < x < _LARGEST_FLOAT32:
            numbers.append(float(x))
        else:
            with np.errstate(over="ignore"):
                numbers.append(dtype.type(x).item())
    return arrays, numbers


def _flat_stride(x: Operand, dtype: DType) -> int | None:
    """As `many_source` takes it, or -1 for an array that it does not."""
    if not isinstance(x, Array):
        return None
    return -1 if x.dtype != dtype else 1 if x.contiguous else -1 if any(x.strides) else 0


class KernelDevice(Device):
    """A subclass brings memory, `build`, `limits` and `schedule`."""

    limits: Limits
    schedule: Schedule
    identity: str  # the device and its driver's version, as a key for what is cached on disk

    def __init__(self) -> None:
        self._kernels: dict[Hashable, Kernel] = {}
        self._planned_map = functools.lru_cache(maxsize=4096)(self._plan_map)

    @abc.abstractmethod
    def build(self, name: str, text: str, types: Sequence[type[Any] | None], group: int) -> Kernel:
        """Build the kernel `name` of the program `text`. `types` has each scalar's type, and None for a buffer."""

    def blas(self) -> Blas | None:
        """A library for large products."""
        return None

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

    def kernel(self, key: Hashable, make: Callable[[], Kernel]) -> Kernel:
        found = self._kernels.get(key)
        if found is None:
            found = self._kernels[key] = make()
        return found

    def compile(self, name: str, body: str, dtype: DType, **overrides: object) -> Kernel:
        """Build `body` after the prelude, with the schedule's settings unless `overrides` has others."""
        defines: Defines = {
            "LANES": self.schedule.lanes(dtype),
            "GROUP": self.schedule.group,
            **{f"OWN_{function.upper()}": 1 for function in sorted({*self.emulated, *self.schedule.own_math})},
            **overrides,
        }
        text = source.assemble(self.backend, body, dtype, defines)
        group = int(str(defines["GROUP"]))
        return self.kernel(text, lambda: self.build(name, text, source.parameter_types(body, dtype), group))

    def file_kernel(self, name: str, dtype: DType, **defines: object) -> Kernel:
        """The kernel that is the whole of the file `name`."""
        key = (name, dtype, *defines.values())
        return self.kernel(key, lambda: self.compile(name, source.read(name), dtype, **defines))

    def run_tasks(self, kernel: Kernel, tasks: int, elements: int, *arguments: object) -> None:
        if tasks:
            groups, share = self.schedule.spread(tasks, elements)
            kernel(groups, tasks, share, *arguments)

    def ints(self, values: NDArray[np.integer] | Sequence[int]) -> Any:
        """A buffer of 32-bit integers."""
        return self.upload(np.asarray(values, INT32)).storage.data

    def _map_kernel(
        self, program: Program, inputs: tuple[DType | None, ...], outputs: tuple[DType, ...], dtype: DType, rank: int
    ) -> Kernel:
        kinds = {dtype, *outputs, *(kind for kind in inputs if kind is not None)}
        dtype = INT32 if dtype == BOOL else dtype
        defines = {"LANES": 1} if len(kinds) > 1 else {}
        if FLOAT64 in kinds:
            defines["NEEDS_DOUBLE"] = 1
        return self.compile("map", map_source(program, inputs, outputs, dtype, rank), dtype, **defines)

    def _plan_map(
        self, program: Program, dtype: DType, shape: Shape, inputs: int, *arrays: tuple[DType, Shape] | None
    ) -> tuple[Kernel, tuple[int, ...], list[tuple[int, ...]]]:
        """For each input's and output's dtype and strides: the kernel, its first arguments, and each array's last."""
        sizes, strides = collapse(shape, [array[1] for array in arrays if array])
        sizes, strides = (sizes, strides) if sizes else ([1], [[1]] * len(strides))
        padding = max(0, LEAST_RANK - len(sizes))
        kinds = tuple(array and array[0] for array in arrays[:inputs])
        signature = (program, kinds, tuple(array[0] for array in arrays[inputs:] if array), dtype, len(sizes) + padding)
        kernel = self.kernel(signature, lambda: self._map_kernel(*signature))
        total, span = math.prod(shape), self.schedule.span
        tasks = total // sizes[-1] * ceil_div(sizes[-1], span)
        groups, share = self.schedule.spread(tasks, total)
        first = (groups, tasks, share, span, *reversed(sizes), *[1] * padding)
        return kernel, first, [(*reversed(own), *[0] * padding) for own in strides]

    def map(self, program: Program, inputs: Sequence[Operand], outputs: Sequence[Array], dtype: DType) -> None:
        shape = outputs[0].shape
        if 0 in shape:
            return
        arrays, numbers = _sorted_out((*inputs, *outputs), dtype)
        layouts = [(x.dtype, x.strides) if type(x) is Array else None for x in (*inputs, *outputs)]
        kernel, first, strides = self._planned_map(program, dtype, shape, len(inputs), *layouts)
        arguments: list[Any] = [*first, *numbers]
        for array, own in zip(arrays, strides, strict=True):
            arguments += (array.storage.data, array.offset, *own)
        kernel(*arguments)

    def map_many(self, program: Program, jobs: Sequence[Job], dtype: DType) -> None:
        together: dict[tuple[Any, ...], list[list[Array]]] = {}  # by their inputs' strides and their numbers
        for inputs, outputs in jobs:
            strides = [_flat_stride(x, dtype) for x in (*inputs, *outputs)]
            if dtype.kind != "f" or -1 in strides or 0 in strides[len(inputs) :]:
                self.map(program, inputs, outputs, dtype)
            elif 0 not in outputs[0].shape:
                arrays, numbers = _sorted_out((*inputs, *outputs), dtype)
                together.setdefault((tuple(strides[: len(inputs)]), *numbers), []).append(arrays)
        for (kinds, *numbers), sets in together.items():
            kernel = self._many_kernel(program, kinds, dtype)
            for first in range(0, len(sets), SETS):
                self._run_sets(kernel, numbers, sets[first : first + SETS])

    def _many_kernel(self, program: Program, strides: tuple[int | None, ...], dtype: DType) -> Kernel:
        key = (program, strides, dtype)
        return self.kernel(key, lambda: self.compile("map_many", many_source(*key), dtype))

    def _run_sets(self, kernel: Kernel, numbers: list[float], sets: list[list[Array]]) -> None:
        span, tasks, total = self.schedule.span, 0, 0
        arguments: list[object] = [span, *numbers]
        for arrays in sets:
            size = arrays[0].size
            if total + size > MAX_ELEMENTS:  # their tasks could not be numbered together
                for alone in sets:
                    self._run_sets(kernel, numbers, [alone])
                return
            pointers = [part for array in arrays for part in (array.storage.data, array.offset)]
            arguments += (tasks, size, *pointers)
            tasks, total = tasks + ceil_div(size, span), total + size
        self.run_tasks(kernel, tasks, total, *arguments, *(tasks, 0, *pointers) * (SETS - len(sets)))

    def reduce(self, reduction: str, x: Array) -> Array:
        outer, size, inner = x.shape
        if not x.size:
            return self.full((outer, inner), 0, x.dtype)
        start = "0" if reduction == "sum" else "first"
        kernel = self.file_kernel("reduce", x.dtype, **{"COMBINE": f"rx_{reduction}", "START(first)": start})
        span, vectors = self.schedule.reduce_span(inner), ceil_div(inner, self.schedule.lanes(x.dtype))
        while True:
            parts = ceil_div(size, span)
            y = self.empty((outer * parts, inner), x.dtype)
            arguments = (x.storage.data, x.offset, y.storage.data, size, inner, parts, span)
            self.run_tasks(kernel, outer * parts * vectors, x.size, *arguments)
            if parts == 1:
                return y
            x, size = y, parts

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        shape = (*a.shape[:2], b.shape[2])
        if not (a.size and b.size):
            return self.full(shape, 0, a.dtype) if bias is None else self.copy(bias.broadcast(shape))
        return self.schedule.matmul(a, b, bias)

    def _run_rows(self, kernel: Kernel, y: Array, *arguments: object) -> Array:
        """Run a kernel whose tasks are spans of the rows of its last argument, y."""
        (rows, width), span = y.shape, self.schedule.span
        self.run_tasks(kernel, rows * ceil_div(width, span), y.size, span, width, *arguments, y.storage.data)
        return y

    def take(self, x: Array, index: NDArray[np.integer]) -> Array:
        shape = (len(index), x.shape[1])
        if not x.size:
            return self.full(shape, 0, x.dtype)
        kernel, y = self.file_kernel("take", x.dtype), self.empty(shape, x.dtype)
        return self._run_rows(kernel, y, x.storage.data, x.offset, *x.strides, self.ints(index))

    def sum_groups(self, x: Array, groups: Groups) -> Array:
        starts, members = groups
        if np.diff(starts).max(initial=0) > _LONGEST_GROUP:
            cuts = np.union1d(starts, np.arange(0, len(members), _LONGEST_GROUP))
            partial = self.sum_groups(x, Groups(cuts, members))
            return self.sum_groups(partial, Groups(np.searchsorted(cuts, starts), np.arange(len(cuts) - 1)))
        rows, width = len(starts) - 1, x.shape[1]
        y = self.empty((rows, width), x.dtype)
        tasks = rows * ceil_div(width, self.schedule.lanes(x.dtype))
        arguments = (width, x.storage.data, x.offset, self.ints(starts), self.ints(members), y.storage.data)
        self.run_tasks(self.file_kernel("sum_groups", x.dtype), tasks, x.size + y.size, *arguments)
        return y

    def top(self, x: Array, k: int) -> Array:
        rows, size = x.shape
        kernel = self.file_kernel("top", x.dtype, LANES=1)
        run, halves = 256 if k <= 8 else 16, None
        while True:
            runs = ceil_div(size, run)
            merged = self.empty((rows, runs * min(k, run)), INT64)
            tasks, before = (rows * runs, merged) if halves is None else (halves.size, halves)
            arguments = (size, k, run, int(halves is not None), before.storage.data, merged.storage.data)
            self.run_tasks(kernel, tasks, x.size, x.storage.data, x.offset, *arguments)
            if runs == 1:
                return merged
            run, halves = 2 * run, merged

    def dropout_mask(self, key: int, ids: NDArray[np.integer], width: int, p: float, dtype: DType) -> Array:
        kernel, mask = self.file_kernel("dropout", dtype, LANES=1), self.empty((len(ids), width), dtype)
        generator = (key & 0xFFFFFFFF, key >> 32, round(p * 2**24))
        return self._run_rows(kernel, mask, *generator, dropout_scale(p), self.ints(ids))

    def declines(self, loop: Loop, dtype: DType) -> str | None:
        buffers = len(loop.widths) + 3 * sum(len(stage.products) for stage in loop.stages)  # a weight has strides
        most = self.limits.parameter_bytes // 8 - 16  # the kernels have parameters of their own too
        if buffers > most:
            return f"the cell needs {buffers} buffers in one kernel, and this device allows {most}"
        if (self, dtype) not in loop.built:
            try:
                loop.built[self, dtype] = self.schedule.build_loop(loop, dtype)
            except DeviceError as error:
                loop.built[self, dtype] = str(error)
        built = loop.built[self, dtype]
        return built if isinstance(built, str) else None

    def run_loop(self, loop: Loop, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        if steps.total:
            loop.built[self, slots[0].dtype](steps, slots, weights)

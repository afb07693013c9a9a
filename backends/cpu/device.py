"""The processor itself: kernels are C functions, and a launch has finished when it returns."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import FLOAT32, Array, DType, dense_strides
from rnnx.backends.codegen import source
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.launch import Kernel, Limits
from rnnx.backends.cpu import launches
from rnnx.backends.cpu.compiler import Compiler, Library
from rnnx.backends.cpu.memory import Buffer, Pool, borrow, lend
from rnnx.backends.cpu.replay import encoded
from rnnx.backends.cpu.schedule import NativeSchedule
from rnnx.backends.cpu.team import on_team_of
from rnnx.backends.errors import DeviceError, OutOfMemoryError
from rnnx.backends.runtime import openmp, placement
from rnnx.backends.runtime.foreign import HOST_MEMORY, ForeignContext
from rnnx.backends.runtime.launches import Launch, RunLaunches
from rnnx.backends.thresholds import cpu as thresholds


def _thread_pool_source(cores: int) -> str:
    defines = {
        "CORES": cores,
        "SPIN_NANOSECONDS": thresholds.WORKER_SPIN_NANOSECONDS,
        "LATE_NANOSECONDS": thresholds.OPENMP_LATE_NANOSECONDS,
        "BACKOFF": thresholds.OPENMP_BACKOFF,
    }
    return source.header(defines) + resources.files("rnnx.backends.cpu").joinpath("pool.c").read_text("utf-8")


class CpuDevice(KernelDevice):
    backend = "cpu"
    _spec = "cpu"
    _dlpack_device = (HOST_MEMORY, 0)

    def __init__(self, compiler: Compiler) -> None:
        """Raises DeviceError unless the compiler builds a kernel that runs."""
        super().__init__()
        self.compiler = compiler
        self.name = placement.processor_name()
        self.identity = compiler.identity
        self.limits = Limits(
            cores=placement.core_count(),
            vector_bytes=compiler.vector_bytes,
            group_size=1,
            local_bytes=0,
            allocation_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            parameter_bytes=1 << 16,
            loops_are_capped=False,
            coherent=True,
            cache_bytes=placement.core_cache_bytes(),
            vector_registers=compiler.vector_registers,
            bfloat16_pairs=compiler.bfloat16_pairs,
            wake_macs=thresholds.WAKE_MACS,
            wake_elements=thresholds.WAKE_ELEMENTS,
            wakes_serially=True,
        )
        self.schedule = NativeSchedule(self)
        self._pool = Pool()
        runtime = compiler.load("thread pool", _thread_pool_source(self.limits.cores))
        self.run: launches.Run = runtime.procedure("run")
        self._use_team = runtime.procedure("use_team")
        if openmp.binds_threads():
            cores = placement.usable_cores()
            runtime.procedure("set_worker_cores")((ctypes.c_int * len(cores))(*cores), len(cores))
        self._run_relocated = runtime.procedure("run_relocated")
        self.prove()

    def describe(self) -> list[str]:
        limits = self.limits
        return [
            f"compiler: {self.compiler}, {self.compiler.version}",
            f"libraries: {self.compiler.where_kept()}",
            f"cores: {limits.cores}, vectors of {self.schedule.lanes(FLOAT32)}, "
            f"cache of a core: {limits.cache_bytes >> 10} KiB, memory: {limits.allocation_bytes >> 20} MiB",
            f"instructions for bfloat16: {'yes' if limits.bfloat16_pairs else 'no'}",
        ]

    def allocate(self, size: int, dtype: DType) -> Buffer:
        size_bytes = size * dtype.itemsize
        if not 0 < size_bytes <= mmap.PAGESIZE:  # which is within every limit
            size_bytes = self.checked_bytes(size, dtype)
        try:
            return self._pool.allocate(size_bytes)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"{self} could not allocate {size_bytes:,} bytes with {self._pool.held_bytes:,} in use. "
                "Use a smaller batch or shorter sequences."
            ) from error

    def allocator(self, size: int, dtype: DType) -> Callable[[], Any]:
        if 0 < (size_bytes := size * dtype.itemsize) <= thresholds.MAX_BYTES_COPIED_DIRECTLY:
            return functools.partial(self._pool.take, self._pool.rounded(size_bytes))
        return super().allocator(size, dtype)

    def write(self, target: Array, data: NDArray[Any]) -> None:
        self.write_buffers([(target.storage.data, data)])

    def write_buffers(self, writes: Sequence[tuple[Any, NDArray[Any]]]) -> None:
        for buffer, data in writes:
            if (size := data.nbytes) <= thresholds.MAX_BYTES_COPIED_DIRECTLY:
                buffer.memory[:size] = data.tobytes()
            else:
                np.ndarray(data.shape, data.dtype, buffer.memory)[...] = data

    def download(self, array: Array) -> NDArray[Any]:
        shape, dtype = array.shape, array.dtype
        if 0 in shape:
            return np.empty(shape, dtype)
        strides = None
        if array.strides is not dense_strides(shape):
            strides = [stride * dtype.itemsize for stride in array.strides]
        return np.ndarray(shape, dtype, array.storage.data.memory, array.offset * dtype.itemsize, strides).copy()

    def borrow(self, foreign: Any) -> Array:
        return borrow(self, foreign)

    def lend(self, array: Array) -> NDArray[Any]:
        return lend(array)

    def beside(self, other: ForeignContext) -> contextlib.AbstractContextManager[None]:
        return on_team_of(other, self._use_team)

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def build(self, name: str, text: str, types: launches.Types, group: int) -> Kernel:
        return launches.NativeKernel(self.load(name, launches.with_entry(name, text, types)), types, self.run)

    def prepare(self, launches: Sequence[Launch], kept: dict[Any, Any]) -> RunLaunches:
        return encoded(self._run_relocated, launches)

    def load(self, name: str, text: str) -> Library:
        try:
            return self.compiler.load(name, text)
        except DeviceError as error:
            raise DeviceError(
                f"{self} could not build the kernel '{name}'. Choose another compiler with CC, or another device "
                f"with RNNX_BACKEND. {error}"
            ) from error

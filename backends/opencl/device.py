"""One OpenCL device: its memory, its queue and its compiler. Only OpenCL 1.1 calls are made."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends import debug
from rnnx.backends.array import FLOAT32, Array, DType
from rnnx.backends.codegen.cpu.schedule import CpuSchedule
from rnnx.backends.codegen.device import Blas, KernelDevice
from rnnx.backends.codegen.gpu.schedule import GpuSchedule
from rnnx.backends.codegen.launch import Kernel, Limits
from rnnx.backends.codegen.schedule import Schedule
from rnnx.backends.errors import DeviceError, OutOfMemoryError
from rnnx.backends.opencl import clblast, drivers, probe, shuffles
from rnnx.backends.opencl.command_queue import CommandQueue
from rnnx.backends.opencl.kernels import OpenCLKernel, prepared
from rnnx.backends.runtime import cache, placement, recording
from rnnx.backends.runtime.launches import Launch, RunLaunches
from rnnx.backends.runtime.waiting import building
from rnnx.backends.thresholds import gpu as thresholds

# Vanishing gradients are full of subnormal numbers, on which many CPUs are a hundred times slower.
_BUILD_OPTIONS = "-w -cl-denorms-are-zero"


@functools.cache
def _buffer_type() -> Any:
    """A subclass of PyOpenCL's Buffer, which itself cannot be weakly referenced."""
    return type("Buffer", (drivers.pyopencl().Buffer,), {})


class OpenCLDevice(KernelDevice):
    backend = "opencl"

    def __init__(self, handle: Any, spec: str, schedule: str | None = None, emulate: Sequence[str] = ()) -> None:
        """Raises DeviceError, or PyOpenCL's errors, unless the device builds and runs a kernel."""
        super().__init__()
        drivers.fork_guard.check()
        drivers.fork_guard.keep(self)
        self._cl = cl = drivers.pyopencl()
        self._handle = handle
        self._spec = spec
        self.name = handle.name.strip()
        versions = [handle.platform.version, handle.name, handle.version, handle.driver_version]
        self.identity = "|".join([*versions, os.environ.get("PYOPENCL_BUILD_OPTIONS", "")])
        is_cpu = handle.type == cl.device_type.CPU
        self._torch_name = "cpu" if is_cpu else None
        self.limits = Limits(
            cores=min(handle.max_compute_units, placement.core_count()) if is_cpu else handle.max_compute_units,
            vector_bytes=4 * min(16, max(4, handle.native_vector_width_float)),
            group_size=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
            local_bytes=handle.local_mem_size,
            allocation_bytes=handle.max_mem_alloc_size,
            parameter_bytes=handle.max_parameter_size,
            loops_are_capped=False,
            coherent=is_cpu,
            cache_bytes=placement.core_cache_bytes(),
        )
        if is_cpu and self.limits.vector_bytes == 64 and "avx512_bf16" in placement.processor_flags():
            self.limits = self.limits._replace(bfloat16_pairs="X86")
        self._context = cl.Context([handle])
        self._queue = cl.CommandQueue(self._context)
        # Mesa starts nothing until a flush, and a GPU's watchdog times all that one flush hands over.
        self._commands = CommandQueue(self._queue, flushes=not is_cpu or "llvmpipe" in self.name)

        # PoCL would otherwise allocate at a buffer's first use, and abort the process if it could not.
        self._memory_flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if is_cpu else 0)
        # Before OpenCL 1.2, PyOpenCL's ImmediateAllocator waits for the whole queue, and does not report a failure.
        self._allocates_late = handle.platform.version.startswith("OpenCL 1.1")
        self._pool = self._make_pool()
        self._peak_bytes = 0

        found = probe.findings(self, claims_float64="cl_khr_fp64" in handle.extensions)
        self.limits = self.limits._replace(loops_are_capped=found.loops_are_capped)
        self._has_float64 = found.float64
        self.emulated = tuple(name for name in probe.FUNCTIONS if name in (*found.lacking, *emulate))
        self.schedule = self._choose_schedule(schedule)
        if self.schedule.name == "gpu":
            self.limits = self.limits._replace(**shuffles.proven(self)._asdict())
        self.prove()

    def _make_pool(self) -> Any:
        from pyopencl.tools import DeferredAllocator, ImmediateAllocator, MemoryPool

        if not self._allocates_late:
            return MemoryPool(ImmediateAllocator(self._queue, self._memory_flags))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Memory pools expect non-deferred")  # `_buffer` commits each new one
            return MemoryPool(DeferredAllocator(self._context, self._memory_flags))

    def _choose_schedule(self, forced: str | None) -> Schedule:
        # The CPU schedule runs long loops, and relies on the driver to keep vectors in registers.
        capped = self.limits.loops_are_capped
        name = forced or ("cpu" if self.limits.coherent and not capped else "gpu")
        if name == "cpu" and capped:
            raise DeviceError("it cuts long loops short, so it cannot run RNNX_CL_SCHEDULE=cpu. Unset that variable.")
        return CpuSchedule(self) if name == "cpu" else GpuSchedule(self)

    def blas(self) -> Blas | None:
        # CLBlast does not know of a cap on loop iterations, and would give wrong results without an error.
        return None if self.limits.loops_are_capped else clblast.load(self, self._commands)

    def describe(self) -> list[str]:
        handle, limits = self._handle, self.limits
        return [
            f"platform: {handle.platform.name}, {' '.join(handle.platform.version.split())}",
            f"driver: {handle.driver_version}, {handle.opencl_c_version.strip()}, PyOpenCL {self._cl.VERSION_TEXT}",
            f"compute units: {limits.cores}, float64: {'yes' if self._has_float64 else 'no'}, "
            f"schedule: {self.schedule.name}, vectors of {self.schedule.lanes(FLOAT32)}",
            f"memory: {handle.global_mem_size >> 20} MiB, largest array: {limits.allocation_bytes >> 20} MiB, "
            f"local memory: {limits.local_bytes >> 10} KiB, largest work-group: {limits.group_size}",
            *(["loops: cut short after 65,535 iterations, so work is split up"] if limits.loops_are_capped else []),
            *(["reductions: by sub-groups"] if limits.has_shuffles else []),
            f"emulated functions: {', '.join(self.emulated) or 'none'}",
        ]

    def allocate(self, size: int, dtype: DType) -> Any:
        drivers.fork_guard.check()
        size_bytes, pool = self.checked_bytes(size, dtype), self._pool
        try:
            buffer = self._buffer(size_bytes)
        except self._cl.Error as error:
            raise OutOfMemoryError(
                f"{self} could not allocate {size_bytes:,} bytes with {pool.active_bytes:,} in use ({error}). "
                "Use a smaller batch or shorter sequences."
            ) from error
        # Shapes that keep changing would leave a spare buffer of every size.
        self._peak_bytes = max(self._peak_bytes, pool.active_bytes)
        if pool.managed_bytes > 2 * self._peak_bytes + thresholds.OPENCL_POOL_SLACK_BYTES:
            pool.free_held()
        return buffer

    def _buffer(self, size_bytes: int) -> Any:
        pool = self._pool
        if size_bytes > self.limits.allocation_bytes * 0.9:  # the pool would round it up past the limit
            return self._unpooled(size_bytes)
        if not self._allocates_late:
            return pool.allocate(size_bytes)
        before = pool.managed_bytes
        buffer = pool.allocate(size_bytes)
        if pool.managed_bytes == before:
            return buffer
        try:
            return self._committed(buffer)
        except self._cl.Error:
            buffer.release()
            pool.free_held()
            return self._unpooled(size_bytes)

    def _unpooled(self, size_bytes: int) -> Any:
        buffer = _buffer_type()(self._context, self._memory_flags, size_bytes)
        drivers.fork_guard.keep(buffer)
        return self._committed(buffer)

    def _committed(self, buffer: Any) -> Any:
        """Writes a byte, so that a driver that allocates at first use does so now, and reports a failure.

        Had a kernel been the first use, Clover would have skipped it without an error.
        """
        byte = np.zeros(1, np.uint8)
        self._commands.complete(lambda queue: self._cl.enqueue_copy(queue, buffer, byte, is_blocking=False).wait())
        return buffer

    def held_bytes(self) -> int | None:
        return None if self.limits.coherent else max(self._peak_bytes, int(self._pool.managed_bytes))

    def expect_work(self, multiplications: int) -> None:
        def count() -> None:
            self._commands.multiplications += multiplications

        recording.run_library(count)

    def _complete(self, call: Callable[[Any], object]) -> None:
        try:
            self._commands.complete(call)
        except self._cl.Error as error:
            raise DeviceError(
                f"{self} could not finish its work ({error}). If it ran out of memory, use a smaller batch or shorter "
                "sequences."
            ) from error

    def write(self, target: Array, data: NDArray[Any]) -> None:
        copy, buffer = self._cl.enqueue_copy, target.storage.data
        if data.nbytes > thresholds.OPENCL_MAX_STAGED_BYTES:
            self._complete(lambda queue: copy(queue, buffer, np.ascontiguousarray(data)))
        elif data.size:
            staged = np.array(data, order="C", ndmin=1)
            try:
                self._commands.submit(lambda queue: copy(queue, buffer, staged, is_blocking=False))
            except self._cl.Error as error:
                raise DeviceError(f"{self} could not copy from the host: {error}") from error

    def download(self, array: Array) -> NDArray[Any]:
        result = np.empty(array.shape, array.dtype)
        if result.size:
            array = self.dense(array)
            buffer, offset = array.storage.data, array.offset * array.dtype.itemsize
            self._complete(lambda queue: self._cl.enqueue_copy(queue, result.reshape(-1), buffer, src_offset=offset))
        return result

    def synchronize(self) -> None:
        self._complete(self._cl.CommandQueue.finish)

    def _program(self, name: str, text: str) -> Any:
        options = _BUILD_OPTIONS + (" -DOCLGRIND" if self.name.startswith("Oclgrind") else "")
        cl, key = self._cl, "\n".join([self.identity, options, text])
        binary = cache.read("programs", key)
        if binary:
            with contextlib.suppress(cl.Error):  # a driver that refuses its own binary still takes the source
                program = cl.Program(self._context, [self._handle], [binary]).build(options)
                if "cache" in debug.topics:
                    debug.report("cache", f"loaded {name} for {self._spec} from {cache.folder()}")
                return program
        with building(self, name, cache.why_missed("programs", key)):
            program = cl.Program(self._context, text).build(options)
            cache.write("programs", key, program.binaries[0])
        return program

    def build(self, name: str, text: str, types: Sequence[type[Any] | None], group: int) -> Kernel:
        drivers.fork_guard.check()
        try:
            with drivers.process_state_kept(), warnings.catch_warnings():
                warnings.simplefilter("ignore", self._cl.CompilerWarning)
                program = self._program(name, text)
                kernel = self._cl.Kernel(program, name)
        except self._cl.Error as error:
            raise DeviceError(
                f"{self} could not build the kernel '{name}'. Update its driver, or choose another device with "
                f"RNNX_BACKEND. The driver's log:\n{error}"
            ) from error
        launch = OpenCLKernel(self, self._commands, program, kernel, types, group)
        drivers.fork_guard.keep(launch)
        return launch

    def prepare(self, launches: Sequence[Launch], kept: dict[Any, Any]) -> RunLaunches:
        return prepared(launches, kept)

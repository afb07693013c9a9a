"""One OpenCL device: its memory, its queue and its compiler. Only OpenCL 1.1 calls are made."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends import cache, placement
from rnnx.backends.array import FLOAT32, Array, DType
from rnnx.backends.errors import DeviceError
from rnnx.backends.kernels.cpu import CpuSchedule
from rnnx.backends.kernels.device import Blas, KernelDevice, Schedule
from rnnx.backends.kernels.gpu import GpuSchedule
from rnnx.backends.kernels.launch import Kernel, Limits
from rnnx.backends.opencl import clblast, drivers, probe

_QUEUE_DEPTH = 256  # commands in flight, past which the host waits for the older half
_STAGED_BYTES = 1 << 20  # an upload up to this size is copied aside, so that it need not wait for the queue
_SPARE_BYTES = 32 << 20
# Vanishing gradients are full of subnormal numbers, on which many CPUs are a hundred times slower.
_BUILD_OPTIONS = "-w -cl-denorms-are-zero"


class OpenCLDevice(KernelDevice):
    backend = "opencl"

    def __init__(self, handle: Any, spec: str, schedule: str | None = None, emulate: Sequence[str] = ()) -> None:
        """Raises DeviceError, or PyOpenCL's errors, unless the device builds and runs a kernel."""
        super().__init__()
        self._cl = cl = drivers.pyopencl()
        self._handle = handle
        self._spec = spec
        self.name = handle.name.strip()
        versions = [handle.platform.version, handle.name, handle.version, handle.driver_version]
        self.identity = "|".join([*versions, os.environ.get("PYOPENCL_BUILD_OPTIONS", "")])
        is_cpu = handle.type == cl.device_type.CPU
        self._torch_name = "cpu" if is_cpu else None
        self.limits = Limits(
            cores=min(handle.max_compute_units, len(placement.usable_cores())) if is_cpu else handle.max_compute_units,
            vector_bytes=4 * min(16, max(4, handle.native_vector_width_float)),
            group_size=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
            local_bytes=handle.local_mem_size,
            allocation_bytes=handle.max_mem_alloc_size,
            parameter_bytes=handle.max_parameter_size,
            loops_are_capped=False,
            coherent=is_cpu,
            cache_bytes=drivers.core_cache_bytes(),
        )
        self._context = cl.Context([handle])
        self._queue = cl.CommandQueue(self._context)
        self._in_flight: collections.deque[Any] = collections.deque()
        self._lock = threading.Lock()  # a kernel's arguments are shared by all threads

        from pyopencl.tools import ImmediateAllocator, MemoryPool

        self._pool = MemoryPool(ImmediateAllocator(self._queue))
        self._peak_bytes = 0
        atexit.register(self._queue.finish)  # drivers crash when they are unloaded with work in flight

        found = probe.findings(self, claims_float64="cl_khr_fp64" in handle.extensions)
        self.limits = self.limits._replace(loops_are_capped=found.loops_are_capped)
        self._has_float64 = found.float64
        self.emulated = tuple(name for name in probe.FUNCTIONS if name in (*found.lacking, *emulate))
        self.schedule = self._choose_schedule(schedule)
        self.prove()

    def _choose_schedule(self, forced: str | None) -> Schedule:
        # The CPU schedule runs long loops, and relies on the driver to keep vectors in registers.
        capped = self.limits.loops_are_capped
        name = forced or ("cpu" if self.limits.coherent and not capped else "gpu")
        if name == "cpu" and capped:
            raise DeviceError("it cuts long loops short, so it cannot run RNNX_CL_SCHEDULE=cpu. Unset that variable.")
        return CpuSchedule(self) if name == "cpu" else GpuSchedule(self)

    def blas(self) -> Blas | None:
        # A library does not know of a cap on loops, and would be wrong in silence.
        return None if self.limits.loops_are_capped else clblast.load(self._queue)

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
            f"emulated functions: {', '.join(self.emulated) or 'none'}",
        ]

    def allocate(self, size: int, dtype: DType) -> Any:
        size_bytes, pool = self.checked_bytes(size, dtype), self._pool
        try:
            if size_bytes > self.limits.allocation_bytes * 0.9:  # the pool would round it up past the limit
                return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, size_bytes)
            buffer = pool.allocate(size_bytes)
        except self._cl.Error as error:
            raise DeviceError(
                f"{self} could not allocate {size_bytes:,} bytes with {pool.active_bytes:,} in use ({error}). "
                "Use a smaller batch or shorter sequences."
            ) from error
        # Shapes that keep changing would leave a spare block of every size.
        self._peak_bytes = max(self._peak_bytes, pool.active_bytes)
        if pool.managed_bytes > 2 * self._peak_bytes + _SPARE_BYTES:
            pool.free_held()
        return buffer

    def held_bytes(self) -> int | None:
        return None if self.limits.coherent else max(self._peak_bytes, int(self._pool.managed_bytes))

    def _queued(self, event: Any) -> None:
        in_flight = self._in_flight
        in_flight.append(event)
        if len(in_flight) >= _QUEUE_DEPTH:
            in_flight[_QUEUE_DEPTH // 2].wait()
            for _ in range(_QUEUE_DEPTH // 2):
                in_flight.popleft()

    def write(self, target: Array, data: NDArray[Any]) -> None:
        if data.nbytes > _STAGED_BYTES:
            self._cl.enqueue_copy(self._queue, target.storage.data, np.ascontiguousarray(data))
        elif data.size:
            staged = np.array(data, order="C", ndmin=1)
            with self._lock:
                self._queued(self._cl.enqueue_copy(self._queue, target.storage.data, staged, is_blocking=False))

    def download(self, array: Array) -> NDArray[Any]:
        result = np.empty(array.shape, array.dtype)
        if result.size:
            array = self.dense(array)
            offset = array.offset * array.dtype.itemsize
            self._cl.enqueue_copy(self._queue, result.reshape(-1), array.storage.data, src_offset=offset)
        return result

    def synchronize(self) -> None:
        self._queue.finish()

    def _program(self, text: str) -> Any:
        cl, key = self._cl, "\n".join([self.identity, _BUILD_OPTIONS, text])
        binary = cache.read("programs", key)
        if binary:
            with contextlib.suppress(cl.Error):  # a driver that refuses its own binary still takes the source
                return cl.Program(self._context, [self._handle], [binary]).build(_BUILD_OPTIONS)
        program = cl.Program(self._context, text).build(_BUILD_OPTIONS)
        cache.write("programs", key, program.binaries[0])
        return program

    def build(self, name: str, text: str, types: Sequence[type[Any] | None], group: int) -> Kernel:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", self._cl.CompilerWarning)
                kernel = self._cl.Kernel(self._program(text), name)
        except self._cl.Error as error:
            raise DeviceError(
                f"{self} could not build the kernel '{name}'. Update its driver, or choose another device with "
                f"RNNX_BACKEND. The driver's log:\n{error}"
            ) from error
        kernel.set_scalar_arg_dtypes(types)

        def launch(groups: int, *arguments: object) -> None:
            try:
                with self._lock:
                    self._queued(kernel(self._queue, (groups * group,), (group,), *arguments))
            except self._cl.Error as error:
                raise DeviceError(f"{self} could not run the kernel '{name}': {error}") from error

        return launch

"""The schedule for GPUs: one element to a work-item, tiles in local memory, and bounded work in each launch."""

from __future__ import annotations

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu.launch import MOST_GROUPS
from rnnx.backends.codegen.gpu.loop import GpuLoop
from rnnx.backends.codegen.gpu.matmul import GpuMatmul
from rnnx.backends.codegen.gpu.nests import GpuNests
from rnnx.backends.codegen.gpu.strategies.strategy import Job
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.schedule import RunLoop
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.loop import Loop
from rnnx.backends.runtime import precision

_LEAST_GROUP = 16


class GpuSchedule:
    name = "gpu"
    span = 1
    own_math: tuple[str, ...] = ()
    preferred = ""  # a strategy for every loop that it can run, which tests set

    def __init__(self, device: KernelDevice) -> None:
        if device.limits.group_size < _LEAST_GROUP:
            raise DeviceError(f"its work-groups hold {device.limits.group_size} items; {_LEAST_GROUP} are needed.")
        self.device = device
        self.group = min(256, 1 << device.limits.group_size.bit_length() - 1)
        self._matmul = GpuMatmul(device, self.group)

    def lanes(self, dtype: DType) -> int:
        return 1

    def reduce_span(self, inner: int) -> int:
        return 32

    def spread(self, tasks: int, elements: int) -> tuple[int, int]:
        groups = min(ceil_div(tasks, self.group), MOST_GROUPS)
        return groups, ceil_div(tasks, groups * self.group)

    def precision(self, allowed: str) -> str:
        return allowed if self.device.limits.has_tensor_cores else precision.HIGHEST

    def matmul(self, a: Array, b: Array, bias: Array | None) -> Array:
        return self._matmul(a, b, bias)

    def build_loop(self, loop: Loop, dtype: DType, level: str) -> RunLoop:
        if not loop.is_flat:
            return GpuNests(self.device, loop, dtype).built()
        return GpuLoop(Job(self.device, loop, dtype, level), self.preferred)

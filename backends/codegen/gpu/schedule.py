"""The schedule for GPUs: one element for each thread, tiles in shared memory, and bounded work in each launch."""

from __future__ import annotations

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu.contraction import GpuContractions
from rnnx.backends.codegen.gpu.loop import GpuLoop
from rnnx.backends.codegen.gpu.matmul import GpuMatmul
from rnnx.backends.codegen.gpu.specialisation import Specialisations
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec
from rnnx.backends.codegen.launch import MAX_BLOCKS, ceil_div
from rnnx.backends.codegen.schedule import RunLoop
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.loop import Loop
from rnnx.backends.runtime import precision
from rnnx.backends.thresholds import gpu as thresholds

_MIN_BLOCK_SIZE = 16  # the smallest that the kernels are written for


class GpuSchedule:
    name = "gpu"
    span = 1
    own_math: tuple[str, ...] = ()
    preferred = ""  # tests set this to the start of a candidate's name, to force it on every loop that it fits

    def __init__(self, device: KernelDevice) -> None:
        if device.limits.group_size < _MIN_BLOCK_SIZE:
            raise DeviceError(f"its work-groups hold {device.limits.group_size} items; {_MIN_BLOCK_SIZE} are needed.")
        self.device = device
        self.group = min(thresholds.MAX_BLOCK_SIZE, 1 << (device.limits.group_size.bit_length() - 1))
        self._matmul = GpuMatmul(device, self.group)
        self._contract = GpuContractions(device)
        self._specialisations = Specialisations()

    def lanes(self, dtype: DType) -> int:
        return 1

    def reduce_span(self, inner: int) -> int:
        return thresholds.REDUCE_ELEMENTS_PER_THREAD

    def spread(self, tasks: int, elements: int) -> tuple[int, int]:
        blocks = min(ceil_div(tasks, self.group), MAX_BLOCKS)
        return blocks, ceil_div(tasks, blocks * self.group)

    def precision(self, allowed: str) -> str:
        return allowed if self.device.limits.has_tensor_cores else precision.HIGHEST

    def matmul(self, a: Array, b: Array, bias: Array | None) -> Array:
        return self._matmul(a, b, bias)

    def contract(self, a: Array, b: Array, summed: int) -> Array:
        return self._contract(a, b, summed)

    def build_loop(self, loop: Loop, dtype: DType, level: str) -> RunLoop:
        spec = LoopSpec(self.device, loop, dtype, level, self._specialisations.sizes_vary(loop))
        return GpuLoop(spec, self.preferred)

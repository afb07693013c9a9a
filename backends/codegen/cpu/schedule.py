"""The schedule for CPUs: work-groups of one, explicit vectors, packed weights, and many steps in a launch."""

from __future__ import annotations

import functools

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen.cpu import bfloat16
from rnnx.backends.codegen.cpu.contraction import CpuContractions
from rnnx.backends.codegen.cpu.cores import cores_for
from rnnx.backends.codegen.cpu.loop import CpuLoop
from rnnx.backends.codegen.cpu.matmul import CpuMatmul
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.ir.loop import Loop
from rnnx.backends.runtime import precision
from rnnx.backends.thresholds import cpu as thresholds

_PACKING = {precision.HIGHEST: 1, precision.MEDIUM: 2}


class CpuSchedule:
    name = "cpu"
    group = 1
    own_math: tuple[str, ...] = ("exp", "expm1", "log", "log1p", "tanh")
    matmul_type = CpuMatmul
    contractions_type = CpuContractions

    def __init__(self, device: Launcher) -> None:
        self.device = device
        self.span = thresholds.POINTWISE_SPAN
        self.matmuls = self.matmul_type(device)
        self.contractions = self.contractions_type(self.matmuls)

    def lanes(self, dtype: DType) -> int:
        return self.matmuls.lanes(dtype)

    def reduce_span(self, inner: int) -> int:
        return thresholds.REDUCE_SPAN_DENSE if inner == 1 else thresholds.REDUCE_SPAN_STRIDED

    def spread(self, tasks: int, elements: int) -> tuple[int, int]:
        limits = self.device.limits
        share = ceil_div(tasks, cores_for(limits, elements, limits.wake_elements))
        return ceil_div(tasks, share), share

    @functools.cached_property
    def _bfloat16_is_faster(self) -> bool:
        return bfloat16.is_faster(self.matmuls)

    def precision(self, allowed: str) -> str:
        return allowed if allowed == precision.MEDIUM and self._bfloat16_is_faster else precision.HIGHEST

    def matmul(self, a: Array, b: Array, bias: Array | None) -> Array:
        packing = _PACKING[self.precision(precision.allowed(a.dtype, b))]
        return self.matmuls.run(a, b, bias, packing, self.device.limits.cores)

    def contract(self, a: Array, b: Array, summed: int) -> Array:
        return self.contractions.run(a, b, summed)

    def build_loop(self, loop: Loop, dtype: DType, level: str) -> CpuLoop:
        return CpuLoop(self.contractions, loop, dtype, _PACKING[level])

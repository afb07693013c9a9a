"""Time loops with axes under the GPU schedule. See kernels_cl/gpu_nests.cl."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rnnx.backends.array import Array, DType
from rnnx.backends.derived import derived
from rnnx.backends.errors import DeviceError
from rnnx.backends.kernels import source
from rnnx.backends.kernels.device import KernelDevice
from rnnx.backends.kernels.gpu_launch import LAUNCH_CYCLES, launches, steps_to_a_launch
from rnnx.backends.kernels.launch import ceil_div
from rnnx.backends.kernels.loop_source import STEP_DEFINES, LoopSource, step_table
from rnnx.backends.kernels.passes import as_nests, independent_parts, passes_of
from rnnx.backends.loop import Loop, Steps

_MEMBERS = [1 << power for power in range(13)]
_GROUPS_TO_A_CORE = 2  # that run side by side at no loss


class Sharing(NamedTuple):
    members: int  # groups to a row
    steps: int  # to a launch; or 0, where each stage is a launch, since the members need each other's work


class GpuNests:
    def __init__(self, device: KernelDevice, loop: Loop, dtype: DType) -> None:
        self.device, self.loop, self.dtype, self.nests = device, loop, dtype, as_nests(loop)
        self.passes = [list(passes_of(stage, device.schedule.group)) for stage in self.nests.stages]
        self.sharings = self._sharings()
        if not self.sharings:
            raise DeviceError("one step of the cell needs longer loops than this device has")
        self.choose = functools.lru_cache(maxsize=256)(self._choose)

    def _steps_to_a_launch(self, members: int) -> int:
        iterations = sum(each.iterations(members, self.dtype.itemsize) for own in self.passes for each in own)
        return steps_to_a_launch(self.device.limits, iterations + 2)

    def _sharings(self) -> list[Sharing]:
        parts = independent_parts(self.nests)
        divisors = [members for members in range(1, min(parts, _MEMBERS[-1]) + 1) if parts % members == 0]
        apart = [Sharing(members, steps) for members in divisors if (steps := self._steps_to_a_launch(members))]
        return apart + [Sharing(members, 0) for members in _MEMBERS if self._steps_to_a_launch(members)]

    def _choose(self, rows: int) -> Sharing:
        def cycles(sharing: Sharing) -> int:
            waves = ceil_div(rows * sharing.members, _GROUPS_TO_A_CORE * self.device.limits.cores)
            work = sum(each.cycles(sharing.members) for own in self.passes for each in own)
            return waves * work + (0 if sharing.steps else LAUNCH_CYCLES * len(self.passes))

        return min(self.sharings, key=cycles)

    def text(self) -> tuple[str, list[int]]:
        """The kernel, and the sizes that it reads."""
        text, stages = LoopSource(self.nests, self.dtype), []
        for number, own in enumerate(self.passes):
            stages += [*(each.source(number, text) for each in own), "SYNC_ALL;"]
        return source.fill("gpu_nests", parameters=",\n".join(text.slot_parameters()), stages=stages), text.dims

    def built(self) -> GpuNests:
        body, dims = self.text()
        defines = {"STAGES": len(self.passes), "BACKWARD": int(self.loop.backward), **STEP_DEFINES}
        self.kernel, self.dims = self.device.compile("gpu_nests", body, self.dtype, **defines), self.device.ints(dims)
        return self

    def _slots(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> list[Array]:
        every = [*slots, self.device.empty((steps.rows, self.nests.widths[len(slots)]), self.dtype)]
        for stage in self.loop.stages:
            for _, weight, column, gates in stage.products:
                block = weights[weight].narrow(1, column, gates * stage.units)
                every.append(derived([block], "dense", functools.partial(self.device.copy, block)))
        return every

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        every = self._slots(steps, slots, weights)
        buffers = [self.dims, step_table(self.device, steps), *(slot.storage.data for slot in every)]
        rows, stages = int(steps.counts[0]), len(self.passes)
        members, most_steps = self.choose(rows)
        work = sum(stage.units for stage in self.nests.stages)
        if most_steps:
            runs = [(low * stages, (low + n) * stages) for low, n in launches(len(steps), rows * work, most_steps)]
        else:
            runs = [(turn, turn + 1) for turn in range(len(steps) * stages)]
        counts = steps.counts[:: -1 if self.loop.backward else 1].tolist()
        for first, end in runs:
            live = max(counts[first // stages], counts[(end - 1) // stages])
            for first_group, groups in launches(live * members, work // members):
                self.kernel(groups, first_group, members, first, end, len(steps), *buffers)

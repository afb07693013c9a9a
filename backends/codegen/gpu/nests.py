"""Time loops with axes under the GPU schedule. See kernels_cl/gpu/nests.cl."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnx.backends.array import INT32, Array, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.dependences import as_nests, independent_parts
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu.launch import BARRIER_CYCLES, COUNTER_INTS, LAUNCH_CYCLES, launches, steps_to_a_launch
from rnnx.backends.codegen.gpu.passes import passes_of
from rnnx.backends.codegen.launch import Kernel, ceil_div
from rnnx.backends.codegen.loop_source import STEP_DEFINES, LoopSource, step_table
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.loop import Loop, Steps
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.packed_weights import pack_cached

_MOST_MEMBERS = 4096
_GROUPS_TO_A_CORE = 4  # that run side by side at no loss
_MEETING_CYCLES = {"never": 0, "barrier": BARRIER_CYCLES, "launch": LAUNCH_CYCLES}


class Sharing(NamedTuple):
    members: int  # groups to a row
    meeting: str  # how they wait for each other after a stage


class GpuNests:
    def __init__(self, device: KernelDevice, loop: Loop, dtype: DType) -> None:
        self.device, self.loop, self.dtype, self.nests = device, loop, dtype, as_nests(loop)
        self.passes = [list(passes_of(stage, device.schedule.group)) for stage in self.nests.stages]
        self.parts = independent_parts(self.nests)
        self.choose, self._kernel = functools.lru_cache(maxsize=256)(self._choose), functools.cache(self._build)
        self._steps_to_a_launch = functools.cache(self._most_steps)
        if not self._most_steps(_MOST_MEMBERS):
            raise DeviceError("one step of the cell needs longer loops than this device has")

    def _most_steps(self, members: int) -> int:
        iterations = sum(each.iterations(members, self.dtype.itemsize) for own in self.passes for each in own)
        return steps_to_a_launch(self.device.limits, iterations + 2)

    def sharings(self, rows: int) -> list[Sharing]:
        limits = self.device.limits
        found = [Sharing(n, "never") for n in range(1, min(self.parts, _MOST_MEMBERS) + 1) if self.parts % n == 0]
        for members in (1 << power for power in range(1, _MOST_MEMBERS.bit_length())):
            found.append(Sharing(members, "launch"))
            if limits.has_grid_barrier and rows * members <= limits.cores:  # each core surely holds one group
                found.append(Sharing(members, "barrier"))
        return [sharing for sharing in found if self._steps_to_a_launch(sharing.members)]

    def _choose(self, rows: int) -> Sharing:
        def cycles(sharing: Sharing) -> int:
            waves = ceil_div(rows * sharing.members, _GROUPS_TO_A_CORE * self.device.limits.cores)
            work = sum(each.cycles(sharing.members) for own in self.passes for each in own)
            return waves * work + _MEETING_CYCLES[sharing.meeting] * len(self.passes)

        return min(self.sharings(rows), key=cycles)

    def _build(self, whole_grid: bool) -> tuple[Kernel, Any]:
        """The kernel, and a buffer of the sizes that it reads."""
        text, stages = LoopSource(self.nests, self.dtype), []
        for number, own in enumerate(self.passes):
            stages += [*(each.source(number, text) for each in own), "END_STAGE;"]
        body = source.fill("gpu/nests", parameters=",\n".join(text.slot_parameters()), stages=stages)
        defines = {"STAGES": len(self.passes), "BACKWARD": int(self.loop.backward), "WHOLE_GRID": int(whole_grid)}
        with recording.unrecorded():
            kernel = self.device.compile(
                "gpu_nests", body, self.dtype, COUNTER_INTS=COUNTER_INTS, **defines, **STEP_DEFINES
            )
            return kernel, self.device.ints(text.dims)

    def built(self) -> GpuNests:
        self._kernel(False)
        return self

    def _slots(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> list[Array]:
        every = [*slots, self.device.empty((steps.rows, self.nests.widths[len(slots)]), self.dtype)]
        for stage in self.loop.stages:
            for _, weight, column, gates in stage.matmuls:
                block = weights[weight].narrow(1, column, gates * stage.units)
                every.append(pack_cached([block], "dense", functools.partial(self.device.copy, block)))
        return every

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        rows, stages = int(steps.counts[0]), len(self.passes)
        members, meeting = self.choose(rows)
        kernel, dims = self._kernel(meeting == "barrier")
        every = self._slots(steps, slots, weights)
        buffers = [dims, step_table(self.device, steps), *(slot.storage.data for slot in every)]
        work = sum(stage.units for stage in self.nests.stages)
        if meeting == "launch":
            runs = [(turn, turn + 1) for turn in range(len(steps) * stages)]
        else:
            spans = launches(len(steps), rows * work, self._steps_to_a_launch(members))
            runs = [(low * stages, (low + count) * stages) for low, count in spans]
        counts = steps.counts[:: -1 if self.loop.backward else 1].tolist()
        for first, end in runs:
            live = max(counts[first // stages], counts[(end - 1) // stages])
            if meeting == "barrier":
                arrivals = self.device.full((live, COUNTER_INTS), 0, INT32)
                kernel(live * members, 0, members, first, end, len(steps), arrivals.storage.data, *buffers)
                continue
            for first_group, groups in launches(live * members, work // members):
                kernel(groups, first_group, members, first, end, len(steps), dims, *buffers)

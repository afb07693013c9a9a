"""Plans the register-resident strategy, and runs its loops in their order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from rnnx.backends.array import Array
from rnnx.backends.codegen.gpu.nests import GpuNests
from rnnx.backends.codegen.gpu.resident.core import TABLE_DEFINES, CoreLoop, step_tables
from rnnx.backends.codegen.gpu.resident.dataflow import dataflow_of
from rnnx.backends.codegen.gpu.resident.distribution import Distributed, distribute
from rnnx.backends.codegen.gpu.resident.layout import layouts_of
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec
from rnnx.backends.codegen.launch import MAX_ELEMENTS, Kernel, beyond_32_bits, launches
from rnnx.backends.ir.loop import At, Loop, Steps
from rnnx.backends.thresholds import gpu as thresholds


class RegisterResident:
    """A plan for one layout, and then the callable that runs it on (steps, slots, weights)."""

    def __init__(self, spec: LoopSpec, loops: Distributed, core: CoreLoop) -> None:
        self.device, self.dtype, self.loops, self.core = spec.device, spec.dtype, loops, core
        self.before, self.after, trailing = (
            GpuNests(self.device, loop, self.dtype) if loop.stages else None
            for loop in (loops.before, loops.after, loops.trailing)
        )
        self.trailing: RegisterResident | GpuNests | None = trailing
        if trailing:
            self.trailing = next(iter(resident_plans(spec._replace(loop=loops.trailing)).values()), trailing)
        self._others: list[RegisterResident | GpuNests] = [
            plan for plan in (self.before, self.trailing, self.after) if plan
        ]
        self.fits: bool = all(plan.fits for plan in self._others)

    def cycles(self, rows: int) -> float:
        """The cost model's estimate for one step. What runs for all the steps at once is left out."""
        trailing: float = self.trailing.cycles(rows) if self.trailing else 0
        return self.core.layout.cycles(rows, self.device.limits.cores) + trailing

    @property
    def key(self) -> str:
        """Equal for plans that build the same kernels."""
        return "\n".join([self.core.key, *(plan.key for plan in self._others)])

    def build(self) -> Kernel:
        for plan in self._others:
            plan.build()
        return self.core.build()

    def _sum_steps(self, steps: Steps, slots: Sequence[Array]) -> None:
        device, widths = self.device, self.loops.core.widths
        for target, column in self.loops.sums:
            kernel = device.file_kernel("gpu/sum_steps", self.dtype, **TABLE_DEFINES)
            sizes = [target.width, widths[-1], column, widths[target.slot], target.column]
            buffers = [*step_tables(device, steps), slots[-1].storage.data, slots[target.slot].storage.data]
            tasks = steps.started * target.width
            for low, count in launches(len(steps), tasks, thresholds.MAX_STEPS_PER_LAUNCH):
                device.run_tasks(kernel, tasks, tasks * count, low, low + count, *sizes, *buffers)

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        height, width = steps.height(At.STEP), self.loops.core.widths[-1]
        if height * width > MAX_ELEMENTS:
            raise beyond_32_bits(f"a time loop over an array of {height * width:,} elements")
        slots = [*slots, self.device.empty((height, width), self.dtype)]
        if self.before:
            self.before(_as_one_step(steps), slots, ())
        self.core(steps, slots)
        if self.trailing:
            self.trailing(steps, slots, ())
        if self.after:
            self.after(_as_one_step(steps), slots, ())
        self._sum_steps(steps, slots)


def _as_one_step(steps: Steps) -> Steps:
    """One step that has a row for each position."""
    if _as_one_step not in steps.built:
        steps.built[_as_one_step] = one = Steps(np.array([steps.total]), steps.total)
        one.table = {at: rows[:1] for at, rows in steps.table.items()}
    together: Steps = steps.built[_as_one_step]
    return together


def _has_a_matrix_and_no_weights(loop: Loop) -> bool:
    if any(stage.matmuls or stage.solver or any(ref.table for ref in stage.loads) for stage in loop.stages):
        return False
    units = max(stage.units for stage in loop.stages)
    targets = [store.target for stage in loop.stages for store in stage.stores]
    return any(target.at in (At.NEW, At.PONG, At.AFTER) and target.width >= units for target in targets)


def _core_loops(spec: LoopSpec) -> list[CoreLoop]:
    """The cost model's best layout for each of a few sizes of batch."""
    flow, limits = dataflow_of(spec.loop), spec.device.limits
    if flow is None:
        return []
    max_held = (limits.item_registers - thresholds.RESIDENT_WORKING_REGISTERS) * 4 // spec.dtype.itemsize
    layouts = list(layouts_of(flow, min(thresholds.RESIDENT_BLOCK_SIZE, spec.device.schedule.group), max_held))
    found: list[CoreLoop] = []
    for rows in thresholds.RESIDENT_PLANNED_ROWS:
        cycles = {layout: layout.cycles(rows, limits.cores) for layout in layouts}
        cores = (CoreLoop(spec, flow, layout) for layout in sorted(layouts, key=cycles.__getitem__))
        found += itertools.islice((core for core in cores if core.fits), 1)
    return found


def resident_plans(spec: LoopSpec) -> dict[str, RegisterResident]:
    """None unless the loop has a state that fits in registers. Nothing is built."""
    plans: dict[str, RegisterResident] = {}
    if len(spec.loop.stages) > thresholds.RESIDENT_MAX_STAGES or not _has_a_matrix_and_no_weights(spec.loop):
        return plans
    for with_trailing in (False, True):
        loops = distribute(spec.loop, with_trailing)
        for core in _core_loops(spec._replace(loop=loops.core)):
            if (plan := RegisterResident(spec, loops, core)).fits:
                tile = " x ".join(str(axis.registers) for axis in core.layout.axes)
                warp = " x ".join(str(axis.lanes) for axis in core.layout.axes)
                plans[f"register-resident, tiles of {tile} in warps of {warp}"] = plan
        if plans:
            break
    return plans

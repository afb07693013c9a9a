"""Plans the register-resident strategy, and runs its parts in their order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Protocol

from rnnx.backends.array import Array
from rnnx.backends.codegen.gpu.resident.core import CoreLoop
from rnnx.backends.codegen.gpu.resident.dataflow import dataflow_of
from rnnx.backends.codegen.gpu.resident.distribution import Kind
from rnnx.backends.codegen.gpu.resident.layout import layouts_of
from rnnx.backends.codegen.gpu.resident.outside import ParallelMatmul, ParallelNests, nests_plan, sum_steps
from rnnx.backends.codegen.gpu.resident.parts import Nests, Projection, RowSum, distribute
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec
from rnnx.backends.codegen.launch import MAX_ELEMENTS, Kernel, beyond_32_bits
from rnnx.backends.ir.loop import At, Loop, Steps
from rnnx.backends.thresholds import gpu as thresholds


class Part(Protocol):
    """What runs before the core, or after it."""

    @property
    def fits(self) -> bool: ...

    @property
    def key(self) -> str: ...

    def cycles(self, rows: int) -> float: ...

    def build(self) -> object: ...

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None: ...


class RegisterResident:
    """A plan for one layout, and then the callable that runs it on (steps, slots, weights). `spec` is the core's."""

    def __init__(
        self, spec: LoopSpec, before: list[Part], core: CoreLoop, after: list[Part], sums: list[RowSum]
    ) -> None:
        self.spec, self.device, self.core = spec, spec.device, core
        self.before, self.after, self._sums = before, after, sums
        self.fits = all(part.fits for part in before + after)

    def cycles(self, rows: int) -> float:
        """The cost model's estimate for one step."""
        others = sum(part.cycles(rows) for part in self.before + self.after)
        return self.core.layout.cycles(rows, self.device.limits.cores) + others

    @property
    def key(self) -> str:
        """Equal for plans that build the same kernels."""
        return "\n".join([self.core.key, *(part.key for part in self.before + self.after)])

    def build(self) -> Kernel:
        for part in self.before + self.after:
            part.build()
        return self.core.build()

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        height, width = steps.height(At.STEP), self.core.loop.widths[-1]
        if height * width > MAX_ELEMENTS:
            raise beyond_32_bits(f"a time loop over an array of {height * width:,} elements")
        slots = [*slots, self.device.empty((height, width), self.spec.dtype)]
        for part in self.before:
            part(steps, slots, weights)
        self.core(steps, slots)
        for part in self.after:
            part(steps, slots, weights)
        for row_sum in self._sums:
            sum_steps(self.spec, row_sum, steps, slots)


def _has_a_matrix_state(loop: Loop) -> bool:
    if loop.is_flat or any(stage.solver or any(ref.table for ref in stage.loads) for stage in loop.stages):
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


def _planned(spec: LoopSpec, part: Nests | Projection) -> Part:
    if isinstance(part, Projection):
        return ParallelMatmul(spec, part)
    spec = spec._replace(loop=part.loop)
    if part.kind is Kind.PARALLEL:
        return ParallelNests(spec)
    return next(iter(resident_plans(spec).values()), None) or nests_plan(spec)


def resident_plans(spec: LoopSpec) -> dict[str, RegisterResident]:
    """None unless the loop has a state that fits in registers. Nothing is built."""
    plans: dict[str, RegisterResident] = {}
    if len(spec.loop.stages) > thresholds.RESIDENT_MAX_STAGES or not _has_a_matrix_state(spec.loop):
        return plans
    for distributed in distribute(spec.loop):
        core_spec = spec._replace(loop=distributed.core)
        if not (cores := _core_loops(core_spec)):
            continue
        before, after = ([_planned(spec, part) for part in side] for side in (distributed.before, distributed.after))
        for core in cores:
            if (plan := RegisterResident(core_spec, before, core, after, distributed.sums)).fits:
                tile = " x ".join(str(axis.registers) for axis in core.layout.axes)
                warp = " x ".join(str(axis.lanes) for axis in core.layout.axes)
                plans[f"register-resident, tiles of {tile} in warps of {warp}"] = plan
        if plans:
            break
    return plans

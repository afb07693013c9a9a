"""Runs the parts of a distributed loop that take all the steps at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rnnx.backends.array import Array
from rnnx.backends.codegen.gpu.resident.core import TABLE_DEFINES, step_tables
from rnnx.backends.codegen.gpu.resident.parts import Projection, RowSum
from rnnx.backends.codegen.gpu.strategies.per_step import PerStep
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Tile
from rnnx.backends.codegen.launch import launches
from rnnx.backends.ir.loop import At, Ref, Steps
from rnnx.backends.thresholds import gpu as thresholds


def nests_plan(spec: LoopSpec) -> PerStep:
    """One that runs any loop of nests."""
    return PerStep(spec, Tile(1, 1), partitions=1)


def _as_one_step(steps: Steps) -> Steps:
    """One step that has a row for each position."""
    if _as_one_step not in steps.built:
        steps.built[_as_one_step] = one = Steps(np.array([steps.total]), steps.total)
        one.table = {at: rows[:1] for at, rows in steps.table.items()}
    together: Steps = steps.built[_as_one_step]
    return together


class ParallelNests:
    def __init__(self, spec: LoopSpec) -> None:
        self._plan = nests_plan(spec)
        self.fits, self.build = self._plan.fits, self._plan.build

    @property
    def key(self) -> str:
        return self._plan.key

    def cycles(self, rows: int) -> float:
        """Next to nothing beside a step of the loop."""
        return 0

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        self._plan(_as_one_step(steps), slots, ())


class ParallelMatmul:
    fits = True

    def __init__(self, spec: LoopSpec, projection: Projection) -> None:
        self._device, self._projection, self.key = spec.device, projection, str(projection)

    def build(self) -> None:
        """The device builds its matmuls as they are needed."""

    def cycles(self, rows: int) -> float:
        multiplications = rows * self._projection.left.width * self._projection.result.width
        return multiplications / (self._device.limits.cores * thresholds.MULTIPLICATIONS_PER_CYCLE)

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        def by_position(ref: Ref) -> Array:
            height = 1 if ref.at is At.SHARED else steps.total
            rows = slots[ref.slot].narrow(0, int(steps.table[ref.at][0]), height)
            return rows.narrow(1, ref.column, ref.width).broadcast((1, steps.total, ref.width))

        left, weight, column, result = self._projection
        right = weights[weight].narrow(1, column, result.width).broadcast((1, left.width, result.width))
        self._device.assign_many([(self._device.matmul(by_position(left), right), by_position(result))])


def sum_steps(spec: LoopSpec, row_sum: RowSum, steps: Steps, slots: Sequence[Array]) -> None:
    device, (target, column) = spec.device, row_sum
    kernel = device.file_kernel("gpu/sum_steps", spec.dtype, **TABLE_DEFINES)
    sizes = [target.width, spec.loop.widths[-1], column, spec.loop.widths[target.slot], target.column]
    buffers = [*step_tables(device, steps), slots[-1].storage.data, slots[target.slot].storage.data]
    tasks = steps.started * target.width
    for low, count in launches(len(steps), tasks, thresholds.MAX_STEPS_PER_LAUNCH):
        device.run_tasks(kernel, tasks, tasks * count, low, low + count, *sizes, *buffers)

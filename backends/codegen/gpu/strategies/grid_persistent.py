"""The wide strategy: the weights are spread over all the cores, and stay there."""

from __future__ import annotations

from collections.abc import Sequence

from rnnx.backends.array import INT32, Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.launch import BARRIER_CYCLES, COUNTER_INTS
from rnnx.backends.codegen.gpu.strategies.strategy import Job, Shape
from rnnx.backends.codegen.gpu.strategies.teams import Teams
from rnnx.backends.codegen.gpu.strategies.text import LoopText, enumerators
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import Ref, Stage, Steps

_BATCH_BYTES = 128  # of a left factor, that an item has in flight


class Wide(Teams):
    def __init__(self, job: Job, shape: Shape, teams: int) -> None:
        super().__init__(job, shape, teams)
        self.keep_weights(busy_registers=0)

    def defines(self) -> dict[str, int]:
        return {**super().defines(), "WHOLE_GRID": 1, "COUNTER_INTS": COUNTER_INTS}

    def areas(self) -> dict[str, int]:
        quads = max((ceil_div(tiling.product.left.width, QUAD) for tiling in self.tilings), default=0)
        return {**super().areas(), "staged": self.rows * quads * QUAD}

    @property
    def fits(self) -> bool:
        # A core surely holds one group, since a group takes no more registers or local memory than a core has.
        return self.device.limits.has_grid_barrier and self.members <= self.cores_to_a_team and super().fits

    @property
    def cycles(self) -> float:
        return super().cycles + BARRIER_CYCLES * max(1, self.waits)

    def stage_left(self, text: LoopText, left: Ref) -> str:
        quads = ceil_div(left.width, QUAD)
        batch = min(_BATCH_BYTES // (QUAD * self.dtype.itemsize), ceil_div(self.rows * quads, self.group))
        sizes = {**text.global_left(left), "ROW_QUADS": quads, "BATCH": batch}
        return source.fill("gpu/grid_persistent_left", sizes=enumerators(sizes), left=text.address(left, "first_row"))

    def multiply(self, text: LoopText, number: int, results: str) -> str:
        depth = ceil_div(self.tilings[number].product.left.width, QUAD) * QUAD
        return text.multiply(number, results, "staged", depth, pitch=depth, aligned=True)

    def products(self, text: LoopText, stage: Stage) -> list[str]:
        lines, staged = [], None
        for number, tiling, results in text.products(stage):
            if tiling.product.left != staged:
                staged = tiling.product.left
                lines.append(self.stage_left(text, staged))
            lines.append(self.multiply(text, number, results))
        return lines

    def body(self, text: LoopText) -> str:
        phases = []
        for number, phase in enumerate(self.phases):
            if phase.waits:
                phases.append("WAIT_FOR_TEAM;" if number else "if (done > 0) WAIT_FOR_TEAM;")
            phases.append(self.phase(text, number))
        areas = text.areas(self.areas())
        return source.fill(
            "gpu/grid_persistent", parameters=self.parameters(text), areas=areas, keep=text.keep(), phases=phases
        )

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        buffers = self.buffers(steps, slots, weights)
        for low, high in self.spans(len(steps), steps.rows):
            teams = min(self.device.limits.cores // self.members, ceil_div(int(steps.counts[low]), self.rows))
            arrivals = self.device.full((teams, COUNTER_INTS), 0, INT32)
            self.kernel(teams * self.members, low, high, arrivals.storage.data, *buffers)

"""The streamed strategy: a launch ends wherever groups must wait for each other. See kernels_cl/gpu/per_step.cl."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.launch import LAUNCH_CYCLES, launches
from rnnx.backends.codegen.gpu.strategies.strategy import Job, Shape
from rnnx.backends.codegen.gpu.strategies.teams import Teams
from rnnx.backends.codegen.gpu.strategies.text import LoopText, enumerators
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import Stage, Steps


def _slab_depth(tiling: Tiling) -> int:
    return tiling.slab_quads * tiling.slices * QUAD


class Streamed(Teams):
    def __init__(self, job: Job, shape: Shape, teams: int) -> None:
        super().__init__(job, shape, teams)
        self.tilings = [tiling._replace(slab_quads=self._slab_quads(tiling)) for tiling in self.tilings]

    def _slab_quads(self, tiling: Tiling) -> int:
        """Of an item's registers, a slab's weights take up to an eighth, and the left factor on its way a sixteenth.
        A compiler may read all the item's terms of that factor at once, and they get half."""
        left_room = min(self.registers // 16 * self.group, self.room // 4)
        by_left = left_room // (self.rows * _slab_depth(tiling))
        by_weights = (self.registers + 1) // 8 // (QUAD * tiling.item_columns)
        by_terms = self.registers // 2 // (QUAD * self.rows)
        slabs = ceil_div(tiling.quads, max(1, min(by_left, by_weights, by_terms)))
        return ceil_div(tiling.quads, slabs)

    def areas(self) -> dict[str, int]:
        areas = super().areas()
        return {**areas, "work": max([areas["work"], *(2 * self.rows * _slab_depth(t) for t in self.tilings)])}

    def iterations(self) -> int:
        # A launch may have two turns, and each passes through every phase.
        return super().iterations() * min(2, len(self.phases))

    @property
    def cycles(self) -> float:
        return super().cycles + LAUNCH_CYCLES * self.waits

    def products(self, text: LoopText, stage: Stage) -> list[str]:
        lines = []
        for number, tiling, results in text.products(stage):
            left, depth = tiling.product.left, _slab_depth(tiling)
            slab = {"SLAB_QUADS": tiling.slab_quads, "DEPTH": depth, "PITCH": depth, "ALIGNED": 1}
            sizes = enumerators({**tiling.sizes(), **text.global_left(left), **slab, "PASS_ROWS": self.rows})
            places = {"packed": text.packed(number), "left": text.address(left, "first_row"), "results": results}
            lines.append(source.fill("gpu/per_step_matmul", sizes=sizes, **places))
        return lines

    def body(self, text: LoopText) -> str:
        phases = [self.phase(text, number) for number in range(len(self.phases))]
        areas = text.areas(self.areas())
        return source.fill("gpu/per_step", parameters=self.parameters(text), areas=areas, phases=phases)

    def _runs(self, steps: Steps) -> Iterator[tuple[int, int]]:
        """The turns [first, end) of each launch."""
        turns = len(steps) * len(self.phases)
        if not self.waits:
            runs = launches(turns, steps.rows * self.members * self.own_weights, self.steps_to_a_launch)
            return ((first, first + count) for first, count in runs)
        starts = [turn for turn in range(1, turns) if self.phases[turn % len(self.phases)].waits]
        return itertools.pairwise([0, *starts, turns])

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        buffers, phases = self.buffers(steps, slots, weights), len(self.phases)
        counts = steps.counts[:: -1 if self.loop.backward else 1].tolist()
        for first, end in self._runs(steps):
            tiles = ceil_div(max(counts[first // phases], counts[(end - 1) // phases]), self.rows)
            for first_group, groups in launches(tiles * self.members, self.rows * self.own_weights):
                self.kernel(groups, first_group, first, end - first, len(steps), *buffers)

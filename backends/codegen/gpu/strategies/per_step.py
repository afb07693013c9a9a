"""The per-step strategy: a launch ends wherever blocks need each other's results, which is usually once a step.

See kernels_cl/gpu/per_step.cl.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter, enumerators
from rnnx.backends.codegen.gpu.strategies.partitioned import Partitioned
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Tile
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling
from rnnx.backends.codegen.launch import ceil_div, launches
from rnnx.backends.ir.loop import Stage, Steps
from rnnx.backends.thresholds import gpu as thresholds


class PerStep(Partitioned):
    def __init__(self, spec: LoopSpec, tile: Tile, partitions: int) -> None:
        super().__init__(spec, tile, partitions)
        self.tilings = [tiling._replace(k_tile_quads=self._k_tile_quads(tiling)) for tiling in self.tilings]

    def _k_tile_quads(self, tiling: Tiling) -> int:
        """The size of the fewest equal k-tiles that keep within each budget of registers and of shared memory."""
        left_budget = min(
            self.registers // thresholds.K_TILE_PREFETCH_DIVISOR * self.block_size,
            self.shared_capacity // thresholds.K_TILE_SHARED_DIVISOR,
        )
        max_quads = min(
            left_budget // (self.rows * tiling.slices * QUAD),
            (self.registers + 1) // thresholds.K_TILE_WEIGHTS_DIVISOR // (QUAD * tiling.thread_columns),
            self.registers // thresholds.K_TILE_LEFT_DIVISOR // (QUAD * self.rows),
        )
        k_tiles = ceil_div(tiling.quads, max(1, max_quads))
        return ceil_div(tiling.quads, k_tiles)

    def shared_buffers(self) -> dict[str, int]:
        """`scratch` also holds two k-tiles of a left operand."""
        buffers = super().shared_buffers()
        for tiling in self.tilings:
            buffers["scratch"] = max(buffers["scratch"], 2 * self.rows * tiling.k_tile_depth)
        return buffers

    def iterations(self) -> int:
        # A launch may run two phases, and for each of them the kernel goes through the loops of all.
        return super().iterations() * min(2, len(self.phases))

    def cycles(self, rows: int) -> float:
        return super().cycles(rows) + thresholds.LAUNCH_CYCLES * self.barriers

    def matmuls(self, emitter: Emitter, stage: Stage) -> list[str]:
        lines = []
        for number, tiling, results in emitter.matmuls(stage):
            left, depth = tiling.matmul.left, tiling.k_tile_depth
            k_tile = {"K_TILE_QUADS": tiling.k_tile_quads, "DEPTH": depth, "PITCH": depth, "ALIGNED": 1}
            sizes = enumerators({**tiling.sizes(), **emitter.left_sizes(left), **k_tile, "THREAD_ROWS": self.rows})
            pointers = {"left": emitter.address(left, "first_row"), "results": results, **emitter.weights(number)}
            lines.append(source.fill("gpu/per_step_matmul", sizes=sizes, **pointers))
        return lines

    def body(self, emitter: Emitter) -> str:
        return source.fill(
            "gpu/per_step",
            parameters=self.parameters(emitter),
            shared_buffers=emitter.shared_buffers(self.shared_buffers()),
            phases=[self.phase(emitter, number) for number in range(len(self.phases))],
        )

    def _phase_ranges(self, steps: Steps) -> Iterator[tuple[int, int]]:
        """The phases [first, end) of each launch, numbered through all the steps."""
        total = len(steps) * len(self.phases)
        if not self.barriers:
            spans = launches(total, steps.rows * self.blocks * self.block_weights, self.steps_per_launch)
            return ((first, first + count) for first, count in spans)
        starts = [phase for phase in range(1, total) if self.phases[phase % len(self.phases)].needs_barrier]
        return itertools.pairwise([0, *starts, total])

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        buffers, phases = self.buffers(steps, slots, weights), len(self.phases)
        counts = steps.counts[:: -1 if self.loop.backward else 1].tolist()
        for first, end in self._phase_ranges(steps):
            live = max(counts[first // phases], counts[(end - 1) // phases])
            tiles = ceil_div(live, self.rows)
            for first_block, blocks in launches(tiles * self.blocks, self.rows * self.block_weights):
                self.kernel(blocks, first_block, first, end - first, len(steps), *buffers)

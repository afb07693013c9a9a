"""The per-step strategy: a launch ends wherever blocks need each other's results, which is usually once a step.

A large contraction is then a launch of its own too, which reads its weights once for a tile of all the rows' pixels.

See kernels_cl/gpu/per_step.cl.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.contraction import Batched, fills_tiles, is_shared
from rnnx.backends.codegen.gpu.contraction import GpuContraction
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter
from rnnx.backends.codegen.gpu.strategies.nests import RowSplit
from rnnx.backends.codegen.gpu.strategies.partitioned import Partitioned
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Tile
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling
from rnnx.backends.codegen.launch import ceil_div, launches
from rnnx.backends.ir.loop import Stage, Steps
from rnnx.backends.runtime.precision import HIGHEST
from rnnx.backends.thresholds import gpu as thresholds


class PerStep(Partitioned):
    def __init__(self, spec: LoopSpec, tile: Tile, partitions: int) -> None:
        super().__init__(spec, tile, partitions)
        self.tilings = [tiling._replace(k_tile_quads=self._k_tile_quads(tiling)) for tiling in self.tilings]
        self.contractions = {  # by the number of their phase
            number: self._contraction(phase.stages[0], spec.precision)
            for number, phase in enumerate(self.phases)
            if phase.is_nest and fills_tiles(phase.stages[0])
        }

    def _contraction(self, stage: Stage, level: str) -> GpuContraction:
        """Only a matmul with a weight may round its operands."""
        level = level if any(map(is_shared, stage.loads)) else HIGHEST
        return GpuContraction(self.device, Batched.of_stage(stage, self.loop), self.dtype, level)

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
        # A launch may run the phases of two steps, and for each step the kernel goes through the loops of all.
        return super().iterations() * min(2, len(self.phases))

    @functools.cached_property
    def _splits(self) -> list[RowSplit]:
        splits = self.nests.splits(thresholds.NEST_MAX_PARTS)
        if not self.device.limits.loops_are_capped:
            return splits
        return [split for split in splits if self.steps_per_launch(self.nests.iterations(split.parts))]

    def splits(self, rows: int) -> list[RowSplit]:
        return self._splits

    @property
    def fits(self) -> bool:
        return super().fits and bool(self._splits)

    def _cycles_as_nest(self, stage: Stage, rows: int, split: RowSplit) -> int:
        cores, blocks = self.device.limits.cores, rows * split.parts
        work = ceil_div(blocks, thresholds.NEST_BLOCKS_PER_CORE * cores) * self.nests.cycles(stage, split.parts)
        return max(work, ceil_div(blocks, cores) * self.nests.transfer_cycles(stage, split.parts))

    def _launch_starts(self, split: RowSplit, tiled: Collection[int]) -> list[bool]:
        """Whether one starts at each of a step's phases."""
        count = len(self.phases)
        barriers = enumerate(self.barriers(split))
        return [waits or number in tiled or (number - 1) % count in tiled for number, waits in barriers]

    def tiled(self, rows: int, split: RowSplit) -> list[int]:
        """The contractions that are faster as one matmul over all the rows, in spite of the launches that this adds."""
        launch_count, found = sum(self._launch_starts(split, ())), []
        for number, contraction in self.contractions.items():
            added = sum(self._launch_starts(split, [number])) - launch_count
            as_nest = self._cycles_as_nest(self.phases[number].stages[0], rows, split)
            if contraction.cycles(rows) + thresholds.LAUNCH_CYCLES * added < as_nest:
                found.append(number)
        return found

    def cycles_when_split(self, rows: int, split: RowSplit) -> int:
        tiled = self.tiled(rows, split)
        total = thresholds.LAUNCH_CYCLES * sum(self._launch_starts(split, tiled))
        for number, phase in enumerate(self.phases):
            if number in tiled:
                total += self.contractions[number].cycles(rows)
            elif phase.is_nest:
                total += self._cycles_as_nest(phase.stages[0], rows, split)
        return total

    def matmuls(self, emitter: Emitter, stage: Stage) -> list[str]:
        lines = []
        for number, tiling, results in emitter.matmuls(stage):
            left, depth = tiling.matmul.left, tiling.k_tile_depth
            k_tile = {"K_TILE_QUADS": tiling.k_tile_quads, "DEPTH": depth, "PITCH": depth, "ALIGNED": 1}
            operand = emitter.left_operand(left, **tiling.sizes(), **k_tile, THREAD_ROWS=self.rows)
            lines.append(source.fill("gpu/per_step_matmul", results=results, **operand, **emitter.weights(number)))
        return lines

    def body(self, emitter: Emitter) -> str:
        return source.fill(
            "gpu/per_step",
            parameters=self.parameters(emitter),
            shared_buffers=emitter.shared_buffers(self.shared_buffers()),
            parts=self.parts(emitter),
            phases=[self.phase(emitter, number) for number in range(len(self.phases))],
        )

    def _phase_ranges(self, steps: Steps, split: RowSplit, tiled: Collection[int]) -> Iterator[tuple[int, int]]:
        """The phases [first, end) of each launch, numbered through all the steps."""
        count, starts = len(self.phases), self._launch_starts(split, tiled)
        if any(starts):
            firsts = [phase for phase in range(1, len(steps) * count) if starts[phase % count]]
        else:
            spans = self.step_ranges(len(steps), steps.rows, self.nests.iterations(split.parts))
            firsts = sorted(low * count for low, _ in spans if low)
        return itertools.pairwise([0, *firsts, len(steps) * count])

    def _contract(self, number: int, steps: Steps, turn: int, slots: Sequence[Array]) -> None:
        stage, step = self.phases[number].stages[0], len(steps) - 1 - turn if self.loop.backward else turn
        left, right, result = (
            slots[ref.slot].view((1,), (0,), int(steps.table[ref.at][step]) * self.loop.widths[ref.slot] + ref.column)
            for ref in stage.refs
        )
        self.contractions[number](int(steps.counts[step]), left, right, result, stage.stores[0].add)

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        split, phases = self.split_for(steps.started), len(self.phases)
        tiled, buffers = self.tiled(steps.started, split), self.buffers(steps, slots, weights, split.parts)
        counts = steps.counts[:: -1 if self.loop.backward else 1].tolist()
        for first, end in self._phase_ranges(steps, split, tiled):
            turn, number = divmod(first, phases)
            live = max(counts[turn], counts[(end - 1) // phases])
            if number in tiled:
                self._contract(number, steps, turn, slots)
                continue
            if self.phases[number].is_nest:
                grids = launches(live * split.parts, self.nests.row_elements // split.parts)
            else:
                grids = launches(ceil_div(live, self.rows) * self.blocks, self.rows * self.block_weights)
            for first_block, blocks in grids:
                self.kernel(blocks, first_block, first, end, len(steps), *buffers)

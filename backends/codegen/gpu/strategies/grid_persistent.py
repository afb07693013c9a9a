"""The grid-persistent strategy: the weights are spread over all the cores, and stay there for the whole launch.

See kernels_cl/gpu/grid_persistent.cl.
"""

from __future__ import annotations

from collections.abc import Sequence

from rnnx.backends.array import INT32, Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.launch import COUNTER_INTS
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter
from rnnx.backends.codegen.gpu.strategies.nests import RowSplit
from rnnx.backends.codegen.gpu.strategies.partitioned import Partitioned
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Tile
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import Stage, Steps
from rnnx.backends.thresholds import gpu as thresholds


class GridPersistent(Partitioned):
    def __init__(self, spec: LoopSpec, tile: Tile, partitions: int) -> None:
        super().__init__(spec, tile, partitions)
        if self.nests:  # which may have work for more blocks than the matmuls have
            self.blocks = max(self.blocks, self.partition_cores)
        self.allocate_weights()

    def defines(self) -> dict[str, int]:
        return {**super().defines(), "COOPERATIVE": 1, "COUNTER_INTS": COUNTER_INTS}

    def shared_buffers(self) -> dict[str, int]:
        """It adds `left_tile`, the current tile's rows of a matmul's left operand."""
        return {**super().shared_buffers(), "left_tile": self.left_tile_size(t.matmul.left for t in self.tilings)}

    @property
    def fits(self) -> bool:
        # All blocks must be resident. Each core can hold one, since no block takes more than a core's resources.
        return self.device.limits.has_grid_barrier and self.blocks <= self.partition_cores and super().fits

    def _partitions(self, rows: int) -> int:
        return min(self.device.limits.cores // self.blocks, ceil_div(rows, self.rows))

    def splits(self, rows: int) -> list[RowSplit]:
        return self.nests.splits(max_parts=self.blocks)

    def cycles_when_split(self, rows: int, split: RowSplit) -> int:
        partition_rows = min(rows, self.rows * ceil_div(ceil_div(rows, self.rows), self._partitions(rows)))
        rounds = ceil_div(partition_rows, self.blocks // split.parts)
        nests = rounds * sum(self.nests.cycles(stage, split.parts) for stage in self.nests.stages)
        return nests + thresholds.GRID_BARRIER_CYCLES * max(1, sum(self.barriers(split)))

    def matmuls(self, emitter: Emitter, stage: Stage) -> list[str]:
        lines, loaded = [], None
        for number, tiling, results in emitter.matmuls(stage):
            if tiling.matmul.left != loaded:
                loaded = tiling.matmul.left
                lines.append(self.load_left(emitter, loaded))
            lines.append(self.left_tile_matmul(emitter, number, results))
        return lines

    def body(self, emitter: Emitter) -> str:
        phases, barriers = [], self.barriers(self.nests.split(emitter.parts))
        for number, phase in enumerate(self.phases):
            if phase.needs_barrier:
                phases.append("PARTITION_BARRIER;" if number else "if (done > 0) PARTITION_BARRIER;")
            elif phase.is_nest:
                phases.append(f"if ({emitter.split_dim(barriers[number])}) PARTITION_BARRIER;")
            phases.append(self.phase(emitter, number))
        return source.fill(
            "gpu/grid_persistent",
            parameters=self.parameters(emitter),
            shared_buffers=emitter.shared_buffers(self.shared_buffers()),
            preload_weights=emitter.preload_weights(),
            parts=self.parts(emitter),
            phases=phases,
        )

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        buffers = self.buffers(steps, slots, weights, self.split_for(steps.started).parts)
        for low, high in self.step_ranges(len(steps), steps.rows):
            partitions = self._partitions(int(steps.counts[low]))
            arrivals = self.device.full((partitions, COUNTER_INTS), 0, INT32)
            self.kernel(partitions * self.blocks, low, high, arrivals.storage.data, *buffers)

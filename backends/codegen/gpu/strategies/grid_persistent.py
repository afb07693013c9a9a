"""The grid-persistent strategy: the weights are spread over all the cores, and stay there for the whole launch.

See kernels_cl/gpu/grid_persistent.cl.
"""

from __future__ import annotations

from collections.abc import Sequence

from rnnx.backends.array import INT32, Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.launch import COUNTER_INTS
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter, enumerators
from rnnx.backends.codegen.gpu.strategies.partitioned import Partitioned
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Tile
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import Ref, Stage, Steps
from rnnx.backends.thresholds import gpu as thresholds


class GridPersistent(Partitioned):
    def __init__(self, spec: LoopSpec, tile: Tile, partitions: int) -> None:
        super().__init__(spec, tile, partitions)
        self.allocate_weights()

    def defines(self) -> dict[str, int]:
        return {**super().defines(), "COOPERATIVE": 1, "COUNTER_INTS": COUNTER_INTS}

    def shared_buffers(self) -> dict[str, int]:
        """It adds `left_tile`, the current tile's rows of a matmul's left operand."""
        quads = max((ceil_div(tiling.matmul.left.width, QUAD) for tiling in self.tilings), default=0)
        return {**super().shared_buffers(), "left_tile": self.rows * quads * QUAD}

    @property
    def fits(self) -> bool:
        # All blocks must be resident. Each core can hold one, since no block takes more than a core's resources.
        return self.device.limits.has_grid_barrier and self.blocks <= self.partition_cores and super().fits

    def cycles(self, rows: int) -> float:
        return super().cycles(rows) + thresholds.GRID_BARRIER_CYCLES * max(1, self.barriers)

    def _fill_load_left(self, file: str, emitter: Emitter, left: Ref, row_quads: int, quad_bytes: int) -> str:
        """Each row of `left_tile` has `row_quads` quads, and making one loads `quad_bytes`."""
        thread_quads = ceil_div(self.rows * row_quads, self.block_size)
        in_flight = min(thresholds.LEFT_BYTES_IN_FLIGHT // quad_bytes, thread_quads)
        sizes = {**emitter.left_sizes(left), "ROW_QUADS": row_quads, "IN_FLIGHT": in_flight}
        return source.fill(file, sizes=enumerators(sizes), left=emitter.address(left, "first_row"))

    def load_left(self, emitter: Emitter, left: Ref) -> str:
        """C that copies a left operand to `left_tile`."""
        row_quads = ceil_div(left.width, QUAD)
        return self._fill_load_left("gpu/load_left", emitter, left, row_quads, QUAD * self.dtype.itemsize)

    def matmul(self, emitter: Emitter, number: int, results: str) -> str:
        """C that multiplies `left_tile` by a matmul's weights."""
        depth = ceil_div(self.tilings[number].matmul.left.width, QUAD) * QUAD
        return emitter.persistent_matmul(number, results, "left_tile", depth, pitch=depth, aligned=True)

    def matmuls(self, emitter: Emitter, stage: Stage) -> list[str]:
        lines, loaded = [], None
        for number, tiling, results in emitter.matmuls(stage):
            if tiling.matmul.left != loaded:
                loaded = tiling.matmul.left
                lines.append(self.load_left(emitter, loaded))
            lines.append(self.matmul(emitter, number, results))
        return lines

    def body(self, emitter: Emitter) -> str:
        phases = []
        for number, phase in enumerate(self.phases):
            if phase.needs_barrier:
                phases.append("PARTITION_BARRIER;" if number else "if (done > 0) PARTITION_BARRIER;")
            phases.append(self.phase(emitter, number))
        return source.fill(
            "gpu/grid_persistent",
            parameters=self.parameters(emitter),
            shared_buffers=emitter.shared_buffers(self.shared_buffers()),
            preload_weights=emitter.preload_weights(),
            phases=phases,
        )

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        buffers = self.buffers(steps, slots, weights)
        for low, high in self.step_ranges(len(steps), steps.rows):
            tiles = ceil_div(int(steps.counts[low]), self.rows)
            partitions = min(self.device.limits.cores // self.blocks, tiles)
            arrivals = self.device.full((partitions, COUNTER_INTS), 0, INT32)
            self.kernel(partitions * self.blocks, low, high, arrivals.storage.data, *buffers)

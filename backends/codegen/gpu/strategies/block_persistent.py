"""The block-persistent strategy: one block carries a few rows through all the steps, and needs no other block.

See kernels_cl/gpu/block_persistent.cl.
"""

from __future__ import annotations

from collections.abc import Sequence

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.strategies.caches import Cache, Kind, allocate_caches, reads
from rnnx.backends.codegen.gpu.strategies.caching_emitter import CachingEmitter
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter, epilogue_reads, reduce_rows
from rnnx.backends.codegen.gpu.strategies.nests import Nests
from rnnx.backends.codegen.gpu.strategies.phases import reductions
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Strategy, Tile
from rnnx.backends.codegen.launch import ceil_div, launches
from rnnx.backends.ir.loop import Ref, Stage, Steps
from rnnx.backends.thresholds import gpu as thresholds


class BlockPersistent(Strategy):
    """What a step reads is cached in shared memory: all of it for a loop of vectors, and otherwise what fits."""

    def __init__(self, spec: LoopSpec, tile: Tile) -> None:
        super().__init__(spec, tile)
        self.parts = self._count_parts()
        self.nests = Nests(self.loop, self.nests.block._replace(likely_parts=[self.parts]))
        self.cache_of: dict[Ref, Cache] = {}
        if not self.sizes_vary:
            room = self.free_shared_memory
            self.cache_of = allocate_caches(self.loop, self.parts, self.rows, self.block_size, room)
        self.allocate_weights(reserved_registers=sum(self._prefetch_registers().values()))

    def _count_parts(self) -> int:
        """As many independent ones as leave each block enough work."""
        if self.vector_stages:
            return 1
        largest = max(stage.units for stage in self.nests.stages)
        splits = self.nests.splits(max(1, largest // thresholds.NEST_MIN_PART_ELEMENTS))
        return max(split.parts for split in splits if not split.waits)

    @property
    def caches(self) -> list[Cache]:
        return list(dict.fromkeys(self.cache_of.values()))

    def _prefetch_registers(self) -> dict[Cache, int]:
        inputs = [cache for cache in self.caches if cache.kind is Kind.INPUT]
        return {cache: cache.prefetch_registers(self.rows, self.block_size) for cache in inputs}

    def block_units(self, stage: Stage) -> int:
        return stage.units

    def shared_buffers(self) -> dict[str, int]:
        """It adds the caches, and `left_tile` for the matmuls' left operands that may have none."""
        lefts = [] if self.loop.is_flat else [tiling.matmul.left for tiling in self.tilings]
        caches = {cache.name: cache.size(self.rows) for cache in self.caches}
        return {**super().shared_buffers(), "left_tile": self.left_tile_size(lefts), **caches}

    @property
    def _nest_iterations(self) -> int:
        return self.rows * self.nests.iterations(self.parts)

    @property
    def fits(self) -> bool:
        if self.loop.is_flat and any(ref not in self.cache_of for stage in self.loop.stages for ref in reads(stage)):
            return False
        return super().fits and self.steps_per_launch(self._nest_iterations) > 0

    def cycles(self, rows: int) -> float:
        cores, blocks = self.device.limits.cores, ceil_div(rows, self.rows) * self.parts
        room = self.shared_capacity // (self.shared_capacity - self.free_shared_memory)
        core_blocks = 1 if self.tilings else min(thresholds.NEST_BLOCKS_PER_CORE, room)
        total = self.vector_cycles(rows)
        for stage in self.nests.stages:
            waiting = ceil_div(blocks, cores * core_blocks) * self.nests.cycles(stage, self.parts, self.cache_of)
            moving = ceil_div(blocks, cores) * self.nests.transfer_cycles(stage, self.parts, self.cache_of)
            total += min(rows, self.rows) * max(waiting, moving)
        return total

    def iterations(self) -> int:
        moved = [cache for cache in self.caches if cache.kind is Kind.INPUT or not self.loop.is_flat]
        return super().iterations() + 2 * sum(ceil_div(cache.size(self.rows), self.block_size) + 1 for cache in moved)

    def emitter(self, parts: int) -> CachingEmitter:
        """Its own number of `parts` is the only one."""
        return CachingEmitter(
            self.loop, self.dtype, self.rows, self.tilings, self.sizes_vary, self.parts, self.cache_of
        )

    def _vector_stage(self, emitter: CachingEmitter, stage: Stage) -> str:
        matmuls = []
        for number, tiling, results in emitter.matmuls(stage):
            left = tiling.matmul.left
            if left in self.cache_of:
                matmuls.append(emitter.cached_matmul(number, results))
            else:
                matmuls += [self.load_left(emitter, left), self.left_tile_matmul(emitter, number, results)]
        reducing = ""
        if stores := reductions(stage):
            value = "scratch[(r * REDUCTIONS + reduction) * MAX_LENGTH + i]"
            finish = [f"if (reduction == {i}) {emitter.lvalue(each.target)} = total;" for i, each in enumerate(stores)]
            reducing = reduce_rows(stores, stage.units, "MAX_LENGTH", value, finish)
        inputs = [emitter.rvalue(ref) for ref in epilogue_reads(stage)]
        return source.fill(
            "gpu/block_persistent_stage",
            units=str(stage.units),
            matmuls=matmuls,
            epilogue=emitter.thread_epilogue(stage, stage.units, "unit", inputs, emitter.lvalue),
            reductions=reducing,
        )

    def _stages(self, emitter: CachingEmitter) -> list[str]:
        lines = []
        for stage in self.loop.stages:
            if stage.axes:
                lines.append(source.fill("gpu/block_persistent_nest", passes=self.nests.source(stage, emitter)))
            else:
                lines.append(self._vector_stage(emitter, stage))
            if not self.loop.is_flat:  # so that it may have written what has no cache
                lines.append("SYNC_ALL;")
        return lines

    def body(self, emitter: Emitter) -> str:
        assert isinstance(emitter, CachingEmitter)
        prefetched = self._prefetch_registers()
        return source.fill(
            "gpu/block_persistent",
            parameters=emitter.parameters(),
            shared_buffers=emitter.shared_buffers(self.shared_buffers()),
            parts=emitter.dim(self.parts),
            preload_weights=emitter.preload_weights(),
            registers=[f"real next_{cache.name}[{size}];" for cache, size in prefetched.items()],
            fill_caches=[line for cache in self.caches for line in emitter.fill(cache)],
            prefetch_first=[emitter.prefetch(cache, "step") for cache in prefetched],
            commit_prefetch=[f"COMMIT_PREFETCH(next_{c.name}, {c.name}, {c.width})" for c in prefetched],
            prefetch_next=[emitter.prefetch(cache, "next") for cache in prefetched],
            stages=self._stages(emitter),
            write_back=[line for cache in self.caches for line in emitter.write_back(cache)],
        )

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        buffers = self.buffers(steps, slots, weights, self.parts)
        block_work = self.rows * (self.block_weights + self.nests.row_elements // self.parts)
        for low, high in self.step_ranges(len(steps), steps.rows, self._nest_iterations):
            tiles = ceil_div(int(steps.counts[low]), self.rows)
            for first_block, blocks in launches(tiles * self.parts, (high - low) * block_work):
                self.kernel(blocks, first_block, steps.rows, low, high, *buffers)

"""The block-persistent strategy: one block carries a few rows through all the steps, and needs no other block.

See kernels_cl/gpu/block_persistent.cl.
"""

from __future__ import annotations

from collections.abc import Sequence

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter, column_index, epilogue_reads, reduce_rows
from rnnx.backends.codegen.gpu.strategies.phases import reductions
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Strategy, Tile
from rnnx.backends.codegen.launch import ceil_div, launches
from rnnx.backends.ir.loop import At, Ref, Stage, Steps
from rnnx.backends.thresholds import gpu as thresholds

# A state's cache is double-buffered: its halves alternate as those of an At.PING and At.PONG slot do.
_HALVES = {At.OLD: At.PING, At.PING: At.PING, At.NEW: At.PONG, At.PONG: At.PONG}


class BlockPersistent(Strategy):
    """Every slot that a step reads is cached in shared memory. The `inputs` are those that the loop never writes."""

    def __init__(self, spec: LoopSpec, tile: Tile) -> None:
        super().__init__(spec, tile)
        read: list[Ref] = []
        for stage in self.loop.stages:
            read += [matmul.left for matmul in stage.matmuls] + epilogue_reads(stage)
        self.written_slots = {store.target.slot for stage in self.loop.stages for store in stage.stores}
        self.cached = list(dict.fromkeys(map(self._whole_row, read)))
        self.inputs = [ref for ref in self.cached if ref.slot not in self.written_slots and ref.at is not At.SHARED]
        self.prefetch_registers = [ceil_div(self.rows * ref.width, self.block_size) for ref in self.inputs]
        self.allocate_weights(reserved_registers=sum(self.prefetch_registers))

    def block_units(self, stage: Stage) -> int:
        return stage.units

    def _whole_row(self, ref: Ref) -> Ref:
        return Ref(ref.slot, ref.at, 0, self.loop.widths[ref.slot])

    def _is_state(self, ref: Ref) -> bool:
        return ref.slot in self.written_slots and ref.at in _HALVES

    def _cache_name(self, ref: Ref) -> str:
        """A slot that is only read may have two caches, as a state's history has for At.OLD and At.NEW."""
        return f"cache{ref.slot}" if ref.slot in self.written_slots else f"cache{ref.slot}_{ref.at.name.lower()}"

    def shared_buffers(self) -> dict[str, int]:
        buffers = super().shared_buffers()
        for ref in self.cached:
            rows = 1 if ref.at is At.SHARED else self.rows
            buffers[self._cache_name(ref)] = rows * ref.width * (2 if self._is_state(ref) else 1)
        return buffers

    @property
    def fits(self) -> bool:
        return super().fits and sum(self.prefetch_registers) <= thresholds.MAX_PREFETCH_REGISTERS

    def iterations(self) -> int:
        return super().iterations() + 2 * sum(count + 1 for count in self.prefetch_registers)

    def _cache_pointer(self, ref: Ref) -> str:
        """A pointer to a ref's first column in the block's first row."""
        if not self._is_state(ref):
            return f"({self._cache_name(ref)} + {ref.column})"
        half = f"(step[{_HALVES[ref.at].name}] ? {self.rows * self.loop.widths[ref.slot]} : 0)"
        return f"({self._cache_name(ref)} + {half} + {ref.column})"

    def _cache_element(self, ref: Ref) -> str:
        stride = 0 if ref.at is At.SHARED else self.loop.widths[ref.slot]
        return f"{self._cache_pointer(ref)}[r * {stride} + {column_index(ref)}]"

    def _fill_caches(self, emitter: Emitter) -> list[str]:
        """Fills the caches with what the slots hold when the launch starts."""
        lines = []
        for ref in self.cached:
            if ref in self.inputs or ref.at in (At.STEP, At.NEW):
                continue
            height = "step[LIVE]" if ref.at is At.OLD else "all_rows"
            rows = "1" if ref.at is At.SHARED else f"MIN(ROWS, {height} - first_row)"
            # Going backward, a row may become live at a step that reads either half.
            halves = [ref, ref._replace(at=At.PONG)] if ref.at is At.PING else [ref]
            for half in halves:
                cache, slot = self._cache_pointer(half), emitter.address(half, "first_row")
                lines.append(f"FILL_CACHE({cache}, {slot}, {rows} * {ref.width});")
        return lines

    def _prefetch(self, emitter: Emitter, step: str) -> list[str]:
        return [
            f"PREFETCH(prefetched{number}, {emitter.address(ref, 'first_row', step)}, {ref.width}, {step})"
            for number, ref in enumerate(self.inputs)
        ]

    def _commit_prefetch(self) -> list[str]:
        return [
            f"COMMIT_PREFETCH(prefetched{number}, {self._cache_name(ref)}, {ref.width})"
            for number, ref in enumerate(self.inputs)
        ]

    def _stage(self, emitter: Emitter, stage: Stage) -> str:
        cached_slots = {ref.slot for ref in self.cached}

        def lvalue(ref: Ref) -> str:
            in_slot = emitter.element(ref)
            return f"{in_slot} = {self._cache_element(ref)}" if ref.slot in cached_slots else in_slot

        matmuls = []
        for number, tiling, results in emitter.matmuls(stage):
            left = tiling.matmul.left
            pointer, pitch, aligned = self._cache_pointer(left), self.loop.widths[left.slot], emitter.is_aligned(left)
            matmuls.append(emitter.persistent_matmul(number, results, pointer, left.width, pitch, aligned))
        reducing = ""
        if stores := reductions(stage):
            value = "scratch[(r * REDUCTIONS + reduction) * MAX_LENGTH + i]"
            finish = [f"if (reduction == {i}) {lvalue(store.target)} = total;" for i, store in enumerate(stores)]
            reducing = reduce_rows(stores, stage.units, "MAX_LENGTH", value, finish)
        inputs = [self._cache_element(ref) for ref in epilogue_reads(stage)]
        return source.fill(
            "gpu/block_persistent_stage",
            units=str(stage.units),
            matmuls=matmuls,
            epilogue=emitter.thread_epilogue(stage, stage.units, "unit", inputs, lvalue),
            reductions=reducing,
        )

    def body(self, emitter: Emitter) -> str:
        return source.fill(
            "gpu/block_persistent",
            parameters=emitter.parameters(),
            shared_buffers=emitter.shared_buffers(self.shared_buffers()),
            preload_weights=emitter.preload_weights(),
            registers=[f"real prefetched{number}[{size}];" for number, size in enumerate(self.prefetch_registers)],
            fill_caches=self._fill_caches(emitter),
            prefetch_first=self._prefetch(emitter, "step"),
            commit_prefetch=self._commit_prefetch(),
            prefetch_next=self._prefetch(emitter, "next"),
            stages=[self._stage(emitter, stage) for stage in self.loop.stages],
        )

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        buffers = self.buffers(steps, slots, weights)
        for low, high in self.step_ranges(len(steps), steps.rows):
            tiles = ceil_div(int(steps.counts[low]), self.rows)
            for first_block, blocks in launches(tiles, (high - low) * self.rows * self.block_weights):
                self.kernel(blocks, first_block, steps.rows, low, high, *buffers)

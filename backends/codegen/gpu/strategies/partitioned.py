"""What the grid-persistent and the per-step strategies share: several blocks split the units of each tile of rows."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.strategies.emitter import (
    Emitter,
    enumerators,
    epilogue_reads,
    reduce_rows,
    reduction_threads,
)
from rnnx.backends.codegen.gpu.strategies.nests import RowSplit
from rnnx.backends.codegen.gpu.strategies.phases import Phase, phases_of, reductions
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Strategy, Tile
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import At, Stage, Steps, Store


class Partitioned(Strategy):
    """A partition is the `blocks` blocks that work on one tile of rows. `partitions` of them should fill the device."""

    unit_multiple = QUAD  # a block's units are rounded up to this

    def __init__(self, spec: LoopSpec, tile: Tile, partitions: int) -> None:
        self.partition_cores = max(1, spec.device.limits.cores // partitions)
        super().__init__(spec, tile)
        self.phases = phases_of(self.loop)
        self.reductions = reductions(*self.loop.stages)
        self.split_for = functools.lru_cache(maxsize=256)(self._best_split)

    @abc.abstractmethod
    def splits(self, rows: int) -> list[RowSplit]:
        """The ways in which blocks may share each row's nests."""

    @abc.abstractmethod
    def cycles_when_split(self, rows: int, split: RowSplit) -> int:
        """Of a step's nests and barriers."""

    @abc.abstractmethod
    def matmuls(self, emitter: Emitter, stage: Stage) -> list[str]:
        """C that leaves the results of a stage's matmuls in `gates`, for the current tile."""

    def _best_split(self, rows: int) -> RowSplit:
        return min(self.splits(rows), key=functools.partial(self.cycles_when_split, rows))

    def cycles(self, rows: int) -> float:
        return self.vector_cycles(rows) + self.cycles_when_split(rows, self.split_for(rows))

    def barriers(self, split: RowSplit) -> list[bool]:
        """Whether there is one between the blocks before each phase."""
        return [
            phase.needs_barrier
            or (phase.is_nest and self.nests.wait_between(before.stages[0], phase.stages[0], split.parts))
            for before, phase in itertools.pairwise([self.phases[-1], *self.phases])
        ]

    def block_units(self, stage: Stage) -> int:
        even_split = ceil_div(stage.units, self.unit_multiple * self.partition_cores) * self.unit_multiple
        one_per_thread = max(1, self.device.schedule.group // self.rows)
        return min(even_split, one_per_thread, stage.units, self.tile.max_units or stage.units)

    def defines(self) -> dict[str, int]:
        return {**super().defines(), "BLOCKS": self.blocks, "PHASES": len(self.phases)}

    def shared_buffers(self) -> dict[str, int]:
        """It adds `totals`, the results of the reductions that a phase finishes."""
        buffers = super().shared_buffers()
        buffers["totals"] = self.rows * max(len(phase.finishes) for phase in self.phases)
        buffers["partials"] = max(buffers["partials"], buffers["totals"] * reduction_threads(self.blocks))
        return buffers

    def _block_partial(self, row: str, first: Store, block: str) -> str:
        """A block's partial result of the `reduction`-th reduction after `first`.

        `block_partials` is in global memory, with the shape (2, rows, reductions, blocks). It is double-buffered, since
        one block may begin the next step while another still reads this step's.
        """
        line = f"(step[PONG] + {row}) * {len(self.reductions)} + {self.reductions.index(first)} + reduction"
        return f"block_partials[({line}) * BLOCKS + {block}]"

    def _begin_reductions(self, stage: Stage) -> str:
        """Each block reduces its own units."""
        stores = reductions(stage)
        length = "MIN(BLOCK_UNITS, UNITS - block * BLOCK_UNITS)"
        value = "scratch[(r * REDUCTIONS + reduction) * BLOCK_UNITS + i]"
        finish = [f"{self._block_partial('row', stores[0], 'block')} = total;"]
        return "SYNC_LOCAL;\n" + reduce_rows(stores, self.block_units(stage), length, value, finish)

    def _finish_reductions(self, emitter: Emitter, stores: Sequence[Store]) -> str:
        """Each block combines the partial results of all, into `totals`. The first also writes them to their slots."""
        finish = ["totals[reduction * ROWS + r] = total;"]
        for number, store in enumerate(stores):
            finish.append(f"if (block == 0 && reduction == {number}) {emitter.element(store.target)} = total;")
        return reduce_rows(stores, self.blocks, "BLOCKS", self._block_partial("first_row + r", stores[0], "i"), finish)

    def _stage(self, emitter: Emitter, phase: Phase, stage: Stage) -> str:
        totals = {store.target: f"totals[{i} * ROWS + row - first_row]" for i, store in enumerate(phase.finishes)}
        loads = [totals.get(ref) or emitter.element(ref) for ref in epilogue_reads(stage)]
        inputs = [f"in[{number}]" for number in range(len(loads))]
        block_units = self.block_units(stage)
        return source.fill(
            "gpu/partitioned_stage",
            sizes=enumerators({"UNITS": stage.units, "BLOCK_UNITS": block_units, "LOADS": len(loads)}),
            loads=[f"{name} = {load};" for name, load in zip(inputs, loads, strict=True)],
            matmuls=self.matmuls(emitter, stage),
            epilogue=emitter.thread_epilogue(stage, block_units, "block_unit", inputs, emitter.element),
            reductions=self._begin_reductions(stage) if reductions(stage) else "",
        )

    def phase(self, emitter: Emitter, number: int) -> str:
        phase = self.phases[number]
        if phase.is_nest:
            passes = self.nests.source(phase.stages[0], emitter)
            return source.fill("gpu/partitioned_nest", number=str(number), passes=passes)
        return source.fill(
            "gpu/partitioned_phase",
            number=str(number),
            totals=self._finish_reductions(emitter, phase.finishes) if phase.finishes else "",
            stages=[self._stage(emitter, phase, stage) for stage in phase.stages],
        )

    def parts(self, emitter: Emitter) -> str:
        return emitter.split_dim(emitter.parts) if self.nests else "1"

    def parameters(self, emitter: Emitter) -> str:
        return emitter.parameters("GLOBAL real *block_partials")

    def buffers(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array], parts: int) -> list[Any]:
        block_partials = self.device.empty((steps.height(At.PONG), len(self.reductions), self.blocks), self.dtype)
        return super().buffers(steps, [*slots, block_partials], weights, parts)

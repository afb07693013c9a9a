"""The global-memory strategy, which runs any loop with axes, such as attention. See kernels_cl/gpu/nests.cl."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from rnnx.backends.array import INT32, Array, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.contraction import Batched, fills_tiles
from rnnx.backends.codegen.dependences import as_nests, independent_parts
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu.contraction import GpuContraction
from rnnx.backends.codegen.gpu.launch import COUNTER_INTS, max_steps_per_launch
from rnnx.backends.codegen.gpu.nest_passes import NestPass, passes_of
from rnnx.backends.codegen.gpu.solver_pass import SolverPass
from rnnx.backends.codegen.launch import Kernel, ceil_div, launches
from rnnx.backends.codegen.loop_source import STEP_DEFINES, LoopSource, step_table
from rnnx.backends.codegen.solver import solver_functions
from rnnx.backends.ir.loop import Loop, Steps
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.packed_weights import pack_cached
from rnnx.backends.thresholds import gpu as thresholds


class RowSplit(NamedTuple):
    """How each row of the batch is split between blocks."""

    blocks: int
    sync: Literal["none", "barrier", "launch"]  # after each stage: not at all, at a grid barrier, or by a new launch


class GpuNests:
    def __init__(self, device: KernelDevice, loop: Loop, dtype: DType) -> None:
        self.device, self.loop, self.dtype = device, loop, dtype
        self.nests = as_nests(loop)
        group = device.schedule.group
        self.stage_passes: list[Sequence[NestPass | SolverPass]] = [
            [SolverPass(stage, group)] if stage.solver else passes_of(stage, group) for stage in self.nests.stages
        ]
        self.passes = [each for passes in self.stage_passes for each in passes]
        self.row_work = sum(stage.units for stage in self.nests.stages)
        self.parts = independent_parts(self.nests)
        self.contractions = {
            number: GpuContraction(device, Batched.of_stage(stage, self.nests), dtype)
            for number, stage in enumerate(self.nests.stages)
            if fills_tiles(stage)
        }
        self.choose = functools.lru_cache(maxsize=256)(self._choose)
        self._kernel = functools.cache(self._build)
        self._steps_per_launch = functools.cache(self._count_steps_per_launch)

    def _count_steps_per_launch(self, blocks: int) -> int:
        iterations = sum(each.iterations(blocks, self.dtype.itemsize) for each in self.passes)
        return max_steps_per_launch(self.device.limits, iterations + 2)

    def _candidates(self, rows: int) -> list[RowSplit]:
        limits, max_blocks = self.device.limits, thresholds.NEST_MAX_BLOCKS_PER_ROW
        # Blocks that each have whole independent parts, such as heads, never need each other's results.
        found = [RowSplit(n, "none") for n in range(1, min(self.parts, max_blocks) + 1) if self.parts % n == 0]
        for power in range(1, max_blocks.bit_length()):
            blocks = 1 << power
            found.append(RowSplit(blocks, "launch"))
            if limits.has_grid_barrier and rows * blocks <= limits.cores:  # so that all blocks are resident
                found.append(RowSplit(blocks, "barrier"))
        return [split for split in found if self._steps_per_launch(split.blocks)]

    def _cycles_as_nest(self, number: int, rows: int, split: RowSplit) -> int:
        """The cost model's estimate for one stage."""
        cores = self.device.limits.cores
        waves = ceil_div(rows * split.blocks, thresholds.NEST_BLOCKS_PER_CORE * cores)
        work = waves * sum(each.cycles(split.blocks) for each in self.stage_passes[number])
        if number in self.contractions:  # which loads both operands of every product
            loads = 2 * rows * self.nests.stages[number].units
            work = max(work, loads // (thresholds.GLOBAL_LOADS_PER_CYCLE * min(cores, rows * split.blocks)))
        sync = {"none": 0, "barrier": thresholds.GRID_BARRIER_CYCLES, "launch": thresholds.LAUNCH_CYCLES}[split.sync]
        return work + sync

    def _cycles_on_tiles(self, number: int, rows: int, split: RowSplit) -> int:
        """It takes a launch, and the stages after it take another, unless each has its own anyway."""
        return self.contractions[number].cycles(rows) + (1 if split.sync == "launch" else 2) * thresholds.LAUNCH_CYCLES

    def tiled(self, rows: int, split: RowSplit) -> list[int]:
        """The contractions that are faster as one matmul over all the rows."""
        return [
            number
            for number in self.contractions
            if self._cycles_on_tiles(number, rows, split) < self._cycles_as_nest(number, rows, split)
        ]

    def _cycles(self, rows: int, split: RowSplit) -> int:
        """For one step."""
        tiled = self.tiled(rows, split)
        return sum(
            (self._cycles_on_tiles if number in tiled else self._cycles_as_nest)(number, rows, split)
            for number in range(len(self.stage_passes))
        )

    def _choose(self, rows: int) -> RowSplit:
        return min(self._candidates(rows), key=functools.partial(self._cycles, rows))

    @functools.cached_property
    def _source(self) -> tuple[str, list[int]]:
        """The kernel's, and the sizes that it reads."""
        emitter, stages = LoopSource(self.nests, self.dtype), []
        for number, passes in enumerate(self.stage_passes):
            stages += [each.source(number, emitter) for each in passes]
            stages.append("END_STAGE;")
        parameters, functions = ",\n".join(emitter.slot_parameters()), solver_functions(self.nests, "gpu")
        return source.fill("gpu/nests", functions=functions, parameters=parameters, stages=stages), emitter.dims

    def _build(self, cooperative: bool) -> tuple[Kernel, Any]:
        """The kernel, and a buffer of its sizes."""
        body, dims = self._source
        defines = {
            "COUNTER_INTS": COUNTER_INTS,
            "STAGES": len(self.stage_passes),
            "BACKWARD": int(self.loop.backward),
            "COOPERATIVE": int(cooperative),
            **STEP_DEFINES,
        }
        with recording.unrecorded():
            return self.device.compile("gpu_nests", body, self.dtype, **defines), self.device.ints(dims)

    def build(self) -> Kernel:
        return self._kernel(False)[0]

    @property
    def fits(self) -> bool:
        return self._steps_per_launch(thresholds.NEST_MAX_BLOCKS_PER_ROW) > 0

    def cycles(self, rows: int) -> float:
        """The cost model's estimate for one step."""
        return self._cycles(rows, self.choose(rows))

    @property
    def key(self) -> str:
        """Equal for plans that run the same kernel on the same sizes."""
        body, dims = self._source
        return f"{self.dtype} {self.loop.backward} {dims}\n{body}"

    def _all_slots(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> list[Array]:
        """The loop's slots, and those that `as_nests` adds: one for matmuls' results, and one for each weight."""
        found = [*slots, self.device.empty((steps.rows, self.nests.widths[len(slots)]), self.dtype)]
        for stage in self.loop.stages:
            for matmul in stage.matmuls:
                columns = weights[matmul.weight].narrow(1, matmul.column, matmul.gates * stage.units)
                found.append(pack_cached([columns], "dense", functools.partial(self.device.copy, columns)))
        return found

    def _ranges(self, length: int, rows: int, split: RowSplit, tiled: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The stages [begin, end) of each launch, numbered through all the steps."""
        stages = len(self.stage_passes)
        spans = launches(length, rows * self.row_work, self._steps_per_launch(split.blocks))
        alone = range(stages) if split.sync == "launch" else tiled
        bounds = {length * stages, *(low * stages for low, _ in spans)}
        bounds.update(step * stages + number + end for step in range(length) for number in alone for end in (0, 1))
        return itertools.pairwise(sorted(bounds))

    def _contract(self, number: int, steps: Steps, step: int, slots: Sequence[Array]) -> None:
        stage = self.nests.stages[number]
        left, right, result = (
            slots[ref.slot].view((1,), (0,), int(steps.table[ref.at][step]) * self.nests.widths[ref.slot] + ref.column)
            for ref in stage.refs
        )
        self.contractions[number](int(steps.counts[step]), left, right, result, stage.stores[0].add)

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        rows, stages = int(steps.counts[0]), len(self.stage_passes)
        blocks, sync = split = self.choose(rows)
        tiled = self.tiled(rows, split)
        kernel, dims = self._kernel(sync == "barrier")
        all_slots = self._all_slots(steps, slots, weights)
        buffers = [dims, step_table(self.device, steps), *(slot.storage.data for slot in all_slots)]
        counts = steps.counts[:: -1 if self.loop.backward else 1].tolist()
        for begin, end in self._ranges(len(steps), rows, split, tiled):
            turn, number = divmod(begin, stages)
            if number in tiled:
                self._contract(number, steps, len(steps) - 1 - turn if self.loop.backward else turn, all_slots)
                continue
            live = max(counts[begin // stages], counts[(end - 1) // stages])
            if sync == "barrier":
                arrivals = self.device.full((live, COUNTER_INTS), 0, INT32)
                kernel(live * blocks, 0, blocks, begin, end, len(steps), arrivals.storage.data, *buffers)
                continue
            for first_block, count in launches(live * blocks, self.row_work // blocks):
                kernel(count, first_block, blocks, begin, end, len(steps), dims, *buffers)  # `arrivals` is not read

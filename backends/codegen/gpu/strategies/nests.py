"""The stages with axes in a loop, which every strategy runs in the same way between its matmuls."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import NamedTuple

from rnnx.backends.codegen import source
from rnnx.backends.codegen.dependences import independent_parts
from rnnx.backends.codegen.gpu import lanes
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter
from rnnx.backends.codegen.gpu.strategies.nest_passes import Block, NestPass, passes_of
from rnnx.backends.codegen.gpu.strategies.solver_pass import SolverPass
from rnnx.backends.codegen.solver import solver_functions
from rnnx.backends.ir.loop import Loop, Ref, Stage
from rnnx.backends.thresholds import gpu as thresholds


class RowSplit(NamedTuple):
    """How many blocks split the outputs of each row's nests."""

    parts: int = 1
    waits: bool = False  # they need each other's results, and so a barrier between nests


class Nests:
    def __init__(self, loop: Loop, block: Block) -> None:
        self.loop, self.block = loop, block
        self.stages = [stage for stage in loop.stages if stage.axes]
        self.passes: dict[Stage, list[NestPass] | list[SolverPass]] = {
            stage: [SolverPass(stage, block)] if stage.solver else passes_of(stage, block) for stage in self.stages
        }
        self.row_elements = sum(stage.units for stage in self.stages)

    def __bool__(self) -> bool:
        return bool(self.stages)

    @functools.cached_property
    def independent_parts(self) -> int:
        """Such as heads or channels, which never need each other's results."""
        return independent_parts(Loop(tuple(self.stages), self.loop.widths, self.loop.backward)) if self else 1

    def split(self, parts: int) -> RowSplit:
        return RowSplit(parts, waits=self.independent_parts % parts != 0)

    def splits(self, max_parts: int) -> list[RowSplit]:
        """The fewest parts first."""
        independent = self.independent_parts
        counts = {parts for parts in range(1, min(independent, max_parts) + 1) if independent % parts == 0}
        counts.update(1 << power for power in range(max_parts.bit_length()) if self)
        return [self.split(parts) for parts in sorted(counts)]

    def parts_of(self, stage: Stage, parts: int) -> int:
        """How many of a row's blocks work on a nest. If they would have to wait, the first takes a small one alone."""
        return 1 if stage.units <= thresholds.NEST_MIN_PART_ELEMENTS and self.split(parts).waits else parts

    def wait_between(self, first: Stage, second: Stage, parts: int) -> bool:
        return self.split(parts).waits and max(self.parts_of(first, parts), self.parts_of(second, parts)) > 1

    def transfer_cycles(self, stage: Stage, parts: int, cached: Container[Ref] = ()) -> int:
        """How long a core takes to move one part of one row to and from global memory."""
        moved = sum(min(ref.width, stage.units) for ref in stage.refs if ref not in cached)
        return moved // self.parts_of(stage, parts) // thresholds.GLOBAL_LOADS_PER_CYCLE

    def cycles(self, stage: Stage, parts: int, cached: Container[Ref] = ()) -> int:
        """The cost model's estimate for a block that has one part of one row."""
        is_near = all(ref in cached for ref in stage.loads)
        latency = thresholds.SHARED_LATENCY_CYCLES if is_near else thresholds.GLOBAL_LATENCY_CYCLES
        waiting = sum(each.cycles(self.parts_of(stage, parts), latency) for each in self.passes[stage])
        return max(waiting, self.transfer_cycles(stage, parts, cached))

    def iterations(self, parts: int) -> int:
        """A bound on a thread's loop iterations for one row."""
        return sum(
            each.iterations(self.parts_of(stage, parts)) + 2 for stage in self.stages for each in self.passes[stage]
        )

    def functions(self) -> str:
        """C that precedes the kernel."""
        if not self:
            return ""
        return source.read("gpu/nests") + lanes.text(self.block.limits) + solver_functions(self.loop, "gpu")

    def source(self, stage: Stage, emitter: Emitter) -> list[str]:
        """C for the block's `part` of one `row`. A barrier must follow it."""
        return [each.source(emitter, self.parts_of(stage, emitter.parts)) for each in self.passes[stage]]

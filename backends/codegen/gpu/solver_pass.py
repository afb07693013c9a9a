"""A solver as a pass of a GPU's loop. See kernels_cl/gpu/solver.cl."""

from __future__ import annotations

from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.loop_source import LoopSource
from rnnx.backends.codegen.solver import solver_arguments
from rnnx.backends.ir.loop import Stage
from rnnx.backends.thresholds import gpu as thresholds


class SolverPass:
    """It has the methods of a `NestPass`."""

    def __init__(self, stage: Stage, block_size: int) -> None:
        assert stage.solver is not None
        self.stage, self.solver, self.block_size = stage, stage.solver, block_size

    def _rounds(self, blocks: int) -> int:
        """How many columns each thread works on, one after another."""
        solver = self.solver
        return ceil_div(ceil_div(solver.matrices, blocks) * (solver.size + solver.columns + 1), self.block_size)

    def cycles(self, blocks: int) -> int:
        """The cost model's estimate: a wait for memory at each pivot, on the way down and on the way back."""
        return self._rounds(blocks) * 2 * self.solver.size * thresholds.GLOBAL_LATENCY_CYCLES

    def iterations(self, blocks: int, itemsize: int) -> int:
        """A bound on a thread's loop iterations: three triangles, and what entering their loops counts as."""
        return (self._rounds(blocks) + 1) * 2 * (self.solver.size + 3) ** 2

    def source(self, stage_number: int, emitter: LoopSource) -> str:
        runs = f"first_stage <= {stage_number} && {stage_number} < end_stage"
        return f"run_solver({solver_arguments(self.stage, emitter)}, block, blocks, {runs});"

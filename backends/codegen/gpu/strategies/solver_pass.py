"""A solver as a pass of a GPU's loop. See kernels_cl/gpu/solver.cl."""

from __future__ import annotations

from rnnx.backends.codegen.gpu.strategies.emitter import Emitter
from rnnx.backends.codegen.gpu.strategies.nest_passes import Block
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.solver import solver_arguments
from rnnx.backends.ir.loop import Stage
from rnnx.backends.thresholds import gpu as thresholds


class SolverPass:
    """It has the methods of a `NestPass`, and always works in global memory."""

    def __init__(self, stage: Stage, block: Block) -> None:
        assert stage.solver is not None
        self.stage, self.solver, self.block = stage, stage.solver, block

    def _rounds(self, parts: int) -> int:
        """How many columns each thread works on, one after another."""
        solver = self.solver
        return ceil_div(ceil_div(solver.matrices, parts) * (solver.size + solver.columns + 1), self.block.size)

    def cycles(self, parts: int, latency: int) -> int:
        """The cost model's estimate: a wait for memory at each pivot, on the way down and on the way back."""
        return self._rounds(parts) * 2 * self.solver.size * thresholds.GLOBAL_LATENCY_CYCLES

    def iterations(self, parts: int) -> int:
        """A bound on a thread's loop iterations: three triangles, and what entering their loops counts as."""
        return (self._rounds(parts) + 1) * 2 * (self.solver.size + 3) ** 2

    def source(self, emitter: Emitter, parts: int) -> str:
        share = emitter.split_dim(ceil_div(self.solver.matrices, parts))
        return f"run_solver({solver_arguments(self.stage, emitter)}, part, {share});"

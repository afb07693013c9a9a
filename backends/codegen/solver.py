"""Calls of a solver, in the loops of both schedules. See kernels_cl/cpu/solver.cl and kernels_cl/gpu/solver.cl."""

from __future__ import annotations

import typing

from rnnx.backends.codegen import source
from rnnx.backends.codegen.loop_source import LoopSource
from rnnx.backends.ir.loop import Loop, Stage
from rnnx.backends.ir.solver import Kind


def solver_functions(loop: Loop, schedule: str) -> str:
    """Nothing, unless the loop has a solver."""
    files = ("math/solver", f"{schedule}/solver") if any(stage.solver for stage in loop.stages) else ()
    return "".join(map(source.read, files))


def solver_arguments(stage: Stage, text: LoopSource) -> str:
    """Those that both schedules' `run_solver` start with, for the current `row`."""
    solver, a, b = stage.solver, stage.loads[0], stage.loads[-1]
    assert solver is not None
    kind = typing.get_args(Kind).index(solver.kind)
    sizes = f"dims + {len(text.dims)}"
    text.dims += [kind, solver.size, solver.columns, solver.matrices, int(solver.unit_diagonal), solver.stride]
    text.dims += [*a.strides, *b.strides]
    return ", ".join([sizes, *(text.address(ref, "row") for ref in (a, b, stage.stores[0].target))])

"""How many steps of a time loop one launch on a GPU may hold."""

from __future__ import annotations

from rnnx.backends.codegen.launch import LOOP_CAP, Limits
from rnnx.backends.ir.expr import Call, Program, nodes
from rnnx.backends.thresholds import gpu as thresholds

COUNTER_INTS = 32  # each grid barrier's counter has a cache line to itself
_MAX_ITERATIONS = LOOP_CAP * 7 // 8  # of a thread in one launch, where loops are capped
_FMOD_ITERATIONS = {4: 258, 8: 4202}  # of rx_fmod's loops at the worst, by the bytes of a float


def iterations_per_element(program: Program, itemsize: int) -> int:
    """A bound on the loop iterations that one element takes, including one of the loop over the elements."""
    functions = [node.function for node in nodes(program) if isinstance(node, Call)]
    divisions = sum(function in ("fmod", "remainder", "floor_divide") for function in functions)
    return 1 + divisions * _FMOD_ITERATIONS[itemsize]


def max_steps_per_launch(limits: Limits, step_iterations: int, setup_iterations: int = 0) -> int:
    """For a thread that makes so many loop iterations in each step, and before the first. 0 if one step is too long."""
    if not limits.loops_are_capped:
        return thresholds.MAX_STEPS_PER_LAUNCH
    return min(thresholds.MAX_STEPS_PER_LAUNCH, (_MAX_ITERATIONS - setup_iterations) // step_iterations)

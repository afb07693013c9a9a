"""How much work one launch on a GPU may hold."""

from __future__ import annotations

from collections.abc import Iterator

from rnnx.backends.codegen.launch import LOOP_CAP, Limits
from rnnx.backends.ir.expr import Program, nodes

MOST_GROUPS = 65_535
# A desktop's watchdog ends a kernel that runs for seconds. The weakest GPUs do this many in a fifth of one.
PRODUCTS_TO_A_LAUNCH = 1 << 32
LAUNCH_CYCLES, BARRIER_CYCLES = 15_000, 2000
COUNTER_INTS = 32  # a cache line to each barrier between groups
_STEPS_TO_A_LAUNCH = 4096  # however little they do, so that no watchdog loses patience
_ITERATIONS_TO_A_LAUNCH = LOOP_CAP * 7 // 8
_DIVISION_ITERATIONS = {4: 258, 8: 4202}  # of rx_fmod at the worst, by the bytes of a float


def iterations_of(program: Program, itemsize: int) -> int:
    """A bound on the loops that one element takes, that over the elements included."""
    divisions = sum(node.op in ("fmod", "remainder", "floor_divide") for node in nodes(program))
    return 1 + divisions * _DIVISION_ITERATIONS[itemsize]


def steps_to_a_launch(limits: Limits, iterations: int, setting_up: int = 0) -> int:
    """For so many iterations of an item's loops in a step, and before the first."""
    if not limits.loops_are_capped:
        return _STEPS_TO_A_LAUNCH
    return min(_STEPS_TO_A_LAUNCH, (_ITERATIONS_TO_A_LAUNCH - setting_up) // iterations)


def launches(parts: int, products_each: int, most: int | None = None) -> Iterator[tuple[int, int]]:
    """(first part, number of parts) for each launch. The parts are groups, unless `most` gives another bound."""
    each = max(1, min(most or MOST_GROUPS, PRODUCTS_TO_A_LAUNCH // max(products_each, 1)))
    return ((first, min(each, parts - first)) for first in range(0, parts, each))

"""How many of a CPU's cores a launch uses."""

from __future__ import annotations

import math

from rnnx.backends.codegen.launch import Limits


def cores_for(limits: Limits, work: int, wake_cost: int) -> int:
    """How many cores are worth waking for `work`. `wake_cost` is the work, in the same unit, that pays for one."""
    if not limits.wakes_serially:
        return max(1, min(limits.cores, work // wake_cost))
    # The launch takes about work / cores + cores * wake_cost / 2, which is lowest here.
    best = max(1, math.isqrt(2 * work // wake_cost))
    if best >= limits.cores:
        return limits.cores
    return 1 << (best.bit_length() - 1)  # a power of two divides into teams

"""Where this process stands among those of its job on the same host, so that each takes its own device and cores."""

from __future__ import annotations

import os
from collections.abc import Sequence

place = 0  # set before any device is opened


def in_turn(numbers: Sequence[int]) -> list[int]:
    """Devices that are alike, starting from this process's own."""
    first = place % len(numbers) if numbers else 0
    return [*numbers[first:], *numbers[:first]]


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def share_cores(number: int, sharers: int) -> int:
    """Keep this process to its share of the cores that it may use, and return how many that is."""
    cores = usable_cores()
    first, end = (len(cores) * n // sharers for n in (number, number + 1))
    own = cores[first : max(end, first + 1)]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, own)  # threads that drivers start later inherit it
    return len(own)

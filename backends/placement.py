"""The host's cores, and where this process stands among those of its job there, so that each takes its own share."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import platform
from collections.abc import Sequence
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")

place = 0  # set before any device is opened


def in_turn(numbers: Sequence[int]) -> list[int]:
    """Devices that are alike, starting from this process's own."""
    first = place % len(numbers) if numbers else 0
    return [*numbers[first:], *numbers[:first]]


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def core_count() -> int:
    """How many cores can be kept busy. A container may see all the host's, and have time on only a few."""
    cores = len(usable_cores())
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups v2, and v1
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def _described(field: str) -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(field):
                return line.partition(":")[2].strip()
    return ""


def processor_name() -> str:
    return _described("model name") or platform.machine()


def processor_flags() -> list[str]:
    """An x86's sets of instructions, as Linux names them."""
    return _described("flags").split()


def _cache_bytes(level: int) -> int:
    return (
        int(Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").read_text().strip().removesuffix("K")) << 10
    )


def core_cache_bytes() -> int:
    """The size of a core's second-level cache."""
    with contextlib.suppress(OSError, ValueError):
        return min(max(_cache_bytes(2), 256 << 10), 2 << 20)  # a larger one is shared
    return 512 << 10


@functools.cache
def quick_shared_bytes() -> int:
    """How much a core can read again and again, nearly as quickly as from its own cache, or 0 if that is not known.

    AMD's third level is that quick, and a stream can count on half of it. Intel's is several times slower.
    """
    with contextlib.suppress(OSError, ValueError):
        if _described("vendor_id") == "AuthenticAMD":
            return min(_cache_bytes(3), 32 << 20) // 2  # a larger one is that of several groups of cores
    return 0


def share_cores(number: int, sharers: int) -> int:
    """Keep this process to its share of the cores that it may use, and return how many that is."""
    cores = usable_cores()
    first, end = (len(cores) * n // sharers for n in (number, number + 1))
    own = cores[first : max(end, first + 1)]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, own)  # threads that drivers start later inherit it
    return len(own)

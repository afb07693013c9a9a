"""The host's cores and caches, and this process's share of them where several ranks run on one host."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rnnx.backends.runtime import openmp

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


class _Share(NamedTuple):
    cores: list[int]
    busy: int  # how many of them at once


# A rank of a job sets both before any device is opened.
local_rank = 0  # among the ranks on this host
_share: _Share | None = None


def in_turn(numbers: Sequence[int]) -> list[int]:
    """Devices that are alike, starting from this process's own."""
    first = local_rank % len(numbers) if numbers else 0
    return [*numbers[first:], *numbers[:first]]


def usable_cores() -> list[int]:
    """The process's cores. OpenMP may have pinned the calling thread to just one of its `OMP_PLACES`."""
    if _share is not None:
        return _share.cores
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    cores, places = os.sched_getaffinity(0), openmp.places()
    return sorted(cores.union(*places) if cores in places else cores)


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Threads that start inside the block may run on all the usable cores, wherever the calling one is pinned."""
    if not openmp.binds_threads():
        yield
        return
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, usable_cores())
        yield
    finally:
        os.sched_setaffinity(0, before)


def _control_groups() -> set[Path]:
    """The process's own, and those above them. In a container, its own is usually the root."""
    groups = {Path()}
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    return groups


def _quotas() -> Iterator[int]:
    """The CPU quotas of the process's control groups, in cores."""
    for group in _control_groups():
        version_2 = [_CGROUP / group / "cpu.max"]
        version_1 = [_CGROUP / "cpu" / group / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        for files in (version_2, version_1):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in file.read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)


def core_count() -> int:
    """How many cores can be kept busy. A container may see all the host's, and have time on only a few."""
    return min([len(usable_cores()), *_quotas()]) if _share is None else _share.busy


def _cpuinfo(field: str) -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(field):
                return line.partition(":")[2].strip()
    return ""


def processor_name() -> str:
    return _cpuinfo("model name") or platform.machine()


def processor_flags() -> list[str]:
    """An x86's sets of instructions, as Linux names them."""
    return _cpuinfo("flags").split()


def _cache_bytes(level: int) -> int:
    size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").read_text()
    return int(size.strip().removesuffix("K")) << 10


def core_cache_bytes() -> int:
    """The size of a core's second-level cache."""
    with contextlib.suppress(OSError, ValueError):
        return min(max(_cache_bytes(2), 256 << 10), 2 << 20)  # a larger one is shared
    return 512 << 10


@functools.cache
def fast_shared_cache_bytes() -> int:
    """How much a core can read again and again, nearly as quickly as from its own cache, or 0 if that is not known.

    AMD's third level is that quick, and a stream can count on half of it. Intel's is several times slower.
    """
    with contextlib.suppress(OSError, ValueError):
        if _cpuinfo("vendor_id") == "AuthenticAMD":
            return min(_cache_bytes(3), 32 << 20) // 2  # a larger one is that of several groups of cores
    return 0


def share_cores(number: int, sharers: int) -> int:
    """Keep this process to its share of the cores and of any quota, and return how many cores it can keep busy."""
    global _share

    def part_of(count: int) -> range:
        first, end = (count * n // sharers for n in (number, number + 1))
        return range(first, max(end, first + 1))

    cores = usable_cores()
    own = [cores[i] for i in part_of(len(cores))]
    _share = _Share(own, min(len(own), len(part_of(core_count()))))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, own)  # threads that drivers start later inherit it
    return _share.busy

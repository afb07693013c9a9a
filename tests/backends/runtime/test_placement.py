"""How many cores a process takes: in a container, and beside the other ranks of its job."""

import os

import pytest

from rnnx.backends.runtime import placement
from tests.helpers import python


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def host(monkeypatch, tmp_path):
    """The folder of control groups of a host with 16 cores and no calls for affinity."""
    monkeypatch.setattr(placement, "_CGROUP", tmp_path)
    monkeypatch.setattr(placement, "_OWN_CGROUPS", tmp_path / "own", raising=False)
    monkeypatch.setattr(placement, "_share", None, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    return tmp_path


@pytest.mark.parametrize(
    "files, cores",
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"own": "0::/jobs/7\n", "jobs/7/cpu.max": "max 100000\n", "jobs/cpu.max": "400000 100000\n"}, 4),
        ({"own": "0::/jobs/7\n", "jobs/7/cpu.max": "200000 100000\n", "jobs/8/cpu.max": "100000 100000\n"}, 2),
        ({"own": "2:cpu,cpuacct:/a\n", "cpu/a/cpu.cfs_quota_us": "500", "cpu/a/cpu.cfs_period_us": "100"}, 5),
    ],
)
def test_a_quota_limits_the_cores(host, files, cores):
    write(host, files)
    assert placement.core_count() == cores


@pytest.mark.parametrize(
    "quota, rank, ranks, cores", [("max", 1, 4, 4), ("max", 2, 3, 6), ("max", 19, 20, 1), (4, 1, 2, 2), (1, 0, 2, 1)]
)
def test_ranks_divide_the_cores_and_the_quota_where_they_cannot_be_pinned(host, quota, rank, ranks, cores):
    write(host, {"cpu.max": f"{quota} 1\n"})
    assert (placement.share_cores(rank, ranks), placement.core_count()) == (cores, cores)


IN_A_CONTAINER = """
import pathlib, sys, rnnx
from rnnx.backends.runtime import placement
placement._CGROUP = pathlib.Path(sys.argv[1])
print(rnnx.device().limits.cores, rnnx.device()._handle.max_compute_units)
"""


@pytest.mark.on("opencl:pocl")
def test_pocl_keeps_to_a_containers_quota(device, tmp_path):
    write(tmp_path, {"cpu.max": "100000 100000\n"})
    result = python("-c", IN_A_CONTAINER, tmp_path, RNNX_BACKEND=device._spec)
    assert result.stdout == "1 1\n", result.stderr

"""How the CPU schedule shares work between cores, and processors other than this one."""

import pytest

import rnnx
from rnnx import nn
from rnnx.backends.kernels import cpu_loop
from rnnx.backends.kernels.cpu_loop import CpuLoop
from tests import workload
from tests.helpers import assert_close, normal
from tests.targets import with_limits

pytestmark = pytest.mark.on("opencl:pocl")


def assert_trains_like_numpy(device, **sizes):
    with rnnx.use(device):
        got = workload.train(**sizes)
    with rnnx.use("numpy"):
        assert_close(got, workload.train(**sizes))


@pytest.mark.on("opencl:pocl", "opencl:intel")
@pytest.mark.parametrize("cores, members", [(2, 2), (6, 3), (5, 5)])
@pytest.mark.parametrize("sizes", [{"hidden": 150, "rows": 1, "steps": 40}, {"hidden": 37, "rows": 203}])
def test_teams_agree_with_numpy_even_with_more_members_than_cores(device, monkeypatch, cores, members, sizes):
    monkeypatch.setattr(device, "limits", device.limits._replace(cores=cores))
    monkeypatch.setattr(CpuLoop, "members", lambda *args: members)
    monkeypatch.setattr(cpu_loop, "_COST_TO_A_CORE", 1)
    assert_trains_like_numpy(device, **sizes)


@pytest.mark.parametrize(
    "cores, rows, hidden, members", [(2, 8, 64, 1), (2, 1, 16, 1), (2, 1, 256, 2), (2, 16, 512, 2), (8, 32, 300, 2)]
)
def test_units_are_shared_out_for_few_rows_or_large_weights(device, monkeypatch, cores, rows, hidden, members):
    chosen, choose = [], CpuLoop.members
    monkeypatch.setattr(device, "limits", device.limits._replace(cores=cores, cache_bytes=1 << 20))
    monkeypatch.setattr(CpuLoop, "members", lambda *args: chosen.append(choose(*args)) or 1)
    monkeypatch.setattr(cpu_loop, "_COST_TO_A_CORE", 1)
    nn.LSTM(3, hidden)(normal(2, rows, 3))
    assert chosen == [members]


def test_vectors_of_eight_floats(device):
    assert_trains_like_numpy(with_limits(device, vector_bytes=32), layer_norm=False)

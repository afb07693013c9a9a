"""How the CPU schedule shares work between cores, and processors other than this one."""

import pytest

import rnnx
from rnnx import nn
from rnnx.backends.codegen.cpu.loop import CpuLoop
from rnnx.backends.thresholds import cpu as thresholds
from tests import workload
from tests.helpers import assert_close, normal
from tests.targets import with_limits

pytestmark = pytest.mark.on("cpu", "opencl:pocl")


def assert_trains_like_numpy(device, **sizes):
    with rnnx.use(device):
        got = workload.train(**sizes)
    with rnnx.use("numpy"):
        assert_close(got, workload.train(**sizes))


@pytest.mark.slow
@pytest.mark.on("cpu", "opencl:pocl", "opencl:intel")
@pytest.mark.parametrize("cores, team_size", [(2, 2), (6, 3), (5, 5)])
@pytest.mark.parametrize("sizes", [{"hidden": 150, "rows": 1, "steps": 40}, {"hidden": 37, "rows": 203}])
def test_teams_agree_with_numpy_even_with_more_threads_than_cores(device, monkeypatch, cores, team_size, sizes):
    monkeypatch.setattr(device, "limits", device.limits._replace(wake_macs=1, cores=cores))
    monkeypatch.setattr(CpuLoop, "team_size", lambda *args: team_size)
    assert_trains_like_numpy(device, **sizes)


@pytest.mark.parametrize(
    "cores, rows, hidden, team_size", [(2, 8, 64, 1), (2, 1, 16, 1), (2, 1, 256, 2), (2, 16, 512, 2), (8, 32, 300, 2)]
)
def test_units_are_shared_out_for_few_rows_or_large_weights(device, monkeypatch, cores, rows, hidden, team_size):
    chosen, choose = [], CpuLoop.team_size
    monkeypatch.setattr(device, "limits", device.limits._replace(wake_macs=1, cores=cores, cache_bytes=1 << 20))
    monkeypatch.setattr(CpuLoop, "team_size", lambda *args: chosen.append(choose(*args)) or 1)
    nn.LSTM(3, hidden)(normal(2, rows, 3))
    assert chosen == [team_size]


def test_vectors_of_eight_floats(device):
    assert_trains_like_numpy(with_limits(device, vector_bytes=32), layer_norm=False)


@pytest.mark.parametrize("team_size", [1, 2])
@pytest.mark.parametrize("launch_macs", [3_000, 300_000])
def test_work_cut_into_many_launches_agrees_with_numpy(device, monkeypatch, launch_macs, team_size):
    monkeypatch.setattr(thresholds, "MAX_LAUNCH_MACS", launch_macs)
    monkeypatch.setattr(CpuLoop, "team_size", lambda *args: team_size)
    assert_trains_like_numpy(with_limits(device, cores=4, wake_macs=1), rows=43, steps=20)


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    "work, multiplications",
    [
        (lambda: nn.RNN(1, 1024)(rnnx.ones(12_000, 4, 1)), 12_000 * 4 * 1024**2),
        (lambda: nn.RNN(1, 1024)(rnnx.ones(1, 50_000, 1)), 50_000 * 1024**2),
        (lambda: rnnx.ones(8000, 4000) @ rnnx.ones(4000, 4000), 8000 * 4000**2),
        (lambda: rnnx.ones(480, 500_000) @ rnnx.ones(500_000, 256), 480 * 500_000 * 256),
    ],
    ids=["many steps", "many rows", "a wide matmul", "a deep matmul"],
)
def test_long_work_returns_to_python_often_enough_for_ctrl_c(device, monkeypatch, work, multiplications):
    counting, launches = with_limits(device, cores=1), []
    monkeypatch.setattr(counting, "run", lambda *launch: launches.append(launch))  # nothing is computed
    with rnnx.use(counting), rnnx.no_grad():
        work()
    assert len(launches) >= multiplications / thresholds.MAX_LAUNCH_MACS > 10


def test_panels_of_ever_new_slices_take_bounded_memory(device):
    memory, query = nn.Parameter(normal(300, 64)), rnnx.tensor(normal(2, 64))
    with rnnx.no_grad():
        for end in range(1, 301):
            scores = query @ memory[:end].T
    assert_close(scores, query.numpy() @ memory.numpy().T)
    assert sum(kept.array.size for kept in memory._array.storage.cache.values()) < 5 * 300 * 64


def test_a_parameter_keeps_the_panels_of_its_parts_and_their_transposes(device):
    weight = nn.Parameter(normal(8, 64, 64))
    views = [view._array.broadcast((1, 64, 64)) for part in weight for view in (part, part.T)]
    first = list(map(device.schedule.matmuls.pack, views))
    assert all(device.schedule.matmuls.pack(view) is panels for view, panels in zip(views, first, strict=True))

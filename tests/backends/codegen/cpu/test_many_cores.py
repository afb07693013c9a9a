"""That 16 threads get even shares of a step, at a batch of 1 as at 64, and compute the right values."""

import math
import os

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.codegen.cpu import loop as cpu_loop
from rnnx.backends.thresholds import cpu as thresholds
from tests.backends.codegen.cpu import work_shares
from tests.backends.codegen.cpu.work_shares import CORES, many_cores, shares, training_step
from tests.engine.test_axes import Equation, assert_like_the_loop, inputs
from tests.helpers import assert_close, gradients, normal

pytestmark = pytest.mark.on("cpu")

MAX_IMBALANCE = {32: 1.3, 64: 1.8}  # by the bytes of a vector, of which a thread takes whole ones
SMALL_STEP_MACS = 50_000  # for each thread: about a microsecond, to which a further thread would add its own barriers
# At a batch of 1, a head has one thread, and nine barriers in a step pay for only so many.
FEWER_THREADS = {
    ("deltanet", (4, 64)): 4,
    ("deltanet", (12, 128)): 12,
    ("deltanet", (2, 256)): 2,
    ("convlstm", (16, 32)): 9,
}


@pytest.fixture
def launched(monkeypatch):
    """(loop, threads) of each launch."""
    found, launch = [], cpu_loop.CpuLoop._launch

    def spy(loop, launches, teams, team_size, *arrays):
        found.append((loop, teams * team_size))
        launch(loop, launches, teams, team_size, *arrays)

    monkeypatch.setattr(cpu_loop.CpuLoop, "_launch", spy)
    return found


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("vector_bytes", [32, pytest.param(64, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name, sizes, steps", work_shares.CELLS, ids=str)
def test_threads_have_even_shares_and_only_a_small_step_leaves_cores_idle(device, name, sizes, steps, vector_bytes):
    with many_cores(device, vector_bytes=vector_bytes) as machine:
        for batch in (1, 64):
            passes = shares(machine, name, sizes, steps if batch == 1 else 20, batch)
            assert list(passes) == ["forward", *["recompute"] * (name in ("mamba", "deltanet")), "backward"]
            for kind, (threads, imbalance, step_macs) in passes.items():
                assert imbalance <= MAX_IMBALANCE[vector_bytes], (batch, kind)
                if batch > 1:
                    assert threads == CORES, kind
                elif step_macs > SMALL_STEP_MACS:
                    assert threads >= FEWER_THREADS.get((name, sizes), CORES), kind


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "name, sizes, steps, batch",
    [
        ("lstm", (300,), 9, 1),
        ("mamba", (1000, 16), 40, 1),
        ("mamba", (1000, 16), 40, 3),
        pytest.param("deltanet", (2, 136), 9, 1, marks=pytest.mark.exhaustive),
        ("attention", (40, 256), 9, 1),
        pytest.param("lstm", (300,), 9, 64, marks=pytest.mark.exhaustive),
        pytest.param("gru", (300,), 9, 1, marks=pytest.mark.exhaustive),
        pytest.param("deltanet", (16, 64), 40, 1, marks=pytest.mark.exhaustive),
        pytest.param("deltanet", (2, 136), 9, 2, marks=pytest.mark.exhaustive),
        pytest.param("attention", (40, 256), 9, 64, marks=pytest.mark.exhaustive),
        pytest.param("convlstm", (8, 16), 9, 1, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_sixteen_threads_give_numpys_values(device, monkeypatch, launched, name, sizes, steps, batch):
    monkeypatch.setattr(thresholds, "MIN_THREAD_MACS_PER_BARRIER", 1)
    monkeypatch.setattr(thresholds, "WINDOW_BYTES", 1 << 20)  # so that there are several checkpoints

    def results():
        work = training_step(name, sizes, steps, batch)
        return [result.numpy() for _ in range(3) for result in work()]  # the last is replayed, on updated weights

    with many_cores(device, wake_macs=1):
        got = results()
    assert max(threads for _, threads in launched) >= CORES - 1  # three rows have five each
    assert not os.path.exists("/proc/self/task") or len(os.listdir("/proc/self/task")) >= CORES
    with rnnx.use("numpy"):
        assert_close(got, results())


def shared_by_the_channels(m, x, h):
    """The gradients of `write` and of `m.read` are sums over the channels, at each step and over all the steps."""
    h, write = h.reshape(len(h), 67, 20), x[:, None]
    return (h * (m.keep * m.read).sigmoid() * m.read + write * (h * m.read).sum(2, keepdim=True).tanh()).flatten(1)


@pytest.mark.parametrize("lengths", [[9], [12, 9, 0, 10]])
def test_sums_over_the_channels_are_partial_for_each_thread(device, monkeypatch, launched, lengths):
    monkeypatch.setattr(thresholds, "MIN_THREAD_MACS", 1)
    monkeypatch.setattr(thresholds, "MIN_PARTIAL_SUM_MACS", 1)
    with many_cores(device, wake_macs=1):
        model = nn.Sequencer(Equation(shared_by_the_channels, 67 * 20, keep=(67, 20), read=(20,)))
        assert_like_the_loop(model, inputs(max(lengths), len(lengths), 20), lengths=lengths)
    (backward,) = {loop for loop, _ in launched if loop.loop.backward}
    assert backward.barrier_free and {at.name for at, _ in backward.partition.partial_sums.values()} == {"ROW", "STEP"}


class NormalisedMamba(nn.Cell):
    """Its B and C, which all the channels share, go through an activation and a norm."""

    def __init__(self, channels, size):
        super().__init__(state_size=((channels, size),), output_size=channels)
        self.wide, self.narrow = nn.Linear(5, 2 * channels), nn.Linear(5, 2 * size)
        self.rate = nn.Parameter(normal(channels, size))

    def forward(self, x, state):
        (signal, duration), (b, c) = self.wide(x).chunk(2, 1), self.narrow(x).chunk(2, 1)
        dt, b, c = nn.functional.softplus(duration)[..., None], b * b.sigmoid(), c / (c * c + 1).sum(1, keepdim=True)
        h = (-dt * self.rate.exp()).exp() * state[0] + dt * signal[..., None] * b[:, None]
        return (h * c[:, None]).sum(2), (h,)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[35], [35, 17, 0]])
def test_stages_that_the_channels_share_run_before_and_after_the_loop(device, monkeypatch, launched, lengths):
    monkeypatch.setattr(thresholds, "WINDOW_BYTES", 1 << 20)
    with many_cores(device, wake_macs=1):
        assert_like_the_loop(nn.Sequencer(NormalisedMamba(1024, 16)), inputs(35, len(lengths), 5), lengths=lengths)
    cores = {loop: threads for loop, threads in launched if loop.partition}
    assert [loop.loop.backward for loop in cores] == [False, False, True] and min(cores.values()) >= CORES // len(
        lengths
    )
    assert all(loop.partition.around for loop in cores)


class RandomChannels(nn.Cell):
    """A state of channels x size, under random functions of vectors along either axis and of numbers."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        channels, size = rng.choice([17, 23, 32, 48]), rng.choice([5, 16, 19])
        super().__init__(state_size=((channels, size),), output_size=channels)
        self.shapes, self.seed = [(channels, 1), (1, size), (1, size), (1, 1)], seed
        self.enter = nn.ModuleList(nn.Linear(5, math.prod(shape)) for shape in self.shapes)
        for number, shape in enumerate([*self.shapes, (channels, size)]):
            setattr(self, f"w{number}", nn.Parameter(normal(*shape, seed=number) / 2))

    def forward(self, x, state):
        rng, h = np.random.default_rng(self.seed), state[0]
        values = [enter(x).reshape(-1, *shape) for enter, shape in zip(self.enter, self.shapes, strict=True)]
        for number in rng.integers(0, 4, 4):
            v, w = values[number], getattr(self, f"w{number}")
            shared = [v.softmax(2), v * v.sum(2, keepdim=True).tanh(), v * values[3], v.flip(2) * v]
            values[number] = [v.tanh(), v * w, *shared][rng.integers(6)]
        for _ in range(2):
            v, w = values[rng.integers(4)], getattr(self, f"w{rng.integers(5)}")
            h = [h * v.sigmoid(), h * w + v, h - (h * v).mean(2, keepdim=True) * w, (h + v).tanh()][rng.integers(4)]
        h = h / 2 + values[0] * values[1]
        return (h * values[2]).sum(2), (h,)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(24))
def test_random_cells_are_right_however_threads_split_them(device, monkeypatch, launched, seed):
    def results():
        rnnx.manual_seed(0)
        model, lengths = nn.Sequencer(RandomChannels(seed)), [[20], [9, 20], [20]][seed % 3]
        outputs = model(x := inputs(20, len(lengths), 5), lengths=lengths)
        return outputs, gradients(outputs, [x, *model.parameters()])

    monkeypatch.setattr(thresholds, "MIN_THREAD_MACS", 1)
    monkeypatch.setattr(thresholds, "MIN_PARTIAL_SUM_MACS", 1)
    monkeypatch.setattr(thresholds, "WINDOW_BYTES", 1 << 12)
    if seed % 4 == 3:
        monkeypatch.setattr(thresholds, "MIN_THREAD_MACS_PER_BARRIER", 1)
        monkeypatch.setattr(thresholds, "MIN_PARTITIONED_STEPS", 100)
    with many_cores(device, wake_macs=1):
        got = results()
    assert max(threads for _, threads in launched) > 2
    with rnnx.use("numpy"):
        assert_close(got, results())

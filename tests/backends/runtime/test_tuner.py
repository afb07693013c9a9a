"""The tuner, on real loops and matmuls among which bad candidates are planted."""

import math
import time
import warnings

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.codegen.gpu import loop as gpu_loop
from rnnx.backends.codegen.gpu import matmul as gpu_matmul
from rnnx.backends.codegen.gpu.strategies.block_persistent import BlockPersistent
from rnnx.backends.codegen.gpu.strategies.strategy import Tile
from rnnx.backends.runtime import tuner
from rnnx.backends.thresholds import gpu as thresholds
from rnnx.backends.thresholds import host as host_thresholds
from tests.helpers import assert_close, normal
from tests.targets import CUDA_ALONE, GPU_SCHEDULE, with_limits

ON_A_GPU = pytest.mark.on(GPU_SCHEDULE, CUDA_ALONE)


@pytest.fixture(autouse=True)
def tuning(monkeypatch):
    """Tuning is on, with a cache of its own, while built programs stay in the usual one."""
    entries = {}

    class Cache:
        read = staticmethod(lambda kind, key: entries.get(key))
        write = staticmethod(lambda kind, key, data: entries.update({key: data}))

    monkeypatch.delenv("RNNX_TUNE")
    monkeypatch.setattr(host_thresholds, "AUTOTUNE_MAX_SECONDS", math.inf)
    for name, value in {"cache": Cache, "outcomes": [], "_reported": set()}.items():
        monkeypatch.setattr(tuner, name, value)


class Wrong(BlockPersistent):
    """The cost model's favourite, and fast. It leaves out a quarter of each matmul's inner dimension."""

    def cycles(self, rows):
        return super().cycles(rows) - 2

    text = property(lambda self: super().text.replace("(weights)[c].w", "0"))


class Slow(BlockPersistent):
    def cycles(self, rows):
        return super().cycles(rows) - 1

    key = "slow"

    def __call__(self, *arguments):
        super().__call__(*arguments)
        time.sleep(0.3)


class Unbuildable(BlockPersistent):
    text = property(lambda self: super().text + "}")


def plant(monkeypatch, *kinds):
    planted = {kind.__name__: gpu_loop.Candidate(kind, [Tile(1, 4)]) for kind in kinds}
    honest = {name: gpu_loop.CANDIDATES[name] for name in ("block-persistent, 1 row", "per-step, 8 rows")}
    monkeypatch.setattr(gpu_loop, "CANDIDATES", planted | honest)


def infer(device, steps=3, rows=2):
    with rnnx.use(device), rnnx.no_grad():
        rnnx.manual_seed(0)
        return nn.GRU(3, 8)(normal(steps, rows, 3))[0].numpy()


@ON_A_GPU
def test_neither_a_wrong_nor_a_slow_candidate_is_taken(device, monkeypatch):
    plant(monkeypatch, Wrong, Slow)
    with pytest.warns(UserWarning, match="will not use 'Wrong'.*results differ"):
        assert_close(infer(with_limits(device)), infer("numpy"))
    (outcome,) = tuner.outcomes
    assert outcome.chosen in ("block-persistent, 1 row", "per-step, 8 rows")
    assert "Slow" in outcome.seconds and list(outcome.dropped) == ["Wrong"]

    monkeypatch.setattr(tuner, "_measure", None)  # as in the next process, which reads the cache
    assert_close(infer(with_limits(device)), infer("numpy"))
    assert tuner.outcomes == [outcome, outcome]


@ON_A_GPU
def test_a_faulty_candidate_is_reported_once_and_each_class_of_sizes_is_timed_once(device, monkeypatch):
    class Later(Unbuildable):
        def cycles(self, rows):
            return super().cycles(rows) + 1

    plant(monkeypatch, Unbuildable, Later)
    device = with_limits(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (1, 2, 20, 21):
            assert_close(infer(device, rows=rows), infer("numpy", rows=rows))
    assert [str(warning.message).split("'")[1] for warning in caught] == ["Unbuildable", "Later"]
    assert len(tuner.outcomes) == 2


@ON_A_GPU
def test_with_tuning_off_the_cost_model_chooses_and_nothing_is_tried(device, monkeypatch):
    monkeypatch.setenv("RNNX_TUNE", "0")
    plant(monkeypatch, Wrong)
    assert not np.allclose(infer(with_limits(device)), infer("numpy"), atol=1e-3)
    assert not tuner.outcomes


@ON_A_GPU
def test_every_real_candidate_passes_its_trial_in_both_directions(device):
    with rnnx.use(with_limits(device)):
        nn.GRU(3, 20)(normal(3, 2, 3))[0].sum().backward()
    assert [outcome.dropped for outcome in tuner.outcomes] == [{}, {}]
    assert all(len(outcome.seconds) > 1 for outcome in tuner.outcomes)


@pytest.mark.on(GPU_SCHEDULE)
def test_large_matmuls_take_the_fastest_right_candidate(device, monkeypatch):
    monkeypatch.setattr(thresholds, "MATMUL_AUTOTUNE_SIZE", 32)
    right = device.schedule._matmul.tiled
    candidates = {
        "slow": lambda *arguments: time.sleep(0.1) or right(*arguments),
        "wrong": lambda a, b, bias: right(a, b, None),
        "right": right,
    }
    monkeypatch.setattr(gpu_matmul.GpuMatmul, "candidates", lambda self: candidates)
    with pytest.warns(UserWarning, match="will not use 'wrong' for large matmuls"):
        assert gpu_matmul.GpuMatmul(device, 256).autotuned is right


class Host:
    identity = "host"

    def synchronize(self):
        """Work on the host is done when its call returns."""


def problem(**candidates):
    return tuner.Problem("a test", "", candidates, "simple", lambda run: [np.array(run())], lambda run: run)


def test_when_time_is_up_only_the_simplest_and_the_first_are_tried(monkeypatch):
    monkeypatch.setattr(host_thresholds, "AUTOTUNE_MAX_SECONDS", 0)
    tuner.choose(Host(), problem(first=lambda: [1], other=pytest.fail, simple=lambda: [1]))
    assert set(tuner.outcomes[0].seconds) == {"first", "simple"}


def test_a_nan_is_wrong_only_where_the_simplest_has_a_number():
    with pytest.warns(UserWarning, match="'holed'"):
        tuner.choose(Host(), problem(holed=lambda: [np.nan] * 2, same=lambda: [1, np.nan], simple=lambda: [1, np.nan]))
    assert list(tuner.outcomes[0].dropped) == ["holed"]


def test_a_bad_setting_is_refused(monkeypatch):
    monkeypatch.setenv("RNNX_TUNE", "off")
    with pytest.raises(rnnx.DeviceError, match="RNNX_TUNE must be 0 or 1, or unset; got 'off'"):
        tuner.choose(Host(), problem(simple=list))

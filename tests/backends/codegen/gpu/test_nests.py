"""Cells with axes under each strategy that takes vector cells too, forced, against NumPy."""

from unittest import mock

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen.gpu import loop as gpu_loop
from rnnx.backends.codegen.gpu.strategies.block_persistent import BlockPersistent
from rnnx.backends.codegen.gpu.strategies.caches import Kind
from rnnx.backends.runtime import tuner
from rnnx.backends.thresholds import gpu as thresholds
from rnnx.backends.thresholds import host as host_thresholds
from tests.backends.codegen.gpu import loops, matrices
from tests.backends.codegen.gpu.matrices import train
from tests.backends.codegen.gpu.test_strategies import CARDS, case, runs_on
from tests.backends.cuda import shim
from tests.helpers import assert_close, normal
from tests.targets import CUDA_ALONE, DOUBLE, GPU_SCHEDULE, SOFTWARE_GPUS, found, with_limits

STRATEGIES = ["block-persistent, 1 row", "grid-persistent, 1 partition", gpu_loop.REFERENCE]
SIZES = {
    "attention": (11, 36),
    "controlled": (2, 18),
    "both_axes": (2, 18),
    "transposing": (3, 18),
    "Momentum": (40, 18),
    "Kalman": (4, 2),
    "mLSTM": (3, 18),
    "Mamba": (41, 7),
}


@pytest.fixture
def forced(gpu_target, candidate, monkeypatch):
    """Opens the target with other limits. Nests as small as these are then split too, and checkpoints are frequent."""

    def only(spec):
        """A loop without weights has only one tile for each strategy."""
        plans = ranked(spec)
        name = candidate if any(stage.matmuls for stage in spec.loop.stages) else plain
        return {name: plans[name]}

    ranked, plain = gpu_loop.ranked, next(name for name in STRATEGIES if name[:4] == candidate[:4])
    monkeypatch.setattr(gpu_loop, "ranked", only)
    monkeypatch.setattr(thresholds, "NEST_MIN_PART_ELEMENTS", 64)
    monkeypatch.setattr(thresholds, "MAX_STEPS_PER_LAUNCH", 3)
    monkeypatch.setattr(host_thresholds, "CHECKPOINT_MIN_INTERVAL", 5)
    monkeypatch.setattr(type(found()[gpu_target].device), "window_bytes", 0)
    return lambda **limits: with_limits(found()[gpu_target].device, **limits)


def assert_like_numpy(device, monkeypatch, cell, dtype="float32", **options):
    want = train("numpy", cell, SIZES[cell], dtype=dtype, **options)
    for backward in [False, True] if DOUBLE else [False]:
        monkeypatch.setattr(shim, "backward", backward)
        got = train(device, cell, SIZES[cell], dtype=dtype, **options)
        assert_close(got, want, 1e-4 if dtype == "float32" else 1e-10)


def sweep():
    for target, candidate in runs_on(STRATEGIES, *CARDS, GPU_SCHEDULE):
        for cell in SIZES:
            is_core = cell in ("attention", "both_axes") or (target in CARDS and cell in ("controlled", "Kalman"))
            yield case(target, candidate, cell, core=is_core)
    wider = ["block-persistent, 4 rows", "grid-persistent, 2 partitions", "per-step, 16 rows"]
    for target, candidate in runs_on(wider, *CARDS, GPU_SCHEDULE):
        for cell in ("attention", "controlled"):
            yield case(target, candidate, cell, core=target in CARDS and cell == "controlled")
    for target, candidate in runs_on(STRATEGIES, *(name for name in SOFTWARE_GPUS if name not in CARDS)):
        for cell in ("attention", "both_axes"):
            yield case(target, candidate, cell, core=cell == "attention" and candidate == gpu_loop.REFERENCE)


@pytest.mark.slow
@pytest.mark.parametrize("gpu_target, candidate, cell", list(sweep()))
def test_a_candidate_gives_numpys_results(forced, monkeypatch, cell):
    """On ragged rows, in launches of three steps, and from checkpoints at every fifth."""
    assert_like_numpy(forced(), monkeypatch, cell)


@pytest.mark.parametrize("cell", ["attention", pytest.param("mLSTM", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "gpu_target, candidate", [case(*pair, core=pair[0] in CARDS) for pair in runs_on(STRATEGIES, *CARDS, GPU_SCHEDULE)]
)
def test_sizes_that_are_read_at_run_time_and_rows_that_blocks_share(forced, monkeypatch, cell):
    monkeypatch.setattr(thresholds, "MAX_SPECIALISED_SIZES", 0)
    loops.split_rows(monkeypatch, 3)
    assert_like_numpy(forced(), monkeypatch, cell)


@pytest.mark.parametrize(
    "gpu_target, candidate", [case(*pair, core=False) for pair in runs_on(STRATEGIES, *CARDS, GPU_SCHEDULE)]
)
def test_axes_of_one_element(forced):
    for cell, sizes in [("attention", (1, 36)), ("attention", (11, 1)), ("controlled", (1, 1))]:
        assert_close(*(train(each, cell, sizes) for each in (forced(), "numpy")))


@pytest.mark.parametrize(
    "gpu_target, candidate", [case(*pair, core=False) for pair in runs_on(STRATEGIES, *CARDS, GPU_SCHEDULE)]
)
def test_resets_and_float64(forced, monkeypatch):
    assert_like_numpy(forced(), monkeypatch, "controlled", "float64", reset=normal(8, 6) > 1)


@pytest.mark.parametrize(
    "gpu_target, candidate",
    [case(*pair, core=pair[0] in CARDS) for pair in runs_on(STRATEGIES[:1], *CARDS, GPU_SCHEDULE)],
)
def test_what_outgrows_shared_memory_stays_in_global_memory(forced, monkeypatch):
    device = forced(local_bytes=9 << 10, group_size=64)
    for loop in matrices.loops_of("controlled", *SIZES["controlled"]):
        plan = loops.top_candidate(device, loop)
        assert plan.cache_of and any(ref not in plan.cache_of for stage in plan.loop.stages for ref in stage.loads)
    assert_like_numpy(device, monkeypatch, "controlled")


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("card", [loops.H100 | {"item_registers": 255}, loops.RADEON], ids=["H100", "Radeon"])
def test_a_state_whose_warps_need_each_other_stays_in_shared_memory_with_a_block_for_each_head(device, card):
    for loop in matrices.loops_of("both_axes", 3, 48):
        plan = loops.top_candidate(with_limits(device, **card), loop)
        assert isinstance(plan, BlockPersistent) and plan.parts == 3
        assert any(cache.kind is Kind.STATE and cache.width == 48 * 54 for cache in plan.caches)


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("strategy", ["block-persistent, 1 row", gpu_loop.REFERENCE])
def test_after_two_lengths_of_memory_one_more_kernel_serves_all(device, strategy):
    other, built = with_limits(device), []
    other.schedule.preferred, other.build = strategy, mock.Mock()
    for source in (23, 41, 50, 64, 23, 77, 33):
        assert not any(other.declines(loop, FLOAT32) for loop in matrices.loops_of("attention", source, 40))
        built.append(other.build.call_count)
    assert built == [2, 4, 6, 6, 6, 6, 6]


@pytest.mark.on(CUDA_ALONE)
def test_the_autotuner_finds_that_all_agree_and_times_no_length_near_one_that_it_has(device, monkeypatch):
    monkeypatch.setenv("RNNX_TUNE", "1")
    monkeypatch.setattr(thresholds, "MAX_SPECIALISED_SIZES", 0)
    monkeypatch.setattr(host_thresholds, "AUTOTUNE_MAX_SECONDS", np.inf)
    monkeypatch.setattr(gpu_loop, "CANDIDATES", {name: gpu_loop.CANDIDATES[name] for name in STRATEGIES})
    entries, other = {}, with_limits(device)
    monkeypatch.setattr(tuner, "outcomes", [])
    monkeypatch.setattr(tuner.cache, "read", lambda kind, key: entries.get((kind, key)))
    monkeypatch.setattr(tuner.cache, "write", lambda kind, key, value: entries.update({(kind, key): value}))
    for source in (10, 11):
        assert_close(*(train(each, "attention", (source, 36), [3, 2]) for each in (other, "numpy")))
    assert all(not outcome.dropped and len(outcome.seconds) > 1 for outcome in tuner.outcomes)
    assert 0 < 2 * sum(kind == "tuning" for kind, _ in entries) == len(tuner.outcomes)


@pytest.mark.on(CUDA_ALONE)
def test_a_nests_tanh_keeps_its_digits(device):
    class Squash(nn.Cell):
        def forward(self, x, h):
            return (x.view(-1, 40, 25) + 0 * h.view(-1, 40, 25).amax(2, keepdim=True)).tanh().flatten(1)

    sizes = np.geomspace(1e-20, 200, 498)
    x = np.concatenate([sizes, -sizes, [0, np.inf, -np.inf, np.nan]]).astype(np.float32).reshape(1, 1, -1)
    other = with_limits(device)
    other.schedule.preferred = "block-persistent"
    with rnnx.use(other):
        y, _ = nn.Sequencer(Squash(state_size=1000))(rnnx.tensor(x))
        np.testing.assert_allclose(y.numpy(), np.tanh(x.astype(float)), rtol=1e-6)

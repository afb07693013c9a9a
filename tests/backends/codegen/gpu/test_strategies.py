"""Each strategy for a loop on a GPU, forced, against NumPy."""

from unittest import mock

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.codegen.gpu import loop as gpu_loop
from rnnx.backends.codegen.gpu.strategies.phases import phases_of
from rnnx.backends.thresholds import gpu as thresholds
from tests.backends.codegen.gpu import loops
from tests.backends.cuda import shim
from tests.helpers import array, assert_close, flatten, gradients, normal
from tests.targets import CUDA_ALONE, DOUBLE, GPU_SCHEDULE, SOFTWARE_GPUS, found, with_limits

STRATEGIES = ["block-persistent, 4 rows", "grid-persistent, 2 partitions", "per-step, 8 rows"]
PERSISTENT = ["block-persistent, 1 row", "grid-persistent, 1 partition"]
EXACT = [name for name, candidate in gpu_loop.CANDIDATES.items() if not candidate.rounds_operands]
CARDS = [name for name, target in found().items() if target.gpu and name != "cuda" and "+" not in name]


def case(target, candidate, *rest, core):
    marks = [pytest.mark.core, pytest.mark.xdist_group(target)]
    if target in CARDS:
        marks.append(pytest.mark.gpu)
    if not core:
        marks.append(pytest.mark.exhaustive)
    return pytest.param(target, candidate, *rest, marks=marks)


def runs_on(candidates, *targets):
    """(target, candidate) for those of the targets that were found."""
    present = [name for name in dict.fromkeys(targets) if name in found()]
    return [(name, c) for name in present for c in candidates if "grid-persistent" not in c or name == CUDA_ALONE]


@pytest.fixture
def forced(gpu_target, candidate, monkeypatch):
    """Opens the target with other limits. A loop that the candidate cannot hold would run step by step, and so fail."""
    monkeypatch.setattr(gpu_loop, "CANDIDATES", {candidate: gpu_loop.CANDIDATES[candidate]})
    return lambda **limits: with_limits(found()[gpu_target].device, **limits)


def train(device, cell, units, lengths, dtype="float32"):
    """The output, the final states and all the gradients."""
    with rnnx.use(device):
        rnnx.manual_seed(0)
        model = nn.Sequencer(loops.CELLS[cell](loops.INPUTS, units)).to(dtype)
        x = rnnx.tensor(normal(max(lengths), len(lengths), loops.INPUTS), dtype=dtype, requires_grad=True)
        outputs = model(x, lengths=lengths)
        return [*map(array, flatten(outputs)), *gradients(outputs, [x, *model.parameters()])]


def assert_like_numpy(device, monkeypatch, cell, units, dtype="float32"):
    """On rows that end at every step, within a tile and between tiles, and in launches of an odd number of steps."""
    monkeypatch.setattr(thresholds, "MAX_STEPS_PER_LAUNCH", 3)
    lengths = np.arange(37) % 6
    want = train("numpy", cell, units, lengths, dtype)
    for backward in [False, True] if DOUBLE else [False]:
        monkeypatch.setattr(shim, "backward", backward)
        assert_close(train(device, cell, units, lengths, dtype), want, 1e-4 if dtype == "float32" else 1e-10)


def sweep():
    for target, candidate in runs_on(STRATEGIES, *CARDS, GPU_SCHEDULE):
        for cell in loops.CELLS:
            yield case(target, candidate, cell, 19, core=cell in ("layer norm", "Mixer"))
    for target, candidate in runs_on(EXACT, *CARDS, GPU_SCHEDULE):
        yield case(target, candidate, "peepholes", 64, core=target in CARDS or candidate in STRATEGIES)
    for target, candidate in runs_on(STRATEGIES, *(name for name in SOFTWARE_GPUS if name not in CARDS)):
        for cell, units in [("GRU", 20), ("Mixer", 19)]:
            yield case(target, candidate, cell, units, core=cell == "GRU")


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("gpu_target, candidate, cell, units", list(sweep()))
def test_a_candidate_gives_numpys_results(forced, monkeypatch, cell, units):
    assert_like_numpy(forced(), monkeypatch, cell, units)


@pytest.mark.parametrize(
    "gpu_target, candidate",
    [case(*pair, core=pair[0] == CUDA_ALONE) for pair in runs_on(STRATEGIES, CUDA_ALONE, GPU_SCHEDULE)],
)
def test_float64_keeps_its_precision(forced, monkeypatch):
    assert_like_numpy(forced(), monkeypatch, "GRU", 20, "float64")


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu_target, candidate",
    [case(*pair, core=True) for pair in runs_on(PERSISTENT, *CARDS, GPU_SCHEDULE)],
)
def test_weights_that_outgrow_the_registers_go_to_shared_and_then_global_memory(forced, monkeypatch):
    device = forced(cores=4, group_size=64, item_registers=144, local_bytes=10 << 10)
    for loop in loops.of("RNN", 134):
        (tiling,) = loops.top_candidate(device, loop).tilings
        assert tiling.register_quads and tiling.shared_quads and tiling.global_quads
    assert_like_numpy(device, monkeypatch, "RNN", 134)


@pytest.mark.parametrize(
    "gpu_target, candidate",
    [case(*pair, core=pair[0] in CARDS) for pair in runs_on(STRATEGIES, *CARDS, GPU_SCHEDULE)],
)
def test_a_long_ragged_batch_repeats_bit_for_bit(forced, monkeypatch, gpu_target):
    """A race or a missing fence shows as a difference. There are more tiles of 8 rows than cores."""
    real = gpu_target in CARDS and not DOUBLE
    device, units = (forced(), 96) if real else (forced(cores=4), 8)
    rows = 8 * device.limits.cores + 3
    lengths = np.random.default_rng(0).integers(1, 1000 if real else 60, rows)
    lengths[: rows // 4 if real else 2] = 1000
    first = train(device, "layer norm", units, lengths)
    assert all(np.isfinite(values).all() for values in first)
    monkeypatch.setattr(shim, "backward", True)
    for _ in range(3 if real else 1):
        assert all(map(np.array_equal, train(device, "layer norm", units, lengths), first))


@pytest.mark.parametrize(
    "cell, forward, backward",
    [("MinGRU", 0, 0), ("peepholes", 1, 1), ("GRU", 1, 1), ("MinimalGated", 2, 2), ("layer norm", 5, 5)],
)
def test_only_a_matmul_or_a_reduction_needs_a_barrier(cell, forward, backward):
    assert [sum(phase.needs_barrier for phase in phases_of(loop)) for loop in loops.of(cell, 16)] == [forward, backward]


@pytest.mark.on(GPU_SCHEDULE, CUDA_ALONE)
def test_a_new_batch_size_or_length_builds_no_loop(device):
    train(device, "GRU", 20, [3, 2])
    with mock.patch.object(device, "build", wraps=device.build) as build:
        train(device, "GRU", 20, np.arange(70) % 9)
    assert "gpu_loop" not in [call.args[0] for call in build.call_args_list]

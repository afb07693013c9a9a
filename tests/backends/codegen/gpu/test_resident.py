"""The register-resident strategy, forced, against NumPy."""

from unittest import mock

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.codegen.gpu import loop as gpu_loop
from rnnx.backends.codegen.gpu.resident import strategy
from rnnx.backends.runtime import tuner
from rnnx.backends.thresholds import gpu as thresholds
from rnnx.backends.thresholds import host as host_thresholds
from tests.backends.codegen.gpu import loops, matrices
from tests.backends.codegen.gpu.matrices import FITTING, train
from tests.backends.codegen.gpu.test_strategies import CARDS, case, runs_on
from tests.backends.cuda import shim
from tests.helpers import assert_close, normal
from tests.targets import CUDA_ALONE, DOUBLE, GPU_SCHEDULE, SOFTWARE_GPUS, found, reopened, with_limits

RESIDENT = "register-resident"


@pytest.fixture
def forced(gpu_target, candidate, monkeypatch):
    """The target, on which a loop with axes has no other strategy. `candidate` numbers its layouts, best first."""

    def only(spec):
        plans = list(strategy.resident_plans(spec).items())
        return ranked(spec) if spec.loop.is_flat else dict([plans[candidate % len(plans)]])

    ranked = gpu_loop.ranked
    monkeypatch.setattr(gpu_loop, "ranked", only)
    return with_limits(found()[gpu_target].device, cores=4)


def assert_like_numpy(device, monkeypatch, cell, sizes, dtype="float32", **options):
    want = train("numpy", cell, sizes, dtype=dtype, **options)
    run = mock.create_autospec(strategy.RegisterResident.__call__, side_effect=strategy.RegisterResident.__call__)
    monkeypatch.setattr(strategy.RegisterResident, "__call__", run)
    for backward in [False, True] if DOUBLE else [False]:
        monkeypatch.setattr(shim, "backward", backward)
        assert_close(train(device, cell, sizes, dtype=dtype, **options), want, 1e-4 if dtype == "float32" else 1e-10)
    assert {call.args[0].core.loop.backward for call in run.call_args_list} == {False, True}


def targets(*names):
    return [target for target, _ in runs_on([RESIDENT], *names)]


def sizes_of(cell):
    """None is a power of two, so that every layout has padding."""
    return (41, 7) if cell == "Mamba" else (3, 18)


def sweep():
    for target in targets(*CARDS, GPU_SCHEDULE, *SOFTWARE_GPUS):
        for cell in FITTING:
            for layout in range(3):
                is_core = cell in ("Mamba", "mLSTM", "rwkv7") if target in CARDS else cell == "Mamba"
                yield case(target, layout, cell, sizes_of(cell), core=is_core and layout == 0)
        yield case(target, 0, "DeltaNet", (8, 32), core=target in CARDS)  # whose threads move quads
    for target in targets(*CARDS):
        for cell, sizes in [("DeltaNet", (2, 64)), ("DeltaNet", (1, 128)), ("Mamba", (256, 16)), ("mamba2", (1, 40))]:
            yield case(target, 0, cell, sizes, core=False)


@pytest.mark.slow
@pytest.mark.parametrize("gpu_target, candidate, cell, sizes", list(sweep()), ids=str)
def test_a_layout_gives_numpys_results(forced, monkeypatch, cell, sizes):
    """On ragged rows, in launches of three steps, and from checkpoints at every fifth."""
    monkeypatch.setattr(thresholds, "MAX_STEPS_PER_LAUNCH", 3)
    monkeypatch.setattr(host_thresholds, "CHECKPOINT_MIN_INTERVAL", 5)
    monkeypatch.setattr(type(forced), "window_bytes", 0)
    assert_like_numpy(forced, monkeypatch, cell, sizes)


@pytest.mark.parametrize(
    "gpu_target, candidate", [case(target, 0, core=target in CARDS) for target in targets(*CARDS, GPU_SCHEDULE)]
)
def test_resets_and_float64(forced, monkeypatch):
    assert_like_numpy(forced, monkeypatch, "DeltaNet", (2, 19), "float64", reset=normal(8, 6) > 1)


@pytest.mark.parametrize(
    "gpu_target, candidate",
    [case(target, 0, core=False) for target in targets(GPU_SCHEDULE, *SOFTWARE_GPUS)],
)
def test_a_block_merges_its_partial_sums_and_loads_forward_states_in_place(forced, monkeypatch):
    _, backward = matrices.loops_of("DeltaNet", 2, 30)
    layout = matrices.resident_plans(forced, backward)[0].core.layout
    assert layout.reloaded and 0 < len(layout.exports.unshuffled) < len(layout.exports.merged)
    assert_like_numpy(forced, monkeypatch, "DeltaNet", (2, 30))


@pytest.mark.on("opencl:intel")
@pytest.mark.parametrize("cell", ["DeltaNet", pytest.param("max_plus", marks=pytest.mark.exhaustive)])
def test_sub_groups_give_numpys_results(device, monkeypatch, cell):
    other = reopened(device, schedule="gpu")
    other.schedule.preferred = RESIDENT
    assert other.limits.has_shuffles
    assert_like_numpy(other, monkeypatch, cell, sizes_of(cell))


@pytest.mark.parametrize("gpu_target, candidate", [case(target, 0, core=False) for target in targets(*SOFTWARE_GPUS)])
def test_a_long_sequence_stays_within_a_drivers_cap_on_loops(forced):
    lengths = [700, 350]
    assert_close(train(forced, "Mamba", (41, 7), lengths), train("numpy", "Mamba", (41, 7), lengths))


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("cell, sizes", matrices.REAL)
@pytest.mark.parametrize("card", [loops.H100 | {"item_registers": 255}, loops.RADEON], ids=["H100", "Radeon"])
def test_the_cost_model_keeps_a_state_of_a_real_size_in_registers(device, cell, sizes, card):
    device = with_limits(device, **card)
    for loop in matrices.loops_of(cell, *sizes):
        assert isinstance(loops.top_candidate(device, loop), strategy.RegisterResident)


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("cell, size", [("transposing", 18), ("both_axes", 64)])
def test_a_state_whose_warps_would_need_each_other_does_not_stay_in_registers(device, cell, size):
    assert not any(matrices.resident_plans(device, loop) for loop in matrices.loops_of(cell, 3, size))


@pytest.mark.on(GPU_SCHEDULE, CUDA_ALONE)
@pytest.mark.parametrize("cell", ["Mamba", pytest.param("mLSTM", marks=pytest.mark.exhaustive)])
def test_the_autotuner_finds_that_every_layout_agrees_with_the_reference(device, monkeypatch, cell):
    monkeypatch.setenv("RNNX_TUNE", "1")
    monkeypatch.setattr(host_thresholds, "AUTOTUNE_MAX_SECONDS", np.inf)
    monkeypatch.setattr(tuner, "outcomes", [])
    monkeypatch.setattr(tuner, "cache", mock.Mock(**{"read.return_value": None}))
    sizes, lengths = sizes_of(cell), [3, 2]
    assert_close(train(with_limits(device), cell, sizes, lengths), train("numpy", cell, sizes, lengths))
    assert len(tuner.outcomes) >= 2
    for outcome in tuner.outcomes:
        assert not outcome.dropped and gpu_loop.REFERENCE in outcome.seconds and len(outcome.seconds) > 1


@pytest.mark.on(GPU_SCHEDULE, CUDA_ALONE)
def test_a_replayed_call_sees_new_inputs_and_new_lengths(device):
    rnnx.manual_seed(0)
    model = nn.Sequencer(matrices.CELLS["Mamba"](41, 7))

    def gradient(x):
        x = x.detach().requires_grad_()
        model(x)[0].square().sum().backward()
        return x.grad

    captured = rnnx.capture(gradient)
    for seed, steps in enumerate([4, 4, 4, 4, 6, 3, 6, 6]):
        x = rnnx.tensor(normal(steps, 3, loops.INPUTS, seed=seed))
        assert_close(captured(x), gradient(x), 1e-6)


@pytest.mark.exhaustive
@pytest.mark.on(GPU_SCHEDULE, CUDA_ALONE)
@pytest.mark.parametrize("cell", [*matrices.AWKWARD, "both_axes"])
def test_an_awkward_cell_is_right_whichever_of_its_loops_stay_in_registers(device, cell):
    other, sizes = with_limits(device), (40, 18) if cell == "Momentum" else (2, 18)
    other.schedule.preferred = RESIDENT
    assert_close(train(other, cell, sizes), train("numpy", cell, sizes))

"""What a step moves to and from global memory, and how often it waits. The shim counts both."""

import ctypes
from typing import NamedTuple

import numpy as np
import pytest

from rnnx._engine.checkpoints import Checkpoints
from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen.gpu.strategies.block_persistent import BlockPersistent
from rnnx.backends.codegen.gpu.strategies.grid_persistent import GridPersistent
from rnnx.backends.codegen.loop_trial import LoopTrial
from rnnx.backends.ir.loop import At, Steps
from rnnx.backends.thresholds import host as host_thresholds
from tests.backends.codegen.gpu import loops, matrices
from tests.backends.cuda import card_double, shim
from tests.targets import CUDA_ALONE, found, with_limits

pytestmark = pytest.mark.double


class Traffic(NamedTuple):
    weights: int  # elements loaded
    slots: int
    block_barriers: int  # summed over the blocks
    grid_barriers: int
    blocks: int


@pytest.fixture
def card(monkeypatch):
    def open_card(limits):
        monkeypatch.setitem(card_double.PROPERTIES, "multiProcessorCount", limits["cores"])
        monkeypatch.setitem(card_double.PROPERTIES, "sharedMemPerBlockOptin", limits["local_bytes"])
        return with_limits(found()[CUDA_ALONE].device, **limits)

    return open_card


def second_step(plan, rows, monkeypatch):
    """What two steps take beyond what one does."""
    with monkeypatch.context() as patch:
        patch.setattr(shim, "metered", True)
        kernel = plan.build()
    trial, meter, totals = LoopTrial(plan.device, plan.loop, plan.dtype), shim.meter(), []

    def launch(blocks, *arguments):
        buffers = [argument for argument in arguments if hasattr(argument, "ptr")]
        # They come after the barriers' counters, if there are any, and the table of steps.
        weights_and_slots = buffers[2:] if isinstance(plan, GridPersistent) else buffers[1:]
        ctypes.memset(ctypes.byref(meter), 0, ctypes.sizeof(meter))
        for index, buffer in enumerate(weights_and_slots):
            meter.starts[index], meter.sizes[index] = buffer.ptr, buffer.mem.size
        kernel(blocks, *arguments)
        weights, *slots = (size // 4 for size in meter.loaded)
        totals[-1] += [weights, sum(slots), meter.block_barriers, meter.grid_barriers, 0]
        launched.append(blocks)

    plan.kernel, launched = launch, []
    for length in (1, 2):
        steps = Steps(np.full(length, rows), rows)
        totals.append(np.zeros(len(Traffic._fields), int))
        plan(steps, [plan.device.full(shape, 0.5, plan.dtype) for shape in trial.slot_shapes(steps)], trial.weights)
    assert totals[0][0] >= 4 * plan.loop.stages[0].units ** 2, "the first step reads every weight"
    return Traffic(*(totals[1] - totals[0]))._replace(blocks=max(launched))


@pytest.mark.parametrize("backward, barriers", [(False, 3), (True, 5)])
def test_a_block_persistent_step_loads_only_its_inputs_and_has_no_grid_barrier(card, monkeypatch, backward, barriers):
    plan = loops.top_candidate(card(loops.V100), loops.of("peepholes", 64)[backward])
    step = second_step(plan, 8, monkeypatch)
    assert isinstance(plan, BlockPersistent) and (step.weights, step.grid_barriers, step.blocks) == (0, 0, 8)
    assert step.block_barriers == barriers * step.blocks
    assert 0 < step.slots <= 8 * 64 * (20 if backward else 4)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "limits, units, blocks",
    [(loops.V100, 512, 64), pytest.param(loops.H100, 768, 128, marks=pytest.mark.exhaustive)],
    ids=["V100", "H100"],
)
def test_a_grid_persistent_step_loads_no_weight_and_has_one_barrier(card, monkeypatch, limits, units, blocks, backward):
    plan = loops.top_candidate(card(limits), loops.of("peepholes", units)[backward])
    step = second_step(plan, 16, monkeypatch)
    assert isinstance(plan, GridPersistent) and (step.weights, step.blocks) == (0, blocks)
    assert (step.grid_barriers, step.block_barriers) == (blocks, 5 * blocks)
    # A block reads the left operand for its own 8 rows once, and the epilogues read their inputs.
    left = blocks * 8 * units * (4 if backward else 1)
    assert left <= step.slots <= left + 16 * units * 24


def test_the_per_step_strategy_loads_each_weight_once_for_a_tile_of_rows(card, monkeypatch):
    device = card(loops.V100)
    device.schedule.preferred = "per-step, 8 rows"
    step = second_step(loops.top_candidate(device, loops.of("peepholes", 128)[0]), 16, monkeypatch)
    assert (step.weights, step.grid_barriers, step.blocks) == (2 * 4 * 128 * 128, 0, 64)


def test_an_h100_keeps_768_units_on_most_of_its_cores(card):
    for loop in loops.of("peepholes", 768):
        plan = loops.top_candidate(card(loops.H100), loop)
        assert isinstance(plan, GridPersistent) and not any(tiling.global_quads for tiling in plan.tilings)
        assert 96 <= plan.blocks * (16 // plan.rows) <= 132


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("cell, sizes, size", [("DeltaNet", (2, 64), 2 * 64 * 64), ("Mamba", (256, 16), 256 * 16)])
def test_a_state_in_registers_has_no_traffic_and_at_most_one_barrier(card, monkeypatch, cell, sizes, size, backward):
    loop = matrices.loops_of(cell, *sizes)[backward]
    device, rows = card(loops.V100), 2
    core, trial, meter = loops.top_candidate(device, loop).core, LoopTrial(device, loop, FLOAT32), shim.meter()
    with monkeypatch.context() as patch:
        patch.setattr(shim, "metered", True)
        core.kernel = core.build()
    large = [slot for slot, width in enumerate(loop.widths) if width >= size]

    def traffic(length):
        """Elements loaded and stored, for each slot that is as wide as the state."""
        steps = Steps(np.full(length, rows), rows)
        shapes = [*trial.slot_shapes(steps), (steps.total, core.loop.widths[-1])]
        slots = [device.full(shape, 0.01, FLOAT32) for shape in shapes]
        ctypes.memset(ctypes.byref(meter), 0, ctypes.sizeof(meter))
        for index, slot in enumerate(large):
            meter.starts[index], meter.sizes[index] = slots[slot].storage.data.ptr, 4 * slots[slot].size
        # Going forward, one checkpoint falls within these steps, however many they are.
        monkeypatch.setattr(host_thresholds, "CHECKPOINT_MIN_INTERVAL", length - 1)
        core(steps if backward else Checkpoints(steps, 1, 0).forward, slots)
        device.synchronize()
        merges = backward * length * rows * core.blocks  # of the gradients' partial sums
        assert meter.block_barriers <= merges and meter.grid_barriers == 0
        return np.array([meter.loaded[: len(large)], meter.stored[: len(large)]]) // 4

    short = traffic(5)
    loaded, stored = traffic(7) - short
    assert short[1].sum() >= rows * size and not stored.any()
    for slot, elements in zip(large, loaded, strict=True):
        is_history = backward and trial.kinds[slot] is At.BEFORE  # the forward states, which the gradient needs
        assert elements == (2 * rows * size if is_history else 0)


def metered(plan, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shim, "metered", True)
        plan.kernel = plan.build()
    return plan


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "cell, sizes, size", [("both_axes", (2, 40), 2 * 40 * 46), ("controlled", (2, 32), 2 * 32 * 32)]
)
def test_a_state_in_shared_memory_has_no_traffic(card, monkeypatch, cell, sizes, size, backward):
    loop, device, rows = matrices.loops_of(cell, *sizes)[backward], card(loops.V100), 2
    device.schedule.preferred = "block-persistent, 1 row"
    plan, trial, meter = (
        metered(loops.top_candidate(device, loop), monkeypatch),
        LoopTrial(device, loop, FLOAT32),
        shim.meter(),
    )
    states = [slot for slot, at in trial.kinds.items() if loop.widths[slot] == size and at is not At.STEP]

    def traffic(length):
        steps = Steps(np.full(length, rows), rows)
        slots = [device.full(shape, 0.01, FLOAT32) for shape in trial.slot_shapes(steps)]
        ctypes.memset(ctypes.byref(meter), 0, ctypes.sizeof(meter))
        for index, slot in enumerate(states):
            meter.starts[index], meter.sizes[index] = slots[slot].storage.data.ptr, 4 * slots[slot].size
        monkeypatch.setattr(host_thresholds, "CHECKPOINT_MIN_INTERVAL", length - 1)
        plan(steps if backward else Checkpoints(steps, 1, 0).forward, slots, trial.weights)
        device.synchronize()
        assert not meter.grid_barriers
        return np.array([meter.loaded[: len(states)], meter.stored[: len(states)]]) // 4

    short = traffic(6)
    loaded, stored = traffic(8) - short
    assert short[1].sum() >= rows * size and not stored.any()
    for slot, elements in zip(states, loaded, strict=True):
        is_history = backward and trial.kinds[slot] in (At.BEFORE, At.AFTER)  # which the gradient needs
        assert bool(elements) == is_history


@pytest.mark.parametrize("backward", [False, True])
def test_attention_loads_no_weight_and_waits_only_between_its_nests_and_its_matmuls(card, monkeypatch, backward):
    device, rows = card(loops.V100 | {"cores": 16}), 16
    plan = metered(loops.top_candidate(device, matrices.loops_of("attention", 40, 256)[backward]), monkeypatch)
    trial, meter, counts = LoopTrial(device, plan.loop, FLOAT32), shim.meter(), []
    assert isinstance(plan, GridPersistent) and not any(tiling.global_quads for tiling in plan.tilings)
    for length in (1, 2):
        steps = Steps(np.full(length, rows), rows)
        ctypes.memset(ctypes.byref(meter), 0, ctypes.sizeof(meter))
        plan(steps, [device.full(shape, 0.01, FLOAT32) for shape in trial.slot_shapes(steps)], trial.weights)
        device.synchronize()
        counts.append(meter.grid_barriers)
    assert 0 < counts[1] - counts[0] <= 4 * 16

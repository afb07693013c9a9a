"""Published cells with a matrix state stay in registers however they are written, and give PyTorch's results."""

import functools
import re
from unittest import mock

import numpy as np
import pytest
import torch

import rnnx
from rnnx.backends.codegen.gpu.resident.strategy import RegisterResident
from rnnx.backends.thresholds import host as host_thresholds
from tests.backends.codegen.gpu import loops, matrices, published, test_radeon
from tests.backends.cuda import test_kernels
from tests.helpers import assert_close
from tests.targets import CUDA_ALONE, GPU_SCHEDULE, with_limits

LENGTHS = [7, 3, 8, 1]


def cells(*core):
    every = [*published.CHANNELS, *published.HEADS]
    return [pytest.param(cell, marks=[pytest.mark.exhaustive] * (cell not in core), id=cell.__name__) for cell in every]


def real_sizes(cell):
    if cell in published.CHANNELS:
        return [(768, 16, 0), (200, 8, 0), (96, 64, 0)]
    has_large_heads = cell in (published.gla, published.gla_with_norm, published.retention, published.mlstm)
    return [(4, 64, 64), (6, 48, 96), (2, 128, 128), *[(2, 256, 512)] * has_large_heads]


def plain_loop(step, state, inputs, lengths):
    outputs = []
    for number, x in enumerate(zip(*inputs, strict=True)):
        live = torch.tensor(lengths) > number
        new, y = step(state, x)
        state = tuple(
            torch.where(live, a.movedim(0, -1), b.movedim(0, -1)).movedim(-1, 0)
            for a, b in zip(new, state, strict=True)
        )
        outputs.append((y.movedim(0, -1) * live).movedim(-1, 0))
    return state, torch.stack(outputs)


def train(lib, scan, cell, sizes, lengths=LENGTHS):
    """The final states, the output, and every gradient."""
    rng, leaves = np.random.default_rng(0), []

    def random(*shape, **options):
        return lib.tensor(rng.uniform(-0.7, 0.7, shape).astype("f"), **options)

    def leaf(*shape):
        leaves.append(random(*shape, requires_grad=True))
        return leaves[-1]

    states, inputs, step = cell(lib, leaf, *sizes)
    first = tuple(leaf(len(lengths), *shape) for shape in states)
    last, y = scan(step, first, tuple(leaf(max(lengths), len(lengths), *shape) for shape in inputs), lengths=lengths)
    sum((result * random(*result.shape)).sum() for result in (*last, y)).backward()
    return [each.detach().numpy() for each in (*last, y, *(each.grad for each in leaves))]


@functools.cache
def loops_of(cell, sizes):
    with rnnx.use("numpy") as device, mock.patch.object(device, "run_loop", wraps=device.run_loop) as spy:
        train(rnnx, rnnx.scan, cell, sizes, [2, 2])
    return [call.args[0] for call in spy.call_args_list]


@pytest.mark.on(GPU_SCHEDULE, CUDA_ALONE)
@pytest.mark.parametrize("cell", cells(published.mamba_block))
def test_it_gives_pytorchs_results_from_checkpoints(device, monkeypatch, cell):
    monkeypatch.setattr(host_thresholds, "CHECKPOINT_MIN_INTERVAL", 5)
    monkeypatch.setattr(type(device), "window_bytes", 0)
    other, sizes = with_limits(device, cores=4), (72, 8, 0) if cell in published.CHANNELS else (2, 24, 48)
    other.schedule.preferred = "register-resident"
    run = mock.create_autospec(RegisterResident.__call__, side_effect=RegisterResident.__call__)
    monkeypatch.setattr(RegisterResident, "__call__", run)
    with rnnx.use(other):
        assert_close(train(rnnx, rnnx.scan, cell, sizes), train(torch, plain_loop, cell, sizes), 1e-4)
    assert {call.args[0].core.loop.backward for call in run.call_args_list} == {False, True}


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("cell", cells(published.retention, published.rwkv7_with_transition))
def test_at_real_sizes_it_stays_in_registers(device, cell):
    h100 = with_limits(device, **loops.H100, item_registers=255, has_shuffles=True, shuffle_lanes=32)
    for sizes in real_sizes(cell):
        for loop in loops_of(cell, sizes):
            assert isinstance(loops.top_candidate(h100, loop), RegisterResident), sizes


def kernels(device, cell):
    """Those of the cost model's choices for one row and for many."""
    found = []
    for loop in (loop for sizes in real_sizes(cell) for loop in loops_of(cell, sizes)):
        plans = matrices.resident_plans(device, loop)
        for rows in (1, 64):
            programs = matrices.programs(min(plans, key=lambda plan, rows=rows: plan.cycles(rows)))
            found += [text for name, text in programs if name == "gpu_resident"]
    return list(dict.fromkeys(found))


@pytest.mark.on(CUDA_ALONE)
@pytest.mark.parametrize("architecture", test_kernels.CARDS)
@pytest.mark.parametrize("cell", cells())
def test_nvidias_compiler_spills_no_register(device, cell, architecture):
    card = with_limits(device, **test_kernels.CARDS[architecture])
    assert not any(test_kernels.spills(text, architecture) for text in kernels(card, cell))


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("cell", cells())
def test_amds_compiler_spills_no_register(device, cell):
    for text in kernels(with_limits(device, **loops.RADEON, has_shuffles=True, shuffle_lanes=32), cell):
        assert re.findall(r"ScratchSize: (\d+)", test_radeon.build("gfx906", text).stdout)[-1] == "0"

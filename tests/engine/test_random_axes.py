"""Random cells with axes fuse, and agree with PyTorch's loop."""

import math

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.engine.random_cells import INPUTS, random_cell
from tests.helpers import assert_close, gradients, normal
from tests.published import with_torch
from tests.published.with_torch import torch

STEPS = 5


def side(m, base, seed, batch, dtype):
    """A cell that has its parameters; its input, memory and states; and all the leaves."""
    cell = random_cell(m, base, seed, dtype)
    sizes = [(STEPS, batch, INPUTS), (batch, 6, 4), *((batch, math.prod(shape)) for shape in cell.state_size)]
    x, memory, *states = given = [m.tensor(normal(*size), dtype=dtype, requires_grad=True) for size in sizes]
    cell.forward(x[0], [s.view(batch, *shape) for s, shape in zip(states, cell.state_size, strict=True)], memory)
    return cell, x, memory, states, [*given, *(parameter for _, parameter in sorted(cell.named_parameters()))]


def check(seed, dtype="float64"):
    batch, whole = (3, 1, 4, 9)[seed % 4], seed % 3 == 0
    mask, reset = (
        (normal(STEPS, batch, seed=seed) > -0.7) | whole,
        (normal(STEPS, batch, seed=seed + 1) > 1) & (not whole),
    )
    mask[0, 0] = True

    cell, x, memory, states, leaves = side(torch, with_torch.Cell, seed, batch, getattr(torch, dtype))
    rnnx.manual_seed(1)
    want = with_torch.loop(cell, x, states, mask, reset, context=memory)
    want = [want, gradients(want, leaves)]

    cell, x, memory, states, leaves = side(rnnx, nn.Cell, seed, batch, np.dtype(dtype))
    model = nn.Sequencer(cell, recompute=seed % 5 == 0)
    options = {"mask": mask, "reset": reset, "context": memory}
    (record,) = rnnx.explain(model, x, [tuple(states)], **options)
    assert record.path == "fused", record.reason
    rnnx.manual_seed(1)
    got = model(x, [tuple(states)], **options)
    assert_close([got, gradients(got, leaves)], want, 1e-8 if dtype == "float64" else 1e-3)


def seeds(always, exhaustive):
    return [*always, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in exhaustive)]


@pytest.mark.slow(keep=6)
@pytest.mark.parametrize("seed", seeds(range(40), range(40, 400)))
def test_on_numpy(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds([400], range(401, 420)))
def test_on_a_device(float64, seed):
    check(seed)

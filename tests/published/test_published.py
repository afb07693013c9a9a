"""Published cells, from one source, against PyTorch's loop: outputs, states and every gradient."""

import contextlib

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import assert_close, flatten, gradients, normal, paths, stepwise
from tests.published import with_torch
from tests.published.catalogue import PUBLISHED
from tests.published.with_torch import torch

MASKS = ("whole", "lengths", "gaps and resets")


def flags(masks, steps, batch):
    mask, reset = np.ones((steps, batch), bool), np.zeros((steps, batch), bool)
    if masks == "lengths":
        mask = np.arange(steps)[:, None] < np.linspace(0, steps, batch).round()
    elif masks == "gaps and resets":
        mask, reset = normal(steps, batch) > -0.7, normal(steps, batch, seed=1) > 0.8
    return mask, reset


def tensors(library, values):
    """An array or a dict of them, in which the floats are leaves."""
    if isinstance(values, dict):
        return {name: tensors(library, value) for name, value in values.items()}
    return library.tensor(values, requires_grad=values.dtype.kind == "f")


class Side:
    """A cell in one library, with its data."""

    def __init__(self, library, cell, published, steps, batch, full):
        self.library, self.cell = library, cell
        self.x, memory = (tensors(library, v) for v in (published.x(steps, batch, full), published.memory(batch, full)))
        self.context = {"context": memory} if published.reads == "context" else {}
        if published.reads == "attributes":
            cell.memory, cell.padding = memory["memory"], memory["padding"]
        given = [*(self.x.values() if isinstance(self.x, dict) else [self.x]), *memory.values()]
        parameters = [parameter for _, parameter in sorted(cell.named_parameters())]
        self.leaves = [*parameters, *(tensor for tensor in given if tensor.requires_grad)]

    def start_from(self, states):
        self.states = [[tensors(self.library, state) for state in states] for _ in "->"]
        self.leaves += flatten(self.states)

    def widen(self):
        """Go over to float64. Where a norm meets a short vector, PyTorch's float32 uses up most of the tolerance."""
        self.cell.double()
        for leaf in self.leaves:
            leaf.data = leaf.data.double()


def both_sides(published, steps, batch, full):
    torch.manual_seed(0)
    theirs = Side(torch, published.build(full, with_torch.imported), published, steps, batch, full)
    ours = Side(rnnx, published.build(full), published, steps, batch, full)
    with torch.no_grad():
        for parameter in theirs.cell.parameters():  # ones and zeros would hide mistakes
            parameter += 0.1 * torch.randn_like(parameter) / parameter[:1].numel() ** 0.5 if parameter.ndim else 0.1
        # Only the cell knows what a possible state is.
        zeros = [torch.zeros(batch, *shape).flatten(1) for shape in with_torch.state_shapes(theirs.cell)]
        _, states = with_torch.loop(theirs.cell, theirs.x, zeros, *flags("whole", 2, batch), **theirs.context)
    ours.cell.load_state_dict({name: value.numpy() for name, value in theirs.cell.state_dict().items()})
    for side in (ours, theirs):
        side.start_from([state.numpy() for state in states])
    return ours, theirs


def check(name, masks, full=False, fused=True):
    steps, batch = (9, 5) if full else (6, 3)
    ours, theirs = both_sides(PUBLISHED[name], steps, batch, full)
    theirs.widen()
    mask, reset = flags(masks, steps, batch)

    rnnx.manual_seed(1)
    (forward, last), (backward, first) = (
        with_torch.loop(theirs.cell, theirs.x, states, mask, reset, reverse, **theirs.context)
        for states, reverse in zip(theirs.states, (False, True), strict=True)
    )
    want = [torch.cat([forward, backward], -1), last, first]

    model = nn.BiSequencer(ours.cell, ours.cell)
    state = tuple(tuple(side) if isinstance(ours.cell.state_size, tuple) else side[0] for side in ours.states)
    options = ours.context if masks == "whole" else {"mask": mask, "reset": reset, **ours.context}
    with contextlib.nullcontext() if fused else stepwise():
        assert set(paths(model, ours.x, state, **options)) == {"fused" if fused else "stepwise"}
        rnnx.manual_seed(1)
        got = model(ours.x, state, **options)
    assert_close(got, want)
    assert_close(gradients(got, ours.leaves), gradients(want, theirs.leaves))


@pytest.mark.slow(keep=13)
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_cell_fuses_and_agrees_with_pytorch(name):
    check(name, "gaps and resets")


@pytest.mark.slow(keep=1)
@pytest.mark.on("cpu")
@pytest.mark.parametrize("name", ["GatedDeltaNet", "AttentionDecoder", "ScheduledSampling"])
def test_so_it_does_in_compiled_kernels(device, name):
    check(name, "gaps and resets")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_cell_agrees_step_by_step(name):
    check(name, "gaps and resets", fused=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("name", PUBLISHED)
def test_small_cells_on_every_device(device, name, masks):
    check(name, masks)


@pytest.mark.exhaustive
@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("name", PUBLISHED)
def test_full_sizes_on_every_device(device, name, masks):
    check(name, masks, full=True)

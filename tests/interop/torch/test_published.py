"""Cells that were not written for `fuse`: the published ones as plain PyTorch modules, and those of two packages."""

import contextlib

import pytest

import rnnx
from rnnx._core import random
from rnnx.interop import fuse
from rnnx.interop._torch.crossing import Crossing
from tests.helpers import flatten, library
from tests.interop.torch.common import HIDDEN, INPUTS, assert_same, check, flags, leaf, nn, torch
from tests.published import with_torch
from tests.published.catalogue import PUBLISHED
from tests.published.test_published import tensors


def check_published(name, monkeypatch, **options):
    """Between two layers. What it draws is drawn again for the loop, from the same seed."""
    monkeypatch.setattr(Crossing, "seeded", lambda self: contextlib.nullcontext())
    torch.manual_seed(0)
    published, masks = PUBLISHED[name], flags()
    steps, batch = masks["mask"].shape
    cell = published.build(imported=with_torch.imported)
    x, memory = (tensors(torch, values) for values in (published.x(steps, batch), published.memory(batch)))
    context = {"context": memory} if published.reads == "context" else {}
    if published.reads == "attributes":
        cell.memory, cell.padding = memory["memory"], memory["padding"]
    layer, zeros = fuse(cell, cell.state_size, output_size=cell.output_size, **options), with_torch.state_shapes(cell)
    takes_features = isinstance(x, torch.Tensor) and x.is_floating_point()
    before, after = nn.Linear(*x.shape[-1:] * 2) if takes_features else nn.Identity(), nn.LazyLinear(2)

    assert rnnx.explain(layer, x, **masks, **context)[0].path != "stepwise"
    draws = random.state.draws
    y, state = layer(before(x), **masks, **context)
    random.state.draws = draws
    starts = [torch.zeros(batch, *shape).flatten(1) for shape in zeros]
    want, last = with_torch.loop(cell, before(x), starts, *(flag.numpy() for flag in masks.values()), **context)
    got, want = [after(y.flatten(2)), [part.flatten(1) for part in flatten(state)]], [after(want), last]
    given = [*(x.values() if isinstance(x, dict) else [x]), *memory.values()]
    assert_same(got, want, [t for t in (*given, *nn.ModuleList([before, cell, after]).parameters()) if t.requires_grad])


@pytest.mark.parametrize("name", ["Mamba", "GatedDeltaNet", "AttentionDecoder", "LIF", "Kalman", "RSSM", "Greedy"])
def test_a_published_cell_fuses_and_agrees_with_its_own_loop(name, monkeypatch):
    check_published(name, monkeypatch, device="numpy")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_cell_in_pytorchs_own_memory(name, monkeypatch):
    check_published(name, monkeypatch)


class Timed(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, h):
        return self.cell(x, h, 1.0)


def test_the_liquid_cells_of_ncps():
    library("ncps")
    from ncps import wirings
    from ncps.torch import CfCCell, LTCCell, WiredCfCCell

    liquid = LTCCell(wirings.AutoNCP(8, 2), INPUTS, implicit_param_constraints=True)
    check(fuse(liquid, 8, output_size=2, device="numpy"), **flags())
    check(fuse(Timed(CfCCell(INPUTS, 8)), 8, output_size=8, device="numpy"), **flags())
    check(fuse(Timed(WiredCfCCell(INPUTS, wirings.AutoNCP(8, 2))), 8, output_size=2, device="numpy"), **flags())


@pytest.mark.slow
def test_every_cell_of_torchrecurrent():
    kinds = [kind for name, kind in vars(library("torchrecurrent")).items() if name.endswith("Cell")]
    assert len(kinds) > 40
    for kind in kinds:
        torch.manual_seed(0)
        cell, x = kind(HIDDEN, HIDDEN), leaf(*flags()["mask"].shape, HIDDEN)
        apart = any(base.__name__.startswith("Decoupled") for base in kind.__mro__)
        state = cell(x[0])[1] if apart else cell(x[0])
        size = (HIDDEN, HIDDEN) if isinstance(state, tuple) else HIDDEN
        check(fuse(cell, size, output_size=HIDDEN if apart else None, device="numpy"), x, **flags())

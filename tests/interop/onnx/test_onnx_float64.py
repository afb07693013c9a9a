"""A float64 model gives a file that onnxruntime runs, and that keeps its digits."""

import numpy as np
import pytest
import torch

import rnnx
from examples.cells import CELLS
from rnnx import nn
from rnnx.nn._layers.activations import BY_NAME
from tests.engine.test_masks import Draw
from tests.engine.test_users_cells import RandomCell
from tests.helpers import assert_close, normal
from tests.interop.onnx.test_onnx import exported
from tests.interop.onnx.test_onnx_axes import CELLS as CELLS_WITH_AXES

DIGITS = 1e-13
X, LENGTHS = normal(5, 4, 3) / np.float64(3), [5, 0, 2, 4]


class Mapped(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_layer_is_served_as_pytorch_computes_it(kind, tmp_path):
    source = getattr(torch.nn, kind)(3, 4, 2, bidirectional=True).double()
    assert_close(exported(rnnx.interop.from_torch(source), X, tmp_path), source(torch.tensor(X)), DIGITS)


class Scaled(nn.Cell):
    """With the patterns that onnxruntime fuses, into operators whose factors are float32."""

    def __init__(self):
        super().__init__(3)
        self.mix = nn.Linear(3, 3, bias=False)

    def forward(self, x, h):
        h = self.mix(h * 0.3) / 1.7 + self.mix(x) * 0.1
        return h * (1.702 * h).sigmoid()


MEMBERS = {
    "scaled cell": Scaled,
    **{name: lambda name=name: nn.LSTM(3, 4, activation=name, peephole=True) for name in BY_NAME},
    **{kind.__name__: lambda kind=kind: kind(3, 4) for kind in CELLS},
    "convolution": lambda: nn.CausalConv(3, 6, 3, groups=3),
    "convolution of one step": lambda: nn.CausalConv(3, 2, 1),
    "depthwise convolution of one step": lambda: nn.CausalConv(3, 3, 1, groups=3),
    "both directions": lambda: nn.BiSequencer(nn.Sequencer(nn.CausalConv(3, 3, 2), nn.GRUCell(3, 2))),
    "norms": lambda: nn.Sequential(nn.LayerNorm(3), nn.RMSNorm(3), nn.GroupNorm(1, 3), nn.BatchNorm1d(3)),
    "activations": lambda: nn.Sequential(nn.GELU(), nn.Linear(3, 3), nn.GELU("tanh"), nn.SiLU(), nn.LogSoftmax()),
    "scaled matmul": lambda: nn.Sequential(nn.Linear(3, 3, bias=False), Mapped(lambda x: x * 0.1), nn.Linear(3, 3)),
}


@pytest.mark.parametrize("name", MEMBERS)
def test_every_kind_of_member_is_served(name, tmp_path):
    model = nn.Sequencer(nn.Linear(3, 3), MEMBERS[name]()).to("float64").eval()
    state = nn.detach_state(model(X)[1])
    for given in ({}, {"state": state, "lengths": LENGTHS}):
        assert_close(exported(model, X, tmp_path, **given), model(X, **given), DIGITS)


MIXED = [name for name in CELLS_WITH_AXES if name.startswith("function of")]  # they call .float()


@pytest.mark.parametrize("name", MIXED)
def test_a_cell_that_mixes_precisions_is_refused_by_name(name, tmp_path):
    model, x = nn.Sequencer(CELLS_WITH_AXES[name]()).to("float64"), normal(4, 5, 12).astype(float)
    with pytest.raises(ValueError, match=r"Equation cannot be written.*mixes float32 with float64"):
        exported(model, x, tmp_path, example=x)


@pytest.mark.parametrize("name", [name for name in CELLS_WITH_AXES if name not in MIXED])
def test_a_cell_with_axes_is_served(name, tmp_path):
    model, x = nn.Sequencer(CELLS_WITH_AXES[name]()).to("float64").eval(), normal(4, 5, 12).astype(float)
    example = rnnx.tensor(x, "float64")
    assert_close(exported(model, x, tmp_path, example=example), model(example), DIGITS)


@pytest.mark.parametrize("seed", range(15))
def test_random_models_are_served(seed, tmp_path):
    draw = Draw(seed, standard=False)
    model = draw.model.to("float64").eval()
    x = np.ascontiguousarray(np.nan_to_num(draw.x.numpy()).swapaxes(0, int(model.batch_first)), float)
    assert_close(exported(model, x, tmp_path), model(x), DIGITS)


@pytest.mark.parametrize("seed", range(20))
def test_random_cells_are_served(seed, tmp_path, monkeypatch):
    cell, x = RandomCell(seed), normal(4, 3, 5).astype(float)
    cell(rnnx.tensor(x[0], "float64"))
    model = nn.Sequencer(cell).eval()
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, x: x)
    assert_close(exported(model, x, tmp_path, example=x), model(x), DIGITS)


@pytest.mark.parametrize("name", ["softplus", "atan", "erf", "expm1", "log1p"])
def test_a_function_that_is_spelled_out_keeps_its_digits_everywhere(name, tmp_path):
    sizes = np.concatenate([np.linspace(0, 7, 141), np.logspace(-300, 300, 61), [1e-7, 30, 700, np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]])[None, :, None]
    model = nn.Sequencer(Mapped(lambda x: getattr(x, name)()))
    (got,) = exported(model, x, tmp_path, example=rnnx.tensor(x, "float64"))
    t = torch.tensor(x)
    want = torch.logaddexp(t, torch.zeros_like(t)) if name == "softplus" else getattr(t, name)()
    np.testing.assert_allclose(got, want.numpy(), rtol=2e-14)


def test_a_model_whose_only_floats_are_buffers_has_their_precision(tmp_path):
    model = nn.Sequencer(nn.BatchNorm1d(3, affine=False)).to("float64")
    x = rnnx.tensor(X, "float64")
    model(x)
    assert_close(exported(model, X, tmp_path, example=X), model.eval()(x)[0], DIGITS)

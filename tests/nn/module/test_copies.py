import copy
import functools
import pickle
import threading

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from tests.helpers import assert_close, normal, python

X = normal(4, 2, 3)


def _sloped(cell, v):
    return (cell.slope * v).tanh()


class Sloped(nn.Cell):
    def __init__(self, how, unused=None):
        super().__init__(state_size=3)
        slope = self.slope = nn.Parameter(rnnx.randn(3))
        activations = {
            "self": lambda v: (self.slope * v).tanh(),
            "parameter": lambda v: (slope * v).tanh(),
            "default": lambda v, cell=self: _sloped(cell, v),
            "partial": functools.partial(_sloped, self),
            "nested": functools.partial(lambda inner, v: inner(v), lambda v: _sloped(self, v)),
        }
        self.inner = nn.GRUCell(3, 3, activation=activations[how])

    def forward(self, x, h):
        return self.inner(x, h)


@pytest.mark.parametrize("how", ["self", "parameter", "default", "partial", "nested"])
def test_a_copys_closures_refer_to_the_copy(how):
    model = nn.BiSequencer(Sloped(how))
    for own in (model, copy.deepcopy(model)):
        model.zero_grad()
        own.zero_grad()
        own(X)[0][..., 3:].sum().backward()
        assert own.bwd.slope.grad.numpy().all() and not own.fwd.slope.grad.numpy().any()
    assert model.bwd.slope.grad is None


def test_a_parameter_from_outside_stays_shared():
    slope = nn.Parameter([2.0])
    nn.BiSequencer(nn.GRUCell(3, 3, activation=lambda v: slope * v))(X)[0][..., 3:].sum().backward()
    assert slope.grad.item()


def test_a_pickled_model_and_optimiser_go_on_alike(device):
    model = nn.Sequencer(
        nn.Linear(3, 3), nn.LSTM(3, 4, 2).remember(), nn.BiSequencer(nn.GRUCell(4, 3)), nn.Linear(6, 3)
    )
    model[3].bias, adam = model[0].bias, optim.Adam(model.parameters())

    def update(model, adam):
        model(X)[0].sum().backward()
        adam.step()
        return [p.numpy() for p in model.parameters()]

    update(model, adam)
    other, its_adam = pickle.loads(pickle.dumps((model, adam)))
    assert other[3].bias is other[0].bias and other[0].bias.device is device
    assert_close(update(other, its_adam), update(model, adam), 0)


def test_a_pickle_from_a_device_that_is_absent_opens_on_the_default(tmp_path, monkeypatch):
    layer = nn.GRU(3, 2)
    monkeypatch.setattr(rnnx.device(), "_spec", "numpy:7")
    (tmp_path / "layer").write_bytes(pickle.dumps(layer))
    code = "import pickle; print(pickle.load(open('layer', 'rb')).bias_hh_l0.numpy().tolist())"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == str(layer.bias_hh_l0.numpy().tolist())
    code = "import pickle, rnnx; print(pickle.load(open('layer', 'rb')).bias_hh_l0.device is rnnx.device())"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == "True"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_constructor_arguments_never_break_or_swell_a_copy(duplicate):
    layers = nn.ModuleList(nn.GRU(3, 3) for _ in range(2))
    assert_close(duplicate(layers)[1](X), layers[1](X), 0)
    for unused in (threading.Lock(), (n for n in range(3)), np.zeros(1_000_000)):
        cell = Sloped("partial", unused)
        assert_close(duplicate(cell)(X[0]), cell(X[0]), 0)
        assert len(pickle.dumps(cell)) < 10_000 and copy.deepcopy(cell)._arguments.args[1] is unused


def test_a_twin_needs_its_constructors_arguments():
    cell = pickle.loads(pickle.dumps(Sloped("partial")))
    assert (nn.BiSequencer(cell).bwd.slope != cell.slope).numpy().all()
    with pytest.raises(ValueError, match=r"BiSequencer\(fwd, bwd\)"):
        nn.BiSequencer(Sloped("partial", threading.Lock()))


def test_a_layer_uses_its_weights_and_options_as_they_are_now():
    layer, want = nn.GRU(3, 2), nn.GRU(3, 2, activation="relu")
    before, shallow = layer(X), copy.copy(layer)
    layer.activation = "relu"
    for name, parameter in want.named_parameters():
        setattr(layer, name, parameter)
    assert_close([layer(X), shallow(X)], [want(X), before], 0)
    assert repr(layer) == "GRU(3, 2, activation='relu')"

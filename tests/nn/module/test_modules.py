import contextlib
import copy

import numpy as np
import pytest
import torch

import rnnx
from rnnx import nn
from tests.helpers import assert_close, gradients, normal

LAYERS = {
    "Linear": (lambda m: m.Linear(5, 19), normal(2, 3, 5)),
    "Linear on a vector": (lambda m: m.Linear(5, 3, bias=False), normal(5)),
    "Embedding": (lambda m: m.Embedding(7, 18, padding_idx=0), np.array([[0, 3, 3], [6, 0, 1]])),
    "LayerNorm": (lambda m: m.LayerNorm(5), normal(2, 3, 5)),
    "LayerNorm on two axes": (lambda m: m.LayerNorm((3, 5), bias=False), normal(2, 3, 5)),
    "Sequential": (
        lambda m: m.Sequential(m.Linear(5, 4), m.Tanh(), m.ReLU(), m.Sigmoid(), m.LogSoftmax(-1)),
        normal(3, 5),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_agree_with_pytorch(device, name):
    make, x = LAYERS[name]
    ours, theirs = make(nn), make(torch.nn)
    theirs.load_state_dict({name: torch.tensor(normal(*w.shape)) for name, w in ours.state_dict().items()})
    ours.load_state_dict(theirs.state_dict())
    y, want = ours(x), theirs(torch.tensor(x))
    assert_close(y, want, 1e-5)
    assert_close(gradients(y, list(ours.parameters())), gradients(want, list(theirs.parameters())))


@pytest.mark.parametrize("make", [lambda m: m.Linear(100, 80), lambda m: m.Embedding(90, 90), lambda m: m.GRU(70, 300)])
def test_initial_weights_are_distributed_as_pytorchs(make):
    torch.manual_seed(0)
    for ours, theirs in zip(make(nn).state_dict().values(), make(torch.nn).state_dict().values(), strict=True):
        assert ours.std() == pytest.approx(theirs.std().item(), rel=0.2)


@pytest.mark.core
def test_a_seed_gives_the_same_weights_and_dropout_on_every_backend(device):
    def draw():
        rnnx.manual_seed(7)
        dropout, ones = nn.Dropout(0.3), rnnx.ones(200, 101)
        return [t.numpy() for t in (nn.Linear(3, 4).weight, rnnx.randn(5), dropout(ones), dropout(ones))]

    ours = draw()
    with rnnx.use("numpy"):
        assert all(np.array_equal(a, b) for a, b in zip(ours, draw(), strict=True))
    first, second = (mask != 0 for mask in ours[2:])
    assert first.mean() == pytest.approx(0.7, abs=0.01) and ours[2].max() == pytest.approx(1 / 0.7)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):  # independent of the last call and neighbours
        assert (first & other).mean() == pytest.approx(0.49, abs=0.015)


def test_dropout_at_its_limits():
    x = rnnx.ones(4)
    assert nn.Dropout(1)(x).numpy().tolist() == [0] * 4
    assert nn.Dropout(0.9).eval()(x).numpy().tolist() == [1] * 4
    with pytest.raises(ValueError, match=r"probability.*1\.5"):
        nn.Dropout(1.5)


@pytest.mark.core
@pytest.mark.parametrize("token", [7, -1, 2**32])
def test_a_token_out_of_range_is_named(device, token):
    embedding, ids = nn.Embedding(7, 3), np.array([[1], [token]])
    for model in (embedding, nn.Sequencer(embedding, nn.GRUCell(3, 2))):
        for given in (ids, rnnx.tensor(ids)):
            with pytest.raises(IndexError, match=f"from 0 to 6; got {token}"):
                model(given)
        model(rnnx.tensor(ids) + 0)
        with pytest.raises(IndexError, match=f"from 0 to 6; got {token}"):
            rnnx.synchronize()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(5, 3), nn.ModuleList([nn.Linear(3, 5)])
        self.layers[0].weight = self.embedding.weight
        self.register_buffer("count", np.array(3))
        self.register_buffer("scale", rnnx.ones(1), persistent=False)

    def forward(self, ids):
        return self.layers[0](self.embedding(ids)) * self.scale


def test_a_tied_parameter_is_listed_once_and_saved_under_every_name():
    model = Tied()
    assert [name for name, _ in model.named_parameters()] == ["embedding.weight", "layers.0.bias"]
    assert set(model.state_dict()) == {"count", "embedding.weight", "layers.0.weight", "layers.0.bias"}
    twin = copy.deepcopy(model)
    assert twin.layers[0].weight is twin.embedding.weight is not model.embedding.weight


def test_moving_keeps_ties_buffers_and_gradients(device):
    with rnnx.use("numpy"):
        model = Tied().to(dtype="float64")
    weight, before = model.embedding.weight, model([1, 2])
    before.sum().backward()
    model.to(device, "float32")
    assert model.layers[0].weight is weight and weight.requires_grad
    assert {t.device for t in (weight, weight.grad, model.count, model.scale)} == {device}
    assert (weight.dtype, model.count.dtype) == (np.float32, np.int64)
    assert_close(model([1, 2]), before)


def test_weights_that_do_not_fit_change_nothing():
    model = nn.Linear(2, 3)
    before = model.state_dict()
    with pytest.raises(ValueError, match=r"bias has shape \(4,\), not \(3,\).*unexpected: extra"):
        model.load_state_dict({"weight": np.zeros((3, 2)), "bias": np.zeros(4), "extra": 1})
    assert_close(list(model.state_dict().values()), list(before.values()), 0)
    assert model.load_state_dict({"bias": [1, 2, 3]}, strict=False).missing_keys == ["weight"]
    assert model.bias.numpy().tolist() == [1, 2, 3]


def test_a_matmul_sees_weights_that_were_written_since_the_last_one(device):
    layer, x = nn.Linear(3, 2, bias=False), np.ones((1, 3))
    layer(x)
    layer.weight.detach()[0].copy_(2)
    assert layer(x)[0, 0].item() == 6


def test_modes_freezing_and_clearing_reach_every_member():
    model = Tied().eval().requires_grad_(False)
    assert not model.layers[0].training and not model([1]).requires_grad
    model.requires_grad_()([1]).sum().backward()
    model.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(TypeError, match="would stop learning"):
        model.embedding.weight = rnnx.ones(5, 3)


def test_a_matmul_with_repeated_embeddings_is_taken_on_the_table(device, monkeypatch):
    ids, heights, matmul = np.arange(40).reshape(20, 2) % 3, [], device.matmul
    embedding, linear = nn.Embedding(3, 5), nn.Linear(5, 4)
    leaves = [embedding.weight, *linear.parameters()]
    want = [y := linear(embedding(ids) * 1), gradients(y, leaves)]
    monkeypatch.setattr(device, "matmul", lambda a, *rest: heights.append(a.shape[1]) or matmul(a, *rest))
    assert_close([y := linear(embedding(ids)), gradients(y, leaves)], want)
    assert max(heights) < 40


@pytest.mark.parametrize("change", ["table", "rows", "graph"])
def test_that_short_way_is_never_stale(change):
    embedding, linear = nn.Embedding(3, 5), nn.Linear(5, 4)
    with rnnx.no_grad() if change == "graph" else contextlib.nullcontext():
        rows = embedding(np.arange(40) % 3)
    if change != "graph":
        {"table": embedding.weight, "rows": rows}[change].copy_(1)
    assert_close(y := linear(rows), linear(rows.numpy()))
    if change == "graph":
        y.sum().backward()
        assert embedding.weight.grad is None

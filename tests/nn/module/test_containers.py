"""Containers, traversal and initialisation, beside PyTorch's."""

import numpy as np
import pytest
import torch

import rnnx
from rnnx import nn
from tests.helpers import array, assert_close, gradients, normal


def build(F):  # noqa: N803
    class Model(F.nn.Module):
        def __init__(self):
            super().__init__()
            shared = F.nn.Linear(3, 3)
            shared.register_buffer("count", F.zeros(2))
            self.scales = F.nn.ParameterList([F.nn.Parameter(F.tensor(normal(3))), F.ones(1)]).append(F.ones(3))
            self.heads = F.nn.ModuleDict(
                {"b": shared, "a": F.nn.Sequential(F.nn.Linear(3, 3), shared), "c": F.nn.Tanh()}
            )
            self.heads.update([("d", F.nn.GRU(3, 3))])
            del self.heads["c"]
            self.again, self.table = self.heads, F.nn.Embedding.from_pretrained(F.tensor(normal(5, 3)), False, 1)
            self.register_buffer("shift", F.ones(3), persistent=False)
            self.register_buffer("absent", None)

        def forward(self, ids):
            x = self.table(ids) * self.scales[0] + sum(self.scales[1:]) + self.shift
            self.heads["d"].flatten_parameters()
            return [head(x) for head in self.heads.values()]

    return Model()


def test_containers_compute_and_save_as_pytorchs(device):
    ours, theirs, ids = build(rnnx), build(torch), np.arange(8).reshape(4, 2) % 5
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.table.weight, theirs.table.weight, 0)
    ours.load_state_dict(theirs.state_dict())
    got, want = ours(ids), theirs(torch.tensor(ids))
    assert_close([got, gradients(got, list(ours.parameters()))], [want, gradients(want, list(theirs.parameters()))])


def test_traversal_is_pytorchs():
    def seen(model):
        visited = []
        assert model.apply(lambda module: visited.append(type(module).__name__)) is model
        named = [*model.named_modules(), *model.named_modules(prefix="net"), *model.named_children()]
        kinds = [type(module).__name__ for module in (*model.modules(), *model.children())]
        keys = list(model.heads), len(model.heads), "a" in model.heads, "c" in model.heads, len(model.scales)
        return visited, [name for name, _ in named], kinds, [b.tolist() for b in model.buffers()], keys

    assert seen(build(rnnx)) == seen(build(torch))


def test_a_pretrained_table_is_a_frozen_copy_and_draws_nothing():
    table, before = rnnx.tensor(normal(5, 3), requires_grad=True), rnnx.get_rng_state()
    embedding = nn.Embedding.from_pretrained(table)
    table.zero_()
    assert not embedding.weight.requires_grad and rnnx.get_rng_state() == before
    assert_close(embedding([4, 0]), normal(5, 3)[[4, 0]], 0)
    assert nn.Embedding.from_pretrained(np.ones((2, 2))).weight.dtype == np.float32


@pytest.mark.parametrize(
    "name, options",
    [
        ("uniform_", {"a": -0.5, "b": 2}),
        ("normal_", {"mean": 1, "std": 0.5}),
        ("zeros_", {}),
        ("ones_", {}),
        ("constant_", {"val": 0.3}),
        ("xavier_uniform_", {"gain": 2}),
        ("kaiming_uniform_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_uniform_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 3}),
    ],
)
def test_initial_weights_have_pytorchs_distribution_also_in_a_view(device, name, options):
    weight, chances = nn.Parameter(rnnx.full((103, 301, 3), 7.0)), np.linspace(0.02, 0.98, 25)
    view = weight[:101]
    assert getattr(nn.init, name)(view, **options) is view
    torch.manual_seed(0)
    want = array(getattr(torch.nn.init, name)(torch.empty(101, 301, 3), **options))
    np.testing.assert_allclose(
        np.quantile(weight.numpy()[:101], chances), np.quantile(want, chances), atol=want.std() / 20
    )
    assert (weight.numpy()[101:] == 7).all() and weight.requires_grad


@pytest.mark.parametrize("shape", [(7, 7), (3, 11), (11, 3), (5, 2, 3)])
def test_orthogonal_weights_are_orthogonal(shape):
    matrix = nn.init.orthogonal_(rnnx.zeros(shape), 2).numpy().reshape(shape[0], -1)
    assert_close(np.linalg.svd(matrix, compute_uv=False), np.full(min(matrix.shape), 2), 1e-6)


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: nn.init.xavier_uniform_(rnnx.zeros(3)), "at least 2 axes"),
        (lambda: nn.init.zeros_(np.zeros(3)), "rnnx tensor"),
        (lambda: nn.init.kaiming_uniform_(rnnx.zeros(3, 3), nonlinearity="swish"), "must be one of"),
        (lambda: nn.ModuleDict({"items": nn.Tanh()}), "not one of its attributes"),
        (lambda: nn.ModuleDict({"a.b": nn.Tanh()}), "no dot"),
        (lambda: nn.ModuleDict({"a": nn.Tanh}), "holds modules"),
        (lambda: nn.Sequencer(torch.nn.Tanh()), "which is PyTorch's"),
        (lambda: nn.ParameterList([nn.Tanh()]), "ModuleList"),
        (lambda: nn.Embedding.from_pretrained(np.ones(3)), "a row for each id"),
    ],
)
def test_a_mistake_is_named(action, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        action()

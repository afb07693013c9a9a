"""Random tensors: their distributions, and what a seed decides."""

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx._ops import sampling
from tests.helpers import assert_close, library, normal, paths, stepwise, with_core

WEIGHTS = np.float32([[1, 0, 3, 4, 2], [0, 0, 5, 5, 0]])


def draws(weights):
    return [
        rnnx.rand(3),
        rnnx.rand_like(weights),
        rnnx.randn_like(weights),
        rnnx.randint(2, 99, (4,)),
        rnnx.randperm(9),
        rnnx.bernoulli(weights / 5),
        weights.multinomial(2),
        rnnx.multinomial(weights, 9, replacement=True),
        rnnx.zeros(3).uniform_(-1, 2),
        rnnx.zeros(3).normal_(mean=1, std=2),
    ]


def test_a_seed_draws_alike_on_every_device_and_in_a_replay(device, recwarn):
    def three_times(function):
        rnnx.manual_seed(3)
        return [function(rnnx.tensor(np.roll(WEIGHTS, turn, 1))) for turn in range(3)]

    with rnnx.use("numpy"):
        want = three_times(draws)
    assert_close(three_times(rnnx.capture(draws)), want, 1e-6)
    assert not recwarn


@pytest.mark.parametrize(
    "draw, mean, std",
    [
        (lambda n: rnnx.rand(n), 0.5, 12**-0.5),
        (lambda n: rnnx.randn_like(rnnx.ones(n)), 0, 1),
        (lambda n: rnnx.randint(3, (n,)), 1, (2 / 3) ** 0.5),
        (lambda n: rnnx.randint(3, size=(n,)), 1, (2 / 3) ** 0.5),
        (lambda n: rnnx.randint(low=-1, high=1, size=[n]), -0.5, 0.5),
        (lambda n: rnnx.full((n,), 0.2).bernoulli(), 0.2, 0.4),
        (lambda n: rnnx.bernoulli(rnnx.ones(n), p=0.2), 0.2, 0.4),
        (lambda n: rnnx.ones(n).uniform_(1, 4), 2.5, 3 * 12**-0.5),
        (lambda n: rnnx.ones(n).normal_(3, 0.5), 3, 0.5),
    ],
)
def test_a_draw_has_its_mean_and_deviation(draw, mean, std):
    values = draw(40_000).numpy()
    np.testing.assert_allclose([values.mean(), values.std()], [mean, std], atol=0.02)


def test_multinomial_follows_the_weights_and_never_takes_a_zero():
    many = rnnx.multinomial(WEIGHTS, 20_000, True).numpy()
    pairs = rnnx.multinomial(WEIGHTS.repeat(20_000, 0), 2).numpy().reshape(2, -1, 2)
    assert (pairs[..., 0] != pairs[..., 1]).all()
    for weights, samples in zip([*WEIGHTS, *WEIGHTS], [*many, *pairs[..., 0]], strict=True):
        shares = np.bincount(samples, minlength=5) / len(samples)
        np.testing.assert_allclose(shares, weights / 10, atol=0.015)
        assert not shares[weights == 0].any()
    assert sorted(rnnx.randperm(50).tolist()) == list(range(50))


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1, -1.0], [1, np.nan], [1, np.inf]])
def test_impossible_chances_are_an_error_at_the_next_read(weights):
    with pytest.raises(ValueError, match="multinomial needs finite weights"):
        rnnx.multinomial(weights, 1).item()
    with pytest.raises(ValueError, match="bernoulli needs chances from 0 to 1"):
        rnnx.bernoulli(rnnx.tensor(weights) - 0.5).tolist()


class Noisy(nn.Cell):
    def __init__(self, draw):
        super().__init__(state_size=40)
        self.draw = draw

    def forward(self, x, h):
        return self.draw(h)


IN_A_CELL = {  # a draw, with its mean and deviation
    "rand_like": (rnnx.rand_like, 0.5, 12**-0.5),
    "rand": (lambda h: rnnx.rand(len(h), 2, 20).flatten(1), 0.5, 12**-0.5),
    "randn_like": (rnnx.randn_like, 0, 1),
    "randn": (lambda h: rnnx.randn(*h.shape), 0, 1),
    "randint": (lambda h: rnnx.randint(-1, 2, h.shape).float(), 0, (2 / 3) ** 0.5),
    "randint of a wide range": (lambda h: rnnx.randint(3 * 2**30, h.shape) / (3 * 2**30), 0.5, 12**-0.5),
    "randint as ids": (lambda h: rnnx.arange(4.0)[rnnx.randint(4, h.shape)], 1.5, 1.25**0.5),
    "two draws": (lambda h: rnnx.randn_like(h) + rnnx.randn_like(h, device=h.device), 0, 2**0.5),
    "bernoulli": (lambda h: rnnx.bernoulli(h * 0 + 0.2), 0.2, 0.4),
    "bernoulli of constants": (lambda h: rnnx.full(h.shape, 0.2).bernoulli(), 0.2, 0.4),
    "multinomial": (lambda h: h * 0 + (h[:, :5] * 0 + WEIGHTS[0]).multinomial(1), 2.6, 1.24**0.5),
    "multinomial by heads": (
        lambda h: (h[..., None] * 0 + WEIGHTS[0]).view(-1, 5).multinomial(1).view_as(h) * 1.0,
        2.6,
        1.24**0.5,
    ),
    "dropout of noise": (lambda h: nn.functional.dropout(rnnx.rand_like(h)), 0.5, (5 / 12) ** 0.5),
}


@pytest.mark.parametrize("name", IN_A_CELL)
def test_a_cell_draws_afresh_for_each_row_and_step(name):
    draw, mean, std = IN_A_CELL[name]
    y = nn.Sequencer(Noisy(draw))(np.zeros((200, 200, 1)))[0].numpy()
    np.testing.assert_allclose([y.mean(), y.std(0).mean(), y.std(1).mean()], [mean, std, std], atol=0.02)


@pytest.mark.parametrize("name", IN_A_CELL)
def test_a_cell_draws_alike_on_both_paths_and_under_any_mask(name):
    model, x = nn.BiSequencer(Noisy(IN_A_CELL[name][0])), normal(5, 3, 1)
    live = normal(5, 3) > -0.5

    def run(**masks):
        rnnx.manual_seed(3)
        return model(x, **masks)[0].numpy()

    with rnnx.use("numpy"), stepwise():
        want = run()
    assert paths(model, x) == ["fused", "fused"]
    assert_close(run(mask=live, reset=normal(5, 3, seed=1) > 0.5), want * live[..., None], 1e-5)


@pytest.mark.parametrize("name", with_core(["rand_like", "randn_like", "randint", "multinomial"], ["rand_like"]))
def test_and_on_every_device(device, name):
    test_a_cell_draws_alike_on_both_paths_and_under_any_mask(name)


@pytest.mark.parametrize(
    "draw", [lambda h: h * 0 + rnnx.rand(40), lambda h: h * 0 + rnnx.randn(40), lambda h: h.clone().normal_()]
)
def test_other_draws_happen_at_every_step_of_a_plain_loop(draw):
    with pytest.warns(UserWarning, match="step by step.*(draws from|writes a tensor)"):
        y = nn.Sequencer(Noisy(draw))(normal(2, 1, 1))[0].numpy()
    assert (y[0] != y[1]).all()


def test_a_cell_that_draws_is_not_exported(tmp_path):
    library("onnx")
    with pytest.raises(ValueError, match="Noisy cannot be written as ONNX, because it draws random numbers"):
        rnnx.interop.to_onnx(nn.Sequencer(Noisy(rnnx.rand_like)), tmp_path / "model.onnx", example=normal(2, 1, 1))


def test_a_weight_that_is_next_to_nothing_is_never_drawn(monkeypatch):
    """Not even by the generator's first and last numbers."""
    for edge in (0, 1 - 2**-24):
        monkeypatch.setattr(sampling, "rand_like", lambda weights, edge=edge: rnnx.tensor([[edge, 0.5]]))
        assert rnnx.multinomial([1e-12, 1.0], 1).item() == 1

"""Two worlds go through the same random history, one with captured functions and one without."""

import copy

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from rnnx._core.context import context, setting
from tests.helpers import assert_close, flatten

pytestmark = pytest.mark.filterwarnings("error:.*cannot be replayed", "ignore:.*learning rates differed")


class World:
    def __init__(self, wrap):
        rnnx.manual_seed(0)
        self.home = rnnx.device()
        cell = nn.GRUCell(3, 4, recurrent_dropout=0.2)
        model = self.model = nn.Sequencer(nn.Embedding(6, 3), cell, nn.Dropout(0.3), nn.Linear(4, 6))
        model.register_buffer("scale", rnnx.ones(1))
        optimizer = self.optimizer = optim.Adam(model.parameters(), lr=0.01)
        self.saved = optimizer.state_dict()

        def accumulate(tokens, targets, lengths=None, weight=1.0):
            logits = model(tokens, lengths=lengths)[0] * model.scale
            loss = weight * nn.cross_entropy(logits + rnnx.randn(6), targets, mask=targets > 0)
            loss.backward()
            return loss

        def update(tokens, targets):
            optimizer.zero_grad()
            loss = accumulate(tokens, targets)
            norm = optim.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss, norm

        self.accumulate, self.update, self.step = wrap(accumulate), wrap(update), wrap(model.step)

    def act(self, rng):
        """One call, after a change or none. Returns what can be seen of it."""
        model, optimizer = self.model, self.optimizer
        tokens, targets = rng.integers(0, 6, (2, rng.choice([3, 3, 4]), 2)).astype(rng.choice(["i8", "i8", "i4"]))
        live, reset = rng.random((2, 2)) < 0.6
        values, lengths, weight = rng.standard_normal((6, 4)), rng.integers(2, 4, 2), int(rng.integers(1, 3))

        def replace():
            model[3].weight = nn.Parameter(values)
            optimizer.add_param_group({"params": [model[3].weight]})
            self.saved = optimizer.state_dict()

        changes = [
            model.train,
            model.eval,
            model.forget,
            model.zero_grad,
            optimizer.step,
            replace,
            lambda: model.remember(rng.choice(["both", "neither"])),
            lambda: model.to("numpy").to(self.home),
            lambda: model[3].weight.copy_(values),
            lambda: model.scale.copy_(values[0, 0]),
            lambda: setattr(model, "scale", values[0, :1]),
            lambda: setattr(model[2], "p", rng.choice([0.3, 0.5])),
            lambda: model[3].bias.requires_grad_(rng.random() < 0.5),
            lambda: setattr(optimizer, "lr", rng.random() / 100),
            lambda: optimizer.param_groups[0].update(weight_decay=rng.choice([0, 0.1])),
            lambda: optimizer.load_state_dict(copy.deepcopy(self.saved)),
            lambda: rnnx.manual_seed(weight),
        ]
        calls = [
            lambda: self.update(tokens, targets),
            lambda: self.update(tokens, targets),
            lambda: self.accumulate(tokens, targets, lengths, weight),
            rnnx.no_grad(lambda: self.step(tokens[0], None, live, reset)),
        ]
        if rng.random() < 0.4:
            rng.choice(changes)()
        results = flatten(rng.choice(calls)())
        gradients = [np.nan if p.grad is None else p.grad.numpy() for p in model.parameters()]
        seen = [*results, *model.parameters(), *(np.nan_to_num(np.asarray(g), nan=7) for g in gradients)]
        return [np.array(value) for value in seen]


def history(wrap, seed):
    world, rng = World(wrap), np.random.default_rng(seed)
    return [[*world.act(rng), np.array(rnnx.get_rng_state()["draws"])] for _ in range(60)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2))])
def test_captured_calls_equal_plain_ones_through_any_change(device, seed):
    with setting(context, "replays", False):
        want = history(lambda function: function, seed)
    assert_close(history(rnnx.capture, seed), want, 1e-5)


@pytest.mark.slow
@pytest.mark.on("cpu")
@pytest.mark.parametrize("seed", range(3, 12))
def test_many_more_histories(device, seed):
    test_captured_calls_equal_plain_ones_through_any_change(device, seed)

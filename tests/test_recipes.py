"""The manual's recipes, taken from its pages, against plain loops in PyTorch."""

import numpy as np
import pytest
import torch

import rnnx
from rnnx import interop, nn
from tests.helpers import assert_close, gradients, normal, paths
from tests.test_docs import PAGES, snippets

X, LENGTHS = normal(6, 3, 3), np.array([6, 2, 4])
LIVE = np.arange(6)[:, None] < LENGTHS


def recipe(name):
    """What the manual defines under a name."""
    namespace = {"np": np, "rnnx": rnnx, "nn": nn}
    blocks = (code for page in PAGES for code in snippets(page))
    (code,) = (code for code in blocks if f"def {name}(" in code or f"class {name}(" in code)
    exec(code, namespace)
    return namespace[name]


def loop(cell, steps, state=None):
    return torch.stack([state := cell(torch.as_tensor(x), state) for x in steps])


@pytest.fixture
def cells():
    theirs = torch.nn.ModuleList([torch.nn.GRUCell(3, 4), torch.nn.GRUCell(3, 4)])
    return interop.from_torch(theirs), theirs


def assert_same(got, want, cells):
    ours, theirs = (list(both.parameters()) for both in cells)
    assert_close([got, gradients(got, ours)], [want, gradients(want, theirs)])


def test_bi_sequencer_lm_shows_a_step_all_the_others(cells):
    ours, (fwd, bwd) = cells
    got = recipe("bi_sequencer_lm")(nn.BiSequencer(*ours), X, LENGTHS)[LIVE]

    def last(cell, steps):
        return loop(cell, steps.copy())[-1] if len(steps) else torch.zeros(4)

    others = [(X[:t, row], X[t + 1 : LENGTHS[row], row][::-1]) for t, row in np.argwhere(LIVE)]
    assert_same(got, torch.stack([torch.cat([last(fwd, before), last(bwd, after)]) for before, after in others]), cells)


def test_norm_stabilizer_penalises_the_live_steps(cells):
    ours, theirs = cells
    got = recipe("norm_stabilizer")(nn.Sequencer(ours[0])(X, mask=LIVE)[0], LIVE, 50)
    changes = [loop(theirs[0], X[:length, row]).norm(dim=-1).diff() for row, length in enumerate(LENGTHS)]
    assert_same(got, 50 * torch.cat(changes).square().mean(), cells)


def test_repeater_repeats_its_input_and_its_target(cells):
    (ours, theirs), targets = cells, [3, 0, 1]
    got = recipe("repeater")(nn.Sequencer(ours[0]), rnnx.tensor(X[0]), rnnx.tensor(targets), 5)
    losses = [torch.nn.functional.cross_entropy(h, torch.tensor(targets)) for h in loop(theirs[0], [X[0]] * 5)]
    assert_same(got, sum(losses) / 5, cells)


@pytest.mark.parametrize("rho", [2, 9])
def test_rho_limits_the_gradient_and_not_the_values(cells, rho):
    ours, theirs = cells
    got, _ = recipe("last_steps")(nn.Sequencer(ours[0]), X, rho)
    start = loop(theirs[0], X[:-rho])[-1].detach() if rho < len(X) else None
    assert_same(got, loop(theirs[0], X[-rho:], start), cells)


def test_a_merge_of_ones_own(cells):
    ours, (fwd, bwd) = cells
    got, _ = nn.Sequencer(nn.BiSequencer(*ours), recipe("Multiply")())(X)
    assert_same(got, loop(fwd, X) * loop(bwd, X[::-1].copy()).flip(0), cells)


def test_reinforce_estimates_the_gradient_of_the_expected_reward():
    logits, rewards = rnnx.tensor([0.5, -1.0, 0.0], requires_grad=True), rnnx.tensor([1.0, 3.0, -2.0])
    recipe("reinforce")(logits.expand(50_000, 3), lambda actions: rewards[actions]).backward()
    reference = torch.tensor(logits.numpy(), requires_grad=True)
    (-reference.softmax(0) @ torch.tensor(rewards.numpy())).backward()
    assert_close(logits.grad, reference.grad, 0.03)


def test_a_cells_gates_and_states_are_read_while_it_stays_fused(device):
    theirs = torch.nn.LSTMCell(3, 4)
    model = nn.Sequencer(recipe("Inspected")(interop.from_torch(theirs)))
    h, c, i, f, g, o = model(X)[0].chunk(6, -1)
    state = None
    states = [state := theirs(x, state) for x in torch.tensor(X)]
    assert_close([h, c], [torch.stack(parts) for parts in zip(*states, strict=True)])
    assert_close([c[1:], h], [f[1:] * c[:-1] + i[1:] * g[1:], o * c.tanh()])
    assert paths(model, X) == ["fused"]

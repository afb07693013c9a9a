import copy

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import assert_close, gradients, library, normal, paths, stepwise

torch = library("torch")

CASES = {
    "rows": ((7, 19), {}),
    "steps": ((3, 5, 11), {"momentum": 0.3, "eps": 0.01}),
    "one row of steps": ((1, 2, 3), {"momentum": None}),
    "no weights": ((9, 3), {"affine": False}),
    "no bias": ((9, 3), {"bias": False}),
    "no averages": ((2, 17, 4), {"track_running_stats": False}),
}


def pair(features, **options):
    ours, theirs = nn.BatchNorm1d(features, **options), torch.nn.BatchNorm1d(features, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()))
    for seed, parameter in enumerate(theirs.parameters()):
        parameter.data = torch.tensor(normal(features, seed=seed))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def everything(module, x, call=None):
    y = (call or module)(x.requires_grad_())
    return [y, gradients(y, [x, *module.parameters()]), list(module.state_dict().values())]


@pytest.mark.parametrize("case", CASES)
def test_values_gradients_and_averages_are_pytorchs(device, case):
    shape, options = CASES[case]
    ours, theirs = pair(shape[1], **options)
    for seed, training in enumerate([True, True, False, True]):
        x = 3 * normal(*shape, seed=seed) + 2
        assert_close(
            everything(ours.train(training), rnnx.tensor(x)), everything(theirs.train(training), torch.tensor(x))
        )


def test_an_empty_batch_gives_every_parameter_a_gradient(device):
    norm = nn.BatchNorm1d(3)
    norm(normal(0, 3)).sum().backward()
    assert [parameter.grad.tolist() for parameter in norm.parameters()] == [[0] * 3] * 2


def test_a_large_mean_does_not_swallow_the_variance(device):
    x = normal(500, 3) + 1000
    assert_close(nn.BatchNorm1d(3)(x), torch.nn.BatchNorm1d(3).double()(torch.tensor(x).double()), 1e-3)


def test_a_sequencer_takes_the_statistics_of_its_live_steps(device):
    (ours, theirs), x, mask = pair(5), normal(6, 4, 5), normal(6, 4) > 0
    x[~mask] = np.nan
    model = nn.Sequencer(ours)
    got = everything(ours, rnnx.tensor(x), lambda x: model(x, mask=mask)[0][mask])
    assert_close(got, everything(theirs, torch.tensor(x), lambda x: theirs(x[torch.tensor(mask)])))
    with rnnx.no_grad():
        for _ in range(4):  # small calls that come again are replayed
            assert_close(model.step(x[0], mask=mask[0])[0][mask[0]], theirs(torch.tensor(x[0][mask[0]])))
        assert not model(x, lengths=[0] * 4)[0].numpy().any()
    assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("momentum", [0.1, None])
def test_replays_move_the_averages(device, momentum):
    ours, theirs = pair(5, momentum=momentum)
    captured = rnnx.capture(ours)
    with rnnx.no_grad():
        for seed, training in enumerate([True] * 4 + [False] * 3 + [True, False]):
            ours.train(training)
            x = normal(7, 5, seed=seed)
            assert_close(captured(x), theirs.train(training)(torch.tensor(x)))
    assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()))


class Normed(nn.Cell):
    def __init__(self):
        super().__init__(state_size=5)
        self.mix, self.norm = nn.Linear(5, 5), nn.BatchNorm1d(5)

    def forward(self, x, h):
        return self.norm(self.mix(h) + x).tanh()


def test_in_a_cell_it_runs_step_by_step_until_eval(device):
    cell, x, h = Normed(), normal(3, 4, 5), None
    by_hand, model = copy.deepcopy(cell), nn.Sequencer(cell)
    with pytest.warns(UserWarning, match="step by step.*statistics over the batch, in a BatchNorm1d"):
        y = model(x)[0]
    for frame in x:
        h = by_hand(frame, h)
    assert_close([y[-1], *cell.state_dict().values()], [h, *by_hand.state_dict().values()])
    assert cell.norm.num_batches_tracked.item() == 3

    assert paths(model.eval(), x) == ["fused"]
    got = everything(model, rnnx.tensor(x))
    with stepwise():
        assert_close(got, everything(model, rnnx.tensor(x)))


def test_the_averages_are_saved(tmp_path):
    trained, fresh = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    trained(normal(4, 3))
    rnnx.save(tmp_path / "model", trained)
    rnnx.load(tmp_path / "model", fresh)
    assert_close(list(fresh.state_dict().values()), list(trained.state_dict().values()), 0)
    assert fresh.num_batches_tracked.dtype == "int64" and fresh.num_batches_tracked.item() == 1


@pytest.mark.parametrize(
    "x, message",
    [(normal(1, 3), "more than one value"), (normal(5, 2, 3), "nn.Sequencer"), (np.ones((2, 3), int), "needs floats")],
)
def test_a_mistake_is_named(x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nn.BatchNorm1d(3)(x)

"""Replays on CUDA: graphs of our kernels, with the libraries' calls between them."""

import gc

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from tests.backends.cuda import card_double
from tests.backends.cuda.card_double import counts
from tests.helpers import assert_close, normal, paths, standard_path
from tests.targets import CUDA_ALONE

pytestmark = [pytest.mark.on("cuda"), pytest.mark.filterwarnings("error:.*(cannot be replayed|one by one)")]
X = normal(4, 5, 2, 3)


def used_by(action):
    before = dict(counts)
    action()
    return {name: counts[name] - before[name] for name in counts}


def updates(wrap, **options):
    rnnx.manual_seed(0)
    model = nn.LSTM(3, 4, 2, **options)
    sgd = optim.SGD(model.parameters(), lr=0.5)

    def update(x):
        sgd.zero_grad()
        loss = (model(x)[0] ** 2).sum()
        loss.backward()
        sgd.step()
        return loss

    return model, wrap(update)


@pytest.mark.parametrize("options", [{"bidirectional": True}, {"dropout": 0.3, "weight_dropout": 0.3}])
def test_cudnn_learns_in_a_replay_as_in_plain_calls(device, options):
    def history(wrap):
        model, update = updates(wrap, **options)
        assert paths(model, X[0]) == [standard_path()]
        losses = []
        for x in X:
            losses.append(update(x))
            gc.collect()
            nn.GRU(3, 40)(normal(9, 20, 3))  # which moves cuDNN's workspace, and takes any memory that was let go
        return losses, list(model.parameters())

    got = history(rnnx.capture)
    with rnnx.use("numpy"):
        assert_close(got, history(lambda update: update))


def test_a_replay_sees_every_write_to_cudnns_weights(device):
    layer = nn.GRU(3, 4, 2)
    infer, twin = rnnx.capture(lambda x: layer(x)[0]), nn.GRU(3, 4, 2, device="numpy")
    with rnnx.no_grad():
        for parameter in [None, None, *layer.parameters()]:
            if parameter is not None:
                parameter.copy_(normal(*parameter.shape))
            twin.load_state_dict(layer.state_dict())
            assert_close(infer(X[0]), twin(X[0])[0])


def test_an_argument_may_have_any_strides(device):
    double, x = rnnx.capture(lambda x: (2 * x, x[:0])), rnnx.tensor(normal(4, 4))
    for view in (x[:2, :2], x[2:, 2:].T, x.reshape(4, 2, 2)[3], x[0, :2].expand(2, 2)):
        assert_close(double(view), (2 * view.numpy(), np.zeros((0, 2))))


def test_cublas_multiplies_in_a_replay(device):
    weight = normal(200, 150)
    on_device, product = rnnx.tensor(weight), rnnx.capture(lambda x: (2 * x)[:, ::2] @ on_device + 1)
    for seed in range(3):
        x = normal(160, 400, seed=seed)
        assert_close(product(x), 2 * x[:, ::2] @ weight + 1, 1e-5)


@pytest.mark.double
@pytest.mark.on("cuda", CUDA_ALONE)
def test_an_update_is_one_graph_between_each_two_calls_of_a_library(device):
    model, update = updates(rnnx.capture)
    for x in X[:3]:
        update(x)
    used = used_by(lambda: update(X[3]))
    if paths(model, X[0]) == ["cudnn"]:  # whose two passes launch a few kernels of ours, to move its weights
        assert used["graphs"] >= 2 and used["launches"] <= 14 and used["waits"] == 0
    else:
        assert (used["graphs"], used["launches"], used["waits"]) == (1, 0, 0)


@pytest.mark.double
@pytest.mark.on(CUDA_ALONE)
def test_new_shapes_are_plain_launches_and_those_that_come_again_a_graph(device):
    layer = nn.GRU(3, 4)
    step = rnnx.capture(rnnx.no_grad(layer.step))
    for batch in (2, 3, 9):
        step(normal(batch, 3))
    new, again = (used_by(lambda: step(normal(5, 3))) for _ in range(2))
    assert new["graphs"] == 0 < new["launches"] and again["graphs"] == 1
    assert used_by(lambda: step(normal(5, 3)))["launches"] == 0 and step.args[0].recordings == 2


@pytest.mark.double
def test_a_refused_capture_warns_once_and_loses_nothing(device, monkeypatch):
    total, launch = rnnx.zeros(3), card_double.launch
    add = rnnx.capture(lambda x: total.copy_(total + x))
    add(X[0, 0, 0])
    monkeypatch.setattr(card_double, "launch", lambda work: card_double.refuse_capture("this kernel") or launch(work))
    with pytest.warns(UserWarning, match="could not capture a graph") as caught:
        add(X[0, 0, 0]), add(X[0, 0, 0])
    assert len(caught) == 1
    assert_close(total, 3 * X[0, 0, 0])

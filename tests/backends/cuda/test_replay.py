"""Replays on CUDA: graphs of our kernels, with the libraries' calls between them."""

import functools
import gc

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from rnnx.backends.cuda.cudnn import passes
from rnnx.backends.cuda.cudnn.layer import CudnnLayer
from rnnx.backends.cuda.cudnn.network import Network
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
    graphs = 3 if paths(model, X[0]) == ["cudnn"] else 1  # before its forward pass, its backward pass, and after
    assert (used["graphs"], used["launches"], used["waits"]) == (graphs, 0, 0)


def cudnn_work(monkeypatch):
    """A list that gets the name of each call of cuDNN, and of each operation that prepares one."""
    names = []

    def noting(function, name=None):
        return lambda *given: names.append(name or given[0]) or function(*given)

    monkeypatch.setattr(passes, "call", noting(passes.call))
    for owner, name in [(CudnnLayer, "forward"), (CudnnLayer, "backward"), (Network, "pack")]:
        monkeypatch.setattr(owner, name, noting(getattr(owner, name), name))
    return names


@pytest.mark.double
@pytest.mark.parametrize("wrap", [rnnx.capture, lambda update: update], ids=["captured", "automatic"])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "weight_dropout": 0.3}])
def test_repeated_sizes_run_only_kept_launches_and_cudnns_three_calls(device, monkeypatch, wrap, options):
    _, update = updates(wrap, **options)
    batches = [normal(steps, rows, 3) for steps, rows in [(5, 2), (7, 3), (4, 6)]]
    for x in batches * 5:
        update(x)
    names = cudnn_work(monkeypatch)
    for x in batches:
        used = used_by(functools.partial(update, x))
        assert names == ["RNNForward", "RNNBackwardData_v8", "RNNBackwardWeights_v8"] and used["waits"] == 0
        assert wrap is not rnnx.capture or used["launches"] == 0
        names.clear()


@pytest.mark.parametrize("wrap", [rnnx.capture, lambda update: update], ids=["captured", "automatic"])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_cudnn_learns_rightly_as_sizes_and_lengths_vary_and_repeat(device, wrap, is_ragged):
    def history(wrap):
        rnnx.manual_seed(0)
        model, rng = nn.GRU(3, 4, 2, bidirectional=True), np.random.default_rng(0)
        sgd = optim.SGD(model.parameters(), lr=0.05)

        def update(x, h, lengths):
            sgd.zero_grad()
            loss = sum((part**2).sum() for part in model(x, h, lengths=lengths))
            loss.backward()
            sgd.step()
            return loss

        update, losses = wrap(update), []
        for seed, (steps, rows) in enumerate([(5, 2), (3, 4), (6, 3), (9, 5)] * 4):
            lengths = rng.integers(1, steps + 1, rows) if is_ragged else None
            losses.append(update(normal(steps, rows, 3, seed=seed), normal(4, rows, 4, seed=seed), lengths))
        return losses, list(model.parameters())

    got = history(wrap)
    with rnnx.use("numpy"):
        assert_close(got, history(lambda update: update))


def test_replayed_calls_of_cudnn_keep_a_reserve_each_for_any_number_of_backward_passes(device):
    def history():
        rnnx.manual_seed(0)
        layer, found = nn.LSTM(3, 4), []
        calls = [(x := rnnx.tensor(values, requires_grad=True), layer(x)) for values in X]
        for x, (y, (_, c)) in calls[::-1]:
            for loss in (y.sum(), (c * c).sum(), (y * y).sum()):
                loss.backward(retain_graph=True)
                found.append(x.grad.numpy())
        return found, [parameter.grad for parameter in layer.parameters()]

    got = history()
    with rnnx.use("numpy"):
        assert_close(got, history())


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

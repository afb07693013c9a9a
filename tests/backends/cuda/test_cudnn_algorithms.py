"""cuDNN's persistent algorithms: when they are chosen, and what becomes of one that refuses or is wrong."""

import types

import pytest

import rnnx
from rnnx import nn
from rnnx.backends.cuda.cudnn.algorithms import SMALL, STATIC
from rnnx.backends.cuda.cudnn.network import STANDARD
from rnnx.backends.runtime import tuner
from rnnx.backends.thresholds import host as host_thresholds
from tests.helpers import assert_close, gradients, normal
from tests.targets import reopened

pytestmark = [pytest.mark.double, pytest.mark.on("cuda")]
X = normal(5, 4, 3)


@pytest.fixture
def double(device, monkeypatch):
    """Under a device that has chosen nothing yet, with tuning off."""
    from tests.backends.cuda import cudnn_double

    monkeypatch.setenv("RNNX_TUNE", "0")
    train(nn.LSTM(3, 4))  # cuDNN's own trial
    monkeypatch.setattr(cudnn_double, "refused", set())
    monkeypatch.setattr(cudnn_double, "wrong", set())
    monkeypatch.setattr(
        tuner.cache, "read", lambda kind, key, read=tuner.cache.read: kind != "tuning" and read(kind, key)
    )
    monkeypatch.setattr(tuner.cache, "write", lambda *entry: None)
    fresh = reopened(device)
    fresh._kernels = dict(device._kernels)
    with rnnx.use(fresh):
        yield cudnn_double


def train(layer, x=X, **masks):
    outputs = layer(x, **masks)
    return [outputs, gradients(outputs, list(layer.parameters()))]


def algorithm_of_a_right_step(double, layer):
    got, algorithm = train(layer), double.calls[-1].algorithm
    assert_close(got, train(layer.to("numpy")))
    return algorithm


@pytest.mark.parametrize(
    "hidden, options, masks, training, inference",
    [
        (128, {}, {}, SMALL, SMALL),
        (129, {}, {}, STANDARD, SMALL),
        (193, {}, {}, STANDARD, STANDARD),
        (4, {}, {"lengths": [5, 5, 5, 4]}, STANDARD, STANDARD),
        (4, {"proj_size": 2}, {}, STANDARD, STANDARD),
        (4, {"dtype": "float64"}, {}, STANDARD, STANDARD),
    ],
)
def test_without_tuning_the_heuristic_is_pytorchs(double, hidden, options, masks, training, inference):
    layer = nn.LSTM(3, hidden, **options)
    layer(X, **masks)
    assert double.calls[-1].algorithm == training
    with rnnx.no_grad():
        layer(X, **masks)
    assert double.calls[-1].algorithm == inference


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", ["cudnnRNNForward", "cudnnRNNBackwardData_v8", "cudnnRNNBackwardWeights_v8"])
@pytest.mark.parametrize("at_first_use", [True, False])
def test_a_refusal_falls_back_in_silence(double, call, at_first_use):
    if not at_first_use:
        assert algorithm_of_a_right_step(double, nn.LSTM(3, 4)) == SMALL
    double.refused.add((SMALL, call))
    assert algorithm_of_a_right_step(double, nn.LSTM(3, 4)) == STANDARD


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", ["cudnnRNNForward", "cudnnRNNBackwardData_v8", "cudnnRNNBackwardWeights_v8"])
def test_a_replay_falls_back_too_and_soon_computes_nothing_twice(double, call):
    layer, twin = nn.LSTM(3, 4), nn.LSTM(3, 4, device="numpy")
    twin.load_state_dict(layer.state_dict())
    layer.weight_ih_l0.device._kernels.clear()  # which launch on the first device's stream, past this one's capture

    def squares_gradient(layer, y):
        layer.zero_grad()
        (y * y).sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    step, want = rnnx.capture(lambda x: squares_gradient(layer, layer(x)[0])), squares_gradient(twin, twin(X)[0])
    for _ in range(4):
        step(X)
    waiting = [layer(X)[0] for _ in range(4)]  # whose reserves the persistent algorithm has filled
    assert double.calls[-1].algorithm == SMALL
    double.refused.add((SMALL, call))
    for _ in range(3):
        double.calls.clear()
        assert_close(step(X), want)
    assert [made.algorithm for made in double.calls] == [STANDARD] * 3
    for y in waiting:
        assert_close(squares_gradient(layer, y), want)


@pytest.mark.parametrize("tuning", ["0", "1"])
def test_a_wrong_algorithm_is_dropped_with_one_warning(double, monkeypatch, tuning):
    monkeypatch.setenv("RNNX_TUNE", tuning)
    double.wrong.add(SMALL)
    with pytest.warns(UserWarning, match=f"will not use '{SMALL}'") as caught:
        assert all(algorithm_of_a_right_step(double, nn.LSTM(3, 4)) != SMALL for _ in range(2))
    assert len(caught) == 1


def test_the_tuner_takes_the_fastest(double, monkeypatch):
    def clock():  # a call takes a second by the static algorithm, and two by the others
        return sum(1 if call.algorithm == STATIC else 2 for call in double.calls)

    double.calls.clear()
    monkeypatch.setenv("RNNX_TUNE", "1")
    monkeypatch.setattr(host_thresholds, "AUTOTUNE_MAX_SECONDS", 1e9)
    monkeypatch.setattr(tuner, "time", types.SimpleNamespace(perf_counter=clock))
    assert algorithm_of_a_right_step(double, nn.LSTM(3, 4)) == STATIC
    assert set(tuner.outcomes[-1].seconds) == {STANDARD, SMALL, STATIC}

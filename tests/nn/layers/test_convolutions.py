import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.thresholds import host as thresholds
from tests.helpers import assert_close, gradients, library, normal, paths, stepwise, with_core

torch = library("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# The input's shape, the outputs, the kernel, and the other arguments.
CASES = {
    "speech": ((3, 9, 41), 17, 11, {"stride": 4, "padding": 5}),
    "pointwise": ((2, 5, 7), 3, 1, {}),
    "one place": ((4, 3, 5), 7, 5, {"bias": False}),
    "gaps between windows": ((2, 3, 17), 4, 2, {"stride": 5, "padding": 3}),
    "only padding": ((2, 3, 1), 4, 2, {"stride": 9, "padding": 3}),
    "dilated": ((2, 3, 19), 5, 3, {"dilation": 4, "stride": 2, "padding": 1}),
    "same, even kernel": ((2, 3, 13), 5, 4, {"padding": "same"}),
    "groups": ((3, 6, 15), 9, 3, {"groups": 3, "padding": "valid"}),
    "depthwise": ((3, 19, 15), 19, 4, {"groups": 19, "padding": 3}),
    "depthwise, twice": ((2, 5, 23), 10, 3, {"groups": 5, "stride": 2, "dilation": 3}),
    "no batch axis": ((3, 11), 2, 3, {"padding": 2, "padding_mode": "reflect"}),
    "empty batch": ((0, 3, 11), 2, 3, {}),
    "spectrogram": ((2, 1, 21, 17), 5, (7, 3), {"stride": 2, "padding": (3, 1)}),
    "long": ((6, 2, 37, 47), 19, 3, {"padding": (0, 1)}),
    "wide": ((2, 3, 4, 23), 4, 3, {"stride": (1, 2), "padding": 1, "padding_mode": "circular"}),
    "small image": ((2, 4, 3, 3), 6, 3, {"groups": 2, "padding": "same", "dilation": (2, 1)}),
    "sound": ((3, 1, 331), 7, 10, {"stride": 5, "padding": 2}),
    "pixels": ((2, 3, 19, 23), 17, (3, 2), {"stride": (2, 1), "padding": 1, "dilation": (1, 2)}),
    "depthwise, long sums": ((3, 5, 1300), 5, 1100, {"groups": 5, "bias": False}),
    "depthwise, empty batch": ((0, 4, 9), 4, 3, {"groups": 4}),
    "depthwise image": ((2, 3, 9, 8), 3, (3, 2), {"groups": 3, "stride": (2, 1), "padding": 1}),
}


def compare(shape, outputs, kernel, options, dtype="float32", tolerance=1e-5):
    name, inputs = ("Conv2d", shape[1]) if len(shape) == 4 else ("Conv1d", shape[-2])
    ours = getattr(nn, name)(inputs, outputs, kernel, **options, dtype=dtype)
    theirs = getattr(torch.nn, name)(inputs, outputs, kernel, **options, dtype=getattr(torch, dtype))
    theirs.load_state_dict({key: torch.tensor(value) for key, value in ours.state_dict().items()})
    data, results = normal(*shape).astype(dtype), []
    for module, x in ((ours, rnnx.tensor(data, dtype)), (theirs, torch.tensor(data))):
        y = module(x.requires_grad_())
        results.append([y, gradients(y, [x, *module.parameters()])])
    assert_close(*results, tolerance)


@pytest.mark.parametrize("case", with_core(CASES, ["speech", "depthwise image"]))
def test_a_convolution_is_pytorchs(device, case):
    compare(*CASES[case])


@pytest.mark.exhaustive
@pytest.mark.core
@pytest.mark.parametrize("case", ["speech", "depthwise", "spectrogram"])
def test_in_float64(float64, case):
    compare(*CASES[case], float64, 1e-12)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 16))])
def test_odd_sizes(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        rank, groups, inputs, outputs = map(int, rng.integers(1, [3, 4, 4, 20]))
        kernel, stride, padding = (rng.integers(low, 5, rank).tolist() for low in (1, 1, 0))
        dilation = rng.choice([1, 1, 2, 3], rank).tolist()
        sizes = [gap * (taps - 1) + int(rng.integers(1, 25)) for taps, gap in zip(kernel, dilation, strict=True)]
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        compare((int(rng.integers(1, 4)), inputs * groups, *sizes), outputs * groups, kernel, options)


def test_a_batch_that_is_too_large_goes_in_parts(monkeypatch):
    monkeypatch.setattr(thresholds, "CONV_MAX_WINDOW_ELEMENTS", 2500)
    compare(*CASES["speech"])


def test_the_function_takes_arrays_of_any_strides(device):
    x, weight = normal(20, 3, 4).transpose(1, 2, 0), normal(6, 2, 3)[..., ::-1]
    want = torch.nn.functional.conv1d(torch.tensor(x), torch.tensor(weight.copy()), None, 2, 1, 1, 2)
    assert_close(nn.functional.conv1d(x, weight, None, 2, 1, 1, 2), want)
    assert_close(nn.functional.conv1d(rnnx.tensor(x[..., ::-1]).flip(2), weight, None, 2, 1, 1, 2), want)


def test_a_nan_stays_in_the_windows_that_hold_it(device):
    x = normal(3, 2, 21)
    x[1, 0, 0] = x[0, 1, 20] = np.nan  # no window reaches the second
    y = nn.Conv1d(2, 3, 4, stride=2)(x).numpy()
    assert np.argwhere(np.isnan(y).any(1)).tolist() == [[1, 0]]


@pytest.mark.on("cpu", "cuda")
@pytest.mark.filterwarnings("error")
def test_captured_updates_follow_their_weights(device):
    def losses(wrap):
        rnnx.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(3, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 2, groups=4))
        sgd = rnnx.optim.SGD(model.parameters(), lr=0.1)

        @wrap
        def update(x):
            sgd.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            sgd.step()
            return loss

        return [*(update(normal(2, 3, 9, seed=seed)) for seed in range(5)), *model.state_dict().values()]

    assert_close(losses(rnnx.capture), losses(lambda function: function), 1e-6)


class Convolutional(nn.Cell):
    def __init__(self, convolution, shape):
        super().__init__(state_size=(shape,))
        self.convolution = convolution

    def forward(self, x, state):
        return (self.convolution(rnnx.cat([x, state[0]], 1)).tanh(),)


@pytest.mark.parametrize(
    "make, shape",
    [
        pytest.param(lambda: nn.Conv1d(6, 3, 2, padding="same", dilation=3), (3, 7), marks=pytest.mark.exhaustive),
        (lambda: nn.Conv2d(4, 2, 3, padding=1, groups=2), (2, 3, 5)),
    ],
)
def test_a_cell_that_convolves_fuses(device, make, shape):
    model, x = nn.Sequencer(Convolutional(make(), shape)), rnnx.tensor(normal(4, 3, *shape), requires_grad=True)

    def results():
        y = model(x, lengths=[4, 1, 3])[0]
        return [y, gradients(y, [x, *model.parameters()])]

    assert paths(model, x) == ["fused"]
    got = results()
    with stepwise():
        assert_close(got, results())


def test_weights_start_as_pytorchs_do():
    layer = nn.Conv2d(8, 200, (5, 5), groups=2)
    for parameter in layer.parameters():
        assert 0.09 < np.abs(parameter.numpy()).max() <= 0.1
    assert repr(layer) == "Conv2d(8, 200, (5, 5), groups=2)"


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: nn.Conv1d(3, 4, 2)(normal(2, 9, 3)), r"\(batch, 3, steps\).*got \(2, 9, 3\).*permute"),
        (lambda: nn.Conv1d(3, 4, 5, dilation=2)(normal(2, 3, 8)), r"spans \(9,\)"),
        (lambda: nn.Conv1d(3, 4, 2)(np.zeros((2, 3, 8), int)), "needs floats"),
        (lambda: nn.Sequencer(nn.Conv1d(4, 4, 1))(normal(2, 2, 4)), "nn.CausalConv"),
        (lambda: nn.Conv1d(3, 4, 2, groups=2), "groups must divide"),
        (lambda: nn.Conv1d(3, 4, (2, 2)), "kernel_size must be"),
        (lambda: nn.Conv2d(3, 4, 2, stride=0), "stride must be"),
        (lambda: nn.Conv2d(3, 4, 2, padding=-1), "padding must be"),
        (lambda: nn.Conv2d(3, 4, 2, padding="full"), "'same' or 'valid'"),
        (lambda: nn.Conv1d(3, 4, 2, 2, "same"), "stride of 1"),
        (lambda: nn.Conv1d(3, 4, 2, padding_mode="edge"), "padding_mode must be"),
        (lambda: nn.functional.conv1d(normal(2, 3, 8), normal(4, 3)), "needs a weight"),
        (lambda: nn.functional.conv1d(normal(2, 3, 8), normal(4, 3, 2), normal(3)), "a bias for each"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()

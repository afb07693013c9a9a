"""What goes to cuDNN, and that it gives the other backends' results. These run on a card and through the double."""

import numpy as np
import pytest
import torch

import rnnx
from rnnx import nn
from rnnx._engine import library
from rnnx.backends.array import FLOAT32
from rnnx.backends.cuda.cudnn import api, network
from rnnx.backends.cuda.cudnn.layer import CudnnLayer
from rnnx.backends.ir.layer import Stack, StandardCell
from rnnx.backends.ir.loop import Steps
from tests.engine.test_masks import check_draw
from tests.helpers import assert_close, gradients, normal, paths
from tests.targets import CUDA_ALONE, reopened

pytestmark = [pytest.mark.on("cuda"), pytest.mark.filterwarnings("error:cudnn")]
X = normal(5, 4, 3)


class Scaled(nn.LSTMCell):
    def forward(self, x, state):
        return super().forward(2 * x, state)


class Elman(nn.Cell):
    def __init__(self, inputs, hidden):
        super().__init__(state_size=hidden)
        self.wx, self.wh = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden, bias=False)

    def forward(self, x, h):
        return (self.wx(x) + self.wh(h)).tanh()


def results(make, x, **flags):
    rnnx.manual_seed(0)
    model = make()
    return [outputs := model(x, **flags), gradients(outputs, list(model.parameters()))]


@pytest.mark.parametrize(
    "make, path, reason",
    [
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True, dropout=0.3, proj_size=2), "cudnn", ""),
        (lambda: nn.LSTM(3, 4, activation="tanh"), "cudnn", ""),
        (lambda: nn.GRU(3, 4, activation=rnnx.tanh, bias=False), "cudnn", ""),
        (lambda: nn.GRU(3, 4, weight_dropout=0.5, dtype="float64"), "cudnn", ""),
        (lambda: nn.RNN(3, 1, nonlinearity="relu"), "cudnn", ""),
        (lambda: nn.Sequencer(Elman(3, 4)), "cudnn", ""),
        (lambda: nn.LSTM(3, 4, activation=lambda v: v / (1 + v.abs())), "fused", "activation=<lambda>"),
        (lambda: nn.LSTM(3, 4, peephole=True), "fused", "peephole=True"),
        (lambda: nn.LSTM(3, 4, proj_size=4), "fused", "projects only to fewer"),
        (lambda: nn.GRU(3, 4, reset_after=False), "fused", "reset_after=False"),
        (lambda: nn.Sequencer(Scaled(3, 4)), "fused", "computes something else"),
    ],
)
def test_a_layer_goes_by_what_it_computes(device, make, path, reason):
    (record,) = rnnx.explain(make(), X, lengths=[5, 0, 2, 3])
    assert record.path == path and reason in record.reason
    got = results(make, X, lengths=[5, 0, 2, 3])
    with rnnx.use("numpy"):
        assert_close(got, results(make, X, lengths=[5, 0, 2, 3]))


def test_a_cell_deep_inside_a_sequencer(device):
    layers = nn.Embedding(9, 3), nn.Dropout(), nn.LSTMCell(3, 4), nn.Linear(4, 2), nn.ReLU()
    assert paths(nn.Sequencer(nn.Sequential(*layers), mask_zero=True), [[0, 1], [2, 3]]) == ["cudnn"]


@pytest.mark.parametrize("seed", range(30))
def test_every_mask_runs_on_cudnn(device, seed):
    check_draw(seed, standard=True)


LIVE = np.array([[1, 0, 1, 1], [1, 0, 0, 1], [0, 0, 1, 1], [1, 0, 1, 1], [1, 0, 0, 1]], bool)
MASKS = {
    "none": {},
    "lengths": {"lengths": [3, 0, 5, 2]},
    "first resets": {"reset": np.arange(20).reshape(5, 4) < 2},
    "gaps and resets": {"mask": LIVE, "reset": np.arange(20).reshape(5, 4) % 3 == 0},
}


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("dropout, layers_per_call", [(0, [3]), (0.4, [1, 1, 1])])
def test_a_stack_goes_in_as_few_calls_as_dropout_allows(device, monkeypatch, masks, dropout, layers_per_call):
    def results():
        rnnx.manual_seed(0)
        layer = nn.LSTM(3, 4, 3, bidirectional=True, dropout=dropout, weight_dropout=0.2)
        x, h, c = (rnnx.tensor(v, requires_grad=True) for v in (X, normal(6, 4, 4), normal(6, 4, 4, seed=1)))
        return [outputs := layer(x, (h, c), **MASKS[masks]), gradients(outputs, [x, h, c, *layer.parameters()])]

    results()  # the trials
    stacks, forward = [], CudnnLayer.forward
    monkeypatch.setattr(CudnnLayer, "forward", lambda *given: stacks.append(given[0].stack) or forward(*given))
    got = results()
    assert [(stack.layers, stack.directions) for stack in stacks] == [(layers, 2) for layers in layers_per_call]
    with rnnx.use("numpy"):
        assert_close(got, results())


def test_a_second_backward_pass_and_frozen_weights(device):
    layer, x = nn.LSTM(3, 4), rnnx.tensor(X, requires_grad=True)
    total = layer(x)[0].sum()
    total.backward(retain_graph=True)
    once = x.grad.numpy()
    total.backward()
    assert_close(x.grad, 2 * once, 1e-6)
    assert_close(gradients(layer.requires_grad_(False)(x)[0].sum(), [x])[0] / normal(seed=100), once)


def test_weights_are_packed_again_only_when_one_changes(device, monkeypatch):
    layer, packings, pack = nn.GRU(3, 4, 2), [], network.Network.pack
    layer(X)
    monkeypatch.setattr(network.Network, "pack", lambda *given: packings.append(1) or pack(*given))
    layer(X[:2], lengths=[1, 2, 0, 2])
    assert not packings
    layer.bias_ih_l1.copy_(1)
    y = layer(X)
    assert packings == [1]
    assert_close(y, layer.to("numpy")(X))


def test_a_sequence_beyond_cudnns_limit_still_runs(device, monkeypatch):
    monkeypatch.setattr("rnnx.backends.cuda.cudnn.layer.MAX_STEPS", 4)
    assert paths(nn.GRU(3, 4), X) == ["fused"] and paths(nn.GRU(3, 4), X[:4]) == ["cudnn"]


def test_a_status_becomes_an_error_with_cudnns_message(device):
    with pytest.raises(rnnx.DeviceError, match=r"cudnnSetTensorNdDescriptor failed: CUDNN_STATUS_BAD_PARAM.*: \w"):
        api.Descriptor("Tensor", "SetTensorNdDescriptor", "DATA_FLOAT", 3, *[api.ints([1, -1, 1])] * 2)


def test_without_cudnn_explain_says_how_to_get_it(device, monkeypatch):
    monkeypatch.setattr(api, "_library_paths", lambda: ["libabsent.so"])
    monkeypatch.setattr(api, "library", api.library.__wrapped__)
    for settings, reason in [({}, "pip install"), ({"cudnn": False}, "RNNX_CUDNN=0")]:
        (record,) = rnnx.explain(nn.GRU(3, 4, device=reopened(device, **settings)), X)
        assert record.path == "fused" and reason in record.reason


def test_a_wrong_cudnn_is_found_once_and_passed_over(device, monkeypatch, tmp_path):
    monkeypatch.setenv("RNNX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(network, "_MODES", network._MODES | {"tanh": "RNN_RELU"})
    wrong = reopened(device)
    wrong._kernels = dict(device._kernels)
    for _ in range(2):
        monkeypatch.setattr(library, "_objections", {})
        with rnnx.use(wrong), rnnx.no_grad(), pytest.warns(UserWarning, match="cudnn differs") as caught:
            layer = nn.RNN(3, 4)
            assert paths(layer, X) == ["fused"] and len(caught) == 1
            assert_close(layer(X), layer.to("numpy")(X))
        monkeypatch.setattr(library, "_trial", None)


def test_a_stack_that_cudnn_refuses_runs_a_cell_at_a_time(device, monkeypatch):
    monkeypatch.setitem(api.CONSTANTS, "BIDIRECTIONAL", -1)
    layer = nn.GRU(3, 6, bidirectional=True)
    assert paths(layer, X) == ["cudnn"]
    assert_close(layer(X), layer.to("numpy")(X))


@pytest.mark.on("cuda", CUDA_ALONE)
def test_float32_is_not_tf32(device):
    ours, theirs, x = nn.LSTM(256, 256), torch.nn.LSTM(256, 256), normal(3, 32, 256)
    ours.load_state_dict(theirs.state_dict())
    got, want = ours(x), theirs(torch.tensor(x))
    assert_close(
        [got, gradients(got, list(ours.parameters()))], [want, gradients(want, list(theirs.parameters()))], 1e-5
    )


@pytest.mark.double
@pytest.mark.parametrize("tf32, math", [(False, "FMA_MATH"), (True, "DEFAULT_MATH")])
def test_tf32_is_allowed_only_when_asked_for(device, tf32, math):
    from tests.backends.cuda.cudnn_double import calls

    nn.LSTM(3, 4, device=reopened(device, tf32=tf32))(X)
    assert calls[-1].network.math == api.CONSTANTS[math]


@pytest.mark.double
def test_a_large_matmul_goes_to_cublas_and_running_out_of_memory_gives_the_cure(device):
    from tests.backends.cuda.card_double import MEMORY, counts

    layer, x = nn.Linear(200, 150), normal(160, 400)
    layer(x[:, :200])
    before = counts["matmuls"]
    assert_close(layer(rnnx.tensor(x)[:, ::2]), x[:, ::2] @ layer.weight.numpy().T + layer.bias.numpy(), 1e-5)
    assert counts["matmuls"] == before + 1
    with pytest.raises(rnnx.DeviceError, match=r"out of memory.*smaller batch"):
        rnnx.zeros(MEMORY // 5)


@pytest.mark.double
@pytest.mark.parametrize("name, width", [("_x", "_y"), ("_y", "_x")])
def test_the_real_cudnn_would_refuse_a_wrong_shape(device, name, width):
    layer = device.take_layer(Stack(StandardCell("gru", 3, 4)), Steps(np.array([2, 1]), 2), FLOAT32)
    setattr(layer._standard, name, getattr(layer._standard, width))
    weights = [{role: device.full(shape, 0, FLOAT32) for role, shape in layer.stack.first.shapes.items()}]
    with pytest.raises(rnnx.DeviceError, match="cudnnRNNForward failed: CUDNN_STATUS_BAD_PARAM"):
        layer.forward(device.full((3, 3), 0, FLOAT32), [None], weights, layer.reserve_size())

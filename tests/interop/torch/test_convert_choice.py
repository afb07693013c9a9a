"""Which calls of a converted layer are left to PyTorch, because its own is faster."""

import copy
import warnings

import pytest

import rnnx
from rnnx.interop import convert
from tests.helpers import assert_close, library, paths
from tests.interop.torch.common import nn, torch


def ran_on_rnnx(y):
    return isinstance(y.grad_fn, torch.autograd.function.BackwardCFunction)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_one_step_is_pytorchs_and_a_long_batch_is_not(kind, learns):
    layer = convert(kind(4, 16))
    with torch.set_grad_enabled(learns):
        for _ in range(2):
            layer(torch.ones(1, 8, 4))
            (record,) = rnnx.explain(layer, torch.ones(1, 8, 4))
            assert record.path == "pytorch" and "faster" in record.reason
            assert paths(layer, torch.ones(200, 16, 4)) == ["fused"]


def test_an_lstm_gains_sooner_where_pytorch_has_no_onednn_for_it():
    layer, x = convert(nn.LSTM(4, 16)), torch.ones(20, 2, 4)
    assert paths(layer, nn.utils.rnn.pack_padded_sequence(x, [20, 9])) == ["fused"]
    assert paths(layer, x) == ["pytorch" if torch.backends.mkldnn.is_available() else "fused"]
    assert paths(layer.double(), x.double()) == ["fused"]


def test_the_choice_does_not_depend_on_earlier_calls():
    layer, x = convert(nn.GRU(4, 16)), torch.ones(12, 2, 4)
    with torch.no_grad():
        assert paths(layer, x) == ["pytorch"]
        layer(x)
    layer.requires_grad_(False)(x)
    assert ran_on_rnnx(layer.requires_grad_()(x)[0])


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 4)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_small_calls_give_pytorchs_own_numbers(kind, shape):
    plain, x = kind(4, 6, 2, dropout=0.5, bidirectional=True, batch_first=True), torch.randn(shape)
    found = []
    for layer in (convert(copy.deepcopy(plain)), plain):
        torch.manual_seed(0)
        outputs, state = [], None
        for _ in range(3):
            y, state = layer(x, hx=state)
            outputs.append(y)
        found.append(torch.stack(outputs))
    assert torch.equal(*found)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_a_small_call_goes_into_a_graph_as_before(mode):
    def targets(layer):
        def call(weights, x):
            return torch.func.functional_call(layer, weights, x)

        graph = make_fx(call, tracing_mode=mode)(dict(layer.named_parameters()), x)
        assert_close(graph(dict(layer.named_parameters()), 2 * x), plain(2 * x))
        return [node.target for node in graph.graph.nodes if "mm" in str(node.target)]

    make_fx = library("torch.fx.experimental.proxy_tensor").make_fx
    plain, x = nn.GRU(4, 6), torch.randn(2, 3, 4)
    assert targets(convert(copy.deepcopy(plain))) == targets(plain) != []


def test_a_small_call_is_traced_without_a_warning():
    layer, x = convert(nn.GRU(4, 6)), torch.randn(2, 3, 4)
    want = layer(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = torch.jit.trace(layer, x)
    assert not [warning for warning in caught if "_torch" in warning.filename]
    assert_close(traced(x), want)

"""Layers from the real PyTorch and Keras."""

import os
import pickle

import pytest
import torch

import rnnx
from rnnx import interop, nn, optim
from tests.helpers import assert_close, library, normal, weighted_sum

os.environ["KERAS_BACKEND"] = "torch"
X = normal(4, 6, 3)


@pytest.fixture(scope="module")
def layers():
    return library("keras").layers


@pytest.mark.parametrize(
    "make",
    [
        lambda t: t.LSTM(3, 5, 2, bidirectional=True, batch_first=True, proj_size=2, dropout=0.5).eval(),
        lambda t: t.GRU(3, 5, bias=False).double(),
        lambda t: t.RNN(3, 5, nonlinearity="relu"),
        lambda t: t.LSTMCell(3, 5),
        lambda t: t.Sequential(t.LayerNorm(3, bias=False), t.Linear(3, 2), t.ReLU(), t.LogSoftmax(-1)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_pytorchs_modules(make):
    source = make(torch.nn)
    x = torch.tensor(X[0] if isinstance(source, torch.nn.LSTMCell) else X).to(next(source.parameters()).dtype)
    ours = interop.from_torch(source)
    assert_close(ours(x.numpy()), source(x), 1e-5)
    assert ours.training == source.training and next(ours.parameters()).dtype == x.numpy().dtype


def test_ties_frozen_weights_half_precision_and_the_random_state_are_kept():
    source = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4)).bfloat16()
    source[1].weight, source[1].bias.requires_grad = source[0].weight, False
    ours, drawn = interop.from_torch(source), rnnx.randn(3)
    assert ours[1].weight is ours[0].weight and not ours[1].bias.requires_grad
    assert_close(ours[0].weight, source[0].weight.float(), 0)
    rnnx.manual_seed(0)
    assert_close(drawn, rnnx.randn(3), 0)


class Changed(torch.nn.GRU):
    def forward(self, x):
        return super().forward(-x)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda t: Changed(2, 2), "Changed has its own forward"),
        (lambda t: t.Conv3d(1, 1, 1), "got Conv3d"),
        (lambda t: t.Embedding(2, 2, max_norm=1), "max_norm"),
        (lambda t: t.utils.parametrizations.weight_norm(t.LSTM(2, 2), "weight_hh_l0"), "parametrizations"),
        (lambda t: torch.ao.quantization.quantize_dynamic(t.Sequential(t.LSTM(2, 2))), "LSTM is quantised"),
        (lambda t: torch.ao.quantization.quantize_dynamic(t.Sequential(t.GRUCell(2, 2))), "GRUCell is quantised"),
        (lambda t: torch.ao.quantization.quantize_dynamic(t.Sequential(t.Linear(2, 2))), "Linear is quantised"),
        (lambda t: t.DataParallel(t.GRU(2, 2)), r"its \.module"),
        (lambda t: torch.compile(t.GRU(2, 2), backend="eager"), r"its \._orig_mod"),
        (lambda t: torch.jit.script(t.Linear(2, 2)), "TorchScript"),
        (lambda t: t.GRU(2, 2, device="meta"), "meta device"),
        (lambda t: t.Linear(2, 2, dtype=torch.complex64), "complex64"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_what_pytorch_has_beyond_that_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        interop.from_torch(make(torch.nn))


def randomised(layer):
    layer(X)
    layer.set_weights([0.4 * normal(*w.shape, seed=i) for i, w in enumerate(layer.get_weights())])
    return layer


SEQUENCES = {"return_sequences": True}
KERAS_ACTIVATIONS = "relu softplus softsign hard_sigmoid hard_tanh elu selu silu linear leaky_relu relu6 exponential"


@pytest.mark.parametrize(
    "make",
    [
        lambda k: k.LSTM(5, **SEQUENCES),
        lambda k: k.LSTM(5, "softsign", "hard_sigmoid", use_bias=False, recurrent_dropout=0.5, **SEQUENCES),
        lambda k: k.Bidirectional(k.GRU(5, **SEQUENCES)),
        lambda k: k.Bidirectional(k.LSTM(5, **SEQUENCES), merge_mode="sum"),
        lambda k: k.Bidirectional(k.LSTM(5, **SEQUENCES), backward_layer=k.GRU(2, go_backwards=True, **SEQUENCES)),
        *(
            lambda k, name=name: k.SimpleRNN(2, name, **SEQUENCES)
            for name in [*KERAS_ACTIVATIONS.split(), "hard_silu", "mish", "log_sigmoid", "softmax"]
        ),
    ],
)
def test_keras_layers(layers, make):
    source = randomised(make(layers))
    x = X[:, :2] if getattr(source, "units", 0) == 2 else X
    ours = interop.from_keras(source)
    assert_close([ours(x)[0], pickle.loads(pickle.dumps(ours))(x)[0]], [source(x)] * 2, 1e-5)


@pytest.mark.parametrize("reset_after", [False, True])
def test_a_keras_gru_with_distinct_gates(layers, device, reset_after):
    source = randomised(layers.GRU(5, reset_after=reset_after, return_state=True, **SEQUENCES))
    y, state = interop.from_keras(source)(X)
    assert_close([y, state[0]], source(X), 1e-5)


def test_a_stateful_layer_remembers_and_what_only_training_uses_is_named(layers):
    source = randomised(layers.GRU(5, stateful=True, dropout=0.2, kernel_regularizer="l2", **SEQUENCES))
    source.reset_state()
    with pytest.warns(UserWarning, match="dropout and kernel_regularizer"):
        ours = interop.from_keras(source)
    assert isinstance(ours, nn.GRU)
    assert_close([ours(X)[0], ours(X)[0]], [source(X), source(X)], 1e-5)


def test_a_regulariser_on_a_bidirectional_is_named(layers):
    with pytest.warns(UserWarning, match="activity_regularizer"):
        interop.from_keras(randomised(layers.Bidirectional(layers.GRU(2), activity_regularizer=torch.sum)))


def test_a_keras_layer_with_its_own_initial_state_is_refused(layers):
    class Started(layers.GRU):
        def get_initial_state(self, batch_size):
            return [torch.ones(batch_size, 2)]

    with pytest.raises(ValueError, match="Started has its own get_initial_state"):
        interop.from_keras(randomised(Started(2)))


def frozen(layer, part):
    part(randomised(layer)).trainable = False
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda k: randomised(k.LSTM(5, **SEQUENCES)),
        lambda k: randomised(k.SimpleRNN(5, **SEQUENCES)),
        lambda k: randomised(k.GRU(5, **SEQUENCES)),
        lambda k: randomised(k.GRU(5, reset_after=False, **SEQUENCES)),
        lambda k: randomised(k.Bidirectional(k.LSTM(5, **SEQUENCES), merge_mode="sum")),
        lambda k: frozen(k.LSTM(5, **SEQUENCES), lambda layer: layer.cell.kernel),
        lambda k: frozen(k.GRU(5, **SEQUENCES), lambda layer: layer.cell.bias),
        lambda k: frozen(k.Bidirectional(k.GRU(5, **SEQUENCES)), lambda layer: layer.backward_layer),
    ],
)
def test_a_step_of_sgd_moves_a_layer_as_in_keras(layers, make):
    source = make(layers)
    ours = interop.from_keras(source)
    weighted_sum(ours(X)[0]).backward()
    optim.SGD(ours.parameters(), lr=0.1).step()
    weighted_sum(source(X)).backward()
    variables = source.trainable_weights
    library("keras").optimizers.SGD(0.1).apply([variable.value.grad for variable in variables], variables)
    assert_close(ours(X)[0], source(X), 1e-5)


def test_a_layer_from_keras_has_the_parameters_of_any_other_and_may_be_frozen_whole(layers):
    ours = interop.from_keras(frozen(layers.LSTM(5), lambda layer: layer))
    assert list(dict(ours.named_parameters())) == list(nn.LSTM(3, 5).state_dict())
    assert not any(parameter.requires_grad for parameter in ours.parameters())


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_a_stateful_layer_goes_on_from_where_it_was(layers, kind):
    source = randomised(getattr(layers, kind)(5, stateful=True, **SEQUENCES))
    assert_close(interop.from_keras(source)(X)[0], source(X), 1e-5)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_masked_outputs_are_those_of_zero_output_for_mask(layers):
    mask = normal(4, 6) > -0.5
    source = randomised(layers.LSTM(5, zero_output_for_mask=True, return_state=True, **SEQUENCES))
    y, (h, c) = interop.from_keras(source)(X, mask=mask)
    assert_close([y, h[0], c[0]], source(X, mask=torch.tensor(mask)), 1e-5)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda k: k.GRU(2), "no weights yet"),
        (lambda k: randomised(k.GRU(2, go_backwards=True)), "go_backwards"),
        (lambda k: randomised(k.LSTM(2, "gelu")), "activation gelu"),
        (lambda k: randomised(k.LSTM(2, torch.tanh)), "activation tanh"),
        (lambda k: randomised(k.Bidirectional(k.LSTM(2), merge_mode="mul")), "'mul'"),
        (lambda k: randomised(k.Bidirectional(k.LSTM(2, stateful=True))), "stateful Bidirectional"),
        (lambda k: k.Dense(2), "got Dense"),
    ],
)
def test_what_keras_has_beyond_that_is_refused(layers, make, message):
    with pytest.raises(ValueError, match=message):
        interop.from_keras(make(layers))

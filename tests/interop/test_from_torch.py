"""`from_torch` copies every layer that rnnx has, with all that it holds."""

import collections
import inspect

import pytest
import torch

import rnnx
from rnnx import interop, nn
from tests.helpers import assert_close, gradients, normal

SHARED = [
    name
    for name in nn.__all__
    if inspect.isclass(kind := getattr(nn, name)) and issubclass(kind, nn.Module) and hasattr(torch.nn, name)
    if kind is not nn.Module
]
CONTAINERS = ["ModuleDict", "ModuleList", "ParameterList", "Sequential"]

RECURRENT = {"num_layers": 2, "bias": False, "batch_first": True, "dropout": 1.0, "bidirectional": True}
CONVOLUTION = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2, "bias": False, "padding_mode": "replicate"}
# The required arguments, another value than the default for each of the rest, and an input's shape.
LAYERS = {
    "LSTM": ((3, 4), {**RECURRENT, "proj_size": 2}, (5, 2, 3)),
    "GRU": ((3, 4), RECURRENT, (5, 2, 3)),
    "RNN": ((3, 4), {**RECURRENT, "nonlinearity": "relu"}, (5, 2, 3)),
    "LSTMCell": ((3, 4), {"bias": False}, (2, 3)),
    "GRUCell": ((3, 4), {"bias": False}, (2, 3)),
    "RNNCell": ((3, 4), {"bias": False, "nonlinearity": "relu"}, (2, 3)),
    "Linear": ((3, 4), {"bias": False}, (2, 3)),
    "Embedding": ((3, 4), {"padding_idx": 1}, None),
    "LayerNorm": (((2, 3),), {"eps": 0.5, "elementwise_affine": False, "bias": False}, (4, 2, 3)),
    "RMSNorm": (((2, 3),), {"eps": 0.5, "elementwise_affine": False}, (4, 2, 3)),
    "GroupNorm": ((2, 4), {"eps": 0.5, "affine": False, "bias": False}, (2, 4, 3)),
    "BatchNorm1d": (
        (4,),
        {"eps": 0.5, "momentum": 0.7, "affine": False, "track_running_stats": False, "bias": False},
        (2, 4, 3),
    ),
    "Conv1d": ((2, 4, 2), CONVOLUTION, (2, 2, 6)),
    "Conv2d": ((2, 4, 2), CONVOLUTION, (2, 2, 6, 5)),
    "Dropout": ((1.0,), {}, (2, 3)),
    "LogSoftmax": ((0,), {}, (2, 3)),
    "GELU": ((), {"approximate": "tanh"}, (2, 3)),
    **dict.fromkeys(("Tanh", "Sigmoid", "ReLU", "SiLU", "Identity"), ((), {}, (2, 3))),
}


def test_every_layer_and_option_that_both_have_is_tested_here():
    assert sorted(SHARED) == sorted([*LAYERS, *CONTAINERS])
    for name, (required, options, _) in LAYERS.items():
        ours, theirs = (list(inspect.signature(getattr(library, name)).parameters) for library in (nn, torch.nn))
        both = {option for option in ours[len(required) :] if option in theirs}
        assert both - {"device", "dtype", "args", "kwargs", "_weight"} <= set(options), name


def assert_same_tensors(ours, source):
    state = source.state_dict()
    assert list(ours.state_dict()) == list(state)
    assert_close(list(ours.state_dict().values()), list(state.values()), 1e-12)


@pytest.mark.filterwarnings("ignore:dropout option", "ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_and_learns_alike_with_each_option(name):
    required, options, shape = LAYERS[name]
    x = torch.tensor([2, 1, 0]) if shape is None else torch.tensor(normal(*shape)).double()
    for chosen in [{}, *({option: value} for option, value in options.items()), options]:
        source = getattr(torch.nn, name)(*required, **chosen).double()
        for parameter in source.parameters():
            torch.nn.init.normal_(parameter, generator=torch.Generator().manual_seed(parameter.numel()))
        ours = interop.from_torch(source)
        assert type(ours) is getattr(nn, name)
        for mode in (True, False):
            got, want = ours.train(mode)(rnnx.tensor(x.numpy(), x.numpy().dtype)), source.train(mode)(x)
            assert_close(got, want, 1e-12)
            assert_close(gradients(got, [*ours.parameters()]), gradients(want, [*source.parameters()]), 1e-9)
        assert_same_tensors(ours, source)


def test_containers_keep_their_members_and_what_those_share():
    t, norm = torch.nn, torch.nn.BatchNorm1d(3)
    gains = t.ParameterList([torch.ones(2), norm.weight])
    source = t.ModuleDict({"z": t.Sequential(norm, t.SiLU(), norm), "a": t.ModuleList([gains, t.GELU().eval()])})
    ours = interop.from_torch(source)
    assert [type(module).__name__ for module in ours.modules()] == [type(m).__name__ for m in source.modules()]
    assert ours["a"][0][1] is ours["z"][0].weight and not ours["a"][1].training
    assert_close(ours["z"](normal(4, 3)), source["z"](torch.tensor(normal(4, 3))))
    assert_close(ours["z"][2].running_mean, norm.running_mean)


def test_a_sequentials_named_members_are_numbered():
    source = torch.nn.Sequential(collections.OrderedDict(mix=torch.nn.Linear(3, 2), bend=torch.nn.Tanh()))
    ours = interop.from_torch(source)
    assert list(ours.state_dict()) == ["0.weight", "0.bias"]
    assert_close(ours(normal(4, 3)), source(torch.tensor(normal(4, 3))))


@pytest.mark.parametrize("make", [lambda: torch.nn.Sequential(torch.nn.Tanh()), lambda: torch.nn.GRU(2, 2)])
def test_tensors_that_a_user_has_added_are_copied(make):
    source = make()
    source.h0 = torch.nn.Parameter(torch.ones(2))
    source.register_buffer("count", torch.tensor(3))
    source.register_buffer("scratch", torch.full((2,), 0.5, dtype=torch.bfloat16), persistent=False)
    ours = interop.from_torch(source)
    assert_same_tensors(ours, source)
    assert ours.h0.requires_grad and ours.scratch.tolist() == [0.5, 0.5] and ours.count.dtype == "int64"


@pytest.mark.parametrize("change", [{"track_running_stats": False}, {"running_mean": None, "running_var": None}])
def test_a_batch_norm_whose_averages_were_frozen_or_dropped_computes_alike(change):
    source, x = torch.nn.BatchNorm1d(3), torch.tensor(normal(4, 3))
    source(2 * x)
    for name, value in change.items():
        setattr(source, name, value)
    ours = interop.from_torch(source)
    assert_close([ours(x.numpy()), ours.eval()(x.numpy())], [source(x), source.eval()(x)])


@pytest.mark.parametrize(
    "hook", [lambda layer: layer.register_full_backward_hook(print), lambda layer: layer.bias.register_hook(torch.sign)]
)
def test_a_hook_on_gradients_is_named(hook):
    hook(source := torch.nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="hooks on this Linear's gradients"):
        interop.from_torch(source)


def test_weights_that_are_tied_only_by_their_memory_are_named():
    source = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 3))
    source[1].weight = torch.nn.Parameter(source[0].weight.T)
    with pytest.warns(UserWarning, match="0.weight and 1.weight are two parameters in the same memory"):
        ours = interop.from_torch(source)
    assert_close(ours(normal(4, 3)), source(torch.tensor(normal(4, 3))))


class Standardised(torch.nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight / weight.std(), bias)


class Negated(torch.nn.Linear):
    def __call__(self, x):
        return -super().__call__(x)


def widened():
    layer = torch.nn.Linear(2, 2)
    layer.weight = torch.nn.Parameter(torch.ones(2, 5))
    return layer


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Standardised(2, 2, 2), "Standardised has its own _conv_forward"),
        (lambda: Negated(2, 2), "Negated has its own __call__"),
        (lambda: torch.nn.Embedding(2, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: torch.nn.ParameterList([torch.ones(1), "name"]), "not a parameter"),
        (widened, r"weight should be a parameter or a buffer of shape \(2, 2\)"),
    ],
)
def test_what_a_copy_would_not_do_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        interop.from_torch(make())

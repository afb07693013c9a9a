"""LSTM, GRU and RNN against PyTorch, and their options against equations written out in PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnx
from rnnx import nn
from tests.helpers import (
    assert_close,
    check_finite_differences,
    flatten,
    gradients,
    normal,
    paths,
    standard_path,
    with_core,
)
from tests.targets import EXHAUSTIVE

KINDS = ["LSTM", "GRU", "RNN"]


def pair(kind, *args, **kwargs):
    ours, theirs = getattr(nn, kind)(*args, **kwargs), getattr(torch.nn, kind)(*args, **kwargs)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours, theirs


def compare(ours, theirs, x, call=lambda model, x, state: model(x, state)):
    """Outputs, final states, and the gradients of the input, the initial state and every weight."""
    with torch.no_grad():
        shapes = [part.shape for part in flatten(theirs(torch.tensor(x))[1])]
    results = []
    for library, model in ((rnnx, ours), (torch, theirs)):
        leaves = [
            library.tensor(a, requires_grad=True) for a in (x, *(normal(*s, seed=i) for i, s in enumerate(shapes)))
        ]
        outputs = call(model, leaves[0], leaves[1] if len(leaves) == 2 else tuple(leaves[1:]))
        results.append([outputs, gradients(outputs, [*leaves, *model.parameters()])])
    assert_close(*results)


SIZES = [(1, 1, 1, 1), (3, 2, 5, 2), (7, 13, 17, 33), (50, 3, 8, 16), (4, 1, 70, 130), (2, 67, 3, 300)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", with_core(SIZES, SIZES if EXHAUSTIVE else [SIZES[0], SIZES[2], SIZES[4]]), ids=str)
def test_sizes(device, kind, sizes):
    steps, batch, inputs, hidden = sizes
    ours, theirs = pair(kind, inputs, hidden)
    x = normal(steps, batch, inputs)
    compare(ours, theirs, x)
    with rnnx.no_grad():
        assert_close(ours(x), theirs(torch.tensor(x)))
    assert paths(ours, x) == [standard_path()]


@pytest.mark.parametrize(
    "kind, options",
    [
        *((kind, {"num_layers": 3, "bidirectional": True, "batch_first": True}) for kind in KINDS),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
        ("GRU", {"bias": False}),
        ("RNN", {"nonlinearity": "relu"}),
    ],
)
@pytest.mark.parametrize("shape", [(6, 4, 5), (6, 5)], ids=["batched", "unbatched"])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_pytorchs_arguments(device, kind, options, shape):
    compare(*pair(kind, 5, 7, **options), normal(*shape))


@pytest.mark.core
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_lengths_agree_with_packed_sequences(device, kind):
    lengths = [3, 8, 1, 5, 8, 2, 7]

    def call(model, x, state):
        if isinstance(model, nn.Module):
            return model(x, state, lengths=lengths)
        y, state = model(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return pad_packed_sequence(y, total_length=9)[0], state

    compare(*pair(kind, 5, 19, 2, bidirectional=True), normal(9, 7, 5), call)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(3, 5), (5,)])
def test_cells_are_single_steps(device, kind, shape):
    ours, theirs = pair(kind + "Cell", 5, 4)
    x = normal(*shape)
    assert_close(ours(x, ours(x)), theirs(torch.tensor(x), theirs(torch.tensor(x))))


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_agree_with_finite_differences(float64, kind):
    layer = getattr(nn, kind)(3, 9, 2, bidirectional=True, dropout=0.3, dtype=float64)
    x, h = (rnnx.tensor(normal(*shape), float64, requires_grad=True) for shape in [(5, 2, 3), (4, 2, 9)])
    check_finite_differences(lambda: layer(x, (h, h * 2) if kind == "LSTM" else h), [x, h, *layer.parameters()])


def test_dropout_falls_between_layers_and_only_in_training():
    x = normal(4, 3, 5)
    ours, theirs = pair("GRU", 5, 6, 2, dropout=1.0)
    assert_close(ours(x), theirs(torch.tensor(x)))
    assert_close(ours.eval()(x), theirs.eval()(torch.tensor(x)))


def norm(value, w, name, rows=slice(None)):
    if f"ln_{name}_weight" not in w:
        return value
    return functional.layer_norm(value, value.shape[-1:], w[f"ln_{name}_weight"][rows], w[f"ln_{name}_bias"][rows])


def project(value, w, side, rows=slice(None)):
    return norm(value @ w[f"weight_{side}"][rows].T, w, side, rows) + w[f"bias_{side}"][rows]


def lstm_step(w, x, state, act, gate, options):
    h, c = state
    i, f, g, o = (project(x, w, "ih") + project(h, w, "hh")).chunk(4, -1)
    peep_i, peep_f, peep_o = w["weight_peephole"].chunk(3) if "weight_peephole" in w else (0, 0, 0)
    c = gate(f + peep_f * c) * c + gate(i + peep_i * c) * act(g)
    h = gate(o + peep_o * c) * act(norm(c, w, "c"))
    return h @ w["weight_hr"].T if "weight_hr" in w else h, c


def gru_step(w, x, state, act, gate, options):
    (h,), n_rows = state, slice(2 * state[0].shape[1], None)
    x_r, x_z, x_n = project(x, w, "ih").chunk(3, -1)
    if options.get("reset_after", True):
        h_r, h_z, h_n = project(h, w, "hh").chunk(3, -1)
        n = act(x_n + gate(x_r + h_r) * h_n)
    else:
        h_r, h_z = project(h, w, "hh", slice(n_rows.start)).chunk(2, -1)
        n = act(x_n + project(gate(x_r + h_r) * h, w, "hh", n_rows))
    return ((1 - gate(x_z + h_z)) * n + gate(x_z + h_z) * h,)


def rnn_step(w, x, state, act, gate, options):
    return (act(project(x, w, "ih") + project(state[0], w, "hh")),)


NAMED = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "softplus": functional.softplus,
    "softsign": functional.softsign,
    "hard_sigmoid": functional.hardsigmoid,
    "hard_tanh": functional.hardtanh,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "selu": functional.selu,
    "silu": functional.silu,
    "identity": lambda x: x,
    "linear": lambda x: x,
}


def compare_with_equations(kind, options):
    layer = getattr(nn, kind)(5, 19, **options).eval()
    layer.load_state_dict(
        {name: 0.3 * normal(*p.shape, seed=i) for i, (name, p) in enumerate(layer.named_parameters())}
    )
    w = {name.removesuffix("_l0"): torch.tensor(a, requires_grad=True) for name, a in layer.state_dict().items()}
    act, gate = NAMED[options.get("activation", "tanh")], NAMED[options.get("gate_activation", "sigmoid")]
    x, keep = normal(6, 7, 5), options.get("zoneout", 0)
    state = [torch.zeros(7, n) for n in [options.get("proj_size", 19), 19][: 1 + (kind == "LSTM")]]
    outputs = []
    for x_t in torch.tensor(x):
        new = {"LSTM": lstm_step, "GRU": gru_step, "RNN": rnn_step}[kind](w, x_t, state, act, gate, options)
        state = [keep * old + (1 - keep) * part for old, part in zip(state, new, strict=True)]
        outputs.append(state[0])
    got, want = layer(x), [torch.stack(outputs), *(part[None] for part in state)]
    assert_close([got, gradients(got, list(layer.parameters()))], [want, gradients(want, list(w.values()))])
    assert paths(layer, x) == ["fused"]


@pytest.mark.parametrize(
    "kind, options",
    [
        ("LSTM", {"peephole": True, "activation": "softsign", "gate_activation": "hard_sigmoid"}),
        ("LSTM", {"layer_norm": True, "peephole": True, "proj_size": 4, "zoneout": 0.2, "recurrent_dropout": 0.5}),
        ("GRU", {"reset_after": False, "activation": "elu"}),
        ("GRU", {"layer_norm": True, "weight_dropout": 0.5}),
        pytest.param("RNN", {"layer_norm": True, "zoneout": 0.3, "activation": "softplus"}, marks=pytest.mark.core),
    ],
)
def test_options_follow_their_equations(device, kind, options):
    compare_with_equations(kind, options)


def test_layer_norm_before_the_reset_gate_normalises_each_matmul():
    compare_with_equations("GRU", {"layer_norm": True, "reset_after": False})


@pytest.mark.parametrize("name", NAMED)
def test_named_activations(name):
    compare_with_equations("RNN", {"activation": name})


def test_an_activation_may_close_over_a_learnt_parameter(float64):
    slope = nn.Parameter(rnnx.tensor(0.3, float64))
    layer = nn.RNN(3, 4, activation=lambda v: rnnx.where(v > 0, v, slope * v), dtype=float64)
    x = normal(5, 2, 3)
    check_finite_differences(lambda: layer(x), [slope])
    assert slope.grad.item() != 0 and paths(layer, x) == ["fused"]


def test_a_changed_option_or_weight_is_never_stale(device):
    layer, x = nn.RNN(3, 4), normal(5, 2, 3)
    layer(x)
    layer.activation, layer.weight_hh_l0 = "relu", nn.Parameter(normal(4, 4))
    fresh = nn.RNN(3, 4, nonlinearity="relu")
    fresh.load_state_dict(layer.state_dict())
    assert_close(layer(x), fresh(x), 0)


def passing_rnn(**options):
    """h = x + h, so that what is dropped can be read off the outputs."""
    layer = nn.RNN(50, 50, bias=False, activation="identity", **options)
    layer.load_state_dict({"weight_ih_l0": np.eye(50), "weight_hh_l0": np.eye(50)})
    return layer


@pytest.mark.parametrize("option, by_row", [("recurrent_dropout", True), ("weight_dropout", False)])
def test_recurrent_masks_hold_over_time_and_differ_between_calls(device, option, by_row):
    layer, x = passing_rnn(**{option: 0.5}), np.ones((5, 6, 50))
    first, second = (layer(x)[0].numpy()[1:] > 1 for _ in range(2))
    assert (first == first[0]).all() and (second == second[0]).all() and (first != second).any()
    assert 0.3 < first.mean() < 0.7 and (first[0] != first[0, 0]).any() == by_row


def test_zoneout_keeps_old_values_at_random_steps(device):
    y = passing_rnn(zoneout=0.25)(np.ones((40, 6, 50)))[0].numpy()
    moved = np.diff(y, axis=0)
    assert set(np.unique(moved)) == {0, 1} and moved.mean() == pytest.approx(0.75, abs=0.02)
    assert moved.mean(0).std() < 0.1


def test_a_linear_network_by_hand(device):
    layer = nn.RNN(1, 1, bias=False, activation=lambda v: v)
    layer.load_state_dict({"weight_ih_l0": [[5]], "weight_hh_l0": [[4]]})
    h0 = rnnx.tensor([[[7.0]]], requires_grad=True)
    last = layer(np.array([[[2.0]], [[3.0]]]), h0)[1]
    last.backward()
    assert [t.item() for t in (last, layer.weight_ih_l0.grad, layer.weight_hh_l0.grad, h0.grad)] == [167, 11, 66, 16]


@pytest.mark.parametrize("steps, batch", [(0, 2), (3, 0)])
def test_an_empty_input_hands_the_state_on(device, steps, batch):
    h = rnnx.tensor(normal(2, batch, 4), requires_grad=True)
    y, final = nn.GRU(3, 4, bidirectional=True)(np.zeros((steps, batch, 3)), h)
    assert y.shape == (steps, batch, 8)
    (y.sum() + final.sum()).backward()
    assert_close([final, h.grad], [h, np.ones(h.shape)], 0)


X = np.zeros((4, 6, 4), np.float32)


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda m: m(X, mask=np.ones((4, 5))), r"mask of shape \(steps, batch\) = \(4, 6\), got \(4, 5\)"),
        (lambda m: m(X, reset=np.ones((6, 4))), "batch_first=True"),
        (lambda m: m(X, mask=np.full((4, 6), 0.5)), "got 0.5"),
        (lambda m: m(X.swapaxes(0, 1), lengths=[7, 1, 1, 1]), "0 to the input's 6 steps; got 7"),
        (lambda m: m(X, lengths=[1, 1, -2, 1, 1, 1]), "got -2"),
        (lambda m: m(X, lengths=[1, 1]), r"\(6,\), got \(2,\)"),
        (lambda m: m(X, lengths=[1.5] * 6), "must be integers"),
        (lambda m: m(X[..., :3]), r"input_size = 4.*\(4, 6, 3\)"),
        (lambda m: m(X.astype(int)), "Embedding"),
        (lambda m: m(X, np.zeros((1, 6, 3))), r"tuple of shapes.*\(1, 6, 3\)"),
        (lambda m: m(X, (np.zeros((1, 5, 3)),) * 2), r"\(1, 6, 3\).*\(1, 5, 3\)"),
        (lambda m: nn.GRU(2, 2, activation="tahn"), "softsign.*'tahn'"),
        (lambda m: nn.GRU(2, 0), "hidden_size.*got 0"),
        (lambda m: nn.GRU(2, 2, zoneout=2), "zoneout.*got 2"),
    ],
)
def test_bad_input_is_named_before_any_kernel_runs(device, monkeypatch, action, message):
    layer = nn.LSTM(4, 3)
    for operation in ("map", "matmul", "take", "run_loop"):
        monkeypatch.setattr(device, operation, None)
    with pytest.raises(ValueError, match=message):
        action(layer)


def test_an_input_of_another_dtype_or_device_is_refused(opencl):
    with pytest.raises(TypeError, match=r"must be float32.*got float64"):
        nn.LSTM(4, 3)(rnnx.tensor(X, "float64"))
    with pytest.raises(ValueError, match="one device"):
        nn.LSTM(4, 3)(rnnx.tensor(X, device=opencl))

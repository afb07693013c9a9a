"""A standard cell is known however it is spelled, and nothing else is taken for one."""

import pytest

import rnnx
from rnnx import nn, sigmoid, tanh
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.match.standard import recognise
from rnnx._core.context import context, setting
from rnnx.backends.array import FLOAT32
from tests.helpers import assert_close, gradients, library, normal

INPUTS, X = 3, normal(5, 2, 3)


class Spelled(nn.Cell):
    """Has every weight that a spelling may want."""

    def __init__(self, spelling, hidden=4):
        kind = spelling.__name__.partition("_")[0]
        super().__init__(state_size=(hidden, hidden) if kind == "lstm" else hidden)
        self.spelling, rows = spelling, hidden * {"lstm": 4, "gru": 3}.get(kind, 1)
        self.wh, self.wx = nn.Linear(hidden, rows), nn.Linear(INPUTS, rows)
        self.joined = nn.Linear(INPUTS + hidden, rows)
        self.of_x = nn.ModuleList([nn.Linear(INPUTS, hidden, bias=gate != 1) for gate in range(4)])
        self.of_h = nn.ModuleList([nn.Linear(hidden, hidden, bias=gate == 2) for gate in range(4)])

    def forward(self, x, state):
        return self.spelling(self, x, *state) if isinstance(state, tuple) else self.spelling(self, x, state)


def lstm_with_sums_and_products_reversed(m, x, h, c):
    i, f, g, o = (m.wx.bias + h @ m.wh.weight.T + (m.wh.bias + x @ m.wx.weight.T)).chunk(4, -1)
    c = tanh(g) * sigmoid(i) + c * sigmoid(f)
    return tanh(c) * sigmoid(o), c


def lstm_with_one_product_and_the_candidate_last(m, x, h, c):
    gates, hidden = m.joined(rnnx.cat([h, x], -1)), h.shape[1]
    f, o, i = sigmoid(gates[:, : 3 * hidden]).chunk(3, -1)
    c = f * c + i * tanh(gates[:, 3 * hidden :])
    return o * tanh(c), c


def lstm_with_a_layer_for_each_gate(m, x, h, c):
    g, o, f, i = (wx(x) + wh(h) for wx, wh in zip(m.of_x, m.of_h, strict=True))
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def gru(mix):
    def gru_spelled(m, x, h):
        (h_z, h_r, h_n), (x_z, x_r, x_n) = m.wh(h).chunk(3, -1), m.wx(x).chunk(3, -1)
        return mix(sigmoid(h_z + x_z), tanh(h_n * sigmoid(x_r + h_r) + x_n), h)

    return gru_spelled


def gru_with_a_layer_for_each_gate(m, x, h):
    r, z = (sigmoid(m.of_h[gate](h) + m.of_x[gate](x)) for gate in (0, 1))
    return (1 - z) * tanh(m.of_x[2](x) + r * m.of_h[2](h)) + z * h


def relu_with_a_difference(m, x, h):
    return (m.wx(x) - m.wh(h)).relu()


STANDARD = {
    "reversed": lstm_with_sums_and_products_reversed,
    "joined": lstm_with_one_product_and_the_candidate_last,
    "lstm by gates": lstm_with_a_layer_for_each_gate,
    "(1 - z) n + z h": gru(lambda z, n, h: (1 - z) * n + z * h),
    "h z + n - n z": gru(lambda z, n, h: h * z + n - n * z),
    "(1 - z) h + z n": gru(lambda z, n, h: (1.0 - z) * h + z * n),
    "gru by gates": gru_with_a_layer_for_each_gate,
    "relu": relu_with_a_difference,
}


def lstm_that_shows_the_old_cell(m, x, h, c):
    i, f, g, o = (m.wx(x) + m.wh(h)).chunk(4, -1)
    return sigmoid(o) * tanh(c), sigmoid(f) * c + sigmoid(i) * tanh(g)


def lstm_that_feeds_the_cell_back(m, x, h, c):
    i, f, g, o = (m.wx(x) + m.wh(c)).chunk(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def gru_that_resets_the_input(m, x, h):
    (h_r, h_z, h_n), (x_r, x_z, x_n) = m.wh(h).chunk(3, -1), m.wx(x).chunk(3, -1)
    z = sigmoid(x_z + h_z)
    return (1 - z) * tanh(h_n + sigmoid(x_r + h_r) * x_n) + z * h


OTHERS = {
    "old cell": lstm_that_shows_the_old_cell,
    "cell fed back": lstm_that_feeds_the_cell_back,
    "input reset": gru_that_resets_the_input,
    "2 - z": gru(lambda z, n, h: (2 - z) * n + z * h),
    "1 + z": gru(lambda z, n, h: (1 + z) * n + z * h),
    "detached": gru(lambda z, n, h: (1 - z) * n + z * h.detach()),
    "squared": gru(lambda z, n, h: (1 - z * z) * n + z * h),
    "one gate for all units": gru(lambda z, n, h: (1 - z[:, :1]) * n + z[:, :1] * h),
    "one bias for all units": lambda m, x, h: tanh(m.wx(x) + m.wh(h) + m.joined.bias[:1]),
    "a bias for each row": lambda m, x, h: tanh(m.wx(x) + m.wh(h) + m.wh.weight[:2]),
    "residual": lambda m, x, h: tanh(m.wx(x) + m.wh(h)) + h,
}


def match_of(cell):
    trace = Trace(2, FLOAT32, rnnx.device(), int)
    with setting(context, "cell", trace):
        new = cell._step(trace.input(None, (2, INPUTS), FLOAT32), trace.states(cell._widths))
    return recognise(tuple(map(trace.row, new)), trace), trace


@pytest.mark.parametrize("hidden", [1, 4])
@pytest.mark.parametrize("name", STANDARD)
def test_a_spelling_gives_the_weights_of_pytorchs_layer(name, hidden):
    torch, cell = library("torch"), Spelled(STANDARD[name], hidden)
    match, trace = match_of(cell)
    kinds = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "relu": lambda *sizes: torch.nn.RNN(*sizes, 1, "relu")}
    layer, weights = kinds[match.cell.kind](INPUTS, hidden), match.weights(trace)
    for full_name, parameter in layer.named_parameters():
        role = full_name.removeprefix("weight_").removesuffix("_l0")
        parameter.data[...] = torch.tensor(weights[role].numpy().T) if role in weights else 0
    assert_close(nn.Sequencer(cell)(X)[0], layer(torch.tensor(X))[0])


@pytest.mark.parametrize("name", OTHERS)
def test_a_near_miss_is_not_standard(name):
    assert match_of(Spelled(OTHERS[name]))[0] is None


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_built_in_cells_weights_are_not_copied(kind):
    cell = kind(INPUTS, 4)
    match, trace = match_of(cell)
    storages = [weight._array.storage for weight in match.weights(trace).values()]
    assert storages == [getattr(cell, name)._array.storage for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")]


@pytest.mark.on("cuda")
@pytest.mark.parametrize("name", STANDARD)
def test_a_spelling_learns_on_cudnn(device, name):
    def results(path):
        rnnx.manual_seed(0)
        model = nn.Sequencer(Spelled(STANDARD[name]))
        assert rnnx.explain(model, X)[0].path == path
        return [outputs := model(X), gradients(outputs, list(model.parameters()))]

    got = results("cudnn")
    with rnnx.use("numpy"):
        assert_close(got, results("fused"))

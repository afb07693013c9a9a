"""An export computes what `model.step` does."""

import numpy as np
import pytest

import rnnx
from rnnx import interop, linalg, nn
from tests.engine import random_cells
from tests.engine.test_users_cells import RandomCell
from tests.helpers import assert_close, normal
from tests.interop.c.common import OPTIMISED, QUICK, SANITISED, STEPS, check, run, stepped
from tests.published.catalogue import PUBLISHED
from tests.targets import EXHAUSTIVE

FEATURES, TOKENS = normal(STEPS, 1, 5), np.random.default_rng(0).integers(11, size=(STEPS, 1))
BUILD = OPTIMISED if EXHAUSTIVE else QUICK


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def seeds(core, count):
    return [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= core)) for seed in range(count)]


MODELS = {
    "lstm": lambda: nn.LSTM(5, 37, 2, dropout=0.5),
    "lstm with options": lambda: nn.LSTM(5, 19, proj_size=7, peephole=True, layer_norm=True, zoneout=0.2),
    "gru": lambda: nn.GRU(5, 48, bias=False),
    "gru with options": lambda: nn.GRUCell(5, 9, reset_after=False, activation="softsign", recurrent_dropout=0.3),
    "rnn": lambda: nn.RNN(5, 1, 3, nonlinearity="relu"),
    "convolutions": lambda: nn.Sequencer(
        nn.CausalConv(5, 6, 3), nn.CausalConv(6, 6, 4, groups=6), nn.GELU(), nn.CausalConv(6, 4, 1, groups=2)
    ),
    "norms": lambda: nn.Sequencer(
        nn.Linear(5, 12),
        nn.Residual(nn.LayerNorm(12), nn.GRUCell(12, 12), nn.LockedDropout(0.5)),
        nn.Sequential(nn.RMSNorm(12), nn.BatchNorm1d(12), nn.GroupNorm(3, 12)),
        nn.LogSoftmax(-1),
    ),
    "images": lambda: nn.Sequencer(
        nn.Linear(5, 60),
        Function(lambda x: x.reshape(-1, 2, 5, 6)),
        nn.Conv2d(2, 8, 3, padding=1),
        nn.Linear(6, 9),
        Function(lambda x: x.flatten(1)),
        nn.RNNCell(360, 4),
    ),
    "nothing": lambda: nn.Sequencer(nn.Identity()),
}


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", MODELS)
def test_built_in_layers(name, tmp_path):
    check(MODELS[name](), FEATURES, tmp_path, SANITISED)


@pytest.mark.parametrize("name", ["lstm", "convolutions", "images"])
def test_int8_makes_the_error_that_it_reports(name, tmp_path):
    model = nn.Sequencer(nn.Embedding(11, 5), MODELS[name]())
    report = interop.to_c(model, tmp_path / "model.c", example=TOKENS, weights="int8")
    got, want = run(tmp_path, TOKENS, SANITISED), stepped(model, TOKENS)
    assert report.error == pytest.approx(np.linalg.norm(got - want) / np.linalg.norm(want), rel=1e-2)
    assert 1e-4 < report.error < 2e-2 and f"{report.error:.2g}" in (tmp_path / "model.h").read_text()


def test_int8_is_smaller(tmp_path):
    model = nn.Sequencer(nn.Embedding(500, 64), nn.GRU(64, 64))
    small, large = (interop.to_c(model, tmp_path / "a.c", weights=weights) for weights in ("int8", "float32"))
    assert large.weight_bytes > 3.7 * small.weight_bytes and small.error is None and large.error is None


def test_int8_keeps_whole_numbers_and_infinities(tmp_path):
    scores = rnnx.tensor(np.where(np.eye(5), -np.inf, 1), "float32")
    model = nn.Sequencer(
        Function(lambda x: (x @ rnnx.ones(5, 5).triu() + 9).abs()), Function(lambda x: (x @ scores).exp())
    )
    assert interop.to_c(model, tmp_path / "a.c", example=FEATURES, weights="int8").error == 0


@pytest.mark.parametrize("taker", ["sequencer", "layer"])
def test_mask_zero_clears_the_state(taker, tmp_path):
    if taker == "layer":
        model, x = nn.LSTM(5, 6, 2, mask_zero=True), FEATURES * (TOKENS > 2)[..., None]
    else:
        members = nn.Embedding(11, 4), nn.CausalConv(4, 4, 3), nn.LSTMCell(4, 6), nn.Linear(6, 3)
        model, x = nn.Sequencer(*members, mask_zero=True), TOKENS
    check(model, x, tmp_path)


def test_dicts_in_and_out(tmp_path):
    def function(x):
        return {"sum": x["v"] * x["on"][:, None] + (x["id"][:, None] * 3 + 1) % 7, "best": x["v"].argmax(1)}

    check(nn.Sequencer(Function(function)), {"v": FEATURES, "on": TOKENS > 4, "id": TOKENS}, tmp_path, SANITISED)


def test_an_imported_layer_starts_from_its_own_state(tmp_path):
    from rnnx.interop._onnx.layers import OnnxGRU

    layer = OnnxGRU(5, 4)
    layer.directions = [{}]
    layer.register_buffer("initial_h", rnnx.randn(1, 1, 4))
    check(layer, FEATURES, tmp_path)


@pytest.mark.parametrize("compiler", [QUICK, [*SANITISED, "-DRNNX_PLAIN_C"]], ids=["vectors", "plain"])
def test_every_function_and_solver(compiler, tmp_path):
    names = ["exp", "expm1", "sin", "cos", "atan", "erf", "lgamma", "tanh", "sigmoid", "softplus", "floor", "round"]

    def function(x):
        size, a = x.abs(), x[:, :, None] * x[:, None] + 3 * rnnx.eye(5) + x[:, None].cos()
        results = {name: getattr(rnnx, name)(3 * x) for name in names}
        results |= {name: getattr(rnnx, name)(size) for name in ("log", "log1p", "log2", "sqrt")}
        results |= {"far": (size.round() * 1e6).sin(), "pow": size**x, "fmod": x.fmod(0.3), "mod": x % 0.3}
        results |= {"inv": linalg.inv(a.flip(1)), "det": linalg.slogdet(a.flip(1))[0]}
        results |= {"cholesky": linalg.cholesky(a @ a.transpose(1, 2))}
        return results | {f"{up}": linalg.solve_triangular(a, a[:, :, :2], upper=up) for up in (False, True)}

    model = nn.Sequencer(Function(function))
    interop.to_c(model, tmp_path / "model.c", example=FEATURES)
    want = [part.numpy().reshape(-1) for _, part in sorted(model(FEATURES)[0].items())]
    assert_close(np.split(run(tmp_path, FEATURES, compiler), np.cumsum(list(map(len, want)))[:-1]), want, 1e-5)


@pytest.mark.parametrize("compiler", [OPTIMISED, [*SANITISED, "-DRNNX_PLAIN_C"]], ids=["vectors", "plain"])
@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_gates_keep_their_digits_and_their_range(name, compiler, tmp_path):
    sizes = np.concatenate([np.geomspace(1e-15, 80, 4000), np.linspace(4, 10, 3998), [np.inf, np.nan]])
    x = np.float32([sizes, -sizes]).reshape(-1, 1, 16)
    interop.to_c(nn.Sequencer(Function(getattr(rnnx, name))), tmp_path / "model.c", example=x)
    got, x = run(tmp_path, x, compiler), x.reshape(-1).astype(float)
    np.testing.assert_allclose(got, np.tanh(x) if name == "tanh" else 1 / (1 + np.exp(-x)), 1e-6, 1e-37)
    assert np.nanmax(np.abs(got)) == 1


DRAW = {"VRNN", "RSSM", "RTRBM", "ScheduledSampling"}
CORE = {"Mamba", "GatedDeltaNet", "LocationAware", "NTM", "Kalman", "Greedy", "CfC", "RWKV7"}


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in CORE)) for name in PUBLISHED]
)
def test_published_cells(name, tmp_path):
    published = PUBLISHED[name]
    cell, x = published.build(), published.x(STEPS, 1)
    memory = {key: rnnx.tensor(part) for key, part in published.memory(1).items()}
    if published.reads == "context":
        cell = with_context(cell, memory)
    elif published.reads:
        cell.memory, cell.padding = memory["memory"], memory["padding"]
    if name in DRAW:
        with pytest.raises(ValueError, match=f"{name} .* draws random numbers"):
            interop.to_c(cell, tmp_path / "model.c", example=x)
    else:
        check(cell, x, tmp_path, BUILD)


def with_context(cell, context):
    class Bound(nn.Cell):
        def __init__(self):
            super().__init__(cell.state_size, cell._output_width)
            self.cell = cell

        def forward(self, x, state):
            return self.cell.forward(x, state, context=context)

    return Bound()


def check_random(cell, seed, folder):
    """The reference is in float64."""
    x = normal(STEPS, 1, 5, seed=seed).astype(float)
    cell.precision = nn.Parameter(rnnx.zeros(1, dtype="float64"))
    cell(x[0])  # which makes the other parameters
    check(cell, x, folder, (SANITISED, QUICK, BUILD, QUICK)[seed % 4])


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_random_cells(seed, tmp_path):
    cell = RandomCell(seed)
    cell.unary = cell.unary[:-1]  # the last is a dropout that no `eval` reaches
    check_random(cell, seed, tmp_path)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("seed", seeds(8, 200))
def test_random_cells_with_axes(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(random_cells, "OPERATIONS", [name for name in random_cells.OPERATIONS if name != "draw"])
    cell = random_cells.random_cell(rnnx, nn.Cell, seed, np.dtype("float64"))
    check_random(with_context(cell, rnnx.tensor(normal(1, 6, 4), "float64")), seed, tmp_path)

"""RNNX_DEBUG=cache says why something was recorded, recorded again or refused."""

import pytest

import rnnx
from rnnx import nn, optim
from rnnx._jit import cache_log
from rnnx.backends import debug
from tests.helpers import normal

pytestmark = pytest.mark.on("cpu")


@pytest.fixture
def reports(device, monkeypatch, capsys):
    """Returns the reports on one kind of recording since it was last called, without their prefix."""
    monkeypatch.setattr(debug, "topics", frozenset({"cache"}))

    def since_last(kind):
        prefix = f"[rnnx cache] {kind} "
        return [line.removeprefix(prefix) for line in capsys.readouterr().err.splitlines() if line.startswith(prefix)]

    return since_last


def test_a_captured_function_names_the_argument_that_differs(reports):
    @rnnx.capture
    def scale(x, factors):
        return x * factors[1]

    for _ in range(3):
        scale(normal(2, 3), (1, 2.0))
    (first,) = reports("captured function")
    assert first.startswith("scale is recorded, for x: float32[2, 3], factors[0]: 1, factors[1]: 2.0, grad mode: on")

    scale(normal(4, 3), (1, 2.0))
    scale(normal(2, 3), (1, 0.5))
    with rnnx.no_grad():
        scale(normal(4, 3), (1, 2.0))
    assert reports("captured function") == [
        "scale is recorded again, because x is float32[4, 3], and was float32[2, 3]",
        "scale is recorded again, because factors[1] is 0.5, and was 2.0",
        "scale is recorded again, because grad mode is off, and was on",
    ]


def test_a_keyword_is_named_too(reports):
    shift = rnnx.capture(lambda x, by: x + by)
    shift(normal(2), by=1), shift(normal(2), by=2)
    assert reports("captured function")[1] == "<lambda> is recorded again, because by is 2, and was 1"


def test_a_captured_function_names_the_guard_that_failed(reports):
    model, offset = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)), 1
    x = normal(2, 3)

    @rnnx.capture
    @rnnx.no_grad()
    def run(x):
        return model(x) + offset

    run(x)
    reports("captured function")
    model[1].p = 0.25
    run(x)
    offset = 2
    run(x)
    assert reports("captured function") == [
        "run is recorded again, because Dropout.p changed",
        "run is recorded again, because offset, which it reads, changed",
    ]


def test_a_size_that_is_looked_at_and_a_new_gradient_are_named(reports):
    layer = nn.GRU(3, 4)
    sgd = optim.SGD(layer.parameters(), lr=0.1)
    learn = rnnx.capture(lambda x: (layer(x)[0].sum() / len(x)).backward())
    for steps in (5, 6, 7):
        sgd.zero_grad()
        learn(normal(steps, 2, 3))
    learn(normal(7, 2, 3))
    _, shape, size, gradient = reports("captured function")
    assert shape.endswith("because x is float32[6, 2, 3], and was float32[5, 2, 3]")
    assert "because a size that it looks at changed, at " in size and size.endswith("len(x)).backward())")
    assert "because the grad of a Parameter of shape" in gradient


@pytest.mark.filterwarnings("ignore:.*cannot be replayed")
def test_a_refusal_names_the_line_once(reports):
    @rnnx.capture
    def branch(x):
        return x if x.sum() > 0 else -x

    for size in (2, 2, 3):
        branch(normal(size))
    (refusal,) = reports("captured function")
    assert refusal.startswith("branch is not recorded, because it reads a tensor's values, at ")
    assert refusal.endswith("return x if x.sum() > 0 else -x")


def test_automatic_replay(reports):
    layer = nn.GRU(3, 4)
    with rnnx.no_grad():
        for batch in (2, 2, 2, 5, 5, 5):
            layer.step(normal(batch, 3))
        first, second = reports("automatic replay")
        assert first.startswith("GRU.") and " is recorded, for x: float32[2, 3]" in first
        assert second.endswith(" is recorded again, because x is float32[5, 3], and was float32[2, 3]")

        layer.register_forward_hook(lambda *_: None)
        for _ in range(3):
            layer.step(normal(2, 3))
    assert reports("automatic replay")[0].endswith("your own code or a hook, which only rnnx.capture follows")


def test_the_cells_of_a_users_model(reports):
    class Leaky(nn.Cell):
        def forward(self, x, h):
            return h / 2 + x

    model = nn.Sequencer(Leaky(3))
    for steps in (5, 5, 5, 7, 8, 9):
        model(normal(steps, 2, 3))
    first, again = reports("automatic replay of the cells of Leaky")
    assert first.startswith("is recorded, for steps: 5, batch: 2")
    assert again.startswith("is recorded again, because steps is 7, and was 5")


def test_nothing_is_printed_while_it_is_off(device, monkeypatch, capsys):
    monkeypatch.setattr(debug, "topics", frozenset())
    monkeypatch.delattr(cache_log.CacheLog, "__init__")
    layer = nn.GRU(3, 4)
    step = rnnx.capture(rnnx.no_grad()(layer.step))
    for batch in (2, 2, 2, 3, 3, 3):
        layer(normal(5, batch, 3))[0].sum().backward()
        step(normal(batch, 3))
        with rnnx.no_grad():
            layer.step(normal(batch, 3))
    assert not capsys.readouterr().err

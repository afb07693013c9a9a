"""Cells that the compiler has never seen."""

import warnings

import numpy as np
import pytest

import rnnx
from examples import cells
from rnnx import nn
from tests.helpers import assert_close, check_finite_differences, gradients, normal, paths, stepwise, with_core
from tests.targets import reopened

UNARY = [
    rnnx.tanh,
    rnnx.sigmoid,
    rnnx.relu,
    rnnx.softplus,
    lambda a: a.tanh().exp(),
    lambda a: (a * a + 1).log(),
    lambda a: (a.abs() + 0.5).sqrt(),
    lambda a: (a * a + 1) ** -0.7,
    lambda a: 0.5 - a.clip(-0.4, 0.6),
    lambda a: a.softmax(-1),
    lambda a: a.log_softmax(-1),
    lambda a: a.mean(-1, keepdim=True),
    lambda a: a - a.sum(-1)[:, None] / 3,
    lambda a: a.amax(-1, keepdim=True).expand(-1, 3),
    lambda a: rnnx.cat([a[:, 1:], a[:, :1]], -1) if a.shape[1] > 1 else a,
    lambda a: a.flip(1),
    lambda a: rnnx.stack([a, a * a], 1).amax(1),
    nn.Dropout(0.3),
]
# Finite differences cannot vouch for these, so they are held to a plain loop.
UNUSUAL = [
    rnnx.no_grad(lambda a: a.tanh() * 2),
    lambda a: a + rnnx.no_grad(rnnx.cat)([a, a], 1)[:, ::2],
    lambda a: a * a.detach(),
    lambda a: a + (a > 0).sum(-1, keepdim=True) * 2,
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: rnnx.maximum(a, b + 0.1),
    lambda a, b: rnnx.where(a > b + 0.1, a * b, b),
]


class RandomCell(nn.Cell):
    """The same seed gives the same program at each call. Its parameters are made at the first."""

    def __init__(self, seed):
        self.unary = UNARY
        self.seed, rng = seed, np.random.default_rng(seed)
        super().__init__(state_size=tuple(int(n) for n in rng.integers(1, 20, rng.integers(1, 4))))

    def parameter(self, rng, *shape):
        name = f"w{rng.integers(2)}_{shape}"  # so that some are used twice
        if not hasattr(self, name):
            setattr(self, name, nn.Parameter(rnnx.randn(shape, dtype="float64") * shape[0] ** -0.5))
        return getattr(self, name)

    def fitted(self, rng, value, width):
        if value.shape[1] >= width and rng.random() < 0.6:
            start = rng.integers(value.shape[1] - width + 1)
            return value[:, start : start + width]
        return value @ self.parameter(rng, value.shape[1], width)

    def forward(self, x, state):
        rng, values = np.random.default_rng(self.seed), [x, *state]

        def pick():
            return values[-1 - min(rng.geometric(0.3) - 1, len(values) - 1)]

        for _ in range(rng.integers(4, 14)):
            a, b, kind = pick(), pick(), rng.random()
            if kind < 0.3:
                values.append(rng.choice(self.unary)(a))
            elif kind < 0.6:
                values.append(rng.choice(BINARY)(a, b if b.shape[1] == 1 else self.fitted(rng, b, a.shape[1])))
            elif kind < 0.7:
                values.append(rng.choice(BINARY)(a, self.parameter(rng, int(rng.choice([1, a.shape[1]])))))
            elif kind < 0.8:
                values.append(rnnx.cat([a, b], -1))
            else:
                values += (a @ self.parameter(rng, a.shape[1], 2 * int(rng.integers(1, 12)))).chunk(2, -1)
        outputs = [
            self.fitted(rng, value, width)
            for value, width in zip([values[-1], pick(), pick()], self._widths, strict=False)
        ]
        return tuple(y.tanh() if rng.random() < 0.8 else y for y in outputs)


def check_random_cell(seed):
    cell = RandomCell(seed)
    x = rnnx.tensor(normal(4, 3, 5, seed=seed), "float64", requires_grad=True)
    state = tuple(rnnx.tensor(normal(3, n, seed=i), "float64", requires_grad=True) for i, n in enumerate(cell._widths))
    cell(x[0], state)
    model, leaves = nn.Sequencer(cell), [x, *state, *cell.parameters()]

    def run():
        rnnx.manual_seed(1)
        return model(x, [state], lengths=[4, 2, 3] if seed % 2 else None)

    assert paths(model, x) == ["fused"]
    check_finite_differences(run, leaves)
    fused = run()
    with stepwise():
        assert_close(fused, run(), 1e-10)
    if x.device.backend == "numpy":  # elsewhere it would cost another build
        with rnnx.no_grad():
            assert_close(run(), fused, 1e-10)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(6))
def test_random_cells_are_fused_and_agree_with_finite_differences(float64, seed):
    check_random_cell(seed)


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("seed", range(6, 200))
def test_many_more_random_cells_on_numpy(seed):
    check_random_cell(seed)


class AwkwardCell(RandomCell):
    """Its input is large integers, or has features that must not be read. Its last state has no finite slope."""

    def __init__(self, seed):
        super().__init__(seed)
        self.unary, self.state_size = [*UNARY[:-1], *UNUSUAL * 3], (*self.state_size, 2)

    def forward(self, x, state):
        read = (x[:, 1:] - x[:, :-1]).to("float64") if x.dtype.kind == "i" else (x + state[0][:, :1])[:, ::2]
        new = super().forward(read, state[:-1])[: len(state) - 1]
        return *new, state[-1] + (new[0][:, :1] * 0).sqrt()


@pytest.mark.slow(keep=9)
@pytest.mark.parametrize("seed", range(80))
def test_awkward_random_cells_equal_their_loops(seed):
    cell, batch = AwkwardCell(seed), 1 + seed % 3 // 2
    cell.precision = nn.Parameter(rnnx.zeros(1, dtype="float64"))  # the others are made at the first call
    values = normal(4, batch, 6, seed=seed).astype(float)
    if seed % 2:
        x = rnnx.tensor(2**60 + (3 * values).astype(int))
    else:
        values[..., 1::2] = np.nan, np.inf, -np.inf
        x = rnnx.tensor(values, "float64")
    cell(x[0])
    model, leaves = nn.Sequencer(cell), list(cell.parameters())
    assert paths(model, x) == ["fused"]
    state, outputs = None, []
    for x_t in x:
        state = cell(x_t, state)
        outputs.append(state[0])
    y, (final,) = model(x)
    used = 1 + seed % len(state[:-1])
    got, want = [y, *final[1:used]], [rnnx.stack(outputs), *state[1:used]]
    assert_close([got, gradients(got, leaves)], [want, gradients(want, leaves)], 1e-9)


def assert_fused_like_a_loop(cell, x, extra_leaves=()):
    model, leaves = nn.Sequencer(cell), [*cell.parameters(), *extra_leaves]
    assert paths(model, x) == ["fused"]
    state, outputs = None, []
    for x_t in x:
        state = cell(x_t, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    got, want = model(x), [rnnx.stack(outputs), state]
    assert_close([got, gradients(got, leaves)], [want, gradients(want, leaves)])


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("kind", with_core(cells.CELLS, [cells.SLSTM, cells.MinimalGated]))
def test_the_example_cells(device, kind):
    assert_fused_like_a_loop(kind(5, 19), normal(6, 7, 5))


def test_exponential_gates_do_not_overflow():
    y = nn.Sequencer(cells.SLSTM(5, 8))(1000 * normal(20, 3, 5))[0].numpy()
    assert np.isfinite(y).all() and np.abs(y).max() <= 1


class Equation(nn.Cell):
    def __init__(self, equation, size=4):
        super().__init__(state_size=size)
        self.equation, self.wx, self.wh = equation, nn.Linear(3, 4), nn.Linear(4, 4)

    def forward(self, x, h):
        return self.equation(self, x, h)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_tensor_set_from_outside_gets_its_gradient(device, batch):
    cell = Equation(lambda m, x, h: (m.wx(x) + m.wh(h * m.context) * m.gain[:, None]).tanh())
    cell.context, cell.gain = rnnx.randn(batch, 4, requires_grad=True), rnnx.randn(batch, requires_grad=True)
    assert_fused_like_a_loop(cell, normal(5, batch, 3), [cell.context, cell.gain])


@pytest.mark.parametrize(
    "equation",
    [
        lambda m, x, h: m.wx(x),
        lambda m, x, h: h + m.wh.bias,
        lambda m, x, h: m.wh.bias.expand(len(x), 4),
        lambda m, x, h: m.wh(m.wh(h).tanh() + m.wx(x)) @ m.wh.weight,
        lambda m, x, h: m.wx(x) + h.detach() * m.wh(h).sigmoid(),
        lambda m, x, h: m.wx(x) * (1 - (h > 0).to(h.dtype)) + (h @ m.wh.bias).unsqueeze(1).tanh(),
        lambda m, x, h: (m.wx(x).reshape(-1, 2, 2) * m.wh(h).reshape(-1, 2, 2).softmax(-1)).reshape(-1, 4),
        lambda m, x, h: m.wx(nn.LayerNorm(3, elementwise_affine=False)(x).relu()) + h * np.arange(4) / 5,
    ],
)
def test_unusual_cells_are_fused(equation):
    assert_fused_like_a_loop(Equation(equation), normal(5, 2, 3))


def test_cells_nest_and_may_embed_their_tokens(device):
    class Nested(nn.Cell):
        def __init__(self):
            super().__init__(state_size=(4, 5, 5))
            self.embedding, self.lower, self.upper = nn.Embedding(9, 3), nn.LSTMCell(3, 5), nn.GRUCell(5, 4)

        def forward(self, x, state):
            lower = self.lower(self.embedding(x), state[1:])
            return self.upper(lower[0], state[0]), *lower

    assert_fused_like_a_loop(Nested(), np.arange(12).reshape(4, 3) % 9)


def test_an_initial_state_may_be_learnt(float64):
    model, start = nn.Sequencer(nn.GRUCell(3, 4, dtype=float64)), nn.Parameter(rnnx.randn(4, dtype=float64))
    x = normal(5, 3, 3)
    check_finite_differences(lambda: model(x, [start.expand(3, 4)], lengths=[2, 0, 5]), [start])


@pytest.mark.slow
def test_new_sizes_and_constants_build_nothing(opencl, monkeypatch):
    def train(steps, batch, hidden, rate):
        with rnnx.use(opencl):
            layer = nn.GRU(3, hidden, activation=lambda v: rate * v.tanh())
            layer(normal(steps, batch, 3), lengths=np.arange(batch) % steps)[0].sum().backward()

    train(5, 4, 6, 0.5)
    monkeypatch.setattr(opencl, "build", None)
    train(31, 9, 70, 0.25)
    train(2, 2, 2, 1.0)


def branching(m, x, h):
    if h.sum().item() > 0:
        return m.wx(x).tanh()
    return m.wx(x) + m.wh(h)


def counting(m, x, h):
    m.count += 1
    return m.wx(x) + h / m.count


@pytest.mark.parametrize(
    "equation, reason",
    [
        (branching, r"test_users_cells.py:\d+: if h.sum\(\).item\(\) > 0:"),
        (counting, "sets the attribute count"),
        (lambda m, x, h: m.wx(x) + h.mean(0), "batch axis"),
        (lambda m, x, h: m.wx(x) + h * (h.numpy() > 0), "reads a tensor's values, and no gradient passes"),
        (lambda m, x, h: m.wx(x) + h * (h > 0).numpy(), r"reads a tensor's values, at .*\n.*Why did it not fuse"),
    ],
)
def test_a_cell_that_cannot_be_traced_runs_stepwise_and_warns_once(device, equation, reason):
    cell, x = Equation(equation), normal(5, 2, 3)
    model, cell.count = nn.Sequencer(cell), 0
    assert paths(model, x) == ["stepwise"]
    with pytest.warns(UserWarning, match=reason) as caught:
        y = model(x)[0]
        model(x)
    assert len(caught) == 1
    cell.count, state = 0, None
    assert_close(list(y), [state := cell(x_t, state) for x_t in x])
    assert state is not None


def test_a_numpy_function_in_a_cell_is_named():
    with pytest.raises(TypeError, match=r"such as rnnx\.tanh"):
        nn.Sequencer(Equation(lambda m, x, h: np.tanh(m.wx(x) + h)))(normal(5, 2, 3))


def test_a_dead_row_cannot_poison_the_stepwise_gradient():
    model, x = nn.Sequencer(Equation(lambda m, x, h: m.wx(x.abs().log()) + h)), normal(3, 2, 3)
    with stepwise():
        assert all(np.isfinite(g).all() for g in gradients(model(x, lengths=[3, 1]), list(model.parameters())))


def test_a_cell_too_large_for_a_kernel_still_runs(opencl, monkeypatch):
    monkeypatch.setattr(opencl, "limits", opencl.limits._replace(parameter_bytes=144))
    layer, x = nn.GRU(3, 4), normal(2, 2, 3)
    want = layer(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(layer.to(opencl)(x), want)
    assert "buffers in one kernel" in str(caught[0].message)


@pytest.mark.parametrize(
    "equation, size, found",
    [
        (lambda m, x, h: (h, h), 4, "a tuple of 2"),
        (lambda m, x, h: x, 4, r"got \(2, 3\)"),
        (lambda m, x, h: h[0], (4,), r"got \(2, 4\)"),
        (lambda m, x, h: (h[0], h), (4, 4), r"\(\(2, 4\), a tuple of 2"),
        (lambda m, x, h: None, 4, "NoneType"),
        (lambda m, x, h: h > 0, 4, "in bool"),
    ],
)
def test_a_cell_that_returns_the_wrong_state_is_named(equation, size, found):
    with pytest.raises(ValueError, match=f"Equation.forward must return its next state.*{found}"):
        nn.Sequencer(Equation(equation, size))(normal(5, 2, 3))


def test_a_cell_that_the_driver_cannot_build_still_runs(opencl, monkeypatch):
    device, layer, x = reopened(opencl), nn.GRU(3, 4), normal(2, 2, 3)
    build, want = device.build, layer(x)
    monkeypatch.setattr(device, "build", lambda name, text, *rest: build(name, text + "}" * ("loop" in name), *rest))
    with pytest.warns(UserWarning, match="could not build the kernel"):
        assert_close(layer.to(device)(x), want)

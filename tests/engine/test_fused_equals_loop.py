"""A fused cell equals the same cell in a plain loop, or says that it is not fused."""

import collections
import itertools
import random
import types

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import assert_close, flatten, gradients, normal, paths


class Equation(nn.Cell):
    def __init__(self, equation, size=1, **attributes):
        super().__init__(state_size=size)
        self.equation = equation
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, h):
        return self.equation(self, x, h)


def looped(cell, x):
    state, outputs = None, []
    for x_t in x:
        state = cell(x_t, state)
        outputs.append(flatten(state)[0])
    return rnnx.stack(outputs), state


def fused(cell, x):
    model = nn.Sequencer(cell)
    assert paths(model, x) == ["fused"]
    y, (state,) = model(x)
    return y, state


def test_no_grad_inside_a_cell_holds(device):
    def equation(m, x, h):
        with rnnx.no_grad():
            kept = h * m.w
        return x * m.w + kept

    cell = Equation(equation, w=nn.Parameter([0.5]))
    fused(cell, np.ones((3, 1, 1)))[0].sum().backward()
    assert cell.w.grad.item() == 3


@pytest.mark.parametrize(
    "inner",
    [
        lambda m, x, h: m.linear(h),
        lambda m, x, h: m.linear(x),
        lambda m, x, h: h.flip(1),
        lambda m, x, h: h.softmax(-1),
        lambda m, x, h: rnnx.cat([h[:, 1:], x[:, :1]], 1),
        lambda m, x, h: h.to(h.dtype).reshape(h.shape),  # which is h itself, graph and all
    ],
)
def test_no_grad_inside_a_cell_holds_for_every_kind_of_operation(inner):
    cell = Equation(lambda m, x, h: (m.linear(x) + rnnx.no_grad(inner)(m, x, h)).tanh(), 3, linear=nn.Linear(3, 3))
    x = rnnx.tensor(normal(4, 2, 3), requires_grad=True)
    leaves = [x, *cell.parameters()]
    assert_close(gradients(fused(cell, x), leaves), gradients(looped(cell, x), leaves))


def _with_a_root(m, x, state):
    h, s = state
    new = (m.w * x + h).tanh()
    return new + m.feedback * s if m.feedback else new, s + (m.v * new * (new > 0)).sqrt()


def test_a_state_that_the_loss_never_uses_has_no_gradient(device):
    cell = Equation(_with_a_root, (2, 2), w=nn.Parameter([0.5, -1]), v=nn.Parameter([1.0, 2]), feedback=0)
    x = normal(4, 3, 2)
    assert_close(gradients(fused(cell, x)[0], [cell.w]), gradients(looped(cell, x)[0], [cell.w]))
    assert cell.v.grad is None
    fused(cell, x)[0].sum().backward()
    assert cell.v.grad is None


def test_a_state_that_is_unused_only_after_the_last_step():
    cell = Equation(_with_a_root, (1, 1), w=nn.Parameter([1.0]), v=nn.Parameter([2.0]), feedback=0.1)
    x, leaves = np.reshape([1.0, 1, -9], (3, 1, 1)), list(cell.parameters())
    assert_close(gradients(fused(cell, x)[0], leaves), gradients(looped(cell, x)[0], leaves))


def test_an_unused_output_and_an_infinite_factor_poison_nothing():
    def equation(m, x, state):
        total = m.w * x + state[1]
        return (total * 0).sqrt() + m.linear(1 / (0 * total)), total

    cell = Equation(equation, (2, 2), w=nn.Parameter([0.5, -1]), linear=nn.Linear(2, 2))
    x, leaves = normal(4, 3, 2), list(cell.parameters())
    assert_close(gradients(fused(cell, x)[1][1], leaves), gradients(looped(cell, x)[1][1], leaves))


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_features_that_are_not_picked_are_not_read(device, odd):
    x = np.array([[[1, odd, 2, 5]]])
    assert fused(Equation(lambda m, x, h: h + x[:, ::2], 2), x)[0].numpy().tolist() == [[[1, 2]]]
    of_state = Equation(lambda m, x, h: (h + x).flip(1), 4)
    np.testing.assert_array_equal(fused(of_state, x)[0], x[..., ::-1])


@pytest.mark.parametrize("axes", [1, (1, 2)])
def test_ties_share_a_maximums_gradient_equally(axes):
    def equation(m, x, h):
        return h + ((x + h)[:, None] + m.w).amax(axes).reshape(len(h), -1)

    cell, x = Equation(equation, 2, w=nn.Parameter(np.zeros((3, 2)))), np.ones((2, 1, 2))
    got, want = fused(cell, x), looped(cell, x)
    assert_close([got, gradients(got, [cell.w])], [want, gradients(want, [cell.w])])


LARGE = np.array([[[1_700_000_000, 1_700_000_030]]])


@pytest.mark.parametrize(
    "equation, want",
    [
        (lambda m, x, h: h + (x[:, 1:] - x[:, :1]), 30),
        (lambda m, x, h: h + (x[:, 1:] - 1_700_000_001), 29),
        (lambda m, x, h: h + (x[:, 1:] > x[:, :1]), 1),
        (lambda m, x, h: h + (x * np.array([-1, 1])).sum(-1, keepdim=True), 30),
        (lambda m, x, h: h + (x.flip(1)[:, :1] - x.amax(-1, keepdim=True) + 2), 2),
        (lambda m, x, h: h + rnnx.stack([x[:, 1:], -x[:, :1]], 1).sum(1), 30),
        (lambda m, x, h: h + (x[:, 1:].to("float32") - x[:, :1].to("float32")), 0),
        (lambda m, x, h: h + (h >= 0) * (x[:, 1:] - x[:, :1]) + (h >= 0).sum(-1, keepdim=True) * 2, 32),
    ],
)
def test_integers_are_exact(device, equation, want):
    assert fused(Equation(equation), LARGE)[0].item() == looped(Equation(equation), LARGE)[0].item() == want


@pytest.mark.parametrize(
    "equation, want",
    [
        (lambda m, x, h: h + ((h >= 0) * x[:, 1:] - x[:, :1]), 30),
        (lambda m, x, h: h + (h >= 0) * 4001 * 4003 * 3 % 7, 4001 * 4003 * 3 % 7),
        (lambda m, x, h: h + ((h >= 0) + np.array([2**25])) % 2, 1),
        (lambda m, x, h: h + ((h >= 0) * x).argmax(1, keepdim=True), 1),
    ],
)
def test_large_integers_that_depend_on_the_state_are_not_fused(equation, want):
    with pytest.warns(UserWarning, match="integers"):
        assert nn.Sequencer(Equation(equation))(LARGE)[0].item() == want


@pytest.mark.on("cpu")
def test_a_captured_cell_trusts_the_size_of_its_constants_but_not_of_its_arguments(device):
    model = nn.Sequencer(Equation(lambda m, x, h: h + (x + h)[rnnx.arange(2), (h[:, 0] >= 0).long()][:, None]))
    call = rnnx.capture(model)
    for x in (normal(3, 2, 2), normal(3, 2, 2, seed=1)):
        assert_close(call(x), model(x))

    def parity(x, offset):
        return nn.Sequencer(Equation(lambda m, x, h: h + ((h >= 0) + offset) % 2))(x)[0]

    call = rnnx.capture(parity)
    with pytest.warns(UserWarning, match="integers"):
        assert [call(LARGE, np.array([offset])).item() for offset in (2, 2, 2**25)] == [1, 1, 1]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_parameter_with_a_leading_axis_of_one_is_shared_by_the_rows(device, batch):
    cell = Equation(lambda m, x, h: ((h + x)[:, :, None] * m.w).sum(-1), 4, w=nn.Parameter(normal(1, 4, 2)))
    x = normal(3, batch, 4)
    got, want = fused(cell, x), looped(cell, x)
    assert_close([got, gradients(got, [cell.w])], [want, gradients(want, [cell.w])])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequencer(nn.LSTMCell(4, 8)),
        lambda: nn.BiSequencer(nn.GRUCell(4, 8)),
        lambda: nn.Sequencer(nn.Tanh(), Equation(lambda m, x, h: m.linear(x) + h, 8, linear=nn.Linear(4, 8))),
        lambda: nn.Sequencer(nn.Linear(20, 20)),
        lambda: nn.Sequencer(nn.LogSoftmax()),
    ],
)
def test_a_batch_is_never_read_as_features(make):
    with pytest.raises(ValueError, match="add a batch axis"):
        make()(normal(5, 4))


def test_a_cell_may_take_one_float_to_a_row():
    cell, x = Equation(lambda m, x, h: h + x[:, None]), normal(5, 4)
    assert_close(fused(cell, x)[0][..., 0], x.cumsum(0))


class Mean(nn.Cell):
    t = 0

    def forward(self, x, h):
        self.t += 1
        return h + (x - h) / self.t


def test_a_count_that_starts_on_the_class_is_kept(device):
    with pytest.warns(UserWarning, match=r"sets the attribute t at every step, at .*: self.t \+= 1"):
        y = nn.Sequencer(Mean(1))(np.arange(1.0, 5).reshape(4, 1, 1))[0]
    assert y.numpy().ravel().tolist() == [1, 1.5, 2, 2.5]


CALLS = 0


def _global_count(m, x, h):
    global CALLS
    CALLS += 1
    return h + CALLS


def _closure_count():
    count = 0

    def equation(m, x, h):
        nonlocal count
        count += 1
        return h + count

    return Equation(equation)


def _class_count():
    class Counting(Equation):
        count = 0

    return Counting(lambda m, x, h: setattr(type(m), "count", m.count + 1) or h + m.count)


def _first_step(m, x, h):
    first, m.started = not hasattr(m, "started"), True
    return x if first else h * 2


def _append_then_branch(m, x, h):
    m.log.append(1)
    return h + len(m.log) * float(x.sum())


def _forgiving(m, x, h):
    try:
        return h + float(x.sum())
    except Exception:
        return h


def _array_count(m, x, h):
    m.count[0] += 1
    return h + m.count[0]


EFFECTS = {
    "generator": lambda: Equation(lambda m, x, h: x + m.rng.standard_normal(x.shape), rng=np.random.default_rng(0)),
    "closed over": lambda rng=None: (rng := np.random.RandomState(0)) and Equation(lambda m, x, h: h + rng.rand()),
    "np.random": lambda: Equation(lambda m, x, h: x + np.random.randn(*x.shape)),
    "random": lambda: Equation(lambda m, x, h: h + x if random.random() < 0.5 else h),
    "bound method": lambda: Equation(lambda m, x, h: h + m.draw(), draw=random.Random(0).random),
    "NumPy's method": lambda: Equation(lambda m, x, h: h + m.draw(), draw=np.random.default_rng(0).random),
    "list": lambda: Equation(lambda m, x, h: m.log.append(h) or x + len(m.log), log=[]),
    "long list": lambda: Equation(lambda m, x, h: m.log.append(h) or x + len(m.log), log=[0] * 999),
    "deque": lambda: Equation(lambda m, x, h: m.past.append(x) or m.past[0], past=collections.deque(maxlen=2)),
    "dict": lambda: Equation(lambda m, x, h: m.seen.update(n=m.seen["n"] + 1) or h + m.seen["n"], seen={"n": 0}),
    "object": lambda: Equation(
        lambda m, x, h: setattr(m.box, "n", m.box.n + 1) or h + m.box.n, box=types.SimpleNamespace(n=0)
    ),
    "iterator": lambda: Equation(lambda m, x, h: h + next(m.times), times=itertools.count()),
    "array": lambda: Equation(_array_count, count=np.zeros(1)),
    "global": lambda: Equation(_global_count),
    "nonlocal": _closure_count,
    "class": _class_count,
    "new attribute": lambda: Equation(_first_step),
    "before a branch": lambda: Equation(_append_then_branch, log=[]),
    "a caught error": lambda: Equation(_forgiving),
    "seed": lambda: Equation(lambda m, x, h: rnnx.manual_seed(3) or h + x),
    "requires_grad": lambda: Equation(lambda m, x, h: h + x * m.w + h.requires_grad, w=nn.Parameter([1.0])),
}


@pytest.mark.parametrize("kind", EFFECTS)
def test_an_effect_on_python_happens_at_every_step(kind):
    def fresh():
        global CALLS
        CALLS = 0
        random.seed(1)
        np.random.seed(1)
        return EFFECTS[kind]()

    x = normal(6, 2, 1)
    want, model = looped(fresh(), x)[0], nn.Sequencer(fresh())
    with pytest.warns(UserWarning, match=r"step by step.*test_fused_equals_loop.py:\d+"):
        assert_close(model(x)[0], want)


def test_an_activation_that_logs_sees_every_step():
    log = []
    with pytest.warns(UserWarning, match="changes log"):
        y = nn.RNN(2, 3, activation=lambda v: log.append(v) or v)(normal(4, 2, 2))[0]
    assert_close(log, list(y))


def test_what_a_cell_makes_at_its_first_call_is_no_effect():
    def equation(m, x, h):
        if m.scale is None:
            m.scale = rnnx.tensor([2.0])
        m.mode = "same"
        return h + x * m.scale * m.cache.setdefault(x.shape, 3)

    assert fused(Equation(equation, scale=None, cache={}, mode="same"), np.ones((2, 1, 1)))[1].item() == 12


def test_a_cells_own_call_is_not_bypassed():
    class Halved(nn.GRUCell):
        def __call__(self, x, state=None):
            return super().__call__(x, state) / 2

    cell, x = Halved(2, 3), normal(4, 2, 2)
    assert_close(fused(cell, x), looped(cell, x))


@pytest.mark.parametrize("name, nearest", [("sigmod", "sigmoid"), ("double", "to")])
def test_a_missing_method_is_named_as_a_tensors(name, nearest):
    with pytest.raises(AttributeError, match=f"^'Tensor' object has no attribute '{name}'. Did you mean '{nearest}'"):
        nn.Sequencer(Equation(lambda m, x, h: getattr(h, name)()))(normal(2, 2, 1))

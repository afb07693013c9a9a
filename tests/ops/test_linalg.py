"""rnnx.linalg against PyTorch's, eagerly and inside a cell."""

import numpy as np
import pytest

import rnnx
from rnnx import linalg, nn
from tests.helpers import assert_close, check_finite_differences, flatten, gradients, library, normal, paths, stepwise
from tests.targets import EXHAUSTIVE, GPU_SCHEDULE

torch = library("torch")


def rotated(m, a):
    """Well conditioned, with its large elements off the diagonal, so that it needs pivoting."""
    size = a.shape[-1]
    return a.tanh() / size**0.5 + 3 * m.eye(size, dtype=a.dtype).roll(1, 0)


def dominant(m, a):
    """Both of its triangles are well conditioned. It is not symmetric, so reading the wrong one shows."""
    size = a.shape[-1]
    return a.tanh() / size + 2 * m.eye(size, dtype=a.dtype)


# Each is of a, which is (..., n, n), and b, which is (..., n, k).
CALLS = {
    "solve": lambda m, a, b: (
        m.linalg.solve(rotated(m, a), b),
        m.linalg.solve(rotated(m, a), b[..., 0]),
        m.linalg.solve(rotated(m, a), b.mT, left=False),
    ),
    "inv": lambda m, a, b: m.linalg.inv(rotated(m, a)),
    "cholesky": lambda m, a, b: (m.linalg.cholesky(dominant(m, a)), m.linalg.cholesky(dominant(m, a), upper=True)),
    "solve_triangular": lambda m, a, b: (
        m.linalg.solve_triangular(dominant(m, a), b, upper=True),
        m.linalg.solve_triangular(dominant(m, a), b, upper=False, unitriangular=True),
        m.linalg.solve_triangular(dominant(m, a), b.mT, upper=False, left=False),
    ),
    "slogdet": lambda m, a, b: (*m.linalg.slogdet(rotated(m, a)), m.linalg.slogdet(-dominant(m, a)).sign),
}


def evaluated(m, call, *arrays):
    leaves = [m.tensor(array, requires_grad=True) for array in arrays]
    outputs = flatten(call(m, *leaves))
    return outputs, gradients(outputs, leaves)


@pytest.mark.on("numpy", "cpu", "cuda", *[GPU_SCHEDULE, "opencl:pocl"] * EXHAUSTIVE)
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_are_pytorchs(device, name):
    for leading, size, columns in [((), 1, 1), ((3,), 2, 5), ((2, 3), 7, 19), ((2,), 32, 33)]:
        a, b = normal(*leading, size, size), normal(*leading, size, columns, seed=1)
        assert_close(*(evaluated(m, CALLS[name], a, b) for m in (rnnx, torch)), 2e-5)


@pytest.mark.on("numpy", *["cpu"] * EXHAUSTIVE)
@pytest.mark.parametrize("name", ["solve", "inv", "solve_triangular", "slogdet", "symmetric"])
def test_gradients_are_those_of_finite_differences(device, name):
    call = CALLS.get(name, lambda m, a, b: linalg.cholesky(dominant(m, a + a.mT)))
    a, b = (rnnx.tensor(normal(2, 5, n), "float64", requires_grad=True) for n in (5, 3))
    check_finite_differences(lambda: call(rnnx, a, b), [a, b])


@pytest.mark.on("numpy", "cpu")
@pytest.mark.parametrize(
    "of_a, of_b", [((3, 3), (2, 3, 4)), ((2, 1, 3, 3), (4, 3, 2)), ((2, 3, 3), (3,)), ((3, 3, 3), (3, 3))]
)
def test_leading_axes_broadcast(device, of_a, of_b):
    def call(m, a, b):
        return m.linalg.solve(rotated(m, a), b)

    assert_close(*(evaluated(m, call, normal(*of_a), normal(*of_b, seed=1)) for m in (rnnx, torch)))


@pytest.mark.core
def test_every_driver_solves_and_factors(device):
    a, b = normal(3, 19, 19), normal(3, 19, 5)
    positive = a @ a.transpose(0, 2, 1) + np.eye(19, dtype="float32")
    lower = np.linalg.cholesky(positive)
    assert_close(linalg.solve(a, b), np.linalg.solve(a, b))
    assert_close(linalg.cholesky(positive), lower)
    assert_close(linalg.solve_triangular(lower, b, upper=False), np.linalg.solve(lower, b))


@pytest.mark.on("numpy", "cpu", GPU_SCHEDULE, "cuda")
def test_a_tiny_pivot_is_passed_over(device):
    assert_close(linalg.solve([[1e-20, 1.0], [1.0, 1.0]], [1.0, 2.0]), np.ones(2), 1e-6)


@pytest.mark.on("numpy", "cpu")
def test_empty_stacks_and_right_hand_sides_give_empty_results(device):
    assert linalg.inv(rnnx.ones(0, 3, 3)).shape == (0, 3, 3)
    assert linalg.solve(rnnx.eye(3), rnnx.ones(3, 0)).shape == (3, 0)
    assert linalg.solve_triangular(rnnx.eye(3), rnnx.ones(3, 0), upper=True).shape == (3, 0)


SINGULAR = np.float32([[[1, 2], [2, 4]], [[0, 0], [0, 0]], [[0, 1], [1, 0]]])


@pytest.mark.on("numpy", "cpu", GPU_SCHEDULE, "cuda")
def test_a_matrix_without_an_answer_raises_at_the_next_read(device):
    for call, message in [
        (linalg.inv, "linalg.inv needs matrices that are not singular; got 2"),
        (lambda a: linalg.solve(a, a), "linalg.solve needs matrices that are not singular; got 2"),
        (linalg.cholesky, "positive definite; got 3"),
        (lambda a: linalg.cholesky(a * np.nan), "positive definite"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(rnnx.tensor(SINGULAR)).numpy()
    sign, size = linalg.slogdet(SINGULAR)
    assert (sign.tolist(), size.tolist()) == ([0, 0, -1], [-np.inf, -np.inf, 0])
    assert np.isnan(linalg.inv([[np.nan, 1], [1, 2]]).numpy()).all()


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: linalg.inv(rnnx.eye(33)), "to 32 x 32; got 33 x 33"),
        (lambda: linalg.cholesky(rnnx.ones(2, 3)), r"square.*\(2, 3\)"),
        (lambda: linalg.slogdet(rnnx.ones(2)), "square"),
        (lambda: linalg.inv(rnnx.eye(2).long()), "floats of one dtype; got int64"),
        (lambda: linalg.solve(rnnx.eye(2), rnnx.eye(2, dtype="float64")), "float32 and float64"),
        (lambda: linalg.solve(rnnx.eye(2), rnnx.ones(5, 2)), r"\(2, 2\) and \(5, 2\).*unsqueeze"),
        (lambda: linalg.solve(rnnx.ones(2, 3, 3), rnnx.ones(4, 3, 1)), "broadcast"),
        (lambda: linalg.solve_triangular(rnnx.eye(2), rnnx.ones(2), upper=True), "unsqueeze"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def step(m, call, x, h):
    """x and h are (batch, ..., n, n). Each result moves the state in its own way."""
    new = 0.5 * h
    for number, y in enumerate(flatten(call(m, x + h, (x * h + x)[..., :2]))):
        features = y.reshape(len(x), -1)
        weights = m.tensor(normal(features.shape[1], h.shape[-1], seed=number) / features.shape[1] ** 0.5)
        new = new + (features @ weights).sin().reshape(len(x), *[1] * (h.ndim - 2), -1)
    return new


class Calling(nn.Cell):
    def __init__(self, call, shape):
        super().__init__((shape,))
        self.call = call

    def forward(self, x, state):
        return (step(rnnx, self.call, x, state[0]),)


def check_cell(call, shape, batch=3):
    ours, theirs = (m.tensor(normal(3, batch, *shape), requires_grad=True) for m in (rnnx, torch))
    states = [torch.zeros(batch, *shape)]
    for x in theirs:
        states.append(step(torch, call, x, states[-1]))
    model, want = nn.Sequencer(Calling(call, shape)), torch.stack(states[1:]).flatten(2)
    assert paths(model, ours) == ["fused"]
    got = model(ours)[0]
    assert_close([got, *gradients(got, [ours])], [want, *gradients(want, [theirs])])


@pytest.mark.slow(keep=7)
@pytest.mark.on("numpy")
@pytest.mark.parametrize("shape, batch", [((1, 1), 3), ((3, 3), 3), ((4, 4), 1), ((2, 5, 5), 3)])
@pytest.mark.parametrize("name", CALLS)
def test_a_cell_that_makes_the_call_is_pytorchs_loop(device, name, shape, batch):
    check_cell(CALLS[name], shape, batch)


def whitened(m, a, b):
    factor = m.linalg.cholesky(dominant(m, a))
    return m.linalg.solve(rotated(m, a), m.linalg.solve_triangular(factor, b, upper=False))


@pytest.mark.on("cpu", "cuda", *[GPU_SCHEDULE] * EXHAUSTIVE)
def test_many_of_the_largest_matrices_fuse_under_both_schedules(device):
    check_cell(whitened, (10, 32, 32))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, a, b: m.linalg.solve(rotated(m, m.tensor(normal(4, 4))), b),
        lambda m, a, b: m.linalg.solve(rotated(m, m.tensor(normal(4, 4))), b[..., 0].T).T,
        lambda m, a, b: m.linalg.solve_triangular(
            m.tensor(normal(4, 4)) / 9 + m.eye(4), b[..., 0], upper=True, left=False
        ),
        lambda m, a, b: m.linalg.solve(rotated(m, m.tensor(normal(3, 4, 4))), b),
        lambda m, a, b: m.linalg.solve(rotated(m, a), m.tensor(normal(4, 2))),
        lambda m, a, b: m.linalg.solve(rotated(m, a)[:, None], m.stack([b, b * b], 1)),
        lambda m, a, b: m.linalg.inv(m.stack([rotated(m, a), dominant(m, a)])).sum(0),
    ],
)
def test_operands_may_be_constant_or_have_the_batch_elsewhere(call):
    check_cell(call, (4, 4))


class Filter(nn.Cell):
    """Its parameters meet every function, alone and with the state."""

    def __init__(self):
        super().__init__(3)
        self.a, self.b = (nn.Parameter(rnnx.tensor(normal(3, 3, seed=seed), "float64")) for seed in (0, 1))

    def forward(self, x, h):
        a, own = dominant(rnnx, self.a + self.a.T), rotated(rnnx, x[:, None] * h[..., None] + x[..., None])
        fixed = linalg.inv(linalg.cholesky(a)) * linalg.slogdet(a).logabsdet
        return (linalg.solve(fixed, h.T).T + linalg.solve(own, self.b).sum(1) + x).tanh()


def test_parameters_get_their_gradients_under_a_mask_on_both_paths():
    model, x = nn.Sequencer(Filter()), rnnx.tensor(normal(4, 5, 3), "float64")
    lengths, leaves = [4, 0, 2, 3, 1], list(model.parameters())
    assert paths(model, x, lengths=lengths) == ["fused"]
    check_finite_differences(lambda: model(x, lengths=lengths)[0], leaves)
    fused = model(x, lengths=lengths)[0]
    with stepwise():
        plain = model(x, lengths=lengths)[0]
    assert_close([fused, gradients(fused, leaves)], [plain, gradients(plain, leaves)], 1e-9)


class Inverting(nn.Cell):
    def forward(self, x, h):
        return h + linalg.inv(x + 0 * h[..., None]).sum(1)


@pytest.mark.on("numpy", "cpu", GPU_SCHEDULE, "cuda")
def test_a_singular_matrix_in_a_cell_raises_unless_its_step_is_masked(device):
    model, x = nn.Sequencer(Inverting(2)), SINGULAR[::-1, None].copy()
    assert model(x, lengths=[1])[0][0].tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="not singular"):
        model(x)[0].numpy()


@pytest.mark.on("cpu")
def test_a_captured_function_solves_anew_at_each_call(device):
    captured = rnnx.capture(lambda a: linalg.inv(a))
    for seed in range(4):
        a = rotated(rnnx, rnnx.tensor(normal(2, 3, 3, seed=seed)))
        assert_close(captured(a), np.linalg.inv(a.numpy()))
    with pytest.raises(ValueError, match="not singular"):
        captured(a * 0).numpy()


def test_onnx_refuses_it_by_name(tmp_path):
    library("onnx")
    with pytest.raises(ValueError, match=r"ONNX has no linalg\.solve, inv"):
        rnnx.interop.to_onnx(nn.Sequencer(Inverting(2)), tmp_path / "model.onnx", example=normal(2, 3, 2, 2))

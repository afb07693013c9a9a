"""Every tensor operation against PyTorch, value and gradient."""

import numpy as np
import pytest
import torch

import rnnx
from tests.helpers import array, assert_close, check_finite_differences, flatten, gradients, normal, with_core

ROWS, MASK = np.array([2, 0, 2, -1]), normal(3, 4) > 0

# Each takes the library and tensors of the given shapes.
CASES = {
    "arithmetic": (lambda m, a, b: (a + b) * a - b / (a * a + 1), (3, 1, 19), (4, 19)),
    "numbers": (lambda m, a: 2 - 3 / (a * a + 1) + -a * 0.5, (37,)),
    "no axes": (lambda m, a, b: a * b + a, (), (5,)),
    "powers": (lambda m, a, b: (a**2, a**3, a.abs() ** 0.5, a.abs() ** 1.7, a**-1, 2**a, a.abs() ** b), (21,), (21,)),
    "squashing": (lambda m, a: (a.tanh(), a.sigmoid(), a.relu()), (5, 33)),
    "exp and log": (lambda m, a: (a.exp(), a.abs().log(), a.abs().sqrt()), (5, 33)),
    "softplus": (lambda m, a: (torch.nn.functional if m is torch else m).softplus(a * 9), (40,)),
    "clip": (lambda m, a, b: (a.clip(-0.5, 0.3), a.clip(min=0), a.clip(max=b)), (40,), (40,)),
    "extremes": (lambda m, a, b: (m.maximum(a, b), m.minimum(a, b), m.maximum(a, a * 1)), (3, 17), (17,)),
    "where": (lambda m, a, b: (m.where(a > b, a, b), m.where((a <= 0) | ~(b != 0), 2.0, a)), (3, 17), (3, 1)),
    "comparisons": (lambda m, a, b: a * (a < b) + b * ((a >= 0) & (a == a)), (18,), (18,)),
    "sum": (lambda m, a: (a.sum(), a.sum(0), a.sum(-1, keepdim=True), a.sum((0, 2)), a.sum(dim=1)), (3, 70, 19)),
    "long sum": (lambda m, a: (a.sum(0), a.T.sum(1), a.sum()), (9001, 3)),
    "mean": (lambda m, a: (a.mean(), m.mean(a, dim=(1, 2), keepdim=True)), (3, 4, 5)),
    "amax": (lambda m, a: (a.amax(), a.amax(1), a.amax(-1, keepdim=True), (a * 0).amax(0)), (3, 70, 19)),
    "argmax": (lambda m, a: (a.argmax(), a.argmax(0), a.argmax(-1, keepdim=True), (a * 0).argmax(1), a), (3, 700)),
    "topk": (lambda m, a: (*a.topk(3), *a.topk(2, 0), *a.topk(650), *a.topk(20, largest=False)), (3, 650)),
    "softmax": (lambda m, a: (a.softmax(-1), (a * 100).log_softmax(0)), (5, 21)),
    "gather": (lambda m, a: a.gather(1, m.tensor(np.array([[0, 0, 3], [2, 1, 1]]))), (3, 4)),
    "reshape": (
        lambda m, a: (a.reshape(-1, 6), a.transpose(0, 2).reshape(4, 6), a[:, ::2].reshape(2, 2, 2, 2)),
        (2, 3, 4),
    ),
    "permute": (lambda m, a: a.permute(2, 0, 1) * 2, (2, 3, 4)),
    "many axes": (lambda m, a: a.permute(4, 2, 0, 3, 1) * 2, (2, 3, 2, 3, 2)),
    "squeeze": (lambda m, a: (a.squeeze(), a.squeeze(0), a.squeeze(1), a.unsqueeze(-1)), (1, 3, 1)),
    "expand": (lambda m, a: a.expand(2, -1, 4), (3, 1)),
    "chunk": (lambda m, a: (*a.chunk(3, -1), *a.chunk(4)), (6, 7)),
    "flip": (lambda m, a: (a.flip(0) * a, m.flip(a, (0, 1)).exp()), (3, 21)),
    "join": (lambda m, a, b: (m.cat([a, b, a], 1), m.stack([a, a * 2], -1), m.cat([b, b])), (3, 4), (3, 2)),
    "slices": (lambda m, a: (a[1], a[-1, 1:], a[..., None, ::2], a[:, 2, 1], a[5:], a[None]), (3, 4, 5)),
    "rows": (lambda m, a: (a[ROWS], a[:, ROWS], a[ROWS, :, ROWS], a[:, ROWS[:, None], ROWS], a[[0, 1]]), (3, 4, 5)),
    "integer and array": (lambda m, a: (a[1, :, ROWS], a[None, ..., ROWS]), (3, 4, 5)),
    "booleans": (lambda m, a: (a[MASK], a[:, MASK[0]], a[a > 0]), (3, 4, 5)),
    "matmul": (lambda m, a, b: (a @ b, b.T @ a.T, a[::2, ::2] @ b[::2].flip(1)), (13, 301), (301, 67)),
    "vectors": (lambda m, a, b: (a @ b, b @ b, b @ a.transpose(1, 2)), (2, 3, 5), (5,)),
    "batched matmul": (lambda m, a, b: (a @ b, a[0, 0] @ b), (2, 1, 7, 5), (3, 5, 18)),
    "empty": (lambda m, a, b: (a @ b, a.sum(1), b.T @ a.T, a.exp(), m.cat([a, a], 1)), (3, 0), (0, 4)),
}


CORE = ("squashing", "sum", "long sum", "amax", "topk", "join", "rows", "matmul", "batched matmul", "many axes")


@pytest.mark.parametrize("name", with_core(CASES, CORE))
def test_agrees_with_pytorch(device, name):
    function, *shapes = CASES[name]
    results = []
    for library in (rnnx, torch):
        leaves = [library.tensor(normal(*shape, seed=i), requires_grad=True) for i, shape in enumerate(shapes)]
        outputs = flatten(function(library, *leaves))
        results.append([*map(array, outputs), *gradients([y for y in outputs if y.requires_grad], leaves)])
    assert [y.dtype for y in results[0]] == [y.dtype for y in results[1]]
    assert_close(*results, 1e-5)


@pytest.mark.parametrize("name", ["arithmetic", "squashing", "exp and log", "sum", "softmax", "rows", "matmul"])
def test_agrees_with_finite_differences(float64, name):
    function, *shapes = CASES[name]
    leaves = [rnnx.tensor(normal(*shape, seed=i), float64, requires_grad=True) for i, shape in enumerate(shapes)]
    check_finite_differences(lambda: function(rnnx, *leaves), leaves)


@pytest.mark.core
@pytest.mark.parametrize("m, k, n", [(1, 1, 1), (1, 70, 130), (7, 1, 16), (50, 257, 65), (97, 33, 1), (500, 600, 300)])
def test_matmuls_of_odd_sizes_in_every_layout(device, m, k, n):
    a, b = normal(m, k), normal(k, n, seed=1)
    for left in (rnnx.tensor(a), rnnx.tensor(a.T.copy()).T):
        for right in (rnnx.tensor(b), rnnx.tensor(b.T.copy()).T):
            assert_close(left @ right, a.astype(float) @ b, 1e-5)


@pytest.mark.core
def test_a_row_that_is_picked_thousands_of_times_gets_every_gradient(device):
    table = rnnx.zeros(3, 5, requires_grad=True)
    ids, gradient = np.arange(3000) % 7 // 6 * 2, normal(3000, 5)
    table[ids].backward(gradient)
    assert_close(table.grad, np.stack([gradient[ids == row].sum(0) for row in range(3)]), 1e-5)


@pytest.mark.core
def test_nan_is_passed_on_and_ranks_first(device):
    x = rnnx.tensor([1, np.nan, 3])
    for y in (x.relu(), x.clip(0, 2), rnnx.maximum(x, 2), rnnx.minimum(2, x), x.abs()):
        assert np.isnan(y.numpy()).tolist() == [False, True, False]
    assert np.isnan(x.amax().item())
    assert x.topk(3).indices.numpy().tolist() == [1, 2, 0]


@pytest.mark.core
def test_integers_stay_exact(device):
    big = rnnx.tensor([2**40 + 1, -3])
    assert (big * 2 - 1).numpy().tolist() == [2**41 + 1, -7]
    assert (big.sum().item(), big.amax().item(), (big[1] ** 5).item()) == (2**40 - 2, 2**40 + 1, -243)
    assert ((big > 0).sum().item(), (big / 2).dtype, big.clip(min=0).dtype) == (1, np.float32, np.int64)


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda x: x + rnnx.ones(4), r"\(2, 3\) and \(4,\)"),
        (lambda x: x @ x, r"\(2, 3\) and \(2, 3\)"),
        (lambda x: x @ np.ones((3, 1), int), "float32 and int64"),
        (lambda x: x.reshape(4, -1), r"has 6 and cannot become \(4, -1\)"),
        (lambda x: x.sum(2), "from -2 to 1.*got 2"),
        (lambda x: x[2], "from -2 to 1; got 2"),
        (lambda x: x[:, [0, -4]], "got -4"),
        (lambda x: x[0, 0, 0], "at most 2"),
        (lambda x: x[np.array([0.5])], "must be integers"),
        (lambda x: x[np.ones(3, bool)], r"\(2,\); got \(3,\)"),
        (lambda x: x.gather(1, [[3], [0]]), "got 3"),
        (lambda x: x.topk(4), "k=4"),
        (lambda x: x.expand(4, 3), "cannot become"),
        (lambda x: x.permute(0, 0), "once"),
        (lambda x: x[:0].amax(0), "at least one element"),
        (lambda x: rnnx.cat([x, x.T]), r"\(2, 3\), \(3, 2\)"),
        (lambda x: x.item(), r"shape \(2, 3\)"),
        (lambda x: rnnx.tensor(["a"]), "real numbers"),
        (lambda x: rnnx.tensor([[1], [1, 2]]), "one length"),
        (lambda x: x.to(dtype="float16"), "float16"),
        (lambda x: rnnx.tensor([1], requires_grad=True), "Only floats"),
    ],
)
def test_bad_input_is_named(device, action, message):
    with pytest.raises(ValueError, match=message):
        action(rnnx.ones(2, 3))

"""Every name of tests/ops/vocabulary.py against PyTorch, eagerly and inside a cell."""

import numpy as np
import pytest
import torch

import rnnx
from rnnx import nn
from rnnx.nn import functional
from tests.helpers import array, assert_close, flatten, gradients, library, normal, paths, stepwise
from tests.ops.vocabulary import ALONG_EDGES, BOOLEANS, FUSED, INTEGERS, MADE, POINTWISE, STEPWISE
from tests.targets import EXHAUSTIVE, GPU_SCHEDULE, found

CASES = FUSED | STEPWISE
EDGES = np.float32(
    [
        [0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2],
        [1e-20, -1e-7, 30, -30, 30, -30, 1e4, 1e10],
        [2, np.inf, 2, -np.inf, 0, np.nan, -7.25, np.nan],
    ]
)
NORMS = ("GroupNorm", "RMSNorm")  # whose cases make and write their parameters at every step
ON_THE_HOST = pytest.mark.on("numpy", "cpu")


def assert_same(got, want):
    for number, (a, b) in enumerate(zip(map(array, flatten(got)), map(array, flatten(want)), strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"result {number}"
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, err_msg=f"result {number}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"result {number}")


def evaluated(m, name, values):
    x = m.tensor(values, requires_grad=True)
    outputs = flatten(CASES[name](m, x))
    tracked = [y for y in outputs if y.requires_grad]
    return outputs, np.array([y.requires_grad for y in outputs]), *(gradients(tracked, [x]) if tracked else [])


@ON_THE_HOST
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_pytorchs(device, name):
    assert_same(*(evaluated(m, name, normal(3, 8)) for m in (rnnx, torch)))


@ON_THE_HOST
@pytest.mark.parametrize("name", [*POINTWISE, *ALONG_EDGES])
def test_so_they_are_at_the_edges(device, name):
    (got, _, *ours), (want, _, *theirs) = (evaluated(m, name, EDGES) for m in (rnnx, torch))
    assert_same(got, want)
    if name in POINTWISE and theirs:
        defined = np.isfinite(EDGES) & np.isfinite(theirs[0])
        assert_same(ours[0][defined], theirs[0][defined])


@pytest.mark.parametrize("name, dtype", [*((name, int) for name in INTEGERS), *((name, bool) for name in BOOLEANS)])
@pytest.mark.on("numpy", *["cpu"] * EXHAUSTIVE)
def test_integers_and_booleans_give_pytorchs_dtypes(device, name, dtype):
    values = (normal(3, 8) * 2).astype(int).astype(dtype)
    assert_same(*(CASES[name](m, m.tensor(values)) for m in (rnnx, torch)))


@ON_THE_HOST
@pytest.mark.parametrize("name", MADE)
def test_new_tensors_are_pytorchs(device, name):
    assert_same(MADE[name](rnnx), MADE[name](torch))


def step(m, function, x, h):
    """Each result of the function moves the state in its own way."""
    total = x * 0
    for number, y in enumerate(flatten(function(m, x + h))):
        by_row = y.shape[:1] == x.shape[:1]
        features = y.float().reshape(len(x) if by_row else 1, -1).tanh()
        total = total + features @ m.tensor(normal(features.shape[1], 8, seed=number)) * 0.1
    return total


class Applying(nn.Cell):
    def __init__(self, function):
        super().__init__(8)
        self.function = function

    def forward(self, x, h):
        return self.function(x, h)


def calling(function):
    return nn.Sequencer(Applying(lambda x, h: step(rnnx, function, x, h)))


@pytest.mark.slow(keep=25)
@pytest.mark.filterwarnings("ignore:.*runs step by step")
@pytest.mark.parametrize("name", CASES)
def test_a_cell_that_makes_the_call_is_pytorchs_loop(name):
    ours, theirs = (m.tensor(normal(3, 3, 8, seed=1), requires_grad=True) for m in (rnnx, torch))
    states = [torch.zeros(3, 8)]
    for x in theirs:
        states.append(step(torch, CASES[name], x, states[-1]))
    model, want = calling(CASES[name]), torch.stack(states[1:])
    got = model(ours)[0]
    assert_close([got, *gradients(got, [ours])], [want, *gradients(want, [theirs])])
    assert paths(model, ours) == ["fused" if name in FUSED and name not in NORMS else "stepwise"]


@pytest.mark.parametrize("name, sizes", [("GroupNorm", (2, 8)), ("RMSNorm", (8,))])
def test_a_norm_fuses_and_its_parameters_learn_as_pytorchs(name, sizes):
    x, ours, theirs = normal(3, 8), getattr(nn, name)(*sizes), getattr(torch.nn, name)(*sizes)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    model, h = calling(lambda m, x: ours(x)), torch.zeros(3, 8)
    for _ in range(2):
        h = step(torch, lambda m, x: theirs(x), torch.tensor(x), h)
    got = gradients(model(np.stack([x, x]))[0][-1], list(ours.parameters()))
    assert_close(got, gradients(h, list(theirs.parameters())))
    assert paths(model, x[None]) == ["fused"]


@pytest.mark.parametrize(
    "function", [lambda x: x.cumsum(1), lambda x: sum(x.min(1, True)).expand(3, 8), lambda x: x * x.max(1, True)[1]]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_fused_spelling_treats_ties_infinities_and_nan_as_the_eager_one(function, dtype):
    model, x = nn.Sequencer(Applying(lambda x, h: function(x + h))), rnnx.tensor(EDGES[None], dtype)
    assert paths(model, x) == ["fused"]
    assert_same(model(x)[0][0], function(x[0]))


@pytest.mark.on("cpu", GPU_SCHEDULE)
def test_a_cell_of_the_rarer_functions_fuses_under_both_schedules(device):
    model = nn.Sequencer(Applying(lambda x, h: functional.gelu(x + h.sin()).floor() * 0.1 + (h + x).atan() % 5))
    x = rnnx.tensor(normal(4, 3, 8), requires_grad=True)
    y = model(x)[0]
    with rnnx.use("numpy"), stepwise():
        leaf = rnnx.tensor(normal(4, 3, 8), requires_grad=True)
        want = model(leaf)[0]
    assert_close([y, *gradients(y, [x])], [want, *gradients(want, [leaf])])


def test_a_cell_takes_one_hot_and_remainders_of_its_tokens():
    ids = np.array([[1, 7], [0, 5]])
    model = nn.Sequencer(Applying(lambda x, h: h + functional.one_hot(x, 8) + (x % 3 + x // 2)[:, None]))
    assert_close(model(ids)[0], (np.eye(8)[ids] + (ids % 3 + ids // 2)[..., None]).cumsum(0))
    with pytest.raises(IndexError, match="got 8"):
        model(ids + 1)


@pytest.mark.slow(keep=25)
@pytest.mark.parametrize("name", [name for name in FUSED if name not in (*NORMS, "dropout")])
def test_onnx_computes_the_same_or_refuses_by_name(name, tmp_path):
    runtime, model, x = library("onnxruntime"), calling(FUSED[name]), normal(2, 5, 8)
    if name == "lgamma":
        with pytest.raises(ValueError, match="ONNX has no lgamma"):
            rnnx.interop.to_onnx(model, tmp_path / "model.onnx", example=x)
        return
    rnnx.interop.to_onnx(model, tmp_path / "model.onnx", example=x)
    assert_close(runtime.InferenceSession(tmp_path / "model.onnx").run(["y"], {"x": x})[0], model(x)[0])


def test_a_retained_gradient_counts_every_use_and_accumulates():
    def retained(m):
        x = m.tensor(normal(4), requires_grad=True)
        y = x * 2
        early = y.sin()
        y.retain_grad()
        y.retain_grad()
        for _ in range(2):
            (early + y[0]).sum().backward(retain_graph=True)
        return x.grad, y.grad

    assert_same(retained(rnnx), retained(torch))


@pytest.mark.parametrize("options", [{}, {"rtol": 0.1}, {"atol": 0.2}, {"equal_nan": True}])
def test_allclose_is_pytorchs(options):
    for a, b in [(1.0, 1.000001), (1.0, 1.1), (np.inf, np.inf), (1.0, np.inf), (np.nan, np.nan)]:
        got, want = (m.allclose(m.tensor([0, a]), m.tensor([0, b]), **options) for m in (rnnx, torch))
        assert got is want


@ON_THE_HOST
def test_a_tensor_leaves_as_a_copy(device):
    x = rnnx.arange(6).view(2, 3).t()
    torch.from_dlpack(x).zero_()
    x.clone().zero_()
    x.repeat(1, 1).zero_()
    assert x.tolist() == np.from_dlpack(x).tolist() == x.cpu().tolist() == [[0, 3], [1, 4], [2, 5]]
    assert x.cpu().device.backend == ("cpu" if "cpu" in found() else "numpy")


def test_new_names_leave_pythons_and_numpys_alone():
    assert not {"max", "min", "any", "all", "bool", "round", "pow"} & set(rnnx.__all__)
    assert rnnx.autograd.Function is rnnx.Function
    values = normal(2, 3)
    for function in (np.min, np.var, np.all, np.round, np.sort, np.argsort, np.argmin, np.size):
        np.testing.assert_array_equal(function(a=rnnx.tensor(values)), function(values))


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda x: functional.cross_entropy, r"Use rnnx\.nn\.cross_entropy"),
        (lambda x: functional.relu(x, inplace=True), "inplace"),
        (lambda x: functional.gelu(x, approximate="sigmoid"), "'sigmoid'"),
        (lambda x: functional.glu(x), "even size"),
        (lambda x: functional.softmax(x[None]), "needs a dim"),
        (lambda x: functional.pad(x, (3, 0), "reflect"), "3 elements from an axis of 3"),
        (lambda x: functional.pad(x, (-2, -2)), "cannot cut"),
        (lambda x: functional.one_hot([0, 1], 1), "num_classes=1.*got 1"),
        (lambda x: rnnx.einsum("ij,jk", x, x), r"'j'.*\(2, 3\), \(2, 3\)"),
        (lambda x: rnnx.einsum("i", x), "a letter for each axis"),
        (lambda x: rnnx.einsum("ij->k", x), "result"),
        (lambda x: rnnx.einsum("ii", x), "diagonal"),
        (lambda x: x.bmm(x), "matmul"),
        (lambda x: x.mm(x[0]), "two matrices"),
        (lambda x: x[0].mT, "two axes"),
        (lambda x: x.index_select(0, x[0]), "vector of integers"),
        (lambda x: x.index_add(0, [0], x), r"a slice for each.*\(2, 3\)"),
        (lambda x: x.index_add(0, [0, 2], x), "from 0 to 1; got 2"),
        (lambda x: x.index_add(0, [0, 1], x.long()), "float32; got int64"),
        (lambda x: x.diagonal(0, 1, -1), "two different axes"),
        (lambda x: x.split([1, 1], 1), "add up to the 3"),
        (lambda x: x.repeat(2), "each axis"),
        (lambda x: x.norm("nuc"), "'nuc'"),
        (lambda x: x.masked_fill(x, 0), "boolean mask"),
        (lambda x: x.long() % 0, "by zero"),
        (lambda x: x.long().mul_(0.5), "float32 into int64"),
        (lambda x: x[:0].min(0), "min needs at least one"),
        (lambda x: rnnx.arange(3, 0), "leads from start to end"),
        (lambda x: np.from_dlpack(x.requires_grad_()), "detach"),
        (lambda x: nn.GroupNorm(2, 3), "divide"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises((ValueError, AttributeError, ZeroDivisionError, BufferError), match=message):
        action(rnnx.ones(2, 3))

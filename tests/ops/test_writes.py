"""A write in place loses neither a gradient nor itself."""

import copy
import operator
import pickle

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import Runs, assert_close, library, normal, with_core

WRITES = {
    "copy_": lambda out, y: out.copy_(y),
    "a row": lambda out, y: out[1].copy_(y[0]),
    "a view of a view": lambda out, y: out.T[1:].detach().copy_(y.T[1:]),
    "a list": lambda out, y: out.copy_([y[0], y[1]]),
    "add_": lambda out, y: out.add_(y),
    "add_ with alpha": lambda out, y: out[0].add_(y[0], alpha=2),
    "mul_": lambda out, y: out.mul_(y),
    "fill_": lambda out, y: out.fill_(y[0, 0]),
    "normal_": lambda out, y: out.normal_(y[0, 0]),
    "data": lambda out, y: setattr(out, "data", y),
    "constant_": lambda out, y: nn.init.constant_(out, y[0, 0]),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("computed", [True, False])
def test_a_value_that_requires_a_gradient_is_written_only_under_no_grad(name, computed):
    y = nn.Linear(3, 2)(normal(2, 3)) if computed else nn.Parameter(normal(2, 2))
    out, want = rnnx.ones(2, 2), rnnx.ones(2, 2)
    with pytest.raises(RuntimeError, match="stack"):
        WRITES[name](out, y)
    assert (out.numpy() == 1).all()
    rnnx.manual_seed(1)
    WRITES[name](want, y.detach())
    rnnx.manual_seed(1)
    with rnnx.no_grad():
        WRITES[name](out, y)
    assert out.tolist() == want.tolist() != [[1, 1], [1, 1]]


@pytest.mark.parametrize("write", [lambda y: y.mul_(2), lambda y: y[0].add_(1)])
def test_a_computed_tensor_is_not_updated_in_place(write):
    with pytest.raises(RuntimeError, match="No gradient flows"):
        write(nn.Linear(3, 2)(normal(2, 3)))


def test_weights_are_set_and_scaled_without_no_grad():
    source, target = nn.Linear(3, 2), nn.Linear(3, 2)
    target.weight.copy_(source.weight)
    target.weight[0].mul_(2).add_(source.weight[1], alpha=3)
    first, second = source.weight.numpy()
    assert_close(target.weight, np.stack([2 * first + 3 * second, second]))
    with pytest.raises(RuntimeError, match="no_grad"):
        target.weight.copy_(source.weight * 2)


def test_a_write_in_a_cell_is_refused_too():
    class Writing(nn.Cell):
        def forward(self, x, h):
            return rnnx.zeros_like(h).copy_(x)

    with pytest.raises(RuntimeError, match="stack"):
        nn.Sequencer(Writing(2))(rnnx.ones(3, 1, 2, requires_grad=True))


def holding(values):
    module = nn.Identity()
    module.register_buffer("held", values)
    return module


@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"])
@pytest.mark.parametrize("make", [nn.Parameter, lambda values: holding(values).held])
def test_augmented_assignment_writes_to_parameters_and_buffers_under_no_grad(device, make, name):
    values, assign = np.array([3.0, 7.0]), getattr(operator, name)
    held = make(values)
    assert assign(held, 2) is not held and held.tolist() == [3, 7]
    with rnnx.no_grad():
        assert assign(held, 2) is held
    assert_close(held, assign(values, 2))


@pytest.mark.parametrize(
    "twin",
    [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.to(dtype="float64")],
)
def test_the_buffers_of_any_copy_are_written(twin):
    norm = twin(nn.BatchNorm1d(2))
    with rnnx.no_grad():
        variance = norm.running_var
        variance *= 0.5
        for buffer in norm.buffers():
            buffer += 1
    assert [buffer.tolist() for buffer in norm.buffers()] == [[1, 1], [1.5, 1.5], 1]


def test_flags_are_combined_in_place_and_other_tensors_are_left_alone():
    module, plain = holding([True, False]), rnnx.ones(2)
    flags, alias = module.held, plain
    with rnnx.no_grad():
        flags |= np.array([False, True])
        alias *= 2
    assert module.held.tolist() == [True, True] and plain.tolist() == [1, 1]


def test_all_the_buffers_of_a_batch_norm_can_be_scaled(device):
    norm = nn.BatchNorm1d(2)
    for seed in range(5):
        norm(normal(3, 2, seed=seed))
    mean, variance = norm.running_mean.numpy(), norm.running_var.numpy()
    with rnnx.no_grad():
        for buffer in norm.buffers():
            buffer *= 0.5
        with pytest.raises(TypeError, match="float32 into int64"):
            norm.num_batches_tracked += 0.5
    assert_close(list(norm.buffers()), [mean / 2, variance / 2, 2], 0)


ROWS = np.array([2, 0, -1])
KEYS = {
    "integer": 1,
    "slices": (slice(1, None), Ellipsis, slice(None, None, 2)),
    "rows": ROWS,
    "a pool's slots": (slice(None), ROWS),
    "last axis": (Ellipsis, ROWS),
    "together": (slice(None), ROWS[:, None], ROWS),
    "apart": (ROWS, slice(1, 3), ROWS),
    "beside a slice": (slice(None, None, 2), ROWS, slice(1, 4, 2)),
    "list": [0, 3],
    "booleans": normal(4, 5) > 0,
    "nothing": np.zeros(0, int),
}


def _assigned(m, key, dtype, is_number):
    def own(part):
        return m.tensor(part) if isinstance(part, np.ndarray) else part

    x = m.tensor((normal(4, 5, 6) * 3).astype(dtype))
    key = tuple(map(own, key)) if isinstance(key, tuple) else own(key)
    x[key] = 7 if is_number else m.tensor((normal(*x[key].shape, seed=1) * 9).astype(dtype))
    return x.numpy()


@pytest.mark.parametrize("name", with_core(KEYS, ["a pool's slots"]))
def test_assignment_is_pytorchs(device, name):
    torch = library("torch")
    for dtype, is_number in ("f", False), ("f", True), ("i8", False), ("?", False):
        np.testing.assert_array_equal(*(_assigned(m, KEYS[name], dtype, is_number) for m in (rnnx, torch)), strict=True)


def test_assignment_broadcasts_takes_the_last_of_equal_indices_and_may_read_what_it_writes(device):
    x = rnnx.zeros(3, 2)
    x[[1, 1, 2, 1]] = np.arange(4.0)[:, None]
    assert x.tolist() == [[0, 0], [3, 3], [2, 2]]
    x[rnnx.tensor([1, 2, 0])] = x
    assert x.tolist() == [[2, 2], [0, 0], [3, 3]]
    x.T[1, [0, 2]] = [5, 6]
    assert x.tolist() == [[2, 5], [0, 0], [3, 6]]


def test_a_bad_assignment_is_named_and_writes_nothing(device):
    x, learning = rnnx.ones(3, 2), rnnx.ones(2, requires_grad=True)
    for key, value, error, message in [
        ([0, 3], 0, IndexError, "got 3"),
        (rnnx.tensor([0, -4]), 0, IndexError, "got -4"),
        ([0, 1], np.zeros((3, 2)), ValueError, r"broadcasts to x\[index\], \(2, 2\); got \(3, 2\)"),
        (0, learning * 2, RuntimeError, "No gradient flows"),
    ]:
        with pytest.raises(error, match=message):
            x[key] = value
    with pytest.raises(ValueError, match="expanded"):
        x[:1].expand(3, 2)[[0, 1]] = 0
    assert x.tolist() == [[1, 1]] * 3
    y = x * learning
    x[[0]] = 2
    with pytest.raises(RuntimeError, match="written in place"):
        y.sum().backward()


@pytest.mark.parametrize("is_an_argument", [False, True])
def test_a_captured_tick_gathers_and_scatters_any_streams(device, is_an_argument):
    pool, want, rng, runs = rnnx.zeros(2, 9, 3), np.zeros((2, 9, 3), "f"), np.random.default_rng(0), Runs()

    @rnnx.capture
    def tick(slots, x, given):
        runs.add()
        own = pool if given is None else given
        own[:, slots] = own[:, slots] / 2 + x

    for number in range(20):
        slots = rng.permutation(9)[: rng.integers(2, 9)]
        tick(slots, x := normal(len(slots), 3, seed=number), pool if is_an_argument else None)
        want[:, slots] = want[:, slots] / 2 + x
    assert_close(pool, want)
    assert len(runs) <= 2 or not device._can_replay

import copy
import gc
import weakref

import numpy as np
import pytest

import rnnx
from tests.helpers import assert_close, normal


@pytest.mark.slow
def test_a_chain_of_100_000_operations():
    x = y = rnnx.ones(1, requires_grad=True)
    for _ in range(100_000):
        y = y + 1
    y.backward()
    assert (y.item(), x.grad.item()) == (100_001, 1)


def test_a_long_chain_can_be_dropped_without_a_backward_pass():
    x = y = rnnx.ones(1, requires_grad=True)
    for _ in range(50_000):
        y = y.T
    leaf = weakref.ref(x)
    del x, y
    assert leaf() is None


def test_backward_frees_what_it_saved():
    x = rnnx.ones(3, requires_grad=True)
    hidden = x.exp()
    memory, loss = weakref.ref(hidden._array.storage.data), (hidden * hidden).sum()
    del hidden
    gc.disable()
    try:
        assert memory() is not None
        loss.backward()
        assert memory() is None
    finally:
        gc.enable()


def test_gradients_accumulate_and_a_freed_graph_refuses(device):
    x = rnnx.tensor([1.0, 2.0], requires_grad=True)
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()
    assert x.grad.numpy().tolist() == [4, 8]


@pytest.mark.parametrize("written", ["leaf", "view", "result"])
def test_a_tensor_written_since_refuses_and_no_gradient_changes(device, written):
    x, other = rnnx.ones(2, 2, requires_grad=True), rnnx.ones(1, requires_grad=True)
    y = x.exp()
    {"leaf": x, "view": x.detach()[0], "result": y}[written].copy_(0)
    with pytest.raises(RuntimeError, match="written in place"):
        (y.sum() + other).backward()
    assert x.grad is None and other.grad is None


def test_gradients_share_no_memory(device):
    a, b, seed = rnnx.ones(3, requires_grad=True), rnnx.ones(3, requires_grad=True), rnnx.ones(3)
    (a + b).backward(seed)
    a.grad.copy_(5)
    assert b.grad.numpy().tolist() == seed.numpy().tolist() == [1, 1, 1]


def test_the_callers_arrays_may_change_before_the_backward_pass(device):
    x, ids, factor = rnnx.ones(3, requires_grad=True), np.array([0, 0]), np.ones(2, np.float32)
    loss = (x[ids] * factor).sum()
    ids[:], factor[:] = 2, 7
    loss.backward()
    assert x.grad.numpy().tolist() == [2, 0, 0]


def test_no_grad_and_detach_record_nothing():
    x = rnnx.ones(2, requires_grad=True)
    with rnnx.no_grad():
        assert not (x * 2).requires_grad
    assert not rnnx.no_grad()(lambda: x * 2)().requires_grad
    assert not x.detach().requires_grad and (x * 2).requires_grad
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        x.detach().sum().backward()
    with pytest.raises(ValueError, match="single number"):
        (x * 2).backward()


def test_numpy_on_the_left_keeps_the_graph(device):
    x, strided = rnnx.ones(2, 3, requires_grad=True), normal(6, 4)[::-2, :2].T
    y = np.float32(2) * (strided * x) + np.ones((2, 2)) @ x
    y.sum().backward()
    assert y.dtype == np.float32
    assert_close(x.grad, 2 * strided + 2)


def test_numpy_copies_both_ways(device):
    source = np.zeros(3, np.float32)
    x = rnnx.tensor(source)
    source[0] = x.numpy()[1] = np.asarray(x)[2] = 1
    assert x.numpy().tolist() == [0, 0, 0]


def test_copy_writes_through_views_even_from_itself(device):
    x = rnnx.tensor(np.arange(40.0))
    twin = copy.deepcopy(x)
    x.copy_(x.flip(0))
    x[::2].copy_(-1)
    assert x.numpy().tolist() == [-1 if i % 2 == 0 else 39 - i for i in range(40)]
    assert twin.numpy().tolist() == list(range(40))
    with pytest.raises(ValueError, match="expanded"):
        x[:1].expand(3).copy_(0)


def test_gradients_flow_between_devices_and_dtypes(device):
    x = rnnx.tensor([1.0, 2.0], "float64", "numpy", requires_grad=True)
    (x.to(device, "float32") ** 2).sum().backward()
    assert (x.grad.device.backend, x.grad.dtype, x.grad.numpy().tolist()) == ("numpy", np.float64, [2, 4])


def test_two_devices_do_not_mix(opencl):
    with pytest.raises(ValueError, match=r"one device.*\.to\(device\)"):
        rnnx.ones(2, device=opencl) + rnnx.ones(2, device="numpy")


class ScaledPair(rnnx.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return scale * x * x, x

    @staticmethod
    def backward(ctx, of_square, of_copy):
        (x,) = ctx.saved_tensors
        return 2 * ctx.scale * x * of_square - of_copy, None


def test_a_users_function_has_its_own_gradient(device):
    x = rnnx.tensor([1.0, 2.0], requires_grad=True)
    square, same = ScaledPair.apply(x, 3)
    (square + same).sum().backward()
    ScaledPair.apply(x, 3)[1].sum().backward()
    assert (square.numpy().tolist(), x.grad.numpy().tolist()) == ([3, 12], [4, 10])


def test_a_users_function_with_a_wrong_gradient_is_named():
    class Wrong(rnnx.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g[:1])

    with pytest.raises(ValueError, match=r"Wrong.backward.*\(2,\); got \(1,\)"):
        Wrong.apply(rnnx.ones(2, requires_grad=True)).sum().backward()

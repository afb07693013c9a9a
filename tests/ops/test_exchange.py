"""Memory and threads that are shared with another library."""

import gc
import os

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import assert_close, library, normal, python

torch = library("torch")
pytestmark = pytest.mark.on("numpy", "cpu")


@pytest.mark.parametrize("view", [np.s_[:], np.s_[1:, 3:], np.s_[::-1, ::2], np.s_[2, 5, ...], np.s_[:0]])
def test_floats_are_shared_both_ways(device, view):
    theirs = normal(4, 37)[view]
    ours = rnnx.from_dlpack(theirs)
    theirs += 1
    assert_close(ours.tanh().sum(), np.tanh(theirs).sum())
    ours.mul_(2)
    assert_close(theirs, 2 * (normal(4, 37)[view] + 1))
    back = torch.from_dlpack(ours)
    assert_close(back, theirs)
    assert np.shares_memory(back.numpy(), theirs) == (theirs.size and min(theirs.strides, default=0) >= 0)


@pytest.mark.slow
def test_shared_memory_outlives_its_first_owner(device):
    theirs, ours = torch.from_dlpack(rnnx.full((500,), 2.0)), rnnx.from_dlpack(torch.full((500,), 3.0))
    gc.collect()
    others = [make(500) for make in (rnnx.zeros, torch.zeros) for _ in range(20)]
    assert (theirs == 2).all() and (ours == 3).all() and not any(other.any() for other in others)


def test_nothing_is_shared_that_could_go_stale_or_may_not_be_written(device):
    linear, x, fixed = nn.Linear(3, 2), rnnx.ones(3), normal(3)
    before = linear(x)
    torch.from_dlpack(linear.weight.detach()).zero_()
    assert_close([linear(x), linear.weight.sum(1) + linear.bias], [before, before])
    fixed.flags.writeable = False
    rnnx.from_dlpack(fixed).zero_()
    np.from_dlpack(x, copy=True)[:] = 0
    assert fixed.all() and x.all()
    with pytest.raises(BufferError, match="Allow a copy"):
        linear.weight.detach().__dlpack__(copy=False)


ON_PYTORCHS_THREADS = """
import os, sys, torch, rnnx
torch.set_num_threads(1)
layer, x = rnnx.interop.fuse(torch.nn.GRUCell(128, 128)), torch.randn(20, 16, 128)
rnnx.device("cpu")
threads = len(os.listdir("/proc/self/task"))
alone = layer(x)[0]
assert len(os.listdir("/proc/self/task")) == threads
torch.set_num_threads(3)
assert torch.equal(layer(x)[0], alone)
"""


@pytest.mark.slow
@pytest.mark.on("cpu")
@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="it counts threads as Linux lists them")
def test_a_fused_layer_keeps_to_pytorchs_number_of_threads(device):
    result = python("-c", ON_PYTORCHS_THREADS)
    assert result.returncode == 0, result.stderr


def gradient_of_weights(layer, x):
    layer.zero_grad()
    layer(x)[0].sum().backward()
    return [parameter.grad.numpy() for parameter in layer.parameters()]


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRU])
@pytest.mark.parametrize("maker", [torch.tensor, np.array])
def test_a_buffer_that_is_refilled_before_the_backward_pass_is_refused(device, kind, maker):
    layer, buffer = kind(3, 4), maker(normal(5, 2, 3))
    x = rnnx.from_dlpack(buffer)
    for seed in range(1, 5):  # a call that comes again takes a shorter way
        loss = layer(x)[0].sum()
        buffer[:] = maker(normal(5, 2, 3, seed=seed))
        with pytest.raises(RuntimeError, match=r"DLPack.*clone"):
            loss.backward()
        assert_close(gradient_of_weights(layer, x), gradient_of_weights(layer, rnnx.tensor(normal(5, 2, 3, seed=seed))))


@pytest.mark.parametrize("shares_first", [False, True])
def test_a_write_to_an_exported_tensor_is_refused_too(device, shares_first):
    weight, x = rnnx.tensor(2.0, requires_grad=True), rnnx.ones(3)
    theirs = torch.from_dlpack(x) if shares_first else None
    loss = (weight * x).sum()
    theirs = theirs if shares_first else torch.from_dlpack(x)
    loss.backward(retain_graph=True)
    theirs[1] = 5
    with pytest.raises(RuntimeError, match="DLPack"):
        loss.backward()
    (weight * x).sum().backward()
    assert weight.grad.item() == 3 + 7


def test_a_write_to_an_exported_result_is_refused_too(device):
    y = rnnx.ones(3, requires_grad=True).tanh()
    torch.from_dlpack(y.detach()).zero_()
    with pytest.raises(RuntimeError, match="DLPack"):
        y.sum().backward()


def test_rows_that_were_not_used_may_be_refilled_and_a_clone_frees_the_rest(device):
    weight, buffer = rnnx.ones(2, requires_grad=True), torch.tensor([[1, torch.nan], [2, 3], [4, 5]])
    x = rnnx.from_dlpack(buffer)
    loss = (weight * x[0])[0] + (weight * x[1].clone())[0]
    buffer[1:] = 0
    loss.backward()  # a NaN that stays one is no write
    assert weight.grad[0].item() == 1 + 2


@pytest.mark.slow
def test_a_graph_keeps_one_copy_of_a_shared_weight_and_no_memory_outlives_its_tensors(device):
    from rnnx._core import sharing

    gc.collect()
    known, weight = len(sharing.shared), rnnx.from_dlpack(torch.eye(3))
    states = [rnnx.ones(3, requires_grad=True)]
    for _ in range(5):
        states.append(states[-1] * weight[0])
    assert len({copy for state in states[1:] for copy in state._origin[0].copies}) == 1
    del weight, states
    assert len(sharing.shared) == known


@pytest.mark.parametrize("kind", [3, 11])  # as DLPack numbers CUDA's and ROCm's
def test_pinned_memory_is_the_hosts(device, kind, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda self: (kind, 0))
    theirs = torch.ones(3)
    ours = rnnx.from_dlpack(theirs)
    theirs += 1
    assert ours.device is device and ours.tolist() == [2, 2, 2]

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


@pytest.mark.on("cpu")
@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="it counts threads as Linux lists them")
def test_a_fused_layer_keeps_to_pytorchs_number_of_threads(device):
    result = python("-c", ON_PYTORCHS_THREADS)
    assert result.returncode == 0, result.stderr

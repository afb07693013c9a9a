"""A PyTorch cell's effects on Python happen at every step."""

import queue

import pytest
import torch
from torch import nn

import rnnx
from tests.helpers import paths

X = torch.ones(5, 2, 3)


class Cell(nn.Module):
    def __init__(self, action=id):
        super().__init__()
        self.action, self.linear = action, nn.Linear(3, 3)

    def forward(self, x, h):
        self.action(h)
        return self.linear(x) + h


def test_a_queue_gets_every_steps_state():
    states = queue.Queue()
    with pytest.warns(UserWarning, match=r"step by step.*test_effects.py"):
        y, _ = rnnx.interop.fuse(Cell(lambda h: states.put(h)), 3)(X)
    assert torch.equal(torch.stack(list(states.queue))[1:], y[:-1])


@pytest.mark.parametrize("register", [nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
def test_a_hook_that_is_added_after_fused_calls_sees_every_step(register):
    layer, seen = rnnx.interop.fuse(Cell(), 3), []
    layer(X), layer(X)
    with register(layer.linear, lambda *_: seen.append(0)), pytest.warns(UserWarning, match="changes seen"):
        layer(X)
    assert len(seen) == len(X) and paths(layer, X) == ["fused"]


def test_a_member_that_is_replaced_after_fused_calls_has_its_effects():
    class Counting(nn.Identity):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    layer = rnnx.interop.fuse(Cell(), 3)
    layer(X), layer(X)
    layer.linear = Counting()
    with pytest.warns(UserWarning, match="sets the attribute calls"):
        layer(X), layer(X)
    assert layer.linear.calls == 2 * len(X)


def test_a_cell_of_rnnxs_that_draws_from_pytorch_draws_at_every_step():
    class Noisy(rnnx.nn.Cell):
        def forward(self, x, h):
            return x + torch.rand(()).item()

    with pytest.warns(UserWarning, match="calls torch.rand"):
        y, _ = rnnx.nn.Sequencer(Noisy(3))(X.numpy())
    assert len(set(y.numpy()[:, 0, 0])) == len(X)


@pytest.mark.on("cpu")
def test_a_captured_function_that_reads_a_tensor_of_pytorchs_is_not_stale(device):
    gain = torch.ones(3)
    scaled = rnnx.capture(lambda x: x * gain.numpy())
    with pytest.warns(UserWarning, match="gain, which is another library's tensor"):
        assert [scaled(X.numpy()).numpy().max() for _ in range(4) if gain.add_(1).any()] == [2, 3, 4, 5]

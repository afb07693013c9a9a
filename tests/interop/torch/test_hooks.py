"""PyTorch's hooks, on modules and on saved tensors."""

import queue

import pytest

from rnnx.interop import fuse
from tests.helpers import assert_close, weighted_sum
from tests.interop.torch.common import (
    BATCH,
    HIDDEN,
    STEPS,
    Written,
    gradients,
    leaf,
    nn,
    own_loop,
    peephole,
    sequence,
    torch,
)

modules, graph = nn.modules.module, torch.autograd.graph
REGISTERS = {
    "global forward": lambda _, hook: modules.register_module_forward_hook(hook),
    "global forward pre": lambda _, hook: modules.register_module_forward_pre_hook(hook),
    "global backward": lambda _, hook: modules.register_module_full_backward_hook(hook),
    "global backward pre": lambda _, hook: modules.register_module_full_backward_pre_hook(hook),
    "forward": nn.Module.register_forward_hook,
    "forward pre": nn.Module.register_forward_pre_hook,
    "backward": nn.Module.register_full_backward_hook,
    "backward pre": nn.Module.register_full_backward_pre_hook,
}


@pytest.mark.parametrize("kind", REGISTERS)
@pytest.mark.parametrize("name", ["", "wx", "on_a_parameter"])
@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_a_hook_runs_once_for_each_step(kind, name):
    cell = Written(lambda self, a, h: a.tanh() * self.on_a_parameter(self.wh.bias), on_a_parameter=nn.Tanh())
    layer, member, seen = fuse(cell, HIDDEN, device="numpy"), cell.get_submodule(name), []
    with REGISTERS[kind](member, lambda module, *_: seen.append(module)):
        for call in (1, 2):
            layer(sequence(), leaf(BATCH, HIDDEN))[0].sum().backward()
            assert seen.count(member) == call * STEPS


@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_so_does_a_backward_hook_of_a_module_that_the_cell_does_not_hold():
    other, seen = nn.Tanh(), []
    other.register_full_backward_hook(lambda *_: seen.append(None))
    fuse(Written(lambda self, a, h: a.tanh() * other(self.wh.bias)), HIDDEN)(sequence())[0].sum().backward()
    assert len(seen) == STEPS


def test_a_layer_fuses_again_once_the_hook_is_removed():
    layer, outputs = peephole(), queue.SimpleQueue()
    handle = modules.register_module_forward_hook(lambda *given: outputs.put(given[2]))
    with handle, pytest.warns(UserWarning, match="global forward hook"):
        y = layer(sequence())[0]
    assert outputs.qsize() == 3 * STEPS + 1 and type(y.grad_fn).__name__ == "StackBackward0"
    assert type(layer(sequence())[0].grad_fn).__name__ == "_NodeBackward"


@pytest.mark.parametrize(
    "saving",
    [graph.allow_mutation_on_saved_tensors, lambda: graph.saved_tensors_hooks(torch.clone, lambda saved: saved)],
)
@pytest.mark.parametrize("written", ["input", "state", "weight"])
def test_under_saved_tensor_hooks_a_write_before_the_backward_pass_changes_no_gradient(saving, written):
    layer = peephole()
    for _ in range(3):  # a call that comes again takes a shorter way
        x, state = sequence().detach(), (leaf(BATCH, HIDDEN), leaf(BATCH, HIDDEN, seed=1))
        leaves = [*state, *layer.parameters()]
        want = gradients(own_loop(layer, x, state), leaves)
        with saving():
            loss = weighted_sum(layer(x, state))
            with torch.no_grad():
                {"input": x, "state": state[0], "weight": layer.wh.weight}[written].normal_()
            assert_close(torch.autograd.grad(loss, leaves), want)


def test_a_write_is_refused_where_a_saved_tensor_got_its_hooks_after_the_call():
    x = sequence().detach()
    y = peephole()(x)[0]
    for saved in y.grad_fn._raw_saved_tensors:
        saved.register_hooks(torch.clone, lambda copy: copy)
    x.normal_()
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()

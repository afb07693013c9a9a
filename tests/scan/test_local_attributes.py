"""An attribute that a step sets before it reads it is a local variable, and keeps the last step's value."""

import numpy as np
import pytest

import rnnx
from rnnx._compiler.frontend import tracing
from tests.helpers import assert_close, gradients, normal, paths
from tests.scan.common import Ours, Torch, torch


def neurons(base, **options):
    class Neurons(base):
        def forward(self, x, h):
            self.voltage = 0.9 * h + x
            self.seen = {"fired": self.voltage > 1, "rate": 0.5}
            return self.voltage - self.seen["fired"].float() * self.seen["rate"]

    return Neurons(**options)


def looped(cell, xs):
    h = xs[0] * 0
    for x in xs:
        h = cell(x, h)
    return h


@pytest.mark.parametrize("form", ["Sequencer", "fuse", "scan", "interop.scan"])
def test_it_fuses_and_is_left_with_the_last_steps_value_and_gradient(form):
    framework = Torch() if form in ("fuse", "interop.scan") else Ours()
    cell = neurons(torch.nn.Module) if isinstance(framework, Torch) else neurons(rnnx.nn.Cell, state_size=4)
    if form.endswith("scan"):
        run = lambda xs: framework.scan(lambda h, x: (cell(x, h), None), xs[0] * 0, xs)[::-1]  # noqa: E731
    else:
        run = rnnx.interop.fuse(cell, 4) if form == "fuse" else rnnx.nn.Sequencer(cell)
    reference = neurons(torch.nn.Module)
    assert paths(run, framework.tensor(normal(7, 3, 4))) == ["fused"] and not hasattr(cell, "voltage")
    for seed in range(4):
        xs, same = (own.tensor(normal(7, 3, 4, seed=seed), True) for own in (framework, Torch()))
        got, want = [run(xs)[1], cell.voltage], [looped(reference, same), reference.voltage]
        assert_close(got, want)
        assert_close(gradients(got, [xs]), gradients(want, [same]))
        assert np.array_equal(cell.seen["fired"].numpy(), reference.seen["fired"].numpy()) and cell.seen["rate"] == 0.5


def test_one_that_is_read_first_is_a_state_and_takes_the_plain_loop(framework):
    class Counter:
        def step(self, h, x):
            self.total = self.total + x
            return h + self.total, None

    counter, xs = Counter(), normal(7, 3, 4)
    counter.total = zeros = framework.tensor(xs[0] * 0)
    with pytest.warns(UserWarning, match="sets the attribute total"):
        h, _ = framework.scan(counter.step, zeros, framework.tensor(xs))
    assert_close([h, counter.total], [xs.cumsum(0).sum(0), xs.sum(0)])


def test_one_that_only_later_steps_read_takes_the_plain_loop(framework):
    kept = {}

    def step(h, x):
        before = kept["x"] if "x" in kept else 0 * x
        kept["x"] = x
        return h + before, None

    xs = normal(7, 3, 4)
    with pytest.warns(UserWarning, match="changes kept"):
        h, _ = framework.scan(step, framework.tensor(xs[0] * 0), framework.tensor(xs))
    assert_close(h, xs[:-1].sum(0))


def test_a_dict_of_memories_may_be_searched_before_the_store_and_read_whole_after_it(framework, monkeypatch):
    class Neuron:
        def __init__(self):
            vars(self)["memories"] = {"v": 0.0, "leak": 0.5}

        def __setattr__(self, name, value):
            if name in self.memories:
                self.memories[name] = value

        def step(self, v, x):
            self.v = v
            v, leak = self.memories.values()
            self.v = leak * v + x
            return self.memories["v"], None

    def check(leak):
        neuron.leak = leak
        v, _ = framework.scan(neuron.step, framework.tensor(xs[0] * 0), framework.tensor(xs))
        want = np.tensordot(leak ** np.arange(7)[::-1], xs, 1)
        assert_close([v, neuron.memories["v"]], [want, want])

    neuron, xs = Neuron(), normal(7, 3, 4)
    check(0.5), check(0.5)
    monkeypatch.setattr(tracing, "StepObserver", None)  # its guards hold
    check(0.25)


def test_a_dict_that_holds_nothing_else_is_still_watched(framework):
    def step(h, x):
        kept["x"] = x
        kept["twice"] = 2 * x
        if counts:
            kept["steps"] = kept.get("steps", 0) + 1
        return h + x, None

    xs, kept, counts = framework.tensor(normal(7, 3, 4)), {}, False
    framework.scan(step, xs[0], xs)
    assert_close([kept["x"], kept["twice"]], [xs[-1], 2 * xs[-1]])
    counts = True
    with pytest.warns(UserWarning, match="changes kept"):
        framework.scan(step, xs[0], xs)
    assert kept["steps"] == 7


def test_a_buffer_of_pytorchs_may_be_one():
    class Leaky(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mem", torch.zeros(0), persistent=False)

        def forward(self, mem, x):
            self.mem = mem
            self.mem = self.mem + x
            return self.mem, None

    leaky, xs = Leaky(), torch.tensor(normal(7, 3, 4))
    for _ in range(3):
        final, _ = rnnx.interop.scan(leaky, torch.zeros(3, 4), xs)
        assert final is leaky.mem
        assert_close(dict(leaky.named_buffers())["mem"], xs.sum(0))


def test_under_a_mask_each_row_keeps_its_last_live_steps(framework):
    cell, xs = neurons(object), np.abs(normal(7, 3, 4)) / 100
    step = lambda h, x: (cell.forward(x, h), None)  # noqa: E731
    h, _ = framework.scan(step, framework.tensor(xs[0] * 0), framework.tensor(xs), lengths=[7, 2, 4])
    assert_close(cell.voltage, h)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("tool", ["weight_norm", "prune"])
def test_a_weight_that_a_hook_sets_at_each_call_is_one(tool):
    from torch.nn.utils import prune, weight_norm

    linear, xs = torch.nn.Linear(4, 4), torch.tensor(normal(7, 3, 4))
    weight_norm(linear) if tool == "weight_norm" else prune.l1_unstructured(linear, "weight", 0.5)
    weights = list(linear.parameters())
    for _ in range(3):
        got, _ = rnnx.interop.scan(lambda h, x: ((linear(h) + x).tanh(), None), xs[0] * 0, xs)
        want = looped(lambda x, h: (linear(h) + x).tanh(), xs)
        assert_close([got, gradients(got, weights)], [want, gradients(want, weights)])
        for weight in weights:
            weight.data.mul_(0.7)

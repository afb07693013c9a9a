"""A cell that does not fuse has most of its steps replayed, unless that could be told from a plain loop."""

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.nn import functional as F
from tests.helpers import Runs, assert_close, flatten, gradients, normal, paths, stepwise
from tests.targets import EXHAUSTIVE, GPU_SCHEDULE

pytestmark = pytest.mark.filterwarnings("ignore:.*runs step by step")
STEPS = 14


class Unfused(nn.Cell):
    """It mixes its rows. Its last state is used by nothing else, and has no finite slope."""

    def __init__(self, equation):
        super().__init__(state_size=(4, 4, 1))
        self.equation, self.wx, self.wh, self.table = equation, nn.Linear(3, 4), nn.Linear(4, 4), nn.Embedding(4, 4)
        self.register_buffer("total", rnnx.zeros(4))
        self.calls, self.scale, self.log = Runs(), 1.0, []

    def forward(self, x, state, context):
        self.calls.add()
        h, before, spare = state
        new = self.equation(self, (self.wx(x) + self.wh(h - h.mean(0)) + before * context).tanh())
        return new, h, spare + (new[:, :1] * 0).sqrt()


class Scaled(rnnx.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad / float(np.linalg.norm(ctx.saved_tensors[0].numpy()))


def branching(m, h):
    return h * 0.5 if h.sum() > 0 else h.sin()


def setting_in_a_rare_branch(m, h):
    if h.sum() > 1.5:
        m.scale *= -0.9
    return h * m.scale


def logging(m, h):
    m.log.append(h)
    return h + m.log[len(m.log) // 2]


def averaging(m, h):
    with rnnx.no_grad():
        m.total.add_(h.mean(0))
    return h + m.total.clone()


REPLAYED = {
    "plain": lambda m, h: h,
    "sort": lambda m, h: h.sort(1).values,
    "ids": lambda m, h: h + m.table(h.argmax(1)),
    "noise": lambda m, h: F.dropout(h) @ F.dropout(m.wh.weight) + rnnx.randn_like(h) + F.dropout(h.T).T,
    "branch": branching,
    "constant read": lambda m, h: h * m.total[0].item() + h[:, rnnx.tensor([True] * 4)],
    "backward that reads": lambda m, h: Scaled.apply(h),
    "no_grad": lambda m, h: h.detach(),
}
PLAIN = {
    "read": lambda m, h: h * h.sum().item(),
    "many branches": lambda m, h: h * (1 + int((h.sum() * 1000).long()) % 97 / 97),
    "boolean index": lambda m, h: h + h[h > 0].sum(),
    "shared noise": lambda m, h: h + rnnx.rand(4),
    "attribute": setting_in_a_rare_branch,
    "list": logging,
    "buffer": averaging,
}


def results(equation, masks):
    """With how often `forward` ran."""
    rnnx.manual_seed(2)
    cell, x, gain = Unfused(equation), rnnx.tensor(normal(STEPS, 3, 3), requires_grad=True), rnnx.ones(3, 4)
    leaves = [x, gain.requires_grad_(), *cell.parameters()]
    y, ((h, before, _),) = nn.Sequencer(cell)(x, context=gain.sin(), **masks)
    return [y, h, before, *gradients([y, before], leaves), cell.total, rnnx.rand(1)], len(cell.calls)


@pytest.mark.slow(keep=9)
@pytest.mark.parametrize("masks", [{}, {"mask": normal(STEPS, 3) > -0.5, "reset": normal(STEPS, 3, seed=1) > 1}])
@pytest.mark.on("cpu", *["cuda", "opencl:pocl", GPU_SCHEDULE] * EXHAUSTIVE)
@pytest.mark.parametrize("name", REPLAYED | PLAIN)
def test_replayed_steps_equal_plain_ones(device, name, masks):
    equation = (REPLAYED | PLAIN)[name]
    with rnnx.use("numpy"), stepwise():
        want, _ = results(equation, masks)
    got, calls = results(equation, masks)
    assert_close(got, want, 2e-4)
    if name in REPLAYED:
        assert calls <= 6


@pytest.mark.on("opencl:pocl", "cuda")
def test_steps_are_replayed_through_a_driver(device):
    test_replayed_steps_equal_plain_ones(device, "branch", {})


def counted(equation):
    cell = Unfused(equation)
    return cell, nn.Sequencer(cell)


@pytest.mark.on("cpu")
def test_a_replayed_graph_behaves_as_a_plain_one(device):
    def history():
        rnnx.manual_seed(1)
        (cell, model), x, gain = counted(REPLAYED["sort"]), normal(STEPS, 3, 3), rnnx.ones(3, 4)
        assert paths(model, x, context=gain) == ["stepwise"]
        (first, state), (second, _) = model(x, context=gain), model(-x, context=gain)
        state[0][1].sum().backward(retain_graph=True)
        (first * second).sum().backward(retain_graph=True)
        assert cell.table.weight.grad is None
        gain.mul_(2)
        with pytest.raises(RuntimeError, match="written in place"):
            first.sum().backward()
        with rnnx.no_grad():
            return [cell.wx.weight.grad, cell.wh.weight.grad, *flatten(model(x, context=gain))]

    with stepwise():
        want = history()
    assert_close(history(), want)


@pytest.mark.on("cpu")
def test_a_hook_sees_every_step(device):
    (cell, model), seen = counted(REPLAYED["plain"]), Runs()
    cell.wh.register_forward_hook(lambda *_: seen.add())
    model(normal(STEPS, 3, 3), context=rnnx.ones(3, 4))
    assert len(seen) == STEPS


@pytest.mark.on("cpu")
def test_a_wrong_token_in_a_replayed_step_is_an_error_of_the_call(device):
    class Reader(nn.Cell):
        def __init__(self):
            super().__init__(state_size=2)
            self.table = nn.Embedding(5, 2)

        def forward(self, x, h):
            return self.table(x) + h.mean(0)

    with pytest.raises(IndexError, match="got 5"):
        nn.Sequencer(Reader())(np.arange(12).reshape(12, 1) // 2)


class Sloped(rnnx.Function):
    slope = 1.0

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * Sloped.slope


LATER = {
    "plain": lambda m, h: h * m.scale + m.total,
    "noise": lambda m, h: F.dropout(h) + m.locked(h)[0] @ F.dropout(m.wh.weight),
    "constant read": lambda m, h: h * m.total[0].item(),
    "held graph": lambda m, h: h * m.held,
    "function": lambda m, h: Sloped.apply(h),
}


@pytest.mark.slow(keep=2)
@pytest.mark.on("cpu")
@pytest.mark.parametrize("masks", [{}, {"mask": normal(STEPS, 3) > -0.5}])
@pytest.mark.parametrize("name", LATER)
def test_later_calls_see_every_change(device, monkeypatch, name, masks):
    def history():
        rnnx.manual_seed(2)
        cell, gain, seen = Unfused(LATER[name]), rnnx.ones(3, 4, requires_grad=True), []
        model, cell.locked = nn.Sequencer(cell), nn.LockedDropout(0.5)
        for number in range(6):
            cell.total.add_(0.25)
            cell.scale, cell.held = 1 + number // 3, cell.wx.bias * number
            monkeypatch.setattr(Sloped, "slope", number + 1)
            before = len(cell.calls)
            y = model(normal(STEPS, 3, 3, seed=number), context=gain * number, **masks)[0]
            seen.append([y, gradients(y, [gain, *cell.parameters()])])
        return seen, len(cell.calls) - before

    with stepwise():
        want, _ = history()
    got, last_calls = history()
    assert_close(got, want, 2e-4)
    assert last_calls <= (2 if name in ("plain", "noise") and not masks else 6)

"""A Function of what no step changes has its backward pass applied to each step's gradient, as in a loop."""

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import assert_close, gradients, normal, paths

pytestmark = pytest.mark.filterwarnings("ignore:.*step by step")

LINEAR = {
    "straight through": lambda g, w: g,
    "reversed": lambda g, w: -0.5 * g,
    "gated by the weight": lambda g, w: g * (w.abs() < 1),
    "masked": lambda g, w: rnnx.where(w > 0, g, 0) / (1 + w * w),
    "centred": lambda g, w: g - g.mean(0, keepdim=True),
    "projected": lambda g, w: w @ w.T @ g.flip(0),
}
OTHERS = {
    "clipped": lambda g, w: g.clip(-0.1, 0.1),
    "normalised": lambda g, w: g / (g.norm() + 0.1),
    "its sign": lambda g, w: g.sign(),
    "decayed": lambda g, w: g + 0.1 * w,
    "filled": lambda g, w: rnnx.where(w > 0, g, 1),
    "constant": lambda g, w: w,
    "the largest": lambda g, w: g.amax().expand(g.shape),
    "on the host": lambda g, w: np.clip(g.numpy(), -0.1, 0.1),
}


def with_backward(rule):
    class Custom(rnnx.Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return w.round()

        @staticmethod
        def backward(ctx, g):
            return rule(g, *ctx.saved_tensors)

    return Custom.apply


class Applying(nn.Cell):
    def __init__(self, function, to):
        super().__init__(state_size=4)
        self.function, self.to_what, self.weight = function, to, nn.Parameter(normal(4, 4))

    def forward(self, x, h, context):
        if self.to_what == "the context":
            return (x + h @ self.weight + self.function(context)).tanh()
        return (x + h @ self.function(self.weight if self.to_what == "a weight" else 2 * self.weight) + context).tanh()


def test_a_clipped_gradient_counts_at_each_step(device):
    clipped = with_backward(lambda g, w: g.clip(-1, 1))

    class Adding(nn.Cell):
        def forward(self, x, h):
            return h + clipped(self.weight)

    cell = Adding(1)
    cell.weight = nn.Parameter([1.0])
    nn.Sequencer(cell)(np.zeros((10, 3, 1)))[0].sum().backward()
    assert cell.weight.grad.item() == 10


@pytest.mark.parametrize("to", ["a weight", "a computed weight", "the context"])
@pytest.mark.parametrize("name", LINEAR | OTHERS)
def test_the_gradients_are_a_loops_and_a_linear_backward_stays_fused(name, to):
    cell = Applying(with_backward((LINEAR | OTHERS)[name]), to)
    x, context = normal(8, 3, 4), rnnx.tensor(normal(3, 4), requires_grad=True)
    h, outputs = None, []
    for step in x:
        outputs.append(h := cell(step, h, context=context))
    model, leaves = nn.Sequencer(cell), [cell.weight, context]
    assert_close(gradients(model(x, context=context)[0], leaves), gradients(rnnx.stack(outputs), leaves))
    assert paths(model, x, context=context) == ["fused" if name in LINEAR else "stepwise"]
    with rnnx.no_grad():
        assert paths(model, x, context=context) == ["fused"]

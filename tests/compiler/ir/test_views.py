"""Views of views, and their transposes, against NumPy's indexing."""

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx._compiler.ir.views import Split, View
from tests.helpers import assert_close, gradients, normal, paths, stepwise


def factors(rng, size):
    sizes = []
    while size > 1:
        sizes.append(int(rng.choice([n for n in range(2, size + 1) if size % n == 0])))
        size //= sizes[-1]
    return sizes or [1]


def random_view(rng, width):
    view = View.dense([1, *factors(rng, width)])
    view = view._replace(sizes=(int(rng.integers(1, 3)), *view.sizes[1:]), strides=(0, *view.strides[1:]))
    axis = int(rng.integers(len(view.sizes)))
    kept = range(view.sizes[axis])[:: int(rng.choice([1, 1, 2, -1]))][int(rng.integers(2)) :] or range(1)
    return view.narrowed(axis, kept.start, len(kept), kept.step).permuted(rng.permutation(len(view.sizes)))


def test_a_view_of_a_view_has_the_same_elements_or_is_refused():
    rng, composed = np.random.default_rng(0), 0
    for _ in range(2000):
        inner = random_view(rng, 48).simplest()
        outer = random_view(rng, inner.size)
        want = inner.offsets()[outer.offsets()]
        while True:
            try:
                both = outer.through(inner)
                break
            except Split as split:
                outer = outer.split(split.axis, split.size)
        if both is not None:
            composed += 1
            assert both.offsets().tolist() == want.tolist()
    assert 1000 < composed < 2000


class Rearranging(nn.Cell):
    def __init__(self, seed):
        super().__init__(state_size=48)
        self.seed = seed

    def forward(self, x, h):
        rng, batch, y = np.random.default_rng(self.seed), len(x), (h + x).sin()
        for _ in range(3):
            y = y.reshape(batch, *factors(rng, y.numel() // batch))
            axis, kind = int(rng.integers(1, y.ndim)), rng.integers(6)
            before = (slice(None),) * axis
            if kind == 0:
                y = y[(*before, slice(int(rng.integers(y.shape[axis])), None, int(rng.integers(1, 4))))]
            elif kind == 1:
                y = rnnx.cat([y.flip(axis), y[(*before, slice(1))] * 2], axis)
            elif kind == 2:
                y = y * y.amax(axis, keepdim=True)
            elif kind == 3:
                y = y.repeat_interleave(2, axis).roll(1, axis)
            elif kind == 4:
                y = y.cumsum(axis) + y[(*before, rng.integers(y.shape[axis], size=y.shape[axis]))]
            order = rng.permutation(y.ndim).tolist()  # the batch too, which then goes back to the front
            y = y.permute(order).tanh().transpose(0, order.index(0))
        y = y.reshape(batch, -1)
        return y.repeat(1, 48)[:, :48]


@pytest.mark.slow(keep=9)
@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_rearrangements_fuses_with_the_loops_gradients(seed):
    model, x = nn.Sequencer(Rearranging(seed)), rnnx.tensor(normal(3, 2, 48), dtype="float64", requires_grad=True)
    assert paths(model, x) == ["fused"]
    got = model(x)
    with stepwise():
        want = model(x)
    assert_close([got, gradients(got, [x])], [want, gradients(want, [x])], 1e-10)

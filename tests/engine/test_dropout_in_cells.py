"""In a cell, Dropout draws at every step and LockedDropout once for a call, whatever they are given."""

import contextlib

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import assert_close, gradients, normal, paths, stepwise

STEPS, BATCH, SIZE = 8, 3, 60


class Dropping(nn.Cell):
    """Its output is the mask that `drop` gives some tensor of ones."""

    def __init__(self, drop, mask_of):
        super().__init__(state_size=SIZE)
        self.drop, self.mask_of = drop, mask_of
        self.weight, self.bias = nn.Parameter(np.ones((BATCH, SIZE))), nn.Parameter(np.ones(SIZE))

    def dropped(self, value):
        result = self.drop(value)
        return result[0] if isinstance(result, tuple) else result

    def forward(self, x, h, context):
        return 0 * h + self.mask_of(self, h, context)


WITH_ROWS = {
    "the context": lambda m, h, context: m.dropped(context),
    "a function of the context": lambda m, h, context: m.dropped(context.view(BATCH, 2, -1).sqrt()).flatten(1),
    "ones_like": lambda m, h, context: m.dropped(rnnx.ones_like(h)),
    "the state": lambda m, h, context: m.dropped(0 * h + 1),
    "heads": lambda m, h, context: m.dropped((0 * h + 1).view(2 * BATCH, -1)).view(h.shape),
}
SHARED = {
    "a bias": lambda m, h, context: m.dropped(m.bias),
    "a weight as high as the batch": lambda m, h, context: (0 * h[:, :BATCH] + [1, 0, 0]) @ m.dropped(m.weight),
    "a computed weight": lambda m, h, context: (0 * h[:, :BATCH] + [1, 0, 0]) @ m.dropped(m.weight * 1),
}
TENSORS = WITH_ROWS | SHARED
X = np.zeros((STEPS, BATCH, 1))


def run(model, **masks):
    """The masks, and the gradient of the context."""
    rnnx.manual_seed(3)
    context = rnnx.ones(BATCH, SIZE, requires_grad=True)
    y = model(X, context=context, **masks)[0]
    return y.numpy(), gradients(y, [context])[0]


@pytest.mark.filterwarnings("ignore:.*step by step")
@pytest.mark.on("numpy", "cpu")
@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize(("kind", "count"), [(nn.Dropout, STEPS), (nn.LockedDropout, 1)])
def test_masks_are_new_at_each_step_unless_locked(device, kind, count, name):
    model = nn.Sequencer(Dropping(kind(0.5), TENSORS[name]))
    masks, gradient = run(model)
    assert set(masks.flat) == {0, 2}
    assert len(np.unique(masks, axis=0)) == count
    assert len(np.unique(masks[0], axis=0)) == (BATCH if name in WITH_ROWS else 1)
    with stepwise():
        assert_close(run(model), (masks, gradient))


@pytest.mark.filterwarnings("ignore:.*step by step")
@pytest.mark.parametrize("name", [*WITH_ROWS, "a bias", "a weight as high as the batch"])
@pytest.mark.parametrize("kind", [nn.Dropout, nn.LockedDropout])
@pytest.mark.parametrize("path", [contextlib.nullcontext, stepwise])
def test_padding_and_resets_move_no_mask(path, kind, name):
    model, live = nn.Sequencer(Dropping(kind(0.5), TENSORS[name])), normal(STEPS, BATCH) > -0.5
    masks, _ = run(model)
    with path():
        assert_close(run(model, mask=live, reset=~live[::-1])[0], masks * live[..., None], 0)


@pytest.mark.parametrize("name", TENSORS)
def test_all_but_a_new_mask_for_a_weight_is_fused(name):
    for kind in (nn.Dropout, nn.LockedDropout):
        found = paths(nn.Sequencer(Dropping(kind(0.5), TENSORS[name])), X, context=np.ones((BATCH, SIZE)))
        assert found == ["stepwise" if kind is nn.Dropout and name in SHARED else "fused"]


def test_the_warning_for_a_weight_names_locked_dropout():
    with pytest.warns(UserWarning, match="LockedDropout draws one for the whole call"):
        run(nn.Sequencer(Dropping(nn.Dropout(0.5), SHARED["a weight as high as the batch"])))


def test_a_locked_mask_holds_behind_a_draw_that_only_some_steps_make():
    def mask_of(m, h, context):
        if not h.numpy().any():
            rnnx.rand_like(h)
        return m.dropped(context)

    with pytest.warns(UserWarning, match="step by step"):
        masks, _ = run(nn.Sequencer(Dropping(nn.LockedDropout(0.5), mask_of)))
    assert (masks == masks[0]).all()

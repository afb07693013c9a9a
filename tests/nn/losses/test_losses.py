import numpy as np
import pytest
import torch
from torch.nn import functional

import rnnx
from rnnx import nn
from tests.helpers import assert_close, gradients, normal

SCORES, WEIGHT = 3 * normal(4, 3, 19), np.abs(normal(19))
LABELS = np.arange(12).reshape(4, 3) * 5 % 19
CHANCES = torch.tensor(normal(4, 3, 19, seed=1)).softmax(-1).numpy()
MASK = normal(4, 3) > -0.3

CASES = [
    ("cross_entropy", LABELS, {}),
    ("cross_entropy", LABELS, {"weight": WEIGHT, "ignore_index": 5, "label_smoothing": 0.2}),
    ("cross_entropy", CHANCES, {"weight": WEIGHT, "label_smoothing": 0.1}),
    ("nll_loss", LABELS, {"weight": WEIGHT, "ignore_index": 5}),
    ("mse_loss", CHANCES, {}),
    ("mse_loss", CHANCES, {"weight": CHANCES[::-1].copy()}),
    ("binary_cross_entropy_with_logits", CHANCES, {"weight": WEIGHT, "pos_weight": WEIGHT[::-1].copy()}),
]


@pytest.mark.parametrize("masked", [False, True, "on the device"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name, target, options", CASES)
def test_agrees_with_pytorch_on_the_live_elements(device, name, target, options, reduction, masked):
    live = MASK if masked else np.ones_like(MASK)
    x = torch.tensor(SCORES, requires_grad=True)
    theirs = {
        k: torch.tensor(v[live] if v.ndim > 1 else v) if isinstance(v, np.ndarray) else v for k, v in options.items()
    }
    want = getattr(functional, name)(x[live], torch.tensor(target[live]), reduction=reduction, **theirs)
    if reduction == "none":
        want = torch.zeros(*live.shape, *want.shape[1:]).index_put((torch.tensor(live),), want)

    scores, target = SCORES.copy(), target.copy()
    scores[~live], target[~live] = np.nan, np.nan if target.dtype.kind == "f" else 10**6
    scores = rnnx.tensor(scores, requires_grad=True)
    mask = live if masked else None
    if masked == "on the device":
        target, mask = rnnx.tensor(target) + 0, rnnx.tensor(live) * 1.0
    got = getattr(nn, name)(scores, target, mask=mask, reduction=reduction, **options)
    assert_close([got, gradients(got, [scores])], [want, gradients(want, [x])], 1e-5)


@pytest.mark.parametrize("name, target, options", CASES)
def test_the_mean_over_nothing_is_zero(device, name, target, options):
    scores = rnnx.tensor(SCORES, requires_grad=True)
    loss = getattr(nn, name)(scores, target, mask=np.zeros(4), **options)
    loss.backward()
    assert loss.item() == 0 and not scores.grad.numpy().any()


@pytest.mark.parametrize("name, target, options", CASES)
def test_a_nan_sent_back_to_a_masked_element_goes_no_further(name, target, options):
    scores = rnnx.tensor(SCORES, requires_grad=True)
    options = {k: rnnx.tensor(v, requires_grad=True) if "weight" in k else v for k, v in options.items()}
    losses = getattr(nn, name)(scores, target, mask=rnnx.tensor(MASK), reduction="none", **options)
    sent = np.ones(losses.shape)
    sent[~MASK] = np.nan
    losses.backward(sent)
    assert all(np.isfinite(t.grad.numpy()).all() for t in (scores, *options.values()) if isinstance(t, rnnx.Tensor))


@pytest.mark.parametrize("odd, named", [(2, "got 2"), (0.5, "got another number"), (np.nan, "got another number")])
def test_a_mask_of_other_numbers_than_zero_and_one_is_refused(odd, named):
    with pytest.raises(ValueError, match=f"zeros and ones; {named}"):
        nn.mse_loss(SCORES, CHANCES, mask=rnnx.tensor([1, 0, odd, 1])).item()


@pytest.mark.core
def test_extreme_logits_stay_finite(device):
    logits = rnnx.tensor([[1e4, 0, -np.inf]], requires_grad=True)
    loss = nn.cross_entropy(logits, [1])
    loss.backward()
    assert (loss.item(), logits.grad.numpy().tolist()) == (1e4, [[1, -1, 0]])
    assert nn.binary_cross_entropy_with_logits([1e4, -1e4], [0, 0], reduction="none").numpy().tolist() == [1e4, 0]


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: nn.cross_entropy(SCORES, LABELS * 0 + 19), "from 0 to 18; got 19"),
        (lambda: nn.cross_entropy(SCORES, LABELS.T), r"\(4, 3, 19\) and \(3, 4\)"),
        (lambda: nn.cross_entropy(SCORES, LABELS * 1.0), "must be integers"),
        (lambda: nn.cross_entropy(SCORES, LABELS, mask=MASK.T), r"\(4, 3\); got \(3, 4\)"),
        (lambda: nn.cross_entropy(SCORES, LABELS, reduction="avg"), "avg"),
        (lambda: nn.nll_loss(SCORES, LABELS, weight=[1, 2]), "each class"),
        (lambda: nn.mse_loss(np.ones((3, 1)), np.ones(3)), r"\(3, 1\) and \(3,\)"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()

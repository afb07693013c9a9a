import itertools

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import Runs, assert_close, gradients, library, normal, paths

torch = library("torch")
pytestmark = pytest.mark.filterwarnings("error")

# Whole, padded on the right, padded on the left, with holes, one step, and none.
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 1, 0, 0], [0] * 5], bool).T


def problem(tags, mask, seed=0, **options):
    crf, scores = nn.CRF(tags, **options), normal(*mask.shape, tags, seed=seed)
    for number, parameter in enumerate(crf.parameters()):
        parameter.copy_(normal(*parameter.shape, seed=number))
    targets = np.random.default_rng(seed).integers(tags, size=mask.shape)
    scores[~mask], targets[~mask] = np.nan, -100
    return crf, scores, targets


def over_all_paths(crf, scores, targets, mask):
    """The losses, their gradients and the best tags, from a list of every path."""
    leaves = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (scores, *crf.state_dict().values())]
    (x, start, end, transitions), losses, best = leaves, [], np.full(mask.shape, -1)
    for row, live in enumerate(mask.T):
        if not live.any():
            losses.append(x.new_zeros(()))
            continue
        steps = np.flatnonzero(live)
        tags = np.array([targets[steps, row], *itertools.product(range(crf.tags), repeat=len(steps))])
        totals = start[tags[:, 0]] + transitions[tags[:, :-1], tags[:, 1:]].sum(1) + end[tags[:, -1]]
        totals = totals + x[:, row][steps, tags].sum(1)
        losses.append(totals[1:].logsumexp(0) - totals[0])
        best[steps, row] = tags[1 + totals[1:].argmax()]
    losses = torch.stack(losses)
    return [losses, gradients(losses, leaves)], best


def results(crf, scores, targets, **masks):
    x = rnnx.tensor(scores, requires_grad=True)
    losses = crf(x, targets, **masks)
    return [losses, gradients(losses, [x, *crf.parameters()])]


@pytest.mark.parametrize(
    "tags, steps",
    [(3, 5), (37, 3), *(pytest.param(n, 3, marks=[pytest.mark.exhaustive, pytest.mark.core]) for n in (1, 17, 45))],
)
def test_it_agrees_with_a_list_of_all_paths(device, tags, steps):
    mask = MASK[:steps]
    crf, scores, targets = problem(tags, mask)
    want, best = over_all_paths(crf, scores, targets, mask)
    assert_close(results(crf, scores, targets, mask=mask), want)
    decoded = crf.decode(scores, mask=mask)
    assert decoded.dtype == "int64" and decoded.tolist() == best.tolist()
    assert paths(crf, scores, targets, mask=mask) == ["fused"]


def test_the_batch_may_be_first_and_targets_a_tensor(device):
    lengths = [2, 4, 0, 1]
    mask = np.arange(4)[:, None] < lengths
    crf, scores, targets = problem(3, mask, batch_first=True)
    want, best = over_all_paths(crf, scores, targets, mask)
    assert_close(crf(scores.swapaxes(0, 1), rnnx.tensor(targets.T) + 0, lengths=lengths), want[0])
    assert crf.decode(scores.swapaxes(0, 1), mask=rnnx.tensor(mask.T)).tolist() == best.T.tolist()


def test_minus_infinity_forbids_a_choice(device):
    crf, scores, targets = problem(3, MASK)
    crf.transitions[:, 2].copy_(-np.inf)
    crf.start[1].copy_(-np.inf)
    scores[2, :, 1], targets = -np.inf, np.minimum(targets, 0)
    want, best = over_all_paths(crf, scores, targets, MASK)
    assert_close(results(crf, scores, targets, mask=MASK), want)
    assert crf.decode(scores, mask=MASK).tolist() == best.tolist()
    assert crf(scores[:, :1], targets[:, :1] + 2).item() == np.inf


def test_a_long_row_loses_no_digits(device):
    """With no transitions, the steps are independent."""
    crf, scores, targets = problem(3, np.ones((2000, 2), bool))
    for parameter in crf.parameters():
        parameter.copy_(0)
    x = torch.tensor(scores + 30, dtype=torch.float64, requires_grad=True)
    want = torch.nn.functional.cross_entropy(x.permute(1, 2, 0), torch.tensor(targets.T), reduction="none").sum(1)
    losses, (gradient, *_) = results(crf, scores + 30, targets)
    assert_close([losses, gradient], [want, *gradients(want, [x])])
    assert (crf.decode(scores).numpy() == scores.argmax(2)).all()


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (3, 2)])
def test_no_live_step(device, shape):
    mask = np.zeros(shape, bool)
    crf, scores, targets = problem(3, mask)
    losses, found = results(crf, scores, targets, mask=mask)
    assert losses.tolist() == [0] * shape[1] and not any(gradient.any() for gradient in found)
    assert np.array_equal(crf.decode(scores, mask=mask), np.full(shape, -1))


@pytest.mark.on("cpu", "cuda")
def test_captured_calls_take_new_scores_and_targets(device):
    crf, recorded = problem(3, MASK)[0], Runs()

    @rnnx.capture
    def update(scores, targets, mask):
        recorded.add()
        crf.zero_grad()
        loss = crf(scores, targets, mask=mask).sum()
        loss.backward()
        return loss, crf.transitions.grad, crf.decode(scores, mask=mask)

    for seed in range(5):
        _, scores, targets = problem(3, MASK, seed)
        crf.end.copy_(normal(3, seed=seed))
        got = update(scores, targets, MASK)
        assert len(recorded) <= 2 + seed
        assert_close(got, update.__wrapped__(scores, targets, MASK), 1e-6)
    with pytest.raises(IndexError, match="3 tags"):
        update(scores, targets + 1, MASK)


@pytest.mark.parametrize(
    "scores, targets, options, message",
    [
        (normal(4, 2, 5), np.zeros((4, 2), int), {}, r"\(steps, batch, 3\); got \(4, 2, 5\)"),
        (normal(4, 2, 3), np.zeros((2, 4), int), {}, r"targets of shape \(steps, batch\) = \(4, 2\)"),
        (normal(4, 2, 3), np.full((4, 2), -1), {}, "from 0 to 2; got -1"),
        (normal(4, 2, 3), np.zeros((4, 2)), {}, "must be integers"),
        (normal(4, 2, 3), np.zeros((4, 2), int), {"mask": np.ones((2, 4))}, "batch_first=True"),
    ],
)
def test_a_mistake_is_named(scores, targets, options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        nn.CRF(3)(scores, targets, **options)


def test_it_is_no_member_of_a_sequencer():
    with pytest.raises(ValueError, match="CRF scores whole paths"):
        nn.Sequencer(nn.Linear(2, 3), nn.CRF(3))

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import Runs, assert_close, gradients, library, normal

torch = library("torch")


def problem(steps, rows, classes, width, seed=0, blank=0):
    """Log-probabilities, and targets with many repeats that their steps can spell. The first row fills both axes."""
    rng = np.random.default_rng(seed)
    labels = np.delete(np.arange(classes), blank)
    targets = labels[rng.integers(len(labels), size=(rows, width)) * (rng.random((rows, width)) < 0.7)]
    lengths = np.array([width, *rng.integers(0, width + 1, rows - 1)])
    counts = np.array([steps, *rng.integers(np.maximum(2 * lengths[1:], 1), steps + 1)])
    return torch.tensor(2 * normal(steps, rows, classes, seed=seed)).log_softmax(-1).numpy(), targets, counts, lengths


def results(x, *arguments, dtype="float32", **options):
    leaf = rnnx.tensor(x, dtype, requires_grad=True)
    loss = nn.ctc_loss(leaf, *arguments, **options)
    return [loss, *gradients(loss, [leaf])]


def pytorchs(x, *arguments, **options):
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    loss = torch.nn.functional.ctc_loss(leaf, *map(torch.tensor, arguments), **options)
    return [loss, *gradients(loss, [leaf])]


def computed(values):
    """A tensor of which the host has no copy."""
    return rnnx.tensor(values) + 0


@pytest.mark.core
@pytest.mark.parametrize("sizes", [(13, 5, 7, 5), (1, 1, 2, 1), (9, 3, 37, 0), (41, 4, 3, 16), (70, 3, 19, 33)])
def test_the_loss_and_its_gradient_are_pytorchs(device, sizes):
    for reduction, blank in (("none", 0), ("mean", sizes[2] - 1), ("sum", 1)):
        given, options = problem(*sizes, blank=blank), {"reduction": reduction, "blank": blank}
        assert_close(results(*given, **options), pytorchs(*given, **options), 2e-5)


@pytest.mark.exhaustive
@pytest.mark.core
def test_in_float64(float64):
    given = problem(70, 3, 19, 33)
    assert_close(results(*given, dtype=float64), pytorchs(*given), 1e-12)


@pytest.mark.parametrize(
    "sizes", [(2000, 2, 9, 140), pytest.param((6000, 2, 29, 1100), marks=[pytest.mark.exhaustive, pytest.mark.core])]
)
def test_thousands_of_steps_lose_few_digits(device, sizes):
    given = problem(*sizes)
    got, want = results(*given, reduction="none"), pytorchs(*given, reduction="none")
    assert_close(got[0], want[0], 2e-6)
    assert_close(got[1], want[1], 1e-3)


@pytest.mark.parametrize(
    "form", [np.asarray, rnnx.tensor, computed, lambda v: computed(v).to(dtype="int32"), np.ndarray.tolist]
)
def test_targets_and_lengths_come_in_any_form(device, form):
    x, targets, counts, lengths = problem(13, 5, 7, 5)
    want, used = pytorchs(x, targets, counts, lengths), np.arange(5) < lengths[:, None]
    for labels in (np.where(used, targets, -100), targets[used]):
        assert_close(results(x, form(labels), form(counts), form(lengths)), want)
    assert_close(results(x, form(targets), form(counts[:, None]), form(lengths[:, None])), want)
    alone = x[:, 0], targets[0], np.array(13), np.array(5)
    assert_close(results(alone[0], *map(form, alone[1:]), reduction="none"), pytorchs(*alone, reduction="none"))
    assert_close(results(x[:, :1], *map(form, alone[1:])), pytorchs(x[:, :1], *alone[1:]))


def test_any_strides_do_and_padding_is_never_read(device):
    x, targets, counts, lengths = problem(13, 5, 7, 5)
    want = pytorchs(x, targets, counts, lengths)
    x[np.arange(13)[:, None] >= counts] = np.nan
    leaf = rnnx.tensor(x.transpose(1, 2, 0), requires_grad=True)
    loss = nn.functional.ctc_loss(leaf.permute(2, 0, 1), targets, counts, lengths)
    assert_close([loss, gradients(loss, [leaf])[0].transpose(2, 0, 1)], want)
    with rnnx.no_grad():
        assert_close(nn.ctc_loss(x, targets, counts, lengths), want[0])


def test_a_target_that_its_steps_cannot_spell(device):
    x = problem(4, 5, 3, 1)[0]
    given = x, [[1, 1, 2], [1, 1, 2], [2, 1, 1], [1, 0, 0], [0, 0, 0]], [4, 3, 2, 0, 0], [3, 3, 3, 1, 0]
    loss, gradient = results(*given, reduction="none")
    assert np.isposinf(loss.numpy()).tolist() == [False, True, True, True, False] and loss[4].item() == 0
    assert np.isnan(gradient).any((0, 2)).tolist() == [False, True, True, False, False]
    assert_close(results(*given, zero_infinity=True), pytorchs(*given, zero_infinity=True))


def test_a_class_without_a_chance_gives_no_nan(device):
    x, *rest = problem(13, 5, 7, 3)
    never = np.zeros(x.shape, bool)
    never[1::4, :, 1] = True
    assert_close(results(np.where(never, -np.inf, x), *rest), pytorchs(np.where(never, -200, x), *rest))


def test_a_nan_shows_in_its_own_row(device):
    x, *rest = problem(30, 3, 7, 3)
    x[3, 0] = np.nan
    loss, gradient = results(x, *rest, reduction="none", zero_infinity=True)
    assert np.isnan(loss.numpy()).tolist() == np.isnan(gradient).any((0, 2)).tolist() == [True, False, False]


def test_nothing_to_align(device):
    assert results(np.zeros((4, 0, 3)), np.zeros((0, 2), int), [], [])[0].item() == 0
    assert results(np.zeros((0, 2, 3)), [[1], [1]], [0, 0], [0, 1], reduction="none")[0].tolist() == [0, np.inf]


@pytest.mark.on("cpu", "cuda")
@pytest.mark.filterwarnings("error")
def test_other_targets_and_lengths_are_neither_built_nor_recorded_for(device):
    recorded, weight = Runs(), rnnx.ones((), requires_grad=True)

    @rnnx.capture
    def update(x, *rest):
        recorded.add()
        weight.grad = None
        loss = nn.ctc_loss(x * weight, *rest)
        loss.backward()
        return loss, weight.grad

    for seed in range(6):
        given = problem(13, 5, 7, 5, seed)
        loss, gradient = pytorchs(*given)
        assert_close(update(*given), [loss, (gradient * given[0]).sum() / normal(seed=100)])
    assert len(recorded) <= 2
    with pytest.raises(IndexError, match=r"input_lengths.*got 14"):
        update(given[0], given[1], given[2] + 1, given[3])

    results(*given)
    built = len(device._kernels)
    results(*problem(50, 9, 21, 17))
    assert len(device._kernels) == built


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"targets": [[1, 3]]}, "from 0 to 2; got 3"),
        ({"targets": [[1, 0]]}, "may not hold the blank, 0"),
        ({"input_lengths": [5]}, "4 steps of log_probs; got 5"),
        ({"target_lengths": [3]}, "width, 2; got 3"),
        ({"target_lengths": [-1]}, "got -1"),
    ],
)
def test_a_number_out_of_range_is_named(device, changes, message):
    given = {"targets": [[1, 2]], "input_lengths": [4], "target_lengths": [2], **changes}
    with pytest.raises(IndexError, match=message):
        nn.ctc_loss(normal(4, 1, 3), **given)
    loss = nn.ctc_loss(normal(4, 1, 3), **{name: computed(value) for name, value in given.items()})
    with pytest.raises(IndexError, match=message):
        loss.item()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"log_probs": normal(1, 4, 3)}, "transpose it"),
        ({"log_probs": normal(3)}, "log_probs of shape"),
        ({"targets": [[1], [2]]}, "batch comes first"),
        ({"targets": [1, 2, 1]}, "must add up"),
        ({"targets": [[1.0, 2.0]]}, "must be integers"),
        ({"blank": 3}, "blank must be one of"),
        ({"reduction": "batchmean"}, "reduction must be"),
    ],
)
def test_a_mistake_is_named(changes, message):
    given = {"log_probs": normal(4, 1, 3), "targets": [[1, 2]], "input_lengths": [4], "target_lengths": [2]}
    with pytest.raises((ValueError, TypeError), match=message):
        nn.ctc_loss(**given | changes)

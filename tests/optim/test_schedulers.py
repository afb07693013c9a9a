import itertools
import pickle

import numpy as np
import pytest
import torch

import rnnx
from rnnx import nn, optim
from rnnx.optim import lr_scheduler
from tests.helpers import Runs, assert_close, normal

pytestmark = pytest.mark.filterwarnings("error:.*cannot be replayed")

STEPS = 24
SCORES = [5, 4, 4, 4.1, 3.9999, 4, 4, 3, 3.5, 6, 7, 3.2, np.nan, 3.3, 3, 3, 8, 9, 9, 9, 2, 9, 9, 9]
CASES = [
    ("LambdaLR", {"lr_lambda": lambda step: min(1, (step + 1) / 5)}),
    ("LambdaLR", {"lr_lambda": [lambda step: 0.9**step, lambda step: 1 / (1 + step)]}),
    ("StepLR", {"step_size": 5, "gamma": 0.5}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("CosineAnnealingLR", {"T_max": 7, "eta_min": 0.002}),
    ("CosineAnnealingLR", {"T_max": STEPS}),
    ("OneCycleLR", {"max_lr": [0.1, 0.3], "total_steps": STEPS}),
    (
        "OneCycleLR",
        {"max_lr": 0.2, "epochs": 5, "steps_per_epoch": 5, "three_phase": True, "max_momentum": [0.9, 0.99]},
    ),
    ("OneCycleLR", {"max_lr": 0.2, "total_steps": 31, "anneal_strategy": "linear", "cycle_momentum": False}),
    ("ReduceLROnPlateau", {"patience": 1, "factor": 0.5, "cooldown": 2, "min_lr": [0.004, 0]}),
    ("ReduceLROnPlateau", {"mode": "max", "patience": 2, "threshold": 1.5, "threshold_mode": "abs", "eps": 1e-3}),
]
each_case = pytest.mark.parametrize("name, options", CASES)


def build(library, kind="Adam"):
    model = library.nn.Linear(3, 2)
    model.load_state_dict({"weight": library.tensor(normal(2, 3)), "bias": library.tensor(normal(2))})
    groups = [{"params": [model.weight], "lr": 0.01}, {"params": [model.bias]}]
    return model, getattr(library.optim, kind)(groups, lr=0.05)


def train(model, optimizer, schedulers, steps):
    """Returns each step's rates and momenta."""
    seen = []
    for step in steps:
        optimizer.zero_grad()
        sum(((p - step / 10) ** 2).sum() for p in model.parameters()).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step(*[SCORES[step]] * ("Plateau" in type(scheduler).__name__))
        groups = optimizer.param_groups
        assert schedulers[-1].get_last_lr() == [group["lr"] for group in groups]
        seen.append([(group["lr"], group["betas"][0] if "betas" in group else group["momentum"]) for group in groups])
    return np.array(seen)


def run(library, cases, steps, kind="Adam"):
    model, optimizer = build(library, kind)
    schedulers = [getattr(library.optim.lr_scheduler, name)(optimizer, **options) for name, options in cases]
    return train(model, optimizer, schedulers, range(steps)), model, optimizer, schedulers


def assert_same_rates(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-15)


@each_case
@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_rates_weights_and_state_are_pytorchs(name, options, kind):
    (got, model, _, (ours,)), (want, reference, _, (theirs,)) = (
        run(library, [(name, options)], STEPS, kind) for library in (rnnx, torch)
    )
    assert_same_rates(got, want)
    assert len(np.unique(got[:, 0, 0])) > 1
    assert_close(list(model.parameters()), list(reference.parameters()))
    state, expected = ours.state_dict(), theirs.state_dict()
    assert_same_rates(state.pop("_last_lr"), expected["_last_lr"])
    assert state == {key: expected[key] for key in state}


def test_schedulers_combine_as_in_pytorch():
    cases = [CASES[2], CASES[3], CASES[5], CASES[9]]
    assert_same_rates(run(rnnx, cases, STEPS)[0], run(torch, cases, STEPS)[0])


@each_case
@pytest.mark.parametrize("order", ["scheduler first", "optimiser first", "no optimiser"])
def test_a_schedule_goes_on_from_a_file(name, options, order, tmp_path):
    want, *_ = run(rnnx, [(name, options)], STEPS)
    _, model, optimizer, (scheduler,) = run(rnnx, [(name, options)], 9)
    rnnx.save(tmp_path / "run", model, optimizer, {"scheduler": scheduler.state_dict()})
    left = [(group["lr"], group["betas"][0]) for group in optimizer.param_groups]

    model, optimizer = build(rnnx)
    if order == "optimiser first":
        rnnx.load(tmp_path / "run", model, optimizer)
    scheduler = getattr(lr_scheduler, name)(optimizer, **options)
    extra = rnnx.load(tmp_path / "run", model, optimizer if order == "scheduler first" else None)
    scheduler.load_state_dict(extra["scheduler"])
    assert [(group["lr"], group["betas"][0]) for group in optimizer.param_groups] == left
    assert_same_rates(train(model, optimizer, [scheduler], range(9, STEPS)), want[9:])


def orders(count):
    """Every order in which to load the optimiser, and to make and later load each scheduler."""
    events = [("load", "optimiser"), *itertools.product(("make", "load"), range(count))]
    for order in itertools.permutations(events):
        if all(order.index(("make", number)) < order.index(("load", number)) for number in range(count)):
            yield order


def settings(optimizer):
    return [(group["lr"], group["momentum"]) for group in optimizer.param_groups]


ONE_OF_EACH = [CASES[number] for number in (0, 2, 3, 5, 6, 9)]
PAIRS = [*itertools.permutations(ONE_OF_EACH, 2), (CASES[0], CASES[1])]


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("source", [rnnx, torch])
@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair[0][0] + pair[1][0])
def test_one_scheduler_after_another_resumes_in_any_order(source, pair):
    """The first takes four steps, as a warm-up does. Without momentum, PyTorch's SGD has no state for a parameter."""

    def interrupted(library):
        _, model, optimizer, schedulers = run(library, pair, 0, "SGD")
        train(model, optimizer, schedulers[:1], range(4))
        train(model, optimizer, schedulers[1:], range(4, 12))
        return model, optimizer, schedulers

    model, optimizer, schedulers = interrupted(torch)
    left, want = settings(optimizer), train(model, optimizer, schedulers[1:], range(12, 16))
    _, optimizer, schedulers = interrupted(source)
    states = {"optimiser": optimizer.state_dict(), **dict(enumerate(s.state_dict() for s in schedulers))}

    without_optimiser = [[event for event in order if "optimiser" not in event] for order in orders(2)]
    for order in [*orders(2), *(without_optimiser if source is rnnx else ())]:
        model, optimizer = build(rnnx, "SGD")
        made = {"optimiser": optimizer}
        for action, which in order:
            if action == "make":
                name, options = pair[which]
                made[which] = getattr(lr_scheduler, name)(optimizer, **options)
            else:
                made[which].load_state_dict(states[which])
        assert_same_rates(settings(optimizer), left)
        assert_same_rates(made[0].get_last_lr(), schedulers[0].get_last_lr())
        assert_same_rates(train(model, optimizer, [made[1]], range(12, 16)), want)


def test_a_rate_that_a_plateau_lowered_after_a_warm_up_comes_back_from_a_file(tmp_path):
    def make():
        model = nn.Linear(2, 2)
        sgd = optim.SGD(model.parameters(), lr=0.1)
        warm_up = lr_scheduler.LambdaLR(sgd, lambda step: min(1, (step + 1) / 3))
        return model, sgd, warm_up, lr_scheduler.ReduceLROnPlateau(sgd, patience=0)

    model, sgd, warm_up, plateau = make()
    train(model, sgd, [warm_up], range(3))
    for loss in (1, 2, 3):
        plateau.step(loss)
    rnnx.save(tmp_path / "run", model, sgd, {"warm_up": warm_up.state_dict(), "plateau": plateau.state_dict()})

    model, sgd, warm_up, plateau = make()
    extra = rnnx.load(tmp_path / "run", model, sgd)
    warm_up.load_state_dict(extra["warm_up"])
    plateau.load_state_dict(extra["plateau"])
    assert sgd.lr == pytest.approx(0.001)


@each_case
def test_a_rate_that_is_set_after_the_optimiser_is_loaded_stands(name, options):
    *_, saved, (scheduled,) = run(rnnx, [(name, options)], 9)
    optimizer = build(rnnx)[1]
    optimizer.load_state_dict(saved.state_dict())
    optimizer.param_groups[0]["lr"] = 7.0
    getattr(lr_scheduler, name)(optimizer, **options).load_state_dict(scheduled.state_dict())
    assert [group["lr"] for group in optimizer.param_groups] == [7.0, saved.param_groups[1]["lr"]]


def test_a_new_warm_up_stands_when_another_scheduler_is_loaded():
    *_, saved, (scheduled,) = run(rnnx, [CASES[2]], 9)
    optimizer = build(rnnx)[1]
    optimizer.load_state_dict(saved.state_dict())
    lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 100)
    lr_scheduler.StepLR(optimizer, 5).load_state_dict(scheduled.state_dict())
    assert optimizer.lr == pytest.approx(0.01 / 100)


def test_a_loaded_state_overrules_last_epoch():
    *_, saved, (scheduled,) = run(rnnx, [CASES[2]], 9)
    optimizer = build(rnnx)[1]
    optimizer.load_state_dict(saved.state_dict())
    lr_scheduler.StepLR(optimizer, 5, 0.5, last_epoch=9).load_state_dict(scheduled.state_dict())
    assert optimizer.lr == saved.lr == 0.005


def test_the_file_at_the_end_of_a_linear_cycle_loads(tmp_path):
    case = "OneCycleLR", {"max_lr": 0.2, "total_steps": 5, "anneal_strategy": "linear"}
    rates, model, optimizer, _ = run(rnnx, [case], 5)
    rnnx.save(tmp_path / "run", model, optimizer)
    model, optimizer = build(rnnx)
    rnnx.load(tmp_path / "run", model, optimizer)
    assert optimizer.lr == rates[-1, 0, 0] < 0


@each_case
def test_a_schedule_goes_on_from_pytorchs_state(name, options):
    _, reference, theirs, (scheduled,) = run(torch, [(name, options)], 9)
    _, model, optimizer, (scheduler,) = run(rnnx, [(name, options)], 0)
    optimizer.load_state_dict(theirs.state_dict())
    scheduler.load_state_dict(scheduled.state_dict())
    rest = range(9, STEPS)
    assert_same_rates(train(model, optimizer, [scheduler], rest), train(reference, theirs, [scheduled], rest))


@pytest.mark.parametrize("name, options", CASES[:-2])
def test_last_epoch_resumes_as_in_pytorch(name, options):
    def resumed(library):
        _, model, optimizer, _ = run(library, [(name, options)], 9)
        scheduler = getattr(library.optim.lr_scheduler, name)(optimizer, **options, last_epoch=8)
        return train(model, optimizer, [scheduler], range(9, STEPS))

    assert_same_rates(resumed(rnnx), resumed(torch))


class Halving:
    every = 1

    def __call__(self, step):
        return 0.5 ** (step // self.every)


def test_a_callable_object_keeps_its_attributes_and_a_scheduler_pickles():
    factor = Halving()
    factor.every = 3
    *_, (first,) = run(rnnx, [("LambdaLR", {"lr_lambda": factor})], 5)
    *_, (second,) = run(rnnx, [("LambdaLR", {"lr_lambda": Halving()})], 0)
    second.load_state_dict(first.state_dict())
    for scheduler in (second, pickle.loads(pickle.dumps(first))):
        scheduler.step()
        assert scheduler.get_last_lr() == [0.01 / 4, 0.05 / 4]


@pytest.mark.parametrize("inside", [False, True])
def test_a_captured_update_follows_its_scheduler_without_recording_again(device, inside):
    def trained(wrap):
        (model, optimizer), runs = build(rnnx), Runs()
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=8)

        @wrap
        def update(x):
            runs.add()
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            if inside:
                scheduler.step()

        def both(step):
            update(normal(4, 3, seed=step))
            if not inside:
                scheduler.step()

        for step in range(8):
            both(step)
        replayed = len(runs) <= 2
        with pytest.raises(ValueError, match="all of its 8 steps"):
            both(8)
        return list(model.parameters()), replayed

    got, replayed = trained(rnnx.capture)
    assert_close(got, trained(lambda function: function)[0], 1e-6)
    assert replayed == (device.backend != "numpy")


@pytest.mark.on("cpu")
def test_a_captured_function_that_reads_the_rate_it_scheduled_gets_the_new_one(device):
    model, optimizer = build(rnnx)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaled = rnnx.capture(lambda: scheduler.step() or model.bias.detach() * optimizer.lr)
    with pytest.warns(UserWarning, match="reads a setting that its scheduler has changed"):
        got = [scaled() for _ in range(3)]
    assert_close(got, [model.bias * 0.01 * 0.5**n for n in (1, 2, 3)], 1e-6)


@pytest.mark.on("cpu")
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda scheduler, group: scheduler.last_epoch,
        lambda scheduler, group: group.get("lr"),
        lambda scheduler, group: group.update(lr=1.0) or 1,
    ],
    ids=["last_epoch", "get", "update"],
)
def test_no_replay_misses_a_use_of_the_schedule(device, use, inside, recwarn):
    def results(wrap):
        model, optimizer = build(rnnx)
        scheduler, seen = lr_scheduler.ExponentialLR(optimizer, 0.5), []

        @wrap
        def scaled():
            if inside:
                scheduler.step()
            return model.bias.detach() * use(scheduler, optimizer.param_groups[0])

        for _ in range(4):
            if not inside:
                scheduler.step()
            seen.append([scaled(), np.array(optimizer.lr)])
        return seen

    assert_close(results(rnnx.capture), results(lambda function: function), 1e-6)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda o: lr_scheduler.StepLR(o, 0), "step_size must be an integer of at least 1; got 0"),
        (lambda o: lr_scheduler.StepLR(o, 2, last_epoch=3), "Load the optimiser's state first"),
        (lambda o: lr_scheduler.LambdaLR(o, 0.5), "must be a function"),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1), "needs total_steps"),
        (lambda o: lr_scheduler.OneCycleLR(o, [0.1] * 3, 10), "each of the 2 parameter groups; got 3"),
        (lambda o: lr_scheduler.OneCycleLR(o, -0.1, 10), "max_lr must be at least 0"),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, 10, max_momentum=1), "max_momentum must be less than 1"),
        (lambda o: lr_scheduler.OneCycleLR(o, 0.1, 10, div_factor=0), "div_factor must be more than 0"),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o, "lowest"), "'min' or 'max'; got 'lowest'"),
        (lambda o: lr_scheduler.StepLR(o, 2).load_state_dict({"gamma": 1}), "unchanged: it has no step_size"),
        (lambda o: lr_scheduler.StepLR(build(torch)[1], 2), "optimiser of rnnx.optim first; got a torch"),
    ],
)
def test_a_wrong_argument_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(build(rnnx)[1])


def test_a_group_added_later_is_scaled_or_else_refused():
    optimizer = optim.SGD(nn.Linear(2, 2).parameters(), 1)
    scaling, absolute = lr_scheduler.ExponentialLR(optimizer, 0.5), lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    optimizer.add_param_group({"params": nn.Linear(2, 2).parameters(), "lr": 4})
    scaling.step()
    assert scaling.get_last_lr() == [0.5, 2]
    with pytest.raises(ValueError, match="after the last add_param_group"):
        absolute.step()


def test_a_cycle_whose_optimiser_comes_from_another_run_says_so():
    optimizer = build(rnnx)[1]
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    optimizer.load_state_dict(build(rnnx)[1].state_dict())
    with pytest.raises(ValueError, match="and then make the scheduler"):
        scheduler.step()

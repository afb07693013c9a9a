import numpy as np
import pytest
import torch

import rnnx
from rnnx import nn, optim
from tests.helpers import assert_close, normal

CASES = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.02, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.02, "momentum": 0.8, "nesterov": True}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "alpha": 0.9}),
    ("Adam", {"lr": 0.05}),
    ("Adam", {"lr": 0.05, "betas": (0.5, 0.6), "weight_decay": 0.1, "amsgrad": True, "eps": 1e-3}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3}),
]
LESS_COMMON = [
    ("SGD", {"lr": 0.01, "momentum": 0.5, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {"weight_decay": 0.1, "maximize": True}),
    ("Adam", {"lr": 0.05, "weight_decay": 0.3, "maximize": True}),
    ("Adam", {"lr": 0.05, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3, "maximize": True}),
]


def descend(optimizer, parameters, steps):
    """The last parameter has a gradient only now and then."""
    for step in steps:
        optimizer.zero_grad()
        sum(((p - step / 10) ** 2).sum() for p in parameters[: 2 + (step % 3 == 1)]).backward()
        optimizer.step()


def build(library, name, options):
    parameters = [library.tensor(normal(*shape), requires_grad=True) for shape in [(3, 19), (), (5,)]]
    groups = [{"params": parameters[:1], "lr": 0.01}, {"params": parameters[1:]}]
    return getattr(library.optim, name)(groups, **options), parameters


@pytest.mark.core
@pytest.mark.parametrize("name, options", CASES)
def test_follows_pytorch_for_20_steps(device, name, options):
    ours, theirs = build(rnnx, name, options), build(torch, name, options)
    for step in range(20):
        descend(*ours, [step])
        descend(*theirs, [step])
        assert_close(ours[1], theirs[1], 1e-5)


@pytest.mark.parametrize(
    "name, options",
    [*CASES, *LESS_COMMON, ("AdamW", {"lr": 0.5, "weight_decay": 2}), ("AdamW", {"lr": 0.5, "weight_decay": 3})],
)
def test_an_infinite_weight_stays_and_the_others_follow_pytorch(device, name, options):
    ours = rnnx.tensor([-np.inf, np.inf, *normal(17).tolist()], requires_grad=True)
    theirs = torch.tensor(normal(17), requires_grad=True)
    for library, parameter in ((rnnx, ours), (torch, theirs)):
        optimizer = getattr(library.optim, name)([parameter], **options)
        clip = optim.clip_grad_norm_ if library is rnnx else torch.nn.utils.clip_grad_norm_
        for _ in range(3):
            optimizer.zero_grad()
            parameter.sigmoid().sum().backward()
            clip([parameter], 0.5)
            optimizer.step()
        assert all(
            np.isfinite(np.asarray(value)).all() for value in optimizer.state_dict()["state"].get(0, {}).values()
        )
    assert ours[:2].tolist() == [-np.inf, np.inf]
    assert_close(ours[2:], theirs, 1e-5)


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adam", "AdamW"])
def test_a_crf_trains_under_weight_decay_and_its_forbidden_transition_stays_forbidden(name):
    crf, scores, targets = nn.CRF(3), rnnx.zeros(4, 1, 3), [[1], [2], [1], [2]]
    crf.transitions[0, 2].fill_(-np.inf)
    optimizer = getattr(optim, name)(crf.parameters(), lr=0.1, weight_decay=0.01)
    for _ in range(20):
        optimizer.zero_grad()
        crf(scores, targets).mean().backward()
        optimizer.step()
    assert crf.transitions[0, 2].item() == -np.inf
    assert crf.decode(scores).tolist() == targets


def assert_goes_on_alike(saved, ours, theirs):
    """Both start from the same weights, and load the same state."""
    ours[0].load_state_dict(saved)
    for new, old in zip(ours[1], theirs[1], strict=True):
        new.copy_(old.detach())
    descend(*ours, range(5, 10))
    descend(*theirs, range(5, 10))
    assert_close(ours[1], theirs[1], 1e-5)


@pytest.mark.parametrize("source", [rnnx, torch])
@pytest.mark.parametrize("name, options", CASES + LESS_COMMON)
def test_goes_on_from_a_state_dict(source, name, options):
    first = build(source, name, options)
    descend(*first, range(5))
    assert_goes_on_alike(first[0].state_dict(), build(rnnx, name, {}), first)


@pytest.mark.parametrize("name, options", LESS_COMMON)
def test_a_group_may_set_what_the_constructor_may(name, options):
    results = []
    for library in (rnnx, torch):
        parameters = [library.tensor(normal(4), requires_grad=True)]
        descend(getattr(library.optim, name)([{"params": parameters, **options}]), parameters, range(5))
        results.append(parameters)
    assert_close(*results, 1e-5)


@pytest.mark.parametrize("source", [rnnx, torch])
@pytest.mark.parametrize("before, after", [("Adam", "AdamW"), ("AdamW", "Adam")])
def test_adam_and_adamw_take_over_from_each_other_as_in_pytorch(source, before, after):
    first, twin = (build(library, before, {"lr": 0.05, "weight_decay": 0.3}) for library in (source, torch))
    descend(*first, range(5))
    descend(*twin, range(5))
    theirs = build(torch, after, {})
    theirs[0].load_state_dict(twin[0].state_dict())
    assert_goes_on_alike(first[0].state_dict(), build(rnnx, after, {}), theirs)


def test_settings_that_pytorch_keeps_in_tensors_load_and_save(tmp_path):
    theirs = build(torch, "Adam", {"lr": torch.tensor([0.05]), "betas": (torch.tensor(0.5), torch.tensor(0.6))})
    torch.optim.lr_scheduler.StepLR(theirs[0], 100)
    descend(*theirs, range(5))
    ours = build(rnnx, "Adam", {})
    assert_goes_on_alike(theirs[0].state_dict(), ours, theirs)
    rnnx.save(tmp_path / "state", nn.Tanh(), ours[0])


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_a_state_from_before_the_newer_settings_goes_on(name):
    first = build(rnnx, name, {"weight_decay": 0.3, "lr": 0.05})
    descend(*first, range(5))
    saved = first[0].state_dict()
    for group in saved["param_groups"]:
        del group["maximize"], group["decoupled_weight_decay"]
    assert_goes_on_alike(saved, build(rnnx, name, {"maximize": True}), first)


def test_momentum_that_is_turned_on_late_starts_as_in_pytorch():
    ours, theirs = (build(library, "SGD", {"lr": 0.05, "dampening": 0.5}) for library in (rnnx, torch))
    for optimizer, parameters in (ours, theirs):
        descend(optimizer, parameters, range(3))
        optimizer.param_groups[1]["momentum"] = 0.9
        descend(optimizer, parameters, range(3, 6))
    assert_close(ours[1], theirs[1], 1e-5)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda state: state[0].update(slow_buffer=state[0]["exp_avg"]), "slow_buffer, which would be ignored"),
        (lambda state: state[0].pop("exp_avg_sq"), "no exp_avg_sq"),
        (lambda state: state[0].pop("step"), "no step"),
        (lambda state: state[0].update(step=-1), "step of parameter 0 is -1"),
        (lambda state: state.update({"0": state.pop(0)}), "a state for '0'"),
    ],
)
def test_a_state_that_would_be_read_in_part_is_refused(damage, message):
    adam, parameters = build(rnnx, "Adam", {})
    descend(adam, parameters, range(2))
    saved = adam.state_dict()
    damage(saved["state"])
    with pytest.raises(ValueError, match=message):
        adam.load_state_dict(saved)


@pytest.mark.parametrize("key", ["weight_decy", "learning_rate", "LR", "beta1", "momentum", "maximise"])
def test_a_key_that_looks_like_a_setting_and_does_nothing_warns(key):
    with pytest.warns(UserWarning, match=f"ignores a group's '{key}'"):
        optim.Adam([{"params": rnnx.ones(2, requires_grad=True), key: 0.5}])


@pytest.mark.filterwarnings("error")
def test_a_users_own_keys_are_kept_in_silence():
    own = {"name": "head", "lr_scale": 2, "initial_lr": 0.1, "max_momentum": 0.9, "foreach": True}
    first, second = (optim.SGD([{"params": rnnx.ones(2, requires_grad=True), **keys}]) for keys in (own, {}))
    second.load_state_dict(first.state_dict())
    assert own.items() <= second.param_groups[0].items()


@pytest.mark.filterwarnings("error")
def test_setting_one_rate_for_groups_whose_rates_differ_warns():
    sgd, _ = build(rnnx, "SGD", {"lr": 1e-4})
    with pytest.warns(UserWarning, match=r"rates differed, \[0.01, 0.0001\]"):
        sgd.lr *= 0.5
    sgd.lr *= 0.5
    assert [group["lr"] for group in sgd.param_groups] == [0.0025, 0.0025]


def test_the_rate_can_be_set_and_the_model_moved(device):
    with rnnx.use("numpy"):
        model = nn.Linear(1, 1, bias=False)
    sgd, start = optim.SGD(model.parameters(), lr=1, momentum=0.5), model.weight.item()
    model.weight.grad = [[1]]
    sgd.step()
    model.to(device)
    sgd.lr = 2
    sgd.step()
    assert model.weight.item() == pytest.approx(start - 1 - 2 * 1.5)


@pytest.mark.parametrize("max_norm, norm_type", [(1, 2), (1000, 2), (1, 1), (0.5, np.inf)])
def test_clipping_agrees_with_pytorch(device, max_norm, norm_type):
    results = []
    for library, clip in ((rnnx, optim.clip_grad_norm_), (torch, torch.nn.utils.clip_grad_norm_)):
        parameters = build(library, "SGD", {})[1]
        sum((p**3).sum() for p in parameters[:2]).backward()
        results.append([clip(iter(parameters), max_norm, norm_type), *(p.grad for p in parameters[:2])])
    assert_close(*results, 1e-5)


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda p: optim.SGD([]), "got none"),
        (lambda p: optim.SGD([p], lr=-1), "lr.*got -1"),
        (lambda p: optim.SGD([p], nesterov=True), "momentum"),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), "betas"),
        (lambda p: optim.Adam([{"params": [p]}, {"params": [p]}]), "only one group"),
        (lambda p: optim.Adam([p * 2]), "computed tensor"),
        (lambda p: optim.Adam([p]).load_state_dict(optim.SGD([p]).state_dict()), "no setting for betas"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action(rnnx.ones(2, requires_grad=True))

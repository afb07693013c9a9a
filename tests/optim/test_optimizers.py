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


@pytest.mark.parametrize("source", [rnnx, torch])
@pytest.mark.parametrize("name, options", CASES)
def test_goes_on_from_a_state_dict(source, name, options):
    first, second = build(source, name, options), build(rnnx, name, {})
    descend(*first, range(5))
    second[0].load_state_dict(first[0].state_dict())
    for new, old in zip(second[1], first[1], strict=True):
        new.copy_(old)
    descend(*first, range(5, 10))
    descend(*second, range(5, 10))
    assert_close(second[1], first[1], 1e-5)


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

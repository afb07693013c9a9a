"""The Python loop that every scan is held to, and each framework's spelling of a few things."""

import dataclasses
from typing import NamedTuple

import numpy as np

import rnnx
from tests.helpers import array, library, normal

torch = library("torch")


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Box:
    left: object
    right: object


def mapped(function, *trees):
    """Independent of rnnx's own trees."""
    tree = trees[0]
    assert all(type(other) is type(tree) for other in trees) or hasattr(tree, "shape")
    if isinstance(tree, Box):
        return Box(*(mapped(function, *(getattr(own, name) for own in trees)) for name in ("left", "right")))
    if isinstance(tree, dict):
        assert all(own.keys() == tree.keys() for own in trees)
        return {key: mapped(function, *(own[key] for own in trees)) for key in sorted(tree)}
    if isinstance(tree, (tuple, list)):
        parts = [mapped(function, *own) for own in zip(*trees, strict=True)]
        return Pair(*parts) if isinstance(tree, Pair) else type(tree)(parts)
    return None if tree is None else function(*trees)


def leaves(tree):
    found = []
    mapped(found.append, tree)
    return found


class Torch:
    lib, scan = torch, staticmethod(rnnx.interop.scan)

    def __init__(self, place="cpu"):
        self.place = place

    def tensor(self, values, learns=False):
        return torch.tensor(np.array(values), requires_grad=learns, device=self.place)

    def linear(self, weight, bias):
        layer = torch.nn.Linear(*weight.shape[::-1], device=self.place)
        layer.load_state_dict({"weight": self.tensor(weight), "bias": self.tensor(bias)})
        return layer


class Ours:
    lib, scan = rnnx, staticmethod(rnnx.scan)

    def tensor(self, values, learns=False):
        return rnnx.tensor(np.array(values), requires_grad=learns)

    def linear(self, weight, bias):
        layer = rnnx.nn.Linear(*weight.shape[::-1])
        layer.load_state_dict({"weight": weight, "bias": bias})
        return layer


def on_host(tensor):
    return array(tensor.cpu() if isinstance(tensor, torch.Tensor) else tensor)


def python_loop(step, init, xs=None, *, steps=None, batch_first=False, reverse=False, until=None, **masks):
    """In PyTorch, on all the rows. Also gives the (steps, batch) flags of the steps that were live."""

    def by_step(tensor):
        return tensor.transpose(0, 1) if batch_first else tensor

    def where(rows, chosen, other):
        return torch.where(rows.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)

    xs = mapped(by_step, xs)
    length, batch = leaves(xs)[0].shape[:2] if leaves(xs) else (steps, len(leaves(init)[0]))
    live, reset = torch.ones(length, batch, dtype=bool), torch.zeros(length + 1, batch, dtype=bool)
    if masks.get("lengths") is not None:
        live &= torch.arange(length)[:, None] < torch.as_tensor(masks["lengths"])
    if masks.get("mask") is not None:
        live &= by_step(torch.as_tensor(masks["mask"]))
    if masks.get("reset") is not None:
        reset[:length] = by_step(torch.as_tensor(masks["reset"]))

    state, ys, stopped = init, [None] * length, torch.zeros(batch, dtype=bool)
    for t in range(length)[:: -1 if reverse else 1]:
        state = mapped(lambda old, t=t: where(reset[t + reverse], torch.zeros_like(old), old), state)
        live[t] &= ~stopped
        rows = live[t].clone()
        new, y = step(state, mapped(lambda x, t=t: x[t], xs))
        state = mapped(lambda a, b, rows=rows: where(rows, a, b), new, state)
        ys[t] = mapped(lambda a, rows=rows: where(rows, a, torch.zeros_like(a)), y)
        if until is not None:
            stopped = stopped | (rows & until(state))
    return (state, mapped(lambda *parts: torch.stack(parts, int(batch_first)), *ys)), live.numpy()


def gradients_of(framework, results, sources):
    """Of a loss that depends on each float of the results in its own way."""
    for source in sources:
        source.grad = None
    floats = [(number, y) for number, y in enumerate(leaves(results)) if y.requires_grad]
    if floats:
        sum((y * framework.tensor(normal(*y.shape, seed=number))).sum() for number, y in floats).backward()
    return [np.zeros(source.shape) if source.grad is None else on_host(source.grad) for source in sources]

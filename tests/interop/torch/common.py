"""A PyTorch cell's own loop, a row and a step at a time, which every fused call is held to."""

import warnings

import numpy as np

import rnnx
from rnnx.interop import fuse
from tests.helpers import assert_close, flatten, library, normal, weighted_sum

torch = library("torch")
nn, F = torch.nn, torch.nn.functional
STEPS, BATCH, INPUTS, HIDDEN = 5, 3, 4, 6


class Peephole(nn.Module):
    def __init__(self):
        super().__init__()
        self.wx, self.wh = nn.Linear(INPUTS, 2 * HIDDEN), nn.Linear(HIDDEN, 2 * HIDDEN, bias=False)
        self.peep = nn.Parameter(torch.randn(HIDDEN))

    def forward(self, x, state):
        h, c = state
        f, g = (self.wx(x) + self.wh(h)).chunk(2, -1)
        f = torch.sigmoid(f + self.peep.exp() * c)
        c = f * c + (1 - f) * g
        return c.tanh(), c


class Written(nn.Module):
    """An Elman cell whose activation is `function(self, a, h)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.wx, self.wh = function, nn.Linear(INPUTS, HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, h):
        return self.function(self, self.wx(x) + self.wh(h), h)


def peephole(**options):
    torch.manual_seed(0)
    return fuse(Peephole(), (HIDDEN, HIDDEN), **options)


def leaf(*shape, seed=0):
    return torch.tensor(normal(*shape, seed=seed), requires_grad=True)


def sequence():
    return leaf(STEPS, BATCH, INPUTS)


def flags():
    mask = normal(STEPS, BATCH) > -0.5
    mask[2] = False
    return {"mask": torch.tensor(mask), "reset": torch.tensor(normal(STEPS, BATCH, seed=1) > 0.6)}


def own_loop(layer, x, state=None, mask=None, reset=None):
    single, order = not isinstance(layer.state_size, tuple), range(len(x))[:: -1 if layer.reverse else 1]
    zeros = [x.new_zeros(1, *np.atleast_1d(size)) for size in ([layer.state_size] if single else layer.state_size)]
    rows, finals = [], []
    for row in range(x.shape[1]):
        states = zeros if state is None else [part[row : row + 1] for part in flatten(state)]
        outputs = [x.new_zeros(1, layer.output_size or zeros[0].shape[1])] * len(x)
        for t in order:
            if reset is not None and t + layer.reverse < len(x) and reset[t + layer.reverse, row]:
                states = zeros
            if mask is None or mask[t, row]:
                copies = [part.clone() for part in states]
                result = flatten(layer.module(x[t, row : row + 1], copies[0] if single else tuple(copies)))
                outputs[t], states = result[0], result[bool(layer.output_size) :]
        rows.append(torch.stack(outputs))
        finals.append(states)
    return torch.cat(rows, 1), [torch.cat(parts) for parts in zip(*finals, strict=True)]


def gradients(results, leaves):
    loss = weighted_sum(results)
    return torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else []


def assert_same(got, want, leaves, tolerance=1e-4):
    assert_close(got, want, tolerance)
    ours, theirs = gradients(got, leaves), gradients(want, leaves)
    assert_close(ours or [torch.zeros_like(leaf) for leaf in leaves], theirs or list(map(torch.zeros_like, leaves)))


def check(layer, x=None, state=None, fused=True, **options):
    """Its path, its results and all its gradients."""
    x = sequence() if x is None else x
    (record,) = rnnx.explain(layer, x, state, **options)
    assert (record.path != "stepwise") == fused, record.reason
    with warnings.catch_warnings():
        warnings.simplefilter("error" if fused else "ignore")
        got = layer(x, state, **options)
    leaves = [t for t in (x, *flatten(state), *layer.parameters()) if t is not None and t.requires_grad]
    assert_same(got, own_loop(layer, x, state, **options), leaves)
    return record.reason

"""A contraction with an outer product never forms it."""

from unittest import mock

import pytest
import torch

import rnnx
from tests.helpers import assert_close, normal

HEADS, SIZE = 3, 10
# Each takes a state of (batch, heads, size, size), a column, a row, and a number for each head.
PRODUCTS = {
    "on the right": lambda s, a, b, c: s @ (a @ b),
    "on the left": lambda s, a, b, c: (a * b) @ s,
    "scaled": lambda s, a, b, c: s @ (c * (a @ b) * 0.5),
    "transposed": lambda s, a, b, c: s @ (b.mT @ a.mT).mT,
    "of one vector": lambda s, a, b, c: s @ (a @ a.mT) * b,
    "shared by the heads": lambda s, a, b, c: s @ (a[:, :1] @ b[:, 1:2]),
    "twice": lambda s, a, b, c: (a @ b) @ s @ (b.mT @ a.mT),
    "of two": lambda s, a, b, c: (a @ b) @ (a @ a.mT),
    "flipped": lambda s, a, b, c: s @ (a.flip(2) @ b.flip(1)),
}


def looped(step, s, inputs):
    outputs = []
    for x in zip(*inputs, strict=True):
        s, y = step(s, x)
        outputs.append(y)
    return s, torch.stack(outputs)


def train(lib, scan, product):
    def step(s, x):
        s = (s + product(s, *x) / SIZE).tanh()
        return s, s.sum(-1)

    shapes = [(2, HEADS, SIZE, SIZE), (4, 2, HEADS, SIZE, 1), (4, 2, HEADS, 1, SIZE), (4, 2, HEADS, 1, 1)]
    leaves = [
        lib.tensor(normal(*shape, seed=n) / 2, dtype=lib.float32, requires_grad=True) for n, shape in enumerate(shapes)
    ]
    _, y = scan(step, leaves[0], tuple(leaves[1:]))
    y.square().sum().backward()
    return [each.detach().numpy() for each in (y, *(leaf.grad for leaf in leaves[:3]))]


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_no_stage_is_larger_than_the_state_and_the_results_are_pytorchs(product):
    with rnnx.use("numpy") as device, mock.patch.object(device, "run_loop", wraps=device.run_loop) as spy:
        assert_close(train(rnnx, rnnx.scan, product), train(torch, looped, product), 1e-4)
    assert max(stage.units for call in spy.call_args_list for stage in call.args[0].stages) == HEADS * SIZE * SIZE

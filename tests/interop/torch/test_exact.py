"""What PyTorch computes exactly, or at the ends of a float's range, a fused cell does too."""

import itertools
import math

import pytest

from rnnx.interop import fuse
from tests.interop.torch.common import nn, torch

SIZES = [0, 0.1, 1, 2.5, 24.3, 1.7e9, 3e38, math.inf]
FLOATS = [*SIZES, *(-size for size in SIZES), math.nan]


class Pointwise(nn.Module):
    """Of the two columns of the input. With `in_loop`, the first depends on the state, so nothing is hoisted."""

    def __init__(self, function, in_loop=False):
        super().__init__()
        self.function, self.in_loop = function, in_loop

    def forward(self, x, h):
        first, second = x.chunk(2, 1)
        return self.function(first + h if self.in_loop else first, second).to(h.dtype)


def fused_and_plain(function, pairs, in_loop=False, device=None):
    cell, x = Pointwise(function, in_loop), torch.as_tensor(pairs)
    y = fuse(cell, 1, device=device)(x[None])[0][0]
    return y, cell(x, torch.zeros_like(y))


def assert_equal(got, want, rtol=0):
    torch.testing.assert_close(got, want, rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.core
@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize("function", [torch.fmod, torch.remainder])
def test_a_remainder_is_exact(device, function, in_loop):
    assert_equal(*fused_and_plain(function, list(itertools.product(FLOATS, FLOATS)), in_loop, device))


@pytest.mark.parametrize("dividend, divisor, rest", [(1.7e9, 24.3, 22.67), (1.0, 0.1, 0.1)])
def test_fmod_by_a_number(dividend, divisor, rest):
    got, want = fused_and_plain(lambda a, _: torch.fmod(a, divisor), [(dividend, 0)], in_loop=True)
    assert got == want and got.item() == pytest.approx(rest, abs=0.005)


def test_fmod_has_pytorchs_gradients():
    x = torch.tensor([(7.5, 2), (-7.5, 2), (7.5, -2), (1, 0.1), (0.3, 4)], requires_grad=True)
    assert_equal(*(torch.autograd.grad(y.sum(), x) for y in fused_and_plain(torch.fmod, x, in_loop=True)))


@pytest.mark.parametrize(
    "function",
    [
        torch.fmod,
        torch.remainder,
        lambda a, b: torch.div(a, b, rounding_mode="trunc") % 1000,
        lambda a, b: torch.div(a, b, rounding_mode="floor") % 1000,
    ],
)
def test_large_integers_divide_exactly(function):
    pairs = itertools.product([1_700_000_123, -1_700_000_123, 2**60 + 1, -6, 0], [7, -7, 86_400])
    assert_equal(*fused_and_plain(function, list(pairs)))


@pytest.mark.parametrize(
    "function, values",
    [
        (torch.exp2, [float(n) for n in range(-120, 128)]),
        (torch.log2, [2.0**n for n in range(-120, 120)]),
        (torch.log10, [10.0**n for n in range(11)]),
    ],
)
def test_whole_powers_and_their_logarithms_are_exact(function, values):
    assert_equal(*fused_and_plain(lambda a, _: function(a), [(value, 0) for value in values], in_loop=True))


@pytest.mark.parametrize(
    "function", [torch.xlogy, lambda a, _: a.asinh(), lambda a, _: a.log2(), lambda a, _: a.log10()]
)
def test_the_ends_of_the_range(function):
    assert_equal(*fused_and_plain(function, list(itertools.product(FLOATS, FLOATS)), device="numpy"), rtol=1e-6)

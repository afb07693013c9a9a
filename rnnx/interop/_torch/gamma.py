"""Draws from the gamma and Dirichlet distributions, of which PyTorch makes Beta, Chi2 and StudentT too.

Their gradients are implicit (Figurnov et al., 2018): a sample moves with its concentration so as to keep its quantile.
That speed is an integral of the score over one of the sample's tails, which is taken by quadrature.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.convert import as_floats, as_tensor
from rnnx._ops.function import BuiltInFunction
from rnnx._ops.pointwise import minimum, where
from rnnx._ops.sampling import rand_like, randn_like

_TRIES = 6  # each is accepted 19 times in 20, so all fail less often than the noise's smallest step

# A double-exponential rule for integrands on (0, inf) that decay on a scale of about 1.
_SPACING = 0.25
_GRID = np.arange(-3, 5, _SPACING)
_POINTS = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _SPACING * _POINTS * (1 + np.exp(-_GRID))


def _digamma(x: Tensor) -> Any:
    """Of positive numbers: an asymptotic series at x + 10."""
    far = x + 10
    square = 1 / (far * far)
    series = square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square * (1 / 240 - square / 132))))
    return far.log() - 0.5 / far - series - sum(1 / (x + k) for k in range(10))


def _log_of_draw(concentration: Tensor) -> Tensor:
    """By Marsaglia and Tsang's rejection, with all the tries at once. Below 1, a draw at one more is scaled down."""
    a = concentration.detach()
    is_small = a < 1
    d = where(is_small, a + 1, a) - 1 / 3
    wide = d.unsqueeze(-1).expand(*d.shape, _TRIES)
    step = randn_like(wide) / (9 * wide).sqrt()
    # The logarithm of the chance to accept. Its leading terms cancel, so a small step takes their series.
    exact = 3 * step.log1p() - step * (3 - step * (1.5 - step))
    series = step.square().square() * (-0.75 + step * (0.6 - step * (0.5 - step * 3 / 7)))
    accepts = rand_like(wide).log() < wide * where(step.abs() < 0.1, series, exact)
    chosen = 0 * d
    for is_accepted, candidate in zip(accepts.unbind(-1), step.unbind(-1), strict=True):
        chosen = where(is_accepted, candidate, chosen)
    result: Tensor = d.log() + 3 * chosen.log1p() + where(is_small, (-rand_like(d)).log1p() / a, 0)
    return result


def _integral(integrand: Callable[[Tensor], Any], rate: Tensor) -> Any:
    """From 0 to infinity. The integrand is given points on one more axis, and decays at about this `rate`."""
    points, weights = (as_tensor(values.astype(rate.dtype), rate) for values in (_POINTS, _WEIGHTS))
    return (integrand(points / rate) * weights).sum(-1) / rate.squeeze(-1)


def _gamma_gradient(concentration: Tensor, x: Tensor) -> Any:
    """dx / dconcentration, over the tail of log(x) that leads away from the mode."""
    a, wide = concentration.unsqueeze(-1), x.unsqueeze(-1)
    is_lower, score = wide < a + 1, wide.log() - _digamma(a)

    def integrand(distance: Tensor) -> Any:
        moved = where(is_lower, -distance, distance.clamp(max=80))  # whose exponential stays finite
        return where(is_lower, -(score + moved), score + moved) * (a * moved - wide * moved.expm1()).exp()

    lower_rate = (a - wide).relu() + minimum(a, wide.sqrt())
    return x * _integral(integrand, where(is_lower, lower_rate, wide - a + wide.sqrt()))


def _dirichlet_gradient(x: Tensor, alpha: Tensor, total: Tensor) -> Any:
    """As PyTorch's: dx / dalpha over 1 - x, for x from Beta(alpha, total - alpha). The tails are those of logit(x)."""
    wide, a, both = (part.unsqueeze(-1) for part in (x, alpha, total))
    is_lower, score = wide < (a + 1) / (both + 2), wide.log() - _digamma(a) + _digamma(both)
    share, own = where(is_lower, wide, 1 - wide), where(is_lower, a, both - a)

    def integrand(distance: Tensor) -> Any:
        shrunk = (share * (-distance).expm1()).log1p()
        return where(is_lower, distance + shrunk - score, score - shrunk) * (-own * distance - both * shrunk).exp()

    rate = (own - both * share).relu() + minimum(own, (both * wide * (1 - wide)).sqrt())
    return x * _integral(integrand, rate)


class _Drawn(BuiltInFunction):
    """Gives a draw from the gamma distribution its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, concentration: Tensor) -> Tensor:
        ctx.x, ctx.concentration = x, concentration
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return None, g * _gamma_gradient(ctx.concentration, ctx.x)


def _standard_gamma(concentration: Tensor) -> Any:
    tiny = float(np.finfo(concentration.dtype).tiny)
    return _Drawn.apply(_log_of_draw(concentration).exp().clamp(min=tiny), concentration)


def _sample_dirichlet(concentration: Tensor) -> Tensor:
    limits = np.finfo(concentration.dtype)
    return _log_of_draw(concentration).softmax(-1).clamp(float(limits.tiny), 1 - float(limits.epsneg))


def _digamma_of_any(x: Tensor) -> Any:
    """Below zero, by reflection. It has a pole at each integer there."""
    x = as_floats(x)
    angle = math.pi * where(x > 0, 0.5, x - x.round())
    reflection = where(x > 0, 0, math.pi * angle.cos() / angle.sin())
    return where((x < 0) & (angle == 0), math.nan, _digamma(where(x > 0, x, 1 - x)) - reflection)


BY_NAME: dict[str, Callable[..., Any]] = {
    "_standard_gamma": _standard_gamma,
    "_standard_gamma_grad": _gamma_gradient,
    "_sample_dirichlet": _sample_dirichlet,
    "_dirichlet_grad": _dirichlet_gradient,
    "digamma": _digamma_of_any,
}

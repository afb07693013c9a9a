"""PyTorch's random functions that rnnx lacks, with the checks that PyTorch makes of their arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from rnnx._core import Tensor
from rnnx._core.convert import as_floats
from rnnx._ops.checks import require
from rnnx._ops.sampling import rand, rand_like, randint, randn, randn_like


def _check(holds: Tensor | bool, rule: str) -> None:
    if isinstance(holds, Tensor):
        require(holds, rule)
    elif not holds:
        raise ValueError(rule)


def _normal(mean: Any, std: Any = 1.0, size: Sequence[int] | None = None, *, dtype: Any = None) -> Any:
    """PyTorch passes no gradient through this draw, as it does through `Normal.rsample`."""
    _check(std >= 0, "normal needs a std that is neither negative nor NaN.")
    noise = randn_like(mean + std) if size is None else randn(size, dtype=dtype)
    return (mean + std * noise).detach()


def fill_normal(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Any:
    return _normal(mean, std, x.shape, dtype=x.dtype)


def fill_bernoulli(x: Tensor, p: Any = 0.5) -> Any:
    _check((p >= 0) & (p <= 1), "bernoulli_ needs chances from 0 to 1.")
    return rand(x.shape) < p


def _uniform(x: Tensor, low: float = 0.0, to: float = 1.0) -> Any:
    _check(low <= to, "uniform_ needs a start that is not above its end.")
    return low + (to - low) * rand_like(x)


def _exponential(x: Tensor, lambd: float = 1.0) -> Any:
    _check(lambd > 0, "exponential_ needs a positive rate.")
    return -(-rand_like(x)).log1p() / lambd


def _cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Any:
    _check(sigma > 0, "cauchy_ needs a positive sigma.")
    angle = math.pi * (rand_like(x) - 0.5)
    return median + sigma * angle.sin() / angle.cos()


def _geometric(x: Tensor, p: float) -> Any:
    _check(0 < p < 1, "geometric_ needs a chance between 0 and 1.")
    return (_exponential(as_floats(x)) / -math.log1p(-p)).floor() + 1


def _log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0) -> Any:
    _check(std > 0, "log_normal_ needs a positive std.")
    return fill_normal(x, mean, std).exp()


def _sized(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch also takes the sizes by name."""
    return lambda *sizes, size=None, **options: draw(*(sizes if size is None else [size]), **options)


def _randint_like(x: Tensor, *ends: Any, dtype: Any = None, **named_ends: Any) -> Tensor:
    options: dict[str, Any] = {**named_ends, "size": x.shape}
    return randint(*ends, **options).to(dtype=x.dtype if dtype is None else dtype)


BY_NAME: dict[str, Callable[..., Any]] = {
    "normal": _normal,
    "uniform": _uniform,
    "exponential": _exponential,
    "cauchy": _cauchy,
    "geometric": _geometric,
    "log_normal": _log_normal,
    "rand": _sized(rand),
    "randn": _sized(randn),
    "random": _randint_like,
    "randint": randint,
    "randint_like": _randint_like,
}

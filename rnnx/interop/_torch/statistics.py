"""What `torch.distributions` and PyTorch's pointwise losses compute with, spelled in rnnx's operations."""

from __future__ import annotations

import inspect
import math
import traceback
from collections.abc import Callable
from typing import Any

from rnnx._compiler.frontend.captures import MIXES_ROWS
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._ops.checks import require
from rnnx._ops.pointwise import where
from rnnx.nn import functional

_VALIDATORS = ("torch.distributions.distribution", "torch.distributions.geometric")


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction != "none":
        raise Untraceable(f"{MIXES_ROWS}, in a loss without reduction='none'")
    return losses


def _binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    hits = target if pos_weight is None else target * pos_weight
    losses = -hits * functional.logsigmoid(x) - (1 - target) * functional.logsigmoid(-x)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _mse_loss(
    x: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    losses = (x - target).square()
    return _reduced(losses if weight is None else losses * weight, reduction)


def validated(valid: Tensor) -> bool:
    """A distribution checks its arguments with this. The cell goes on as if they held, and the call raises."""
    rule = "A distribution in a fused cell got a parameter or a value outside its constraint, such as NaN."
    require(valid, f"{rule} A loop over step() names it.")
    return True


def is_validating() -> bool:
    """Whether a distribution's check has called the translator.

    Those of a matrix branch on a plain `all`, and up to PyTorch 2.5 every one ends in that.
    """
    packages = ("rnnx.", "torch._dynamo.", "torch.overrides", "torch.distributions.constraints")
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((name for name in modules if not name.startswith(packages)), "") in _VALIDATORS


BY_NAME: dict[str, Callable[..., Any]] = {
    "_is_all_true": validated,
    "xlogy": lambda x, other: x * where((x == 0) & ((other <= 0) | (other == math.inf)), 1, other).log(),
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "mse_loss": _mse_loss,
}

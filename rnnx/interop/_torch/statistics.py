"""What `torch.distributions` and PyTorch's pointwise losses compute with, spelled in rnnx's operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rnnx import Tensor, where
from rnnx._compiler.symbolic import Untraceable
from rnnx.nn import functional


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction != "none":
        raise Untraceable("its loss mixes the rows of the batch, where reduction='none' would not")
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


BY_NAME: dict[str, Callable[..., Any]] = {
    # A distribution checks its arguments with this. A fused loop cannot raise, so it is as with validate_args=False.
    "_is_all_true": lambda valid: True,
    "xlogy": lambda x, other: x * where((x == 0) & ((other <= 0) | (other == math.inf)), 1, other).log(),
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "mse_loss": _mse_loss,
}

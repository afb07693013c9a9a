"""The activations that a recurrent layer knows by name."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rnnx._core import Tensor
from rnnx._core.convert import as_tensor
from rnnx._ops.pointwise import apply, relu, sigmoid, softplus, tanh, where

Activation = str | Callable[[Tensor], Tensor]


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return where(x > 0, x, alpha * apply("expm1", x.clip(max=0)))


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return where(x > 0, x, negative_slope * x)


def gelu(input: Any, approximate: str = "none") -> Tensor:
    """x times the normal distribution's chance of less than x. approximate="tanh" estimates that by a tanh.

    As `torch.nn.functional.gelu`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([1.0, -2.0, 3.0])
        y = F.gelu(x)
        assert rnnx.allclose(y, rnnx.tensor([0.8413, -0.0455, 2.996]), atol=1e-4)
        ```
    """
    x = as_tensor(input)
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    if approximate != "none":
        raise ValueError(f"gelu's approximate must be 'none' or 'tanh'; got {approximate!r}.")
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


BY_NAME: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": tanh,
    "sigmoid": sigmoid,
    "relu": relu,
    "softplus": softplus,
    "softsign": lambda x: x / (1 + x.abs()),
    "hard_sigmoid": lambda x: (x / 6 + 0.5).clip(0, 1),
    "hard_tanh": lambda x: x.clip(-1, 1),
    "leaky_relu": leaky_relu,
    "elu": elu,
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "silu": lambda x: x * x.sigmoid(),
    "identity": lambda x: x,
    "linear": lambda x: x,
}


def resolve(activation: Activation) -> Callable[[Tensor], Tensor]:
    if isinstance(activation, str) and activation in BY_NAME:
        return BY_NAME[activation]
    if not callable(activation) or isinstance(activation, type):
        raise ValueError(
            f"An activation must be a function of a tensor, or one of {', '.join(BY_NAME)}; got {activation!r}."
        )
    return activation


def name_of(activation: Activation) -> str:
    return activation if isinstance(activation, str) else getattr(activation, "__name__", type(activation).__name__)

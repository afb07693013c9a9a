"""Gradient clipping."""

from __future__ import annotations

import math
from collections.abc import Iterable

from rnnx._core import Tensor, compute
from rnnx._core.creation import zeros
from rnnx._core.shapes import stack
from rnnx.backends.expr import call, program

_SCALE = program(lambda g, norm, most: g * call("minimum", most / (norm + 1e-6), 1))


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return the norm that they had.

    It does not wait for the device.
    """
    norm_type = float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(f"max_norm must be at least 0 and norm_type above 0; got {max_norm} and {norm_type}.")
    listed = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    gradients = [p.grad for p in listed if p.grad is not None and 0 not in p.shape]
    if not gradients:
        return zeros(())
    device = gradients[0].device
    if math.isinf(norm_type):
        norm = stack([g.abs().amax().to(device) for g in gradients]).amax()
    else:
        powers = [((g if norm_type == 2 else g.abs()) ** norm_type).sum().to(device) for g in gradients]
        norm = stack(powers).sum() ** (1 / norm_type)
    for g in gradients:
        compute.update(_SCALE, [g._array, norm.to(g.device, g.dtype)._array, max_norm], [g._array])
    return norm

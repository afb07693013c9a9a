"""Gradient clipping."""

from __future__ import annotations

import math
from collections.abc import Iterable

from rnnx._core import Tensor, compute
from rnnx._ops.creation import zeros
from rnnx._ops.shapes import stack
from rnnx.backends.array import Array, DType
from rnnx.backends.device import Device
from rnnx.backends.ir.expr import call, program
from rnnx.backends.thresholds import host as thresholds

_SQUARE, _SIZE = program(lambda g: g * g), program(lambda g: call("abs", g))
_FACTOR = program(lambda norm, max_norm: call("minimum", max_norm / (norm + 1e-6), 1))
_SCALE = program(lambda g, factor: g * factor)


def _norm(arrays: list[Array], order: float) -> Tensor:
    """The joint norm of arrays of one device and dtype. They are joined, so that one reduction takes them all."""
    device, dtype = arrays[0].device, arrays[0].dtype
    if len(arrays) > 1 and sum(array.size for array in arrays) > thresholds.CLIP_MAX_JOINED_ELEMENTS:
        halves = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
        return _norm([stack([_norm(half, order) for half in halves])._array], order)
    shapes = [array.shape for array in arrays]
    sizes = Tensor._wrap(compute.side_by_side(_SQUARE if order == 2 else _SIZE, arrays, shapes, device, dtype))
    if math.isinf(order):
        return sizes.amax()
    return (sizes if order == 2 else sizes**order).sum() ** (1 / order)


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scales the gradients in place, so that their joint norm is at most `max_norm`. It does not wait for the device.

    Args:
        parameters: A tensor or several. Those without a gradient are skipped.
        max_norm: The largest norm that is left as it is.
        norm_type: The order of the norm, above 0. It may be infinite.

    Returns:
        The norm that they had, as a tensor without axes.

    Example:
        ```python
        import rnnx
        from rnnx import nn, optim

        weight = nn.Parameter([0.0, 0.0])
        weight.grad = [3.0, 4.0]
        assert optim.clip_grad_norm_(weight, 1.0).item() == 5.0
        assert rnnx.allclose(weight.grad, [0.6, 0.8])
        ```
    """
    norm_type = float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(f"max_norm must be at least 0 and norm_type above 0; got {max_norm} and {norm_type}.")
    listed = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    gradients = [p.grad for p in listed if p.grad is not None and 0 not in p.shape]
    if not gradients:
        return zeros(())
    together: dict[tuple[Device, DType], list[Array]] = {}
    for g in gradients:
        together.setdefault((g.device, g.dtype), []).append(g._array)
    norms = [_norm(arrays, norm_type) for arrays in together.values()]
    norm = norms[0] if len(norms) == 1 else _norm([stack([n.to(norms[0].device) for n in norms])._array], norm_type)
    for (device, dtype), arrays in together.items():
        (factor,) = compute.run(_FACTOR, [norm.to(device, dtype)._array, max_norm], (), dtype)
        compute.update_many(_SCALE, [([array, factor], [array]) for array in arrays])
    return norm

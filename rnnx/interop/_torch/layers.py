"""What PyTorch's layers and activations compute, spelled in rnnx's operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnx._compiler.frontend.captures import MIXES_ROWS
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._ops.creation import ones_like
from rnnx._ops.pointwise import where
from rnnx._ops.sampling import rand_like
from rnnx.nn import functional

Weight = Tensor | None


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _scaled_and_shifted(x: Tensor, weight: Weight, bias: Weight) -> Tensor:
    x = x if weight is None else x * _by_channel(weight, x)
    return x if bias is None else x + _by_channel(bias, x)


def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Weight = None,
    bias: Weight = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        raise Untraceable(f"{MIXES_ROWS}, in a batch norm")
    normal = (x - _by_channel(running_mean, x)) * _by_channel((running_var + eps).rsqrt(), x)
    return _scaled_and_shifted(normal, weight, bias)


def _group_norm(x: Tensor, num_groups: int, weight: Weight = None, bias: Weight = None, eps: float = 1e-5) -> Tensor:
    groups = x.reshape(len(x), num_groups, -1)
    return _scaled_and_shifted(functional.layer_norm(groups, groups.shape[-1], eps=eps).reshape(x.shape), weight, bias)


def _rms_norm(x: Tensor, normalized_shape: Sequence[int], weight: Weight = None, eps: float | None = None) -> Tensor:
    squares = x.square().mean(range(-len(normalized_shape), 0), keepdim=True)
    normal = x * (squares + (float(np.finfo(x.dtype).eps) if eps is None else eps)).rsqrt()
    return normal if weight is None else normal * weight


def dropout(x: Tensor, p: float = 0.5, training: bool = True, *, train: bool = True) -> Tensor:
    """PyTorch draws a mask at every step, even for a tensor that is the same at all of them."""
    if not (training and train and p):
        return x
    if x._trace is not None:
        return functional.dropout(x, p)
    return where(rand_like(x) < p, 0, x / (1 - p) if p < 1 else 0.0)


def _feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Drops whole channels."""
    if not (train and p):
        return x
    one_each = x[(..., *[slice(1)] * (x.ndim - 2))]
    return x * dropout(ones_like(one_each), p)


def _alpha_dropout(x: Tensor, p: float = 0.5, training: bool = False) -> Tensor:
    if training and p:
        raise Untraceable("it uses alpha dropout in training")
    return x


def _embedding(
    ids: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise Untraceable("its embedding has max_norm, scale_grad_by_freq or sparse")
    return functional.embedding(ids, weight, padding_idx)


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Weight = None) -> Tensor:
    outputs, left, right = weight.shape
    halves = functional.linear(input2, weight.reshape(outputs * left, right)).reshape(*input2.shape[:-1], outputs, left)
    product = (halves * input1.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias


def _gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    noise = -(-rand_like(logits).clamp(min=1e-20).log()).log()
    soft = ((logits + noise) / tau).softmax(dim)
    if not hard:
        return soft
    return (soft == soft.detach().amax(dim, keepdim=True)).to(dtype=soft.dtype) + (soft - soft.detach())


def _hardsigmoid(x: Tensor) -> Tensor:
    return functional.hardtanh(x + 3, 0, 6) / 6


BY_NAME: dict[str, Callable[..., Any]] = {
    "group_norm": _group_norm,
    "rms_norm": _rms_norm,
    "dropout": dropout,
    "feature_dropout": _feature_dropout,
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), _alpha_dropout),
    "embedding": _embedding,
    "bilinear": _bilinear,
    "gumbel_softmax": _gumbel_softmax,
    "pad": lambda x, pad, mode="constant", value=None: functional.pad(x, pad, mode, value),
    "relu6": lambda x: functional.hardtanh(x, 0, 6),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "mish": lambda x: x * x.softplus().tanh(),
    "softsign": lambda x: x / (1 + x.abs()),
    "softmin": lambda x, dim: (-x).softmax(dim),
    "tanhshrink": lambda x: x - x.tanh(),
    "softshrink": lambda x, lambd=0.5: where(x.abs() <= lambd, 0, x - x.sign() * lambd),
    "hardshrink": lambda x, lambd=0.5: where(x.abs() <= lambd, 0, x),
    "celu": lambda x, alpha=1.0: where(x > 0, x, alpha * (where(x > 0, 0, x) / alpha).expm1()),
    "prelu": lambda x, weight: where(x > 0, x, x * _by_channel(weight, x)),
    **dict.fromkeys(("threshold", "_threshold"), lambda x, threshold, value: where(x <= threshold, value, x)),
}

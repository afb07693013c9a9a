"""What PyTorch's layers and activations compute, spelled in rnnx's operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import rnnx
from rnnx import Tensor, where
from rnnx._compiler.symbolic import Untraceable
from rnnx.nn import functional

Weight = Tensor | None


def _products(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Weight, b_hh: Weight) -> tuple[Tensor, Tensor]:
    return functional.linear(x, w_ih, b_ih), functional.linear(h, w_hh, b_hh)


def _summed(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Weight = None, b_hh: Weight = None) -> Tensor:
    of_input, of_state = _products(x, h, w_ih, w_hh, b_ih, b_hh)
    return of_input + of_state


def _lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Any) -> tuple[Tensor, Tensor]:
    h, c = state
    i, f, g, o = _summed(x, h, *weights).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Weight = None, b_hh: Weight = None) -> Tensor:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = (part.chunk(3, -1) for part in _products(x, h, w_ih, w_hh, b_ih, b_hh))
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return n + (x_z + h_z).sigmoid() * (h - n)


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
        raise Untraceable("its batch norm mixes the rows of the batch")
    normal = (x - _by_channel(running_mean, x)) * _by_channel((running_var + eps).rsqrt(), x)
    return _scaled_and_shifted(normal, weight, bias)


def _group_norm(x: Tensor, num_groups: int, weight: Weight = None, bias: Weight = None, eps: float = 1e-5) -> Tensor:
    groups = x.reshape(len(x), num_groups, -1)
    return _scaled_and_shifted(functional.layer_norm(groups, groups.shape[-1], eps=eps).reshape(x.shape), weight, bias)


def _rms_norm(x: Tensor, normalized_shape: Sequence[int], weight: Weight = None, eps: float | None = None) -> Tensor:
    squares = x.square().mean(range(-len(normalized_shape), 0), keepdim=True)
    normal = x * (squares + (float(np.finfo(x.dtype).eps) if eps is None else eps)).rsqrt()
    return normal if weight is None else normal * weight


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, *, train: bool = True) -> Tensor:
    """PyTorch draws a mask at every step, even for a tensor that is the same at all of them."""
    if not (training and train and p):
        return x
    if x._trace is not None:
        return functional.dropout(x, p)
    return where(rnnx.rand_like(x) < p, 0, x / (1 - p) if p < 1 else 0.0)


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


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Weight = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = rnnx.ones(scores.shape[-2:], device=scores.device).tril() != 0
    if attn_mask is None:
        return _dropout(scores.softmax(-1), dropout_p) @ value
    scores = scores + attn_mask if attn_mask.dtype.kind == "f" else where(attn_mask, scores, -math.inf)
    blind = scores.detach().amax(-1, keepdim=True) == -math.inf  # a query that may see nothing gives zeros
    return _dropout(where(blind, 0, where(blind, 0, scores).softmax(-1)), dropout_p) @ value


def _gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    noise = -(-rnnx.rand_like(logits).clamp(min=1e-20).log()).log()
    soft = ((logits + noise) / tau).softmax(dim)
    if not hard:
        return soft
    return (soft == soft.detach().amax(dim, keepdim=True)).to(dtype=soft.dtype) + (soft - soft.detach())


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    rank = max(x1.ndim, x2.ndim)
    first, second = (functional.normalize(x, 2, dim - rank if dim >= 0 else dim, eps) for x in (x1, x2))
    return (first * second).sum(dim)


def _hardsigmoid(x: Tensor) -> Tensor:
    return functional.hardtanh(x + 3, 0, 6) / 6


BY_NAME: dict[str, Callable[..., Any]] = {
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
    "rnn_tanh_cell": lambda *arguments: _summed(*arguments).tanh(),
    "rnn_relu_cell": lambda *arguments: _summed(*arguments).relu(),
    "group_norm": _group_norm,
    "rms_norm": _rms_norm,
    "dropout": _dropout,
    "embedding": _embedding,
    "bilinear": _bilinear,
    "scaled_dot_product_attention": _attention,
    "gumbel_softmax": _gumbel_softmax,
    "cosine_similarity": _cosine_similarity,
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

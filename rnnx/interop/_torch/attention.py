"""PyTorch's attention. Its own multi-head form folds the batch into other axes, which a trace cannot follow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._ops.creation import ones
from rnnx._ops.pointwise import where
from rnnx.interop._torch.layers import Weight, dropout
from rnnx.nn.functional import linear


def _masked(scores: Tensor, mask: Tensor, hides: bool) -> Tensor:
    """A mask of floats is added. One of booleans hides where it equals `hides`."""
    return scores + mask if mask.dtype.kind == "f" else where(mask == hides, -math.inf, scores)


def _chances(scores: Tensor) -> Tensor:
    """A query that may see nothing gets zeros."""
    blind = scores.detach().amax(-1, keepdim=True) == -math.inf
    return where(blind, 0, where(blind, 0, scores).softmax(-1))


def _scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Weight = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = ones(scores.shape[-2:], device=scores.device).tril() != 0
    chances = scores.softmax(-1) if attn_mask is None else _chances(_masked(scores, attn_mask, hides=False))
    return dropout(chances, dropout_p) @ value


def _multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Weight,
    in_bias: Weight,
    bias_k: Weight,
    bias_v: Weight,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Weight,
    *,
    training: bool,
    key_padding_mask: Weight,
    need_weights: bool,
    attn_mask: Weight,
    average_attn_weights: bool,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Its three inputs are (length, batch, features)."""
    if add_zero_attn or query.ndim != 3 or any(t is not None for t in (bias_k, others["static_k"], others["static_v"])):
        raise Untraceable("its attention has no batch, or has keys beside those of its input")
    weights = [others[f"{name}_proj_weight"] for name in "qkv"] if in_weight is None else in_weight.chunk(3)
    biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
    q, k, v = (
        linear(x.transpose(0, 1), weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)  # (batch, heads, length, _)
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
    )
    scores = q @ k.mT / math.sqrt(width // heads)
    if attn_mask is not None:
        scores = _masked(scores, attn_mask.unflatten(0, (-1, heads)) if attn_mask.ndim == 3 else attn_mask, hides=True)
    if key_padding_mask is not None:
        scores = _masked(scores, key_padding_mask[:, None, None], hides=True)
    may_be_blind = not need_weights and (attn_mask is not None or key_padding_mask is not None)
    chances = dropout(_chances(scores) if may_be_blind else scores.softmax(-1), dropout_p, training)
    output = linear((chances @ v).transpose(1, 2).flatten(2), out_weight, out_bias).transpose(0, 1)
    return output, None if not need_weights else chances.mean(1) if average_attn_weights else chances


BY_NAME: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _scaled_dot_product,
    "multi_head_attention_forward": _multi_head,
}

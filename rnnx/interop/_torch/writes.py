"""PyTorch's assignments, each as the tensor that it leaves behind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._ops.checks import check_ids
from rnnx._ops.creation import arange, full_like, zeros_like
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import cat
from rnnx.backends.array import BOOL
from rnnx.backends.runtime.ids import Bounds
from rnnx.interop._torch.spellings import cast, sliced

_SCATTER_RULE = "scatter's index into an axis of size {size} must be from {low} to {last}; got {id}. Check dim."


def _copy(x: Tensor, value: Any) -> Tensor:
    return cast(value, x.dtype).expand(x.shape) if isinstance(value, Tensor) else full_like(x, value)


def is_basic(key: Any) -> bool:
    """Whether an index has only integers, slices without a step, and `...`."""
    entries = key if isinstance(key, tuple) else (key,)
    return all(e is ... or type(e) is int or (isinstance(e, slice) and e.step in (None, 1)) for e in entries)


def gathers(key: Any) -> bool:
    """Whether an index has a list or a tensor with axes, so that what it picks is a copy."""
    entries = key if isinstance(key, tuple) else (key,)
    return any(isinstance(entry, list) or getattr(entry, "ndim", 0) for entry in entries)


def _spliced(x: Tensor, spans: Sequence[range], value: Tensor, axis: int = 0) -> Tensor:
    if axis == x.ndim:
        return value
    span = spans[axis]
    parts = [sliced(x, axis, slice(span.start))] if span.start else []
    parts.append(_spliced(sliced(x, axis, slice(span.start, span.stop)), spans, value, axis + 1))
    parts += [sliced(x, axis, slice(span.stop, None))] if span.stop < x.shape[axis] else []
    return cat(parts, axis) if len(parts) > 1 else parts[0]


def with_item(x: Tensor, key: Any, value: Any) -> Tensor:
    """What x is after `x[key] = value`."""
    if isinstance(key, Tensor) and key.dtype == BOOL and not getattr(value, "ndim", 0):
        return cast(where(key.reshape(*key.shape, *[1] * (x.ndim - key.ndim)), value, x), x.dtype)
    if not is_basic(key):
        raise Untraceable("it assigns by an index that is neither a slice nor a mask with one number")
    entries = list(key) if isinstance(key, tuple) else [key]
    position = entries.index(...) if ... in entries else len(entries)
    entries[position : position + 1] = [slice(None)] * (x.ndim - len(entries) + (... in entries))
    picked = [range(size)[entry] for size, entry in zip(x.shape, entries, strict=True)]
    spans = [range(entry, entry + 1) if isinstance(entry, int) else entry for entry in picked]
    return _spliced(x, spans, _copy(x[key], value).reshape([len(span) for span in spans]))


def with_gradient_of(x: Any, value: Any) -> Any:
    """What x is after `x.detach().copy_(value)`."""
    return value.detach() + where(x.isfinite(), x - x.detach(), 0)


def _scatter(x: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, adds: bool = False) -> Tensor:
    """An entry of the index at a time, so that the last of equal ones wins, as on PyTorch's CPU."""
    axis, given = dim % x.ndim, value if src is None else src
    if index.dtype.kind != "i":
        raise TypeError(f"scatter needs an index of integers; got {index.dtype}")
    if any(index.shape[other] != x.shape[other] for other in range(x.ndim) if other != axis):
        raise Untraceable("it scatters to only a part of a tensor")
    check_ids(index, Bounds(_SCATTER_RULE, x.shape[axis]))
    indices = arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (x.ndim - 1 - axis))
    for k, chosen in enumerate(index.split(1, axis)):
        part = sliced(given, axis, slice(k, k + 1)) if getattr(given, "ndim", 0) else given
        x = cast(where(chosen == indices, x + part if adds else part, x), x.dtype)
    return x


BY_NAME: dict[str, Callable[..., Any]] = {
    "copy": _copy,
    "fill": _copy,
    "zero": zeros_like,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, adds=True),
}

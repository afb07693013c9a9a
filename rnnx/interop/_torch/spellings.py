"""PyTorch's tensor operations that rnnx lacks or calls with other arguments, each spelled in those that it has."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from string import ascii_lowercase
from typing import Any

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._core.convert import as_floats, broadcast_shapes
from rnnx._ops.arithmetic import isclose
from rnnx._ops.checks import check_ids, require
from rnnx._ops.creation import eye, full_like
from rnnx._ops.einsum import einsum
from rnnx._ops.pointwise import divided, dtypes, maximum, where
from rnnx._ops.shapes import cat, stack
from rnnx._ops.statistics import std, var
from rnnx.backends.array import BOOL, FLOAT64, INT32, DType
from rnnx.backends.runtime.ids import Bounds


def cast(x: Tensor, dtype: DType | None) -> Tensor:
    return x.bool() if dtype is not None and dtype == BOOL else x.to(dtype=dtype)


def _scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, (int, float)) and factor == 1 else x * factor


def _trunc(x: Tensor) -> Tensor:
    return where(x < 0, x.ceil(), x.floor())


def _divided(op: str, x: Any, other: Any) -> Tensor:
    """PyTorch refuses to divide an integer by zero, where rnnx gives zero."""
    if isinstance(other, Tensor) and dtypes(op, [x, other])[0].kind != "f":
        require(other != 0, "Integers cannot be divided by zero, as a fused cell did.")
    return divided(op, x, other)


def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return _divided("floor_divide", x, other)
    if rounding_mode != "trunc":
        raise ValueError(f"rounding_mode must be None, 'trunc' or 'floor'; got {rounding_mode!r}.")
    if dtypes("fmod", [x, other])[0].kind == "f":
        return _trunc(x / other)
    return (x - _divided("fmod", x, other)) // other  # a float would round a large integer


def _addmm(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product: Tensor = _scaled(left @ right, alpha)
    return product + _scaled(x, beta) if beta else product


def _has_minus(x: Tensor) -> Tensor:
    """True of -0.0 too."""
    return (x < 0) | (1 / x.detach() < 0)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The smaller over the larger, which keeps the quotient and its gradient finite. At the origin it has none."""
    steep, turn = y.abs() > x.abs(), where(_has_minus(y), full_like(y, -math.pi), math.pi)
    larger = where(steep, y, x)
    angle = (where(steep, x, y) / where(larger == 0, math.inf, larger)).atan()
    return where(steep, turn / 2 - angle, where(_has_minus(x), angle + turn, angle))


def _hypot(x: Tensor, other: Tensor) -> Tensor:
    """In units of the larger, since the squares themselves may overflow or vanish."""
    larger = maximum(x.abs(), other.abs()).detach()
    unit = where((larger == 0) | (larger == math.inf), 1, larger)
    return ((x / unit).square() + (other / unit).square()).sqrt() * unit


def _erfc(x: Tensor) -> Tensor:
    """1 - erf(x) has no digits left in the tail, where Laplace's continued fraction needs few terms."""
    start = 3 if x.dtype == FLOAT64 else 2
    far = fraction = x.clamp(start, 30)  # beyond 30 it is 0 in any precision
    for term in range(12, 0, -1):
        fraction = far + term / 2 / fraction
    return where(x > start, (-far * far).exp() / (math.sqrt(math.pi) * fraction), 1 - x.erf())


def _erfinv(x: Tensor) -> Tensor:
    """Halley's iteration from Winitzki's estimate. The last step, which is Newton's, also gives the gradient."""
    is_end = x.abs() == 1
    size = where(is_end, 0, where(x < 0, -x, x))

    def correction(y: Tensor, goal: Tensor) -> Any:
        missing = where(goal < 0.9, goal - y.erf(), _erfc(y) - (1 - goal))
        return missing * (math.sqrt(math.pi) / 2) * (y * y).exp()

    fixed = size.detach()
    depth = -((1 - fixed) * (1 + fixed)).log().clamp(max=0) / 0.147
    middle = (2 / math.pi) / 0.147 - 0.147 * depth / 2
    y = (depth / ((middle * middle + depth).sqrt() + middle)).sqrt()
    for _ in range(2 if x.dtype == FLOAT64 else 1):
        step = correction(y, fixed)
        y = y + step / (1 - y * step)
    y = where(is_end, math.inf, y + correction(y, size))
    return where(x < 0, -y, y)


def _asinh(x: Tensor) -> Tensor:
    size = where(x < 0, -x, x)
    is_far = size > 1e9  # where 1 is nothing beside its square
    near, far = where(is_far, 0, size), where(is_far, size, 1)
    value = where(is_far, far.log() + math.log(2), (near + near * near / (1 + (1 + near * near).sqrt())).log1p())
    return where(x < 0, -value, value)


def _log10(x: Tensor) -> Tensor:
    """Counted from the nearest power of ten, so that at a power it is whole, and `floor` may follow."""
    x = as_floats(x)
    max_exponent = 307 if x.dtype == FLOAT64 else 37
    whole = (x.detach().log() / math.log(10)).round().clamp(-max_exponent, max_exponent)
    return whole + (x / 10.0**whole).log() / math.log(10)


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


def _prod(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    product: Tensor = functools.reduce(operator.mul, x.split(1, dim))
    return product if keepdim else product.squeeze(dim)


def _cumprod(x: Tensor, dim: int) -> Tensor:
    products: list[Tensor] = []
    for part in x.split(1, dim):
        products.append(products[-1] * part if products else part)
    return cat(products, dim)


def _with_mean(
    spread: Any, x: Tensor, dim: Any, unbiased: bool | None = None, keepdim: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    return spread(x, dim, unbiased, keepdim, **options), x.mean(dim, keepdim)


def linalg_norm(x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Tensor:
    if ord is not None and not isinstance(dim, int):
        raise Untraceable("it takes a matrix's norm")
    return x.norm(2 if ord is None else ord, dim, keepdim)


def sliced(x: Tensor, dim: int, key: Any) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), key)]


def _narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    start += x.shape[dim] if start < 0 else 0
    return sliced(x, dim, slice(start, start + length))


def _tensor_split(x: Tensor, sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    if isinstance(sections, int):
        size, longer = divmod(x.shape[dim], sections)
        return x.split([size + (k < longer) for k in range(sections)], dim)
    return tuple(sliced(x, dim, slice(*ends)) for ends in zip([0, *sections], [*sections, None], strict=True))


def _movedim(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.ndim))
    axes.insert(destination % x.ndim, axes.pop(source))
    return x.permute(axes)


def _tile(x: Tensor, *dims: Any) -> Tensor:
    counts = dims[0] if isinstance(dims[0], Sequence) else dims
    return x.repeat(*[1] * (x.ndim - len(counts)), *counts)


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    if offset or {dim1 % (x.ndim + 1), dim2 % (x.ndim + 1)} != {x.ndim - 1, x.ndim}:
        raise Untraceable("it gives diag_embed an offset, or other axes than the last two")
    return where(eye(x.shape[-1], device=x.device) != 0, x.unsqueeze(-1), 0)


def _searchsorted(
    edges: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Tensor:
    """Counts the edges that are not beyond each value, so that a NaN comes after them all."""
    edges, values = edges if edges.ndim == 1 else edges.unsqueeze(-2), values.unsqueeze(-1)
    counts = (~(edges > values if right or side == "right" else edges >= values)).sum(-1)
    return counts.to(dtype=INT32) if out_int32 else counts


def _broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = broadcast_shapes([tensor.shape for tensor in tensors], "broadcast_tensors")
    return tuple(tensor.expand(shape) for tensor in tensors)


def _einsum(equation: str, *operands: Any) -> Tensor:
    return einsum(equation, *(operands[0] if isinstance(operands[0], Sequence) else operands))


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)


def _cross(x: Tensor, other: Tensor, dim: int = -1) -> Tensor:
    return x.roll(-1, dim) * other.roll(1, dim) - x.roll(1, dim) * other.roll(-1, dim)


def _cross_on_first_triple(x: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    return _cross(x, other, x.shape.index(3) if dim is None else dim)


def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
    x = cat([part for part in (prepend, x, append) if part is not None] if n else [x], dim)
    difference = operator.ne if x.dtype == BOOL else operator.sub
    for _ in range(n):
        x = difference(sliced(x, dim, slice(1, None)), sliced(x, dim, slice(-1)))
    return x


def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    starts = x.shape[dimension] - size + 1
    return stack([sliced(x, dimension, slice(tap, tap + starts, step)) for tap in range(size)], -1)


def _tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = list(ascii_lowercase[: a.ndim]), list(ascii_lowercase[a.ndim : a.ndim + b.ndim])
    for own, other in zip(*summed, strict=True):
        right[other] = left[own]
    kept = [letter for letter in left + right if (left + right).count(letter) == 1]
    return einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b)


def _take_along_dim(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    """Unlike gather, it broadcasts along the other axes, and counts a negative index from the end."""
    x, indices = _movedim(x, dim, -1), _movedim(indices, dim, -1)
    others = broadcast_shapes([x.shape[:-1], indices.shape[:-1]], "take_along_dim")
    indices = where(indices < 0, indices + x.shape[-1], indices)
    return _movedim(x.expand(*others, -1).gather(-1, indices.expand(*others, -1)), -1, dim)


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Unlike indexing, it refuses a negative index."""
    rule = "index_select's index into an axis of size {size} must be from {low} to {last}; got {id}."
    check_ids(index, Bounds(rule, x.shape[dim]))
    return x.index_select(dim, index)


def _bitwise(function: Callable[..., Tensor], *operands: Any) -> Tensor:
    if not all(isinstance(x, bool) or getattr(x, "dtype", None) == BOOL for x in operands):
        raise Untraceable("it works on the bits of integers")
    return function(*operands)


def _with_dtype(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args, dtype=None, **kwargs: function(cast(x, dtype), *args, **kwargs)


BY_NAME: dict[str, Callable[..., Any]] = {
    "rsub": lambda x, other, *, alpha=1: other - _scaled(x, alpha),
    "div": _div,
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1 * tensor2, value),
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1 / tensor2, value),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _addmm),
    **{name: functools.partial(_divided, name) for name in ("fmod", "remainder", "floor_divide")},
    "__rmod__": lambda x, other: _divided("remainder", other, x),
    "__rfloordiv__": lambda x, other: _divided("floor_divide", other, x),
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "heaviside": lambda x, values: where(x == 0, values, cast(x > 0, x.dtype)).detach(),
    "isclose": isclose,
    "isinf": lambda x: x.abs() == math.inf,
    "logical_and": lambda x, other: (x != 0) & (other != 0),
    "logical_or": lambda x, other: (x != 0) | (other != 0),
    "logical_xor": lambda x, other: (x != 0) != (other != 0),
    "bitwise_and": functools.partial(_bitwise, operator.and_),
    "bitwise_or": functools.partial(_bitwise, operator.or_),
    "bitwise_xor": functools.partial(_bitwise, operator.ne),
    "bitwise_not": functools.partial(_bitwise, operator.invert),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "asin": lambda x: 2 * (x / (1 + ((1 - x) * (1 + x)).sqrt())).atan(),
    "acos": lambda x: 2 * ((1 - x) / (1 + x)).sqrt().atan(),
    "asinh": _asinh,
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "atan2": _atan2,
    "hypot": _hypot,
    "exp2": lambda x: 2.0**x,
    "log10": _log10,
    "logit": _logit,
    "erfc": _erfc,
    "erfinv": lambda x: _erfinv(as_floats(x)),
    **{
        name: _with_dtype(getattr(Tensor, name)) for name in ("sum", "mean", "cumsum", "norm", "softmax", "log_softmax")
    },
    "prod": _prod,
    "cumprod": _cumprod,
    "var_mean": functools.partial(_with_mean, var),
    "std_mean": functools.partial(_with_mean, std),
    "einsum": _einsum,
    "linalg_vecdot": lambda x, y, *, dim=-1: (x * y).sum(dim),
    "narrow": _narrow,
    "select": lambda x, dim, index: sliced(x, dim, index),
    "tensor_split": _tensor_split,
    "movedim": _movedim,
    "tile": _tile,
    "diag_embed": _diag_embed,
    "hstack": lambda tensors: cat(tensors, int(tensors[0].ndim > 1)),
    "vstack": lambda tensors: cat([part if part.ndim > 1 else part[None] for part in tensors]),
    "take_along_dim": _take_along_dim,
    "index_select": _index_select,
    "searchsorted": _searchsorted,
    "bucketize": lambda x, boundaries, **options: _searchsorted(boundaries, x, **options),
    "cdist": _cdist,
    "linalg_cross": _cross,
    "cross": _cross_on_first_triple,
    "diff": _diff,
    "unfold": _unfold,
    "tensordot": _tensordot,
    "broadcast_tensors": _broadcast_tensors,
}

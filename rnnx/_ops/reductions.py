"""Operations along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rnnx._core import batch_rows, compute
from rnnx._core.autograd import record
from rnnx._core.context import traceable, traced_as
from rnnx._core.convert import as_floats, as_tensor, axes_of, axis_of
from rnnx._core.tensor import Tensor
from rnnx._ops.indexing import gather
from rnnx._ops.padding import count_along, for_maximum, for_plain_sum, without_padding
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import expanded, narrowed, reshaped, transpose
from rnnx.backends.array import INT64, Array
from rnnx.backends.ir import expr
from rnnx.backends.ir.expr import call, program

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

Dims = int | Sequence[int] | None

_IS_LARGEST = program(lambda x, largest: call("eq", x, largest))
_SHARE = program(lambda g, hit, hits: expr.where(hit, g / hits, 0))


@traceable
def reduced(x: Tensor, reduction: str, axes: list[int]) -> Tensor:
    """The primitive, which keeps the axes."""
    array, shape = x._array, x.shape
    output = compute.reduce(reduction, array, axes)
    if output is array:
        output = x.device.copy(array)
    if reduction == "sum":
        return record(output, [x], lambda g: [g.broadcast(shape)])

    def share_among_ties(g: Array) -> list[Array]:
        (hit,) = compute.run(_IS_LARGEST, [array, output], shape, g.dtype)
        return compute.run(_SHARE, [g, hit, compute.reduce("sum", hit, axes)], shape, g.dtype)

    return record(output, [x], share_among_ties)


def _reduce(x: Tensor, reduction: str, axes: list[int], keepdim: bool) -> Tensor:
    result = reduced(x, reduction, axes)
    return result if keepdim else reshaped(result, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


def filled_axes(x: Tensor, dim: Dims, what: str) -> list[int]:
    axes = axes_of(dim, x.ndim)
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{what} needs at least one element to choose from; got shape {x.shape} and dim {dim}.")
    return axes


def total(x: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The sum over `dim`, or over everything. Booleans and integers give int64.

    As `torch.sum`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.sum(x, 1, keepdim=True).tolist() == [[3.0], [7.0]]
        ```
    """
    x = as_tensor(x)
    axes = axes_of(dim, x.ndim)
    if x._rows_of is not None:
        x = for_plain_sum(x, axes)
    return _reduce(x if x.dtype.kind == "f" else x.to(dtype=INT64), "sum", axes, keepdim)


def mean(x: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The mean over `dim`, or over everything. The mean of booleans is the fraction that is true.

    As `torch.mean`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.mean(x, 0).tolist() == [2.0, 3.0]
        ```
    """
    x = as_floats(x)
    count = count_along(x, axes_of(dim, x.ndim))
    return total(without_padding(x, dim), dim, keepdim) / count


def amax(x: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest value over `dim`, or over everything. Ties share the gradient equally.

    As `torch.amax`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.amax(x, 1).tolist() == [2.0, 4.0]
        ```
    """
    x = as_tensor(x)
    return _reduce(for_maximum(x, dim), "max", filled_axes(x, dim, "amax"), keepdim)


def _top_by_comparing(x: Tensor, k: int, axis: int, largest: bool = True) -> Tensor:
    trace, size = x._trace, x.shape[axis]
    x = trace.as_sort_keys(x)
    if k == 1 and largest:
        wins = (x == amax(x, axis, keepdim=True)) | (x != x)
        negated = amax(where(wins, -trace.indices_along(x, axis), -math.inf), axis, keepdim=True)
        first: Tensor = trace.as_indices(-negated, size)
        return first
    # Each value's rank is the number of those that come before it.
    square = (*x.shape[: axis + 1], *x.shape[axis:])
    own, other = (expanded(x.unsqueeze(new), square) for new in (axis + 1, axis))
    high, low = (other, own) if largest else (own, other)
    ties = (own == other) | ((own != own) & (other != other))
    before = where(
        ties, trace.indices_along(own, axis + 1) < trace.indices_along(own, axis), (high > low) | (high != high)
    )
    ranks = narrowed(expanded(before.to(dtype=x.dtype).sum(axis + 1, keepdim=True), square), axis + 1, 0, k)
    chosen = where(ranks == trace.indices_along(ranks, axis + 1), trace.indices_along(ranks, axis), 0)
    ranked: Tensor = trace.as_indices(chosen.sum(axis), size)
    return ranked


@traced_as(_top_by_comparing)
def top_indices(x: Tensor, k: int, axis: int, largest: bool = True) -> Tensor:
    moved = transpose(x.detach(), axis, -1)._array
    *outer, size = moved.shape
    rows = compute.reshape(x.device.dense(moved), (math.prod(outer), size))
    found = x.device.top(rows, k, largest) if rows.size and k else x.device.empty((rows.shape[0], k), INT64)
    indices = record(compute.reshape(found, (*outer, k)), [x], None)
    indices._rows_of = None  # its axes are not yet in x's order
    indices = transpose(indices, axis, -1)
    if x._rows_of is not None:
        batch_rows.inherit(indices, [(x, 0)])
        batch_rows.after_working_along(indices, x, axis)
    return indices


def argmax(x: TensorLike, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest value along `dim`, or in the flattened tensor.

    As `torch.argmax`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.argmax(x).tolist() == 2
        ```
    """
    x = as_tensor(x)
    axes = filled_axes(x, dim, "argmax")
    found = top_indices(x, 1, axes[0]) if len(axes) == 1 else top_indices(x.reshape(-1), 1, 0)
    return reshaped(found, tuple(1 if a in axes else n for a, n in enumerate(x.shape) if keepdim or a not in axes))


class Chosen(NamedTuple):
    values: Tensor
    indices: Tensor


def topk(x: TensorLike, k: int, dim: int = -1, largest: bool = True) -> Chosen:
    """The k largest (or smallest) values along `dim`, best first, and their indices. NaN counts as the largest.

    As `torch.topk`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.topk(x, 2).indices.tolist() == [2, 0]
        ```
    """
    x = as_tensor(x)
    axis = axis_of(dim, x.ndim)
    if not x.ndim or not 0 <= k <= x.shape[axis]:
        raise ValueError(f"topk needs a k from 0 to the size of dim {dim}; got k={k} for shape {x.shape}.")
    indices = top_indices(x, k, axis, bool(largest))
    return Chosen(gather(x, axis, indices), indices)


def _shifted(x: TensorLike, dim: int) -> Tensor:
    x = as_floats(x)
    return x if 0 in x.shape else x - amax(x.detach(), dim, keepdim=True)


def softmax(x: TensorLike, dim: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`, without overflow.

    As `torch.softmax`. `dim` is the last axis by default.

    Example:
        ```python
        import rnnx

        assert rnnx.softmax(rnnx.zeros(2), 0).tolist() == [0.5, 0.5]
        ```
    """
    powers = _shifted(x, dim).exp()
    return powers / total(without_padding(powers, dim), dim, keepdim=True)


def log_softmax(x: TensorLike, dim: int = -1) -> Tensor:
    """The logarithm of `softmax`, without overflow or underflow.

    As `torch.log_softmax`. `dim` is the last axis by default.

    Example:
        ```python
        import rnnx

        y = rnnx.log_softmax(rnnx.zeros(2), 0)
        assert rnnx.allclose(y, rnnx.tensor([-0.6931, -0.6931]), atol=1e-4)
        ```
    """
    shifted = _shifted(x, dim)
    return shifted - total(without_padding(shifted.exp(), dim), dim, keepdim=True).log()

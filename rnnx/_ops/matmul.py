"""Matmuls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rnnx._core import compute
from rnnx._core.autograd import record, wants_gradient
from rnnx._core.context import traceable, traced_as
from rnnx._core.convert import as_tensors, broadcast_shapes
from rnnx._core.tensor import Tensor
from rnnx._ops.indexing import take
from rnnx._ops.padding import for_matmul
from rnnx._ops.pointwise import apply
from rnnx._ops.shapes import expanded, permuted, reshaped
from rnnx.backends.array import Array
from rnnx.backends.errors import DTypeError

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


@traceable
def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(..., k) @ (k, n) + (n,), as one matmul over all the leading axes."""
    if x._rows_of is not None or weight._rows_of is not None:
        x, weight = for_matmul(x, weight)
    found = x._lookup
    if found is not None and x.ndim == len(found.rows.shape) + 1 and found.holds_for(x):
        return take(affine(found.used_table(weight), weight, bias), found.rows)
    shape, matrix = x.shape, weight._array
    left = compute.reshape(x._array, (math.prod(shape[:-1]), shape[-1]))
    output = compute.matmul(left, matrix, None if bias is None else x.device.dense(bias._array))
    inputs = [x, weight] if bias is None else [x, weight, bias]
    wanted, flat = [wants_gradient(t) for t in inputs], output.shape
    saved = left if wanted[1] else None

    def backward(g: Array) -> list[Array | None]:
        g = compute.reshape(g, flat)
        return [
            compute.reshape(compute.matmul(g, matrix.mT), shape) if wanted[0] else None,
            None if saved is None else compute.weight_gradient(saved, g, matrix),
            *(compute.sum_to(g, flat[1:]) if want else None for want in wanted[2:]),
        ]

    return record(compute.reshape(output, (*shape[:-1], flat[1])), inputs, backward)


@traceable
def summed_product(a: Tensor, b: Tensor, axes: Sequence[int]) -> Tensor:
    """The sum of `a * b` over these axes of their common shape. In a cell it is one contraction."""
    return (a * b).sum(list(axes))


def _batched(a: Tensor, b: Tensor) -> Tensor:
    """(batch, m, k) @ (batch, k, n)."""
    if a._rows_of is not None or b._rows_of is not None:
        a, b = for_matmul(a, b)
    left, right, device = a._array, b._array, a.device
    want_a, want_b = wants_gradient(a), wants_gradient(b)

    def backward(g: Array) -> list[Array | None]:
        return [device.matmul(g, right.mT) if want_a else None, device.matmul(left.mT, g) if want_b else None]

    return record(device.matmul(left, right), [a, b], backward)


def _stacked_by_summing(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 2 and a._trace is None:  # a shared matrix on the left
        return affine(b.transpose(-1, -2), a.T, None).transpose(-1, -2)
    return summed_product(a.unsqueeze(-1), b.unsqueeze(-3), [max(a.ndim, b.ndim) - 1])


@traced_as(_stacked_by_summing)
def _stacked(a: Tensor, b: Tensor) -> Tensor:
    """(..., m, k) @ (..., k, n), whose leading axes broadcast."""
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]], "A matrix product")
    left, right = (reshaped(expanded(t, (*batch, *t.shape[-2:])), (math.prod(batch), *t.shape[-2:])) for t in (a, b))
    return reshaped(_batched(left, right), (*batch, a.shape[-2], b.shape[-1]))


def _operands(a: TensorLike, b: TensorLike, what: str) -> list[Tensor]:
    operands: list[Tensor] = as_tensors([a, b], what)
    first, second = (operand.dtype for operand in operands)
    if first != second or first.kind != "f":
        raise DTypeError(
            f"{what} needs floats of one dtype; got {first} and {second}. Convert one with .to(dtype=...), "
            "and send token ids through an nn.Embedding."
        )
    return operands


def matmul(x: TensorLike, other: TensorLike) -> Tensor:
    """`x @ other`, by NumPy's rules for vectors and for leading axes.

    As `torch.matmul`.

    Example:
        ```python
        import rnnx

        assert rnnx.matmul(rnnx.ones(5, 2, 3), rnnx.ones(3, 4)).shape == (5, 2, 4)
        ```
    """
    a, b = _operands(x, other, "A matrix product")
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(
            f"A matrix product needs shapes (..., m, k) and (..., k, n); got {a.shape} and {b.shape}. "
            "Transpose one if it is the other way round."
        )
    if b.ndim == 1:
        return reshaped(affine(a, reshaped(b, (b.shape[0], 1)), None), a.shape[:-1])
    if b.ndim == 2:
        return affine(a, b, None)
    if a.ndim == 1:
        return matmul(reshaped(a, (1, a.shape[0])), b).squeeze(-2)
    return _stacked(a, b)


def bmm(x: TensorLike, mat2: TensorLike) -> Tensor:
    """A matmul for each of a batch: (batch, m, k) @ (batch, k, n) gives (batch, m, n).

    As `torch.bmm`.

    Example:
        ```python
        import rnnx

        assert rnnx.bmm(rnnx.ones(5, 2, 3), rnnx.ones(5, 3, 4)).shape == (5, 2, 4)
        ```
    """
    a, b = as_tensors([x, mat2], "bmm")
    if (a.ndim, b.ndim) != (3, 3) or a.shape[0] != b.shape[0]:
        raise ValueError(
            f"bmm needs shapes (batch, m, k) and (batch, k, n); got {a.shape} and {b.shape}. Use matmul to broadcast."
        )
    return matmul(a, b)


def outer(x: TensorLike, vec2: TensorLike) -> Tensor:
    """The product of each element of one vector with each of another: (m,) and (n,) give (m, n).

    As `torch.outer`.

    Example:
        ```python
        import rnnx

        assert rnnx.outer(rnnx.ones(2), rnnx.ones(3)).shape == (2, 3)
        ```
    """
    a, b = as_tensors([x, vec2], "outer")
    if (a.ndim, b.ndim) != (1, 1):
        raise ValueError(
            f"outer needs two vectors; got {a.shape} and {b.shape}. For batches, use einsum('bi,bj->bij')."
        )
    return apply("mul", a[:, None], b)


def linear(x: TensorLike, weight: Tensor, bias: Tensor | None = None, what: str = "Linear") -> Tensor:
    """`x @ weight.T + bias`."""
    x, weight = _operands(x, weight, what)
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"{what} expects {weight.shape[-1]} features on the last axis; got an input of shape {x.shape}. "
            "Make its input size match the data or the layer before it."
        )
    matrix = permuted(weight, (1, 0))
    if bias is None or (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], weight.dtype, weight.device):
        return affine(x, matrix, bias)
    return affine(x, matrix, None) + bias

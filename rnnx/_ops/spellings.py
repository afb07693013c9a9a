"""Other names that PyTorch's users have for what the operators and the other functions do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rnnx._core.convert import as_tensor, as_tensors, sizes_of
from rnnx._core.tensor import Tensor
from rnnx._ops import creation, matmul, pointwise
from rnnx._ops.shapes import existing_axis, expand, reshape, transpose

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


def add(x: TensorLike, other: TensorLike, *, alpha: float = 1) -> Tensor:
    """x + alpha * other.

    As `torch.add`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.add(x, x, alpha=2).tolist() == [3.0, -6.0, 9.0]
        ```
    """
    return pointwise.apply("add", x, other if alpha == 1 else mul(as_tensor(other, as_tensor(x)), alpha))


def sub(x: TensorLike, other: TensorLike, *, alpha: float = 1) -> Tensor:
    """x - alpha * other.

    As `torch.sub`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.sub(x, 1).tolist() == [0.0, -3.0, 2.0]
        ```
    """
    return pointwise.apply("sub", x, other if alpha == 1 else mul(as_tensor(other, as_tensor(x)), alpha))


def mul(x: TensorLike, other: TensorLike) -> Tensor:
    """x * other.

    As `torch.mul`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.mul(x, 2).tolist() == [2.0, -4.0, 6.0]
        ```
    """
    return pointwise.apply("mul", x, other)


def div(x: TensorLike, other: TensorLike) -> Tensor:
    """x / other.

    As `torch.div`. It has no `rounding_mode`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.div(x, 2).tolist() == [0.5, -1.0, 1.5]
        ```
    """
    return pointwise.apply("div", x, other)


def mm(x: TensorLike, mat2: TensorLike) -> Tensor:
    """The matmul of two matrices.

    As `torch.mm`.

    Example:
        ```python
        import rnnx

        assert rnnx.mm(rnnx.ones(2, 3), rnnx.ones(3, 4)).shape == (2, 4)
        ```
    """
    a, b = as_tensors([x, mat2], "mm")
    if (a.ndim, b.ndim) != (2, 2):
        raise ValueError(f"mm takes two matrices; got shapes {a.shape} and {b.shape}. For others, use matmul.")
    return matmul.matmul(a, b)


def index_select(x: TensorLike, dim: int, index: TensorLike) -> Tensor:
    """The slices along `dim` that a vector of integers names.

    As `torch.index_select`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.index_select(x, 0, rnnx.tensor([2, 0])).tolist() == [3.0, 1.0]
        ```
    """
    x = as_tensor(x)
    index = index if isinstance(index, Tensor) else creation.tensor(index, device=x.device)
    if index.ndim > 1 or index.dtype.kind != "i":
        raise ValueError(f"index_select needs a vector of integers; got {index.dtype} of shape {index.shape}.")
    return x[(*[slice(None)] * existing_axis(x, dim, "index_select"), index.reshape(-1))]


# The rest are methods only.


def clamp_min(x: Tensor, min: TensorLike) -> Tensor:
    """`clamp(min=min)`."""
    return pointwise.clip(x, min=min)


def clamp_max(x: Tensor, max: TensorLike) -> Tensor:
    """`clamp(max=max)`."""
    return pointwise.clip(x, max=max)


def logical_not(x: Tensor) -> Tensor:
    """Where x is zero, or False."""
    return pointwise.apply("eq", x, False)


def matrices_transposed(x: Tensor) -> Tensor:
    """The last two axes, swapped."""
    if x.ndim < 2:
        raise ValueError(f"mT needs at least two axes; got shape {x.shape}.")
    return transpose(x, -2, -1)


def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """The axis `dim` as several, one of whose sizes may be -1."""
    axis = existing_axis(x, dim, "unflatten")
    return reshape(x, *x.shape[:axis], *sizes_of([sizes]), *x.shape[axis + 1 :])


def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    """`reshape(other.shape)`."""
    return reshape(x, other.shape)


def expand_as(x: Tensor, other: Tensor) -> Tensor:
    """`expand(other.shape)`."""
    return expand(x, other.shape)


def type_as(x: Tensor, other: Tensor) -> Tensor:
    """x with the dtype and device of `other`."""
    return x.to(other.device, other.dtype)


def new_full(x: Tensor, size: Sequence[int], fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """`full`, with the dtype and device of x."""
    _, dtype, device = creation.like(x, dtype, device)
    return creation.full(size, fill_value, dtype=dtype, device=device)


def new_zeros(x: Tensor, *size: int | Sequence[int], dtype: Any = None, device: Any = None) -> Tensor:
    """`zeros`, with the dtype and device of x."""
    return new_full(x, sizes_of(size), 0, dtype=dtype, device=device)


def new_ones(x: Tensor, *size: int | Sequence[int], dtype: Any = None, device: Any = None) -> Tensor:
    """`ones`, with the dtype and device of x."""
    return new_full(x, sizes_of(size), 1, dtype=dtype, device=device)

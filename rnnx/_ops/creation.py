"""Making tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from rnnx._core.convert import as_tensor, detached, host_array, is_number, sizes_of, to_dtype, upload
from rnnx._core.tensor import Tensor
from rnnx.backends import registry
from rnnx.backends.array import BOOL, FLOAT32, INT64, DType, Shape
from rnnx.backends.registry import DeviceSpec

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


def tensor(data: Any, dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False) -> Tensor:
    """A tensor with a copy of `data`.

    Args:
        data: A number, nested lists, an array or a tensor. The result has its shape.
        dtype: By default floats become float32, NumPy's float64 too, and a tensor keeps its dtype.
        device: A device or its name. By default a tensor keeps its own, and other data goes to the default device.
        requires_grad: Whether it gets a gradient.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0, 3.0]])
        assert x.shape == (1, 3) and x.dtype == rnnx.float32
        ```
    """
    if isinstance(data, Tensor):
        moved = data.detach().to(device, dtype)._array
        array = moved.device.copy(moved)
    else:
        array = upload(detached(data), registry.device(device), None if dtype is None else to_dtype(dtype))
    return Tensor._wrap(array).requires_grad_(requires_grad)


def shape_of(size: Sequence[int | Sequence[int]]) -> Shape:
    shape = sizes_of(size)
    if any(n < 0 for n in shape):
        raise ValueError(f"A tensor's sizes cannot be negative; got {shape}.")
    return shape


def like(x: TensorLike, dtype: DTypeLike | None, device: DeviceSpec) -> tuple[Shape, DType, DeviceSpec]:
    """The shape of x, with its dtype and its device unless others are given."""
    x = as_tensor(x)
    return x.shape, to_dtype(dtype, x.dtype), x.device if device is None else device


def full(
    size: Sequence[int],
    fill_value: Any,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceSpec = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of one value, whose kind gives the dtype: bool, int64 or float32.

    As `torch.full`.

    Example:
        ```python
        import rnnx

        assert rnnx.full((2,), 7).tolist() == [7, 7]
        ```
    """
    shape = shape_of([size])
    if is_number(fill_value):
        kind = to_dtype(dtype, {"b": BOOL, "f": FLOAT32}.get(np.asarray(fill_value).dtype.kind, INT64))
        value = fill_value if kind.kind == "f" else bool(fill_value) if kind == BOOL else int(fill_value)
        return Tensor._wrap(registry.device(device).full(shape, value, kind)).requires_grad_(requires_grad)
    single = tensor(fill_value, dtype, device)
    if single.ndim:
        raise ValueError(f"A tensor is filled with one number; got a value of shape {single.shape}. Use copy_.")
    return tensor(single.expand(shape), requires_grad=requires_grad)


def zeros(
    *size: int | Sequence[int], dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of zeros, as in `zeros(2, 3)` or `zeros((2, 3))`.

    As `torch.zeros`.

    Example:
        ```python
        import rnnx

        assert rnnx.zeros(2).tolist() == [0.0, 0.0]
        ```
    """
    return full(shape_of(size), 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(
    *size: int | Sequence[int], dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of ones, as in `ones(2, 3)` or `ones((2, 3))`.

    As `torch.ones`.

    Example:
        ```python
        import rnnx

        assert rnnx.ones(2).tolist() == [1.0, 1.0]
        ```
    """
    return full(shape_of(size), 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


def full_like(
    x: TensorLike,
    fill_value: Any,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceSpec = None,
    requires_grad: bool = False,
) -> Tensor:
    """`full` with the shape, dtype and device of x.

    As `torch.full_like`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.full_like(x, 7).tolist() == [7.0, 7.0, 7.0]
        ```
    """
    shape, dtype, device = like(x, dtype, device)
    return full(shape, fill_value, dtype=dtype, device=device, requires_grad=requires_grad)


def zeros_like(
    x: TensorLike, *, dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """`zeros` with the shape, dtype and device of x.

    As `torch.zeros_like`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.zeros_like(x).tolist() == [0.0, 0.0, 0.0]
        ```
    """
    return full_like(x, 0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones_like(
    x: TensorLike, *, dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """`ones` with the shape, dtype and device of x.

    As `torch.ones_like`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.ones_like(x).tolist() == [1.0, 1.0, 1.0]
        ```
    """
    return full_like(x, 1, dtype=dtype, device=device, requires_grad=requires_grad)


def arange(
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceSpec = None,
    requires_grad: bool = False,
) -> Tensor:
    """From `start` up to, and without, `end`; or `arange(end)`. Integers give int64, and any float float32.

    As `torch.arange`.

    Example:
        ```python
        import rnnx

        assert rnnx.arange(1, 7, 2).tolist() == [1, 3, 5]
        ```
    """
    bounds = (0, start, step) if end is None else (start, end, step)
    first, stop, stride = (host_array(bound).item() for bound in bounds)
    if not (stride and 0 <= (stop - first) / stride < math.inf):
        raise ValueError(f"arange needs a step that leads from start to end; got {first}, {stop} and {stride}.")
    values = first + stride * np.arange(math.ceil((stop - first) / stride))
    return tensor(values.astype(float) if isinstance(stop, float) else values, dtype, device, requires_grad)


def linspace(
    start: Any,
    end: Any,
    steps: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceSpec = None,
    requires_grad: bool = False,
) -> Tensor:
    """`steps` evenly spaced numbers, with both ends.

    As `torch.linspace`.

    Example:
        ```python
        import rnnx

        assert rnnx.linspace(0, 1, 3).tolist() == [0.0, 0.5, 1.0]
        ```
    """
    (count,) = shape_of([steps])
    return tensor(np.linspace(float(start), float(end), count), dtype, device, requires_grad)


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceSpec = None,
    requires_grad: bool = False,
) -> Tensor:
    """A matrix of n rows and m columns, or n, with ones on its diagonal.

    As `torch.eye`.

    Example:
        ```python
        import rnnx

        assert rnnx.eye(2).tolist() == [[1.0, 0.0], [0.0, 1.0]]
        ```
    """
    rows, columns = (arange(size, device=device) for size in shape_of([n, n if m is None else m]))
    return (rows[:, None] == columns).to(dtype=to_dtype(dtype)).requires_grad_(requires_grad)

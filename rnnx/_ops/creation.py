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
    """A copy of `data`. Floats become float32 unless `dtype` says otherwise; a tensor keeps its dtype and device."""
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
    """A tensor of one value, whose kind gives the dtype: bool, int64 or float32."""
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
    """A tensor of zeros, as in `zeros(2, 3)` or `zeros((2, 3))`."""
    return full(shape_of(size), 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(
    *size: int | Sequence[int], dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of ones, as in `ones(2, 3)` or `ones((2, 3))`."""
    return full(shape_of(size), 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


def full_like(
    x: TensorLike,
    fill_value: Any,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceSpec = None,
    requires_grad: bool = False,
) -> Tensor:
    """`full` with the shape, dtype and device of x."""
    shape, dtype, device = like(x, dtype, device)
    return full(shape, fill_value, dtype=dtype, device=device, requires_grad=requires_grad)


def zeros_like(
    x: TensorLike, *, dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """`zeros` with the shape, dtype and device of x."""
    return full_like(x, 0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones_like(
    x: TensorLike, *, dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """`ones` with the shape, dtype and device of x."""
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
    """From `start` up to, and without, `end`; or `arange(end)`. Integers give int64, and any float float32."""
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
    """`steps` evenly spaced numbers, with both ends."""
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
    """A matrix of n rows and m columns, or n, with ones on its diagonal."""
    rows, columns = (arange(size, device=device) for size in shape_of([n, n if m is None else m]))
    return (rows[:, None] == columns).to(dtype=to_dtype(dtype)).requires_grad_(requires_grad)

"""Pointwise operations that are composed of those in `pointwise`, and so fuse as they do."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from rnnx._core.convert import NUMBERS, as_floats, as_tensor, as_tensors
from rnnx._core.tensor import Tensor
from rnnx._ops.pointwise import apply, divided, maximum, power, softplus, sqrt, where
from rnnx._ops.shapes import clone
from rnnx.backends.array import BOOL
from rnnx.backends.errors import DTypeError

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


def rsqrt(x: TensorLike) -> Tensor:
    """1 / sqrt(x).

    As `torch.rsqrt`.

    Example:
        ```python
        import rnnx

        assert rnnx.rsqrt(rnnx.tensor([4.0])).tolist() == [0.5]
        ```
    """
    return 1 / sqrt(x)


def square(x: TensorLike) -> Tensor:
    """x * x.

    As `torch.square`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.square(x).tolist() == [1.0, 4.0, 9.0]
        ```
    """
    return power(as_tensor(x), 2)


def reciprocal(x: TensorLike) -> Tensor:
    """1 / x.

    As `torch.reciprocal`.

    Example:
        ```python
        import rnnx

        assert rnnx.reciprocal(rnnx.tensor([4.0])).tolist() == [0.25]
        ```
    """
    return 1 / as_tensor(x)


def floor(x: TensorLike) -> Tensor:
    """Rounded down. Its gradient is zero.

    As `torch.floor`.

    Example:
        ```python
        import rnnx

        assert rnnx.floor(rnnx.tensor([-1.5, 1.5])).tolist() == [-2.0, 1.0]
        ```
    """
    x = as_tensor(x)
    return apply("floor", x) if x.dtype.kind == "f" else clone(x)


def ceil(x: TensorLike) -> Tensor:
    """Rounded up. Its gradient is zero.

    As `torch.ceil`.

    Example:
        ```python
        import rnnx

        assert rnnx.ceil(rnnx.tensor([-1.5, 1.5])).tolist() == [-1.0, 2.0]
        ```
    """
    x = as_tensor(x)
    return -floor(-x) if x.dtype.kind == "f" else clone(x)


def rounded(x: TensorLike, decimals: int = 0) -> Tensor:
    """To the nearest number with that many decimals; a tie goes to the even one. Its gradient is zero.

    As `torch.round`.

    Example:
        ```python
        import rnnx

        assert rnnx.round(rnnx.tensor([0.5, 1.5])).tolist() == [0.0, 2.0]
        ```
    """
    x, scale = as_tensor(x), 10.0 ** abs(decimals)
    if x.dtype.kind != "f":
        if decimals < 0:
            raise DTypeError(f"round takes negative decimals only for floats; got {x.dtype}. Convert it with .float().")
        return clone(x)
    if decimals < 0:
        return apply("round", x / scale) * scale
    return apply("round", x * scale) / scale if decimals else apply("round", x)


def fmod(x: TensorLike, other: TensorLike) -> Tensor:
    """The remainder of x / other with the sign of x, as in C: `fmod(-7, 3)` is -1, where `-7 % 3` is 2.

    As `torch.fmod`. An integer tensor's zeros, as divisors, give zero.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.fmod(x, 2).tolist() == [1.0, 0.0, 1.0]
        ```
    """
    return divided("fmod", x, other)


def lerp(x: TensorLike, end: TensorLike, weight: TensorLike) -> Tensor:
    """x + weight * (end - x), measured from the nearer end, so that both ends are exact.

    As `torch.lerp`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.lerp(rnnx.zeros(3), x, 0.5).tolist() == [0.5, -1.0, 1.5]
        ```
    """
    share = as_tensors([x, end, weight], "lerp", keep_numbers=True)[2]
    start, stop = as_tensors([x, end], "lerp")
    way: Tensor = stop - start
    if isinstance(share, Tensor):
        return where(share.abs() < 0.5, start + share * way, stop - way * (1 - share))
    return apply("add", start, way * share) if abs(share) < 0.5 else apply("sub", stop, way * (1 - share))


def logaddexp(x: TensorLike, other: TensorLike) -> Tensor:
    """log(exp(x) + exp(other)), without overflow.

    As `torch.logaddexp`.

    Example:
        ```python
        import rnnx

        y = rnnx.logaddexp(rnnx.zeros(1), rnnx.zeros(1))
        assert rnnx.allclose(y, rnnx.tensor([0.6931]), atol=1e-4)
        ```
    """
    a, b = map(as_floats, as_tensors([x, other], "logaddexp"))
    gap = where(a == b, 0, a - b).abs()  # two infinities have no difference
    return maximum(a, b) + softplus(-gap)


def masked_fill(x: TensorLike, mask: TensorLike, value: TensorLike) -> Tensor:
    """x, with `value` wherever the boolean mask holds.

    As `torch.masked_fill`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.masked_fill(x, x < 0, 0).tolist() == [1.0, 0.0, 3.0]
        ```
    """
    x = as_tensor(x)
    mask = as_tensor(mask, x)
    if mask.dtype != BOOL:
        raise DTypeError(f"masked_fill needs a boolean mask; got {mask.dtype}. Compare first, as in mask == 0.")
    if not isinstance(value, NUMBERS):
        value = as_tensor(value, x).to(dtype=x.dtype)
    elif x.dtype.kind != "f":
        if not math.isfinite(value):
            raise DTypeError(f"masked_fill cannot put {value} into {x.dtype}. Convert the tensor with .float().")
        value = x.dtype.type(value)
    return where(mask, value, x)


def isnan(x: TensorLike) -> Tensor:
    """Where x is NaN.

    As `torch.isnan`.

    Example:
        ```python
        import math
        import rnnx

        assert rnnx.isnan(rnnx.tensor([1.0, math.nan])).tolist() == [False, True]
        ```
    """
    x = as_tensor(x)
    return apply("ne", x, x)


def isfinite(x: TensorLike) -> Tensor:
    """Where x is neither NaN nor infinite.

    As `torch.isfinite`.

    Example:
        ```python
        import math
        import rnnx

        assert rnnx.isfinite(rnnx.tensor([1.0, math.inf])).tolist() == [True, False]
        ```
    """
    return as_floats(x).abs() < math.inf


def nan_to_num(
    x: TensorLike, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """x, with NaN and the infinities replaced; by default with zero and with the dtype's extremes.

    As `torch.nan_to_num`.

    Example:
        ```python
        import math
        import rnnx

        assert rnnx.nan_to_num(rnnx.tensor([1.0, math.nan])).tolist() == [1.0, 0.0]
        ```
    """
    x = as_tensor(x)
    if x.dtype.kind != "f":
        return clone(x)
    largest = float(np.finfo(x.dtype).max)
    y = where(x == math.inf, largest if posinf is None else posinf, x)
    y = where(x == -math.inf, -largest if neginf is None else neginf, y)
    return where(isnan(x), nan or 0.0, y)


def isclose(
    x: TensorLike, other: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    a, b = (t.detach() for t in as_tensors([x, other], "allclose"))
    gap = (a - b).abs()
    close: Tensor = (a == b) | (isfinite(gap) & (gap <= atol + rtol * b.abs()))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def allclose(x: TensorLike, other: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether |x - other| <= atol + rtol * |other| everywhere. It waits for the device.

    As `torch.allclose`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.allclose(x, x + 1e-7)
        ```
    """
    return not (~isclose(x, other, rtol, atol, equal_nan)).sum().item()

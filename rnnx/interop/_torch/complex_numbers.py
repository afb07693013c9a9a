"""Complex tensors as pairs of real ones, and their pointwise functions.

PyTorch's gradient of a complex tensor is that of its real part plus i times that of its imaginary part, so the
gradients of the parts are all that is needed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.convert import as_floats, broadcast_shapes
from rnnx._ops.creation import full_like, zeros_like
from rnnx._ops.pointwise import maximum, where
from rnnx._ops.shapes import expanded
from rnnx.backends.array import DType, Shape
from rnnx.interop._torch.spellings import BY_NAME as REAL

_MAX_SQUARED_POWER = 64  # a whole power up to this is a few products


@dataclass(frozen=True, eq=False)
class Complex:
    """Both parts have one shape and one dtype."""

    real: Tensor
    imag: Tensor

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    @property
    def dtype(self) -> DType:
        return np.promote_types(self.real.dtype, np.complex64)


def is_complex(value: Any) -> bool:
    """Of a tensor, a number or a dtype, or of any in a list."""
    if isinstance(value, (tuple, list)):
        return any(map(is_complex, value))
    if isinstance(value, np.dtype):
        return value.kind == "c"
    return isinstance(value, (Complex, complex, np.complexfloating))


def part_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def parts(value: Any) -> tuple[Any, Any]:
    """Of a tensor or a number, complex or not. The imaginary part of a real tensor is the number 0."""
    if isinstance(value, Tensor):
        return value, 0
    return (value.real, value.imag) if isinstance(value, Complex) else (float(value.real), float(value.imag))


def joined(real: Any, imag: Any) -> Complex:
    """The parts broadcast, and one of them may be a number."""
    tensors = [as_floats(part) for part in (real, imag) if isinstance(part, Tensor)]
    shape = broadcast_shapes([part.shape for part in tensors], "complex")
    dtype = np.result_type(*(part.dtype for part in tensors))

    def whole(part: Any) -> Tensor:
        return expanded((part if isinstance(part, Tensor) else full_like(tensors[0], part)).to(dtype=dtype), shape)

    return Complex(whole(real), whole(imag))


def as_complex(x: Tensor | Complex) -> Complex:
    return x if isinstance(x, Complex) else joined(x, zeros_like(x))


def _is_zero(part: Any) -> bool:
    return not isinstance(part, Tensor) and part == 0


def _plus(a: Any, b: Any) -> Any:
    return a if _is_zero(b) else b if _is_zero(a) else a + b


def _minus(a: Any, b: Any) -> Any:
    return a if _is_zero(b) else -b if _is_zero(a) else a - b


def add(x: Any, y: Any) -> Complex:
    return joined(*map(_plus, parts(x), parts(y)))


def sub(x: Any, y: Any) -> Complex:
    return joined(*map(_minus, parts(x), parts(y)))


def mul(x: Any, y: Any) -> Complex:
    if not is_complex(x):
        x, y = y, x
    (a, b), (c, d) = parts(x), parts(y)
    if not is_complex(y):
        return joined(a * c, b * c)
    return joined(a * c - b * d, a * d + b * c)


def div(x: Any, y: Any) -> Complex:
    """In units of the divisor's larger part, whose square may overflow or vanish."""
    if not is_complex(y):
        return joined(*(part / y for part in parts(x)))
    if not isinstance(y, Complex):
        return mul(x, 1 / complex(y))
    unit = maximum(y.real.abs(), y.imag.abs()).detach()
    c, d = y.real / unit, y.imag / unit
    return div(mul(x, Complex(c, -d)), c * y.real + d * y.imag)


def chosen(condition: Tensor, x: Any, y: Any) -> Complex:
    return joined(*(where(condition, a, b) for a, b in zip(parts(x), parts(y), strict=True)))


def equal(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y)
    result: Tensor = (a == c) & (b == d)
    return result


def conj(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


def polar(abs: Tensor, angle: Tensor) -> Complex:
    return joined(abs * angle.cos(), abs * angle.sin())


def absolute(z: Complex) -> Tensor:
    """As in PyTorch, the origin gets a gradient of zero."""
    at_origin = equal(z, 0)
    return where(at_origin, 0, REAL["hypot"](where(at_origin, 1, z.real), z.imag))


def angle(z: Complex) -> Tensor:
    result: Tensor = REAL["atan2"](z.imag, z.real)
    return result


def sgn(z: Complex) -> Complex:
    return div(z, where(equal(z, 0), math.inf, absolute(z)))


def exp(z: Complex) -> Complex:
    return polar(z.real.exp(), z.imag)


def expm1(z: Complex) -> Complex:
    real = z.real.expm1() * z.imag.cos() - 2 * (z.imag / 2).sin().square()
    return Complex(real, z.real.exp() * z.imag.sin())


def log(z: Complex) -> Complex:
    return Complex(absolute(z).log(), angle(z))


def sqrt(z: Complex) -> Complex:
    """The larger part of the root comes from a sum, in which nothing cancels, and the other from that."""
    is_left = z.real < 0
    larger = (absolute(z) / 2 + where(is_left, -z.real, z.real) / 2).sqrt()
    other = z.imag / where(larger == 0, 1, 2 * larger)
    sign = where(angle(z) < 0, full_like(larger, -1), 1)  # which tells the two sides of the cut apart
    return Complex(where(is_left, sign * other, larger), where(is_left, sign * larger, other))


def _whole_power(z: Complex, n: int) -> Complex:
    if n < 2:
        return z if n == 1 else joined(full_like(z.real, 1), 0) if n == 0 else div(1, _whole_power(z, -n))
    half = _whole_power(z, n // 2)
    return mul(mul(half, half), z) if n % 2 else mul(half, half)


def power(x: Any, exponent: Any) -> Complex:
    if not isinstance(x, (Tensor, Complex)):
        x = joined(*(full_like(as_complex(exponent).real, part) for part in parts(x)))
    z = as_complex(x)
    if isinstance(exponent, (int, float)) and abs(exponent) <= _MAX_SQUARED_POWER and exponent == int(exponent):
        return _whole_power(z, int(exponent))
    vanishes = equal(z, 0) & (parts(exponent)[0] >= 0)
    of_zero = where(vanishes & equal(exponent, 0), full_like(z.real, 1), 0)
    return chosen(vanishes, of_zero, exp(mul(log(chosen(vanishes, 1, z)), exponent)))


def sinh(z: Complex) -> Complex:
    return Complex(REAL["sinh"](z.real) * z.imag.cos(), REAL["cosh"](z.real) * z.imag.sin())


def cosh(z: Complex) -> Complex:
    return Complex(REAL["cosh"](z.real) * z.imag.cos(), REAL["sinh"](z.real) * z.imag.sin())


def tanh(z: Complex) -> Complex:
    """sinh over cosh, with both divided by the cosh of the real part, which may overflow."""
    slope, cos, sin = z.real.tanh(), z.imag.cos(), z.imag.sin()
    return div(Complex(slope * cos, sin), Complex(cos, slope * sin))


def sigmoid(z: Complex) -> Complex:
    is_left = z.real < 0
    small = exp(chosen(is_left, z, sub(0, z)))
    return div(chosen(is_left, small, 1), add(small, 1))


def times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)

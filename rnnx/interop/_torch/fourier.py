"""`torch.fft`'s transforms along one axis, each as a product with a constant matrix."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._core.convert import as_floats, as_tensor
from rnnx._ops.shapes import cat
from rnnx.interop._torch.complex_numbers import Complex

_MAX_LENGTH = 1024  # its matrix takes 16 MB in float32


@functools.lru_cache(maxsize=8)
def _matrix(name: str, length: int, is_complex: bool, n: int | None, norm: str | None) -> NDArray[Any]:
    """Each row is the transform of a unit vector. On both axes, the real parts come before the imaginary."""
    units = np.eye(length)
    rows = getattr(np.fft, name)(np.concatenate([units, 1j * units]) if is_complex else units, n, norm=norm)
    return np.concatenate([rows.real, rows.imag], 1) if np.iscomplexobj(rows) else np.ascontiguousarray(rows)


def _transform(name: str, x: Tensor | Complex, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    length, is_complex = x.shape[dim], isinstance(x, Complex)
    if max(length, n or 0) > _MAX_LENGTH:
        raise Untraceable(f"it takes an FFT of over {_MAX_LENGTH} numbers")
    if is_complex and name == "rfft":
        raise TypeError("rfft needs a real tensor")
    lines = (cat([x.real, x.imag], dim) if isinstance(x, Complex) else as_floats(x)).transpose(dim, -1)
    matrix = as_tensor(_matrix(name, length, is_complex, n, norm).astype(lines.dtype), lines)
    result = (lines @ matrix).transpose(dim, -1)
    return result if name == "irfft" else Complex(*result.chunk(2, dim))


# Of real and of complex arguments alike.
BY_NAME: dict[str, Callable[..., Any]] = {
    f"fft_{name}": functools.partial(_transform, name) for name in ("fft", "ifft", "rfft", "irfft")
}

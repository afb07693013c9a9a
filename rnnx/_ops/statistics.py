"""Operations along axes that are composed of those in `reductions`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from rnnx._core.convert import as_floats, as_tensor, axes_of
from rnnx._core.tensor import Tensor
from rnnx._ops.arithmetic import isfinite
from rnnx._ops.ordering import amin
from rnnx._ops.padding import count_along, without_padding
from rnnx._ops.pointwise import where
from rnnx._ops.reductions import Dims, amax, mean, total

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(dim, x.ndim))


def any_true(x: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element over `dim`, or over everything, is not zero.

    As `torch.any`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.any(x > 3, 1).tolist() == [False, True]
        ```
    """
    return total(without_padding(as_tensor(x) != 0, dim), dim, keepdim) > 0


def all_true(x: TensorLike, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element over `dim`, or over everything, is zero.

    As `torch.all`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.all(x > 1, 1).tolist() == [False, True]
        ```
    """
    return ~any_true(as_tensor(x) == 0, dim, keepdim)


def var(
    x: TensorLike,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The squared distances from the mean, summed and divided by n - 1; or by n - `correction`; or, if biased, by n.

    As `torch.var`.

    Example:
        ```python
        import rnnx

        assert rnnx.var(rnnx.tensor([1.0, 3.0, 5.0])).tolist() == 4.0
        ```
    """
    if isinstance(dim, bool):  # as in x.var(False)
        dim, unbiased = None, dim
    if correction is None:
        correction = unbiased is None or unbiased
    elif unbiased is not None:
        raise ValueError(f"A variance takes unbiased or correction; got both, {unbiased} and {correction}.")
    x = as_floats(x)
    centred = x - mean(x, dim, keepdim=True)
    freedom = count_along(x, axes_of(dim, x.ndim)) - correction
    squares = total(without_padding(centred * centred, dim), dim, keepdim)
    return squares / (freedom.relu() if isinstance(freedom, Tensor) else max(freedom, 0))


def _root(x: Tensor, degree: float) -> Tensor:
    """x ** (1 / degree), with a gradient of zero at zero, where a root's own is infinite."""
    zero = x == 0
    return where(zero, 0, where(zero, 1, x) ** (1 / degree))


def std(
    x: TensorLike,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`.

    As `torch.std`.

    Example:
        ```python
        import rnnx

        assert rnnx.std(rnnx.tensor([1.0, 3.0, 5.0])).tolist() == 2.0
        ```
    """
    return _root(var(x, dim, unbiased, keepdim, correction=correction), 2)


def norm(x: TensorLike, p: Any = "fro", dim: Dims = None, keepdim: bool = False) -> Tensor:
    """sum(|x| ** p) ** (1 / p) over `dim`, or over everything. p may be infinite, or 0 to count. "fro" is 2.

    As `torch.norm`. `p="nuc"` is refused.

    Example:
        ```python
        import rnnx

        assert rnnx.norm(rnnx.tensor([3.0, 4.0])).tolist() == 5.0
        ```
    """
    x, p = as_floats(x), 2 if p in ("fro", None) else p
    if isinstance(p, str):
        raise ValueError(f"norm takes a number or 'fro' as p; got {p!r}.")
    if math.isinf(p):
        return (amax if p > 0 else amin)(x.abs(), dim, keepdim)
    if p in (0, 1):
        return total(x.abs() if p else x.sign().abs() + (x != x), dim, keepdim)
    return _root(total(x * x if p == 2 else x.abs() ** p, dim, keepdim), p)


def logsumexp(x: TensorLike, dim: Dims, keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))) over `dim`, without overflow.

    As `torch.logsumexp`.

    Example:
        ```python
        import rnnx

        y = rnnx.logsumexp(rnnx.zeros(1, 2), 1)
        assert rnnx.allclose(y, rnnx.tensor([0.6931]), atol=1e-4)
        ```
    """
    x = as_floats(x)
    if not _count(x, dim):
        return total(x, dim, keepdim).log()
    largest = amax(x.detach(), dim, keepdim=True)
    shift = where(isfinite(largest), largest, 0)
    result = total(without_padding((x - shift).exp(), dim), dim, keepdim=True).log() + shift
    return result if keepdim else result.squeeze(dim)

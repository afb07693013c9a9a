"""Random tensors. One seed draws alike on every backend.

Most are made of the device's uniform noise. In a cell, that is noise for each row and step, which fuses.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rnnx._core import random
from rnnx._core.context import context, side_effect
from rnnx._core.convert import as_floats, as_tensor, to_dtype
from rnnx._core.tensor import Tensor
from rnnx._ops.checks import require
from rnnx._ops.creation import like, shape_of, zeros
from rnnx._ops.ordering import largest
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import cat
from rnnx.backends import registry
from rnnx.backends.array import FLOAT32, INT64, DType, Shape
from rnnx.backends.errors import DTypeError
from rnnx.backends.registry import DeviceSpec
from rnnx.backends.runtime import recording

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

_NOISE_VALUES = 1 << 24  # that one draw of uniform noise can take
_WIDEST_RANGE = 1 << 32  # of which two draws give each integer its chance to within 2**-16 of itself


def _drawn(what: str, draw: Callable[..., NDArray[Any]], shape: Shape, dtype: DType, device: DeviceSpec) -> Tensor:
    """`draw` takes a generator and a shape."""
    side_effect(f"it draws from {what}")

    def make(shape: Shape) -> NDArray[Any]:
        return np.asarray(draw(random.generator(), shape), dtype)

    return Tensor._wrap(recording.upload_each_replay(registry.device(device), make, shape))


def _float_dtype(dtype: DTypeLike | None, what: str) -> DType:
    kind = to_dtype(dtype, FLOAT32)
    if kind.kind != "f":
        raise DTypeError(f"{what} makes float32 or float64; got dtype {kind}.")
    return kind


def _batch_axis(shape: Shape, device: DeviceSpec) -> int | None:
    """In a cell, the axis of this shape that can be the batch, alone or merged with heads.

    Any will do for noise, whose elements are independent. Samples of a distribution come before its batch.
    """
    cell = context.cell
    if cell is None or not (device is None or registry.device(device) is cell.device):
        return None
    if cell.batch > 1 and shape[:1] != (cell.batch,) and cell.batch in shape[1:-1]:
        return shape.index(cell.batch)
    if random.has_rows(shape, cell.batch):
        return 0
    return shape.index(cell.batch) if cell.batch > 1 and cell.batch in shape else None


def _uniform(what: str, shape: Shape, dtype: DTypeLike | None, device: DeviceSpec) -> Tensor:
    cell, axis = context.cell, _batch_axis(shape, device)
    if cell is not None and axis is not None:
        rows_first = list(shape)
        rows_first[0], rows_first[axis] = shape[axis], shape[0]
        noise = cell.uniform(tuple(rows_first), cell.dtype if dtype is None else _float_dtype(dtype, what))
        return noise.transpose(0, axis) if axis else noise
    side_effect(f"it draws from {what} a tensor without a batch axis")
    kind, key = _float_dtype(dtype, what), random.noise_key(by_rank=False)  # they may be initial weights
    return random.noise(registry.device(device), key, (math.prod(shape),), kind).reshape(shape)


def randn(
    *size: int | Sequence[int], dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of standard normal numbers, which `manual_seed` makes repeatable.

    As `torch.randn`. A seed does not give PyTorch's numbers.

    Example:
        ```python
        import rnnx

        assert rnnx.randn(2, 3).shape == (2, 3)
        ```
    """
    shape = shape_of(size)
    if _batch_axis(shape, device) is not None:  # by Box and Muller's transform
        radius = (-2 * (1 - _uniform("randn", shape, dtype, device)).log()).sqrt()
        normal = radius * (2 * math.pi * _uniform("randn", shape, dtype, device)).cos()
    else:
        what, kind = "randn a tensor without a batch axis", _float_dtype(dtype, "randn")
        normal = _drawn(what, lambda source, shape: source.standard_normal(shape), shape, kind, device)
    return normal.requires_grad_() if requires_grad else normal


def rand(
    *size: int | Sequence[int], dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of numbers that are uniform in [0, 1).

    As `torch.rand`. A seed does not give PyTorch's numbers.

    Example:
        ```python
        import rnnx

        assert rnnx.rand(2, 3).shape == (2, 3)
        ```
    """
    uniform = _uniform("rand", shape_of(size), dtype, device)
    return uniform.requires_grad_() if requires_grad else uniform


def randn_like(
    x: TensorLike, *, dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """`randn` with the shape, dtype and device of x.

    As `torch.randn_like`. A seed does not give PyTorch's numbers.

    Example:
        ```python
        import rnnx

        assert rnnx.randn_like(rnnx.ones(2, 3)).shape == (2, 3)
        ```
    """
    shape, dtype, device = like(x, dtype, device)
    return randn(shape, dtype=dtype, device=device, requires_grad=requires_grad)


def rand_like(
    x: TensorLike, *, dtype: DTypeLike | None = None, device: DeviceSpec = None, requires_grad: bool = False
) -> Tensor:
    """`rand` with the shape, dtype and device of x.

    As `torch.rand_like`. A seed does not give PyTorch's numbers.

    Example:
        ```python
        import rnnx

        assert rnnx.rand_like(rnnx.ones(2, 3)).shape == (2, 3)
        ```
    """
    shape, dtype, device = like(x, dtype, device)
    return rand(shape, dtype=dtype, device=device, requires_grad=requires_grad)


def randint(
    low: int | None = None,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceSpec = None,
) -> Tensor:
    """Integers from `low` to `high - 1`, as in `randint(2, 10, (3,))`, or from zero, as in `randint(10, (3,))`.

    As `torch.randint`. A seed does not give PyTorch's numbers.

    Example:
        ```python
        import rnnx

        assert rnnx.randint(2, 10, (3,)).shape == (3,)
        ```
    """
    if size is None:
        low, high, size = None, low, high
    elif high is None:
        low, high = None, low
    if high is None or not isinstance(size, Sequence):
        raise TypeError(f"randint takes a bound or two and a tuple of sizes, as in randint(10, (3,)); got {size!r}.")
    first, stop, shape = operator.index(low or 0), operator.index(high), shape_of(size)
    if first >= stop:
        raise ValueError(f"randint needs low < high; got {first} and {stop}.")
    kind = to_dtype(dtype, INT64)
    if _batch_axis(shape, device) is None or stop - first > _WIDEST_RANGE:
        what = "randint a tensor without a batch axis, or from a range of over 2**32"
        return _drawn(what, lambda source, shape: source.integers(first, stop, shape), shape, kind, device)
    upper, lower = ((_uniform("randint", shape, None, device) * _NOISE_VALUES).long() for _ in range(2))
    return ((upper * _NOISE_VALUES + lower) % (stop - first) + first).to(dtype=kind)


def randperm(n: int, *, dtype: DTypeLike | None = None, device: DeviceSpec = None) -> Tensor:
    """The integers below n, in a random order.

    As `torch.randperm`. A seed does not give PyTorch's numbers.

    Example:
        ```python
        import rnnx

        assert rnnx.randperm(3).sort().values.tolist() == [0, 1, 2]
        ```
    """
    (count,) = shape_of([n])
    return _drawn(
        "randperm", lambda source, shape: source.permutation(*shape), (count,), to_dtype(dtype, INT64), device
    )


def bernoulli(x: TensorLike, p: float | None = None) -> Tensor:
    """1 with the chance x, and otherwise 0. Given `p`, that is the chance, and x gives only the shape.

    As `torch.bernoulli`. The device checks the chances, so an impossible one raises at the next read.

    Example:
        ```python
        import rnnx

        assert rnnx.bernoulli(rnnx.tensor([0.0, 1.0])).tolist() == [0.0, 1.0]
        ```
    """
    x = as_tensor(x)
    chances = as_floats(x if p is None else as_tensor(p, x))
    require((chances >= 0) & (chances <= 1), "bernoulli needs chances from 0 to 1; got {id} outside that.")
    return (rand_like(x, dtype=chances.dtype) < chances).to(dtype=x.dtype)


def _by_exponential_race(weights: Tensor, count: int) -> Tensor:
    """Without replacement: each class arrives after an exponential time, whose rate is its weight."""
    times = -rand_like(weights).log()  # never zero, so that a tiny weight cannot win by rounding
    speeds = where(weights > 0, weights / times, -1)
    return (largest(speeds, 1, keepdim=True) if count == 1 else speeds.topk(count)).indices


def _by_sum_tree(weights: Tensor, count: int) -> Tensor:
    """With replacement: down a tree of sums. Unlike a search of running sums, no rounding leads to a weight of zero."""
    rows, levels = len(weights), []
    while weights.shape[1] > 1:
        if weights.shape[1] % 2:
            weights = cat([weights, zeros(rows, 1, dtype=weights.dtype, device=weights.device)], 1)
        levels.append((weights[:, ::2], weights[:, 1::2]))
        weights = weights[:, ::2] + weights[:, 1::2]
    chosen = zeros(rows, count, dtype=INT64, device=weights.device)
    rest = rand_like(chosen, dtype=weights.dtype) * weights
    for lefts, rights in reversed(levels):
        left = lefts.gather(1, chosen)
        goes_right = (rest >= left) & (rights.gather(1, chosen) > 0)
        chosen, rest = 2 * chosen + goes_right, where(goes_right, rest - left, rest)
    return chosen


def multinomial(x: TensorLike, num_samples: int, replacement: bool = False) -> Tensor:
    """Indices into a vector of weights, or into each row of a matrix of them, drawn in proportion to those.

    As `torch.multinomial`. The device checks the weights, so an impossible one raises at the next read. Without
    replacement, it goes on to weights of zero once the others are used up.

    Example:
        ```python
        import rnnx

        assert rnnx.multinomial(rnnx.tensor([0.0, 5.0, 0.0]), 1).tolist() == [1]
        ```
    """
    x = as_floats(x).detach()
    if x.ndim not in (1, 2) or not x.shape[-1]:
        raise ValueError(f"multinomial needs weights of shape (classes,) or (rows, classes); got {x.shape}.")
    if num_samples < 1 or (num_samples > x.shape[-1] and not replacement):
        raise ValueError(
            f"multinomial draws at least one sample, and without replacement at most the {x.shape[-1]} classes; "
            f"got num_samples={num_samples}."
        )
    weights = x.reshape(-1, x.shape[-1])
    top = weights.amax(1, keepdim=True)
    rule = "multinomial needs finite weights that are not negative, with a positive one in each row."
    require((weights >= 0) & (top > 0) & (top < math.inf), rule)
    draw = _by_sum_tree if replacement and num_samples > 1 else _by_exponential_race
    return draw(weights / top, num_samples).reshape(*x.shape[:-1], num_samples)

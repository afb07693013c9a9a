"""Rearrangements that are composed of those in `shapes` and `indexing`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnx._core.convert import as_tensor, axis_of, integers, sizes_of
from rnnx._core.tensor import Tensor
from rnnx._ops.creation import arange
from rnnx._ops.indexing import take
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import cat, clone, existing_axis, expanded, narrowed, reshaped

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


def flatten(x: TensorLike, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """The axes from `start_dim` to `end_dim` as one.

    As `torch.flatten`.

    Example:
        ```python
        import rnnx

        assert rnnx.flatten(rnnx.ones(2, 3, 4), 1).shape == (2, 12)
        ```
    """
    x = as_tensor(x)
    first, last = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim)
    if first > last:
        raise ValueError(f"flatten's start_dim cannot come after its end_dim; got {start_dim} and {end_dim}.")
    return reshaped(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def t(x: TensorLike) -> Tensor:
    """A matrix, transposed.

    As `torch.t`.

    Example:
        ```python
        import rnnx

        assert rnnx.t(rnnx.ones(2, 3)).shape == (3, 2)
        ```
    """
    x = as_tensor(x)
    if x.ndim > 2:
        raise ValueError(f"t takes at most two axes; got shape {x.shape}. Name the two with transpose.")
    return x.T


def split(x: TensorLike, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Parts of the given sizes along `dim`; or of one size, of which the last may be smaller.

    As `torch.split`.

    Example:
        ```python
        import rnnx

        assert rnnx.split(rnnx.ones(4, 6), [1, 5], -1)[1].shape == (4, 5)
        ```
    """
    x, sizes = as_tensor(x), sizes_of([split_size_or_sections])
    axis = existing_axis(x, dim, "split")
    length = x.shape[axis]
    if not isinstance(split_size_or_sections, Sequence) and sizes[0] > 0:
        sizes = tuple(min(sizes[0], length - start) for start in range(0, length or 1, sizes[0]))
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise ValueError(
            f"split needs one positive size, or sizes that add up to the {length} of dim {dim}; "
            f"got {split_size_or_sections}."
        )
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(narrowed(x, axis, start, size) for start, size in zip(starts, sizes, strict=False))


def unbind(x: TensorLike, dim: int = 0) -> tuple[Tensor, ...]:
    """Each slice along `dim`, without that axis.

    As `torch.unbind`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.unbind(x, 1)[0].tolist() == [1.0, 3.0]
        ```
    """
    x = as_tensor(x)
    axis = existing_axis(x, dim, "unbind")
    return tuple(narrowed(x, axis, index, 1).squeeze(axis) for index in range(x.shape[axis]))


def _repeated(x: Tensor, axis: int, count: int, interleaved: bool) -> Tensor:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if count == 1:
        return x
    pair = (size, count) if interleaved else (count, size)
    copies = expanded(x.unsqueeze(axis + interleaved), (*before, *pair, *after))
    return reshaped(copies, (*before, size * count, *after))


def repeat(x: TensorLike, *repeats: int | Sequence[int]) -> Tensor:
    """Copies of the whole, that many along each axis. Further counts add leading axes.

    As `torch.Tensor.repeat`.

    Example:
        ```python
        import rnnx

        assert rnnx.repeat(rnnx.arange(2), 2).tolist() == [0, 1, 0, 1]
        ```
    """
    x, counts = as_tensor(x), sizes_of(repeats)
    if len(counts) < x.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeat needs a count of 0 or more for each axis of {x.shape}; got {counts}.")
    x = reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts):
        x = _repeated(x, axis, count, interleaved=False)
    return clone(x)


def repeat_interleave(x: TensorLike, repeats: Any, dim: int | None = None) -> Tensor:
    """Each slice along `dim`, or each element, `repeats` times in a row. Each may have a count of its own.

    As `torch.repeat_interleave`. A tensor of counts decides the result's shape, so the host reads it.

    Example:
        ```python
        import rnnx

        assert rnnx.repeat_interleave(rnnx.arange(2), 2).tolist() == [0, 0, 1, 1]
        ```
    """
    x = flatten(x) if dim is None else as_tensor(x)
    axis, counts = existing_axis(x, dim or 0, "repeat_interleave"), integers(repeats, "repeat_interleave's repeats")
    if counts.shape not in ((), (1,), (x.shape[axis],)) or (counts < 0).any():
        raise ValueError(
            f"repeat_interleave needs one count of 0 or more, or {x.shape[axis]} of them; got {counts.tolist()!r:.80}."
        )
    if counts.size == 1:
        return clone(_repeated(x, axis, counts.item(), interleaved=True))
    return take(x.transpose(0, axis), np.arange(len(counts)).repeat(counts)).transpose(0, axis)


def roll(x: TensorLike, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    """Shifted along `dims`, or as if flattened. What leaves at one end comes back at the other.

    As `torch.roll`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.roll(x, 1).tolist() == [3.0, 1.0, -2.0]
        ```
    """
    x = as_tensor(x)
    if dims is None:
        return reshaped(roll(flatten(x), shifts, 0), x.shape)
    if len(sizes_of([shifts])) != len(sizes_of([dims])):
        raise ValueError(f"roll needs one shift for each of dims; got shifts={shifts} and dims={dims}.")
    for shift, dim in zip(sizes_of([shifts]), sizes_of([dims]), strict=True):
        size = x.shape[existing_axis(x, dim, "roll")]
        moved = shift % size if size else 0
        x = cat(split(x, [size - moved, moved], dim)[::-1], dim) if moved else clone(x)
    return x


def _diagonals(rows: int, columns: int, like: Tensor) -> Tensor:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return arange(columns, device=like.device) - arange(rows, device=like.device)[:, None]


def _matrices(x: TensorLike, what: str) -> Tensor:
    x = as_tensor(x)
    if x.ndim < 2:
        raise ValueError(f"{what} needs at least two axes; got shape {x.shape}.")
    return x


def tril(x: TensorLike, diagonal: int = 0) -> Tensor:
    """Each matrix, with zeros above that diagonal.

    As `torch.tril`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.tril(x).tolist() == [[1.0, 0.0], [3.0, 4.0]]
        ```
    """
    x = _matrices(x, "tril")
    return where(_diagonals(x.shape[-2], x.shape[-1], x) <= diagonal, x, False)


def triu(x: TensorLike, diagonal: int = 0) -> Tensor:
    """Each matrix, with zeros below that diagonal.

    As `torch.triu`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.triu(x).tolist() == [[1.0, 2.0], [0.0, 4.0]]
        ```
    """
    x = _matrices(x, "triu")
    return where(_diagonals(x.shape[-2], x.shape[-1], x) >= diagonal, x, False)


def diagonal(x: TensorLike, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The elements whose index along `dim2` exceeds that along `dim1` by `offset`, along a last axis in place of both.

    As `torch.diagonal`. It copies, unless the two axes are neighbours in memory.

    Example:
        ```python
        import rnnx

        assert rnnx.diagonal(rnnx.ones(5, 3, 3), dim1=-2, dim2=-1).shape == (5, 3)
        ```
    """
    x = _matrices(x, "diagonal")
    pair = [axis_of(dim1, x.ndim), axis_of(dim2, x.ndim)]
    if pair[0] == pair[1]:
        raise ValueError(f"diagonal needs two different axes; got dim1={dim1} and dim2={dim2} for shape {x.shape}.")
    if pair[0] > pair[1]:  # in their own order, the two may merge without a copy
        pair, offset = pair[::-1], -offset
    x = x.permute([axis for axis in range(x.ndim) if axis not in pair] + pair)
    (rows, columns), row, column = x.shape[-2:], max(-offset, 0), max(offset, 0)
    count = max(0, min(rows - row, columns - column))
    return narrowed(flatten(x, -2), x.ndim - 2, row * columns + column if count else 0, count, columns + 1)


def diag(x: TensorLike, diagonal: int = 0) -> Tensor:
    """That diagonal of a matrix; or, of a vector, the square matrix that has it there.

    As `torch.diag`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.diag(x).tolist() == [1.0, 4.0]
        ```
    """
    x, row, column = as_tensor(x), max(-diagonal, 0), max(diagonal, 0)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag needs a vector or a matrix; got shape {x.shape}.")
    if x.ndim == 2:
        rows, columns = x.shape
        indices = np.arange(min(rows - row, columns - column))
        return take(flatten(x), (row + indices) * columns + column + indices)
    size = len(x) + abs(diagonal)
    by_column = take(x, np.concatenate([np.full(column, -1), np.arange(len(x)), np.full(row, -1)]))
    return where(_diagonals(size, size, x) == diagonal, by_column, False)

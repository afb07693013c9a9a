"""Operations that rearrange elements. All but `cat` and `stack` give views where they can."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rnnx._core import batch_rows, compute, mirror
from rnnx._core.autograd import Patch, record
from rnnx._core.context import traceable, traced_as
from rnnx._core.convert import as_tensor, as_tensors, axes_of, axis_of, promote, sizes_of
from rnnx._core.tensor import Tensor
from rnnx.backends.array import Array, Shape, are_same_shape
from rnnx.backends.ir.expr import COPY
from rnnx.backends.symbolic import are_same

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


@traceable
def reshaped(x: Tensor, shape: Shape) -> Tensor:
    before = x.shape
    if are_same_shape(shape, before):
        return x
    result = record(compute.reshape(x._array, shape), [x], lambda g: [compute.reshape(g, before)])
    result._rows_of = x._rows_of
    return result


@traceable
def permuted(x: Tensor, axes: Shape) -> Tensor:
    inverse = sorted(range(len(axes)), key=axes.__getitem__)
    result = record(x._array.permute(axes), [x], lambda g: [g.permute(inverse)])
    if x._rows_of is not None:
        batch_rows.after_permuting(result, x, axes)
    return result


@traceable
def expanded(x: Tensor, shape: Shape) -> Tensor:
    before = x.shape
    return record(x._array.broadcast(shape), [x], lambda g: [compute.sum_to(g, before)])


@traceable
def narrowed(x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    before = x.shape
    if are_same(count, before[axis]) and step == 1:
        return x

    def locate(array: Array) -> Array:
        return array.narrow(axis, start, count, step)

    result = record(locate(x._array), [x], lambda g: [Patch(before, locate, g)])
    if x._rows_of is not None:
        batch_rows.after_slicing(result, x, axis, start, step)
    return result


@traceable
def joined(axis: int, *parts: Tensor) -> Tensor:
    sizes, dtypes = [part.shape[axis] for part in parts], [part.dtype for part in parts]
    spans = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
    shape, device = parts[0].shape, parts[0].device
    output = device.empty((*shape[:axis], sum(sizes), *shape[axis + 1 :]), promote(dtypes))
    jobs = [([part._array], [output.narrow(axis, *span)]) for part, span in zip(parts, spans, strict=True)]
    device.map_many(COPY, jobs, output.dtype)

    def backward(g: Array) -> list[Array | None]:
        pairs = zip(spans, dtypes, strict=True)
        return [compute.cast(g.narrow(axis, *span), dtype) if dtype.kind == "f" else None for span, dtype in pairs]

    result = record(output, parts, backward)
    if result._rows_of is not None:
        batch_rows.after_joining(result, parts, axis)
    return result


@traced_as(lambda x: expanded(x, x.shape))
def _copied(x: Tensor) -> Tensor:
    array = x.device.copy(x._array)
    mirror.note_move(array, x._array)
    return record(array, [x], lambda g: [g])


def clone(x: TensorLike) -> Tensor:
    """A dense copy, through which gradients flow.

    As `torch.clone`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.clone(x).tolist() == [1.0, -2.0, 3.0]
        ```
    """
    return _copied(as_tensor(x))


def contiguous(x: TensorLike) -> Tensor:
    """x itself if it is dense, and otherwise a copy.

    As `torch.Tensor.contiguous`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.contiguous(x.T).tolist() == [[1.0, 3.0], [2.0, 4.0]]
        ```
    """
    x = as_tensor(x)
    return x if x._trace is not None or x._array.is_surely_dense else _copied(x)


def reshape(x: TensorLike, *shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape, of which one size may be -1.

    As `torch.reshape`. `view` is the same function, so it copies where PyTorch's would refuse.

    Example:
        ```python
        import rnnx

        assert rnnx.reshape(rnnx.ones(2, 6), (3, -1)).shape == (3, 4)
        ```
    """
    x, asked = as_tensor(x), sizes_of(shape)
    size, known = math.prod(x.shape), math.prod(n for n in asked if n != -1)
    resolved = tuple(size // known if n == -1 and known else n for n in asked)
    if asked.count(-1) > 1 or any(n < 0 for n in resolved) or math.prod(resolved) != size:
        raise ValueError(
            f"reshape keeps the number of elements, but {x.shape} has {size} and cannot become {asked}. "
            "One size may be -1, to stand for the rest."
        )
    return reshaped(x, resolved)


def permute(x: TensorLike, *dims: int | Sequence[int]) -> Tensor:
    """The axes in the order `dims`.

    As `torch.permute`.

    Example:
        ```python
        import rnnx

        assert rnnx.permute(rnnx.ones(2, 3, 4), (2, 0, 1)).shape == (4, 2, 3)
        ```
    """
    x = as_tensor(x)
    axes = tuple(axis_of(dim, x.ndim) for dim in sizes_of(dims))
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"permute needs each of the {x.ndim} axes of {x.shape} once; got {sizes_of(dims)}.")
    return permuted(x, axes)


def transpose(x: TensorLike, dim0: int, dim1: int) -> Tensor:
    """Two axes swapped.

    As `torch.transpose`.

    Example:
        ```python
        import rnnx

        assert rnnx.transpose(rnnx.ones(2, 3, 4), 0, 1).shape == (3, 2, 4)
        ```
    """
    x = as_tensor(x)
    a, b = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return permuted(x, tuple({a: b, b: a}.get(axis, axis) for axis in range(x.ndim)))


def squeeze(x: TensorLike, dim: int | Sequence[int] | None = None) -> Tensor:
    """Without the axes of size 1: all of them, or those among `dim`.

    As `torch.squeeze`.

    Example:
        ```python
        import rnnx

        assert rnnx.squeeze(rnnx.ones(1, 3, 1), 0).shape == (3, 1)
        ```
    """
    x = as_tensor(x)
    axes = axes_of(dim, x.ndim)
    return reshaped(x, tuple(size for axis, size in enumerate(x.shape) if axis not in axes or size != 1))


def unsqueeze(x: TensorLike, dim: int) -> Tensor:
    """With a new axis of size 1 at `dim`.

    As `torch.unsqueeze`.

    Example:
        ```python
        import rnnx

        assert rnnx.unsqueeze(rnnx.ones(2, 3), 1).shape == (2, 1, 3)
        ```
    """
    x = as_tensor(x)
    axis = axis_of(dim, x.ndim + 1)
    return reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def expand(x: TensorLike, *sizes: int | Sequence[int]) -> Tensor:
    """Repeats axes of size 1, and adds leading ones, without a copy. -1 keeps a size.

    As `torch.Tensor.expand`.

    Example:
        ```python
        import rnnx

        assert rnnx.expand(rnnx.ones(3, 1), 2, -1, 4).shape == (2, 3, 4)
        ```
    """
    x, asked = as_tensor(x), sizes_of(sizes)
    new = len(asked) - x.ndim
    shape = tuple(x.shape[i - new] if n == -1 and i >= new >= 0 else n for i, n in enumerate(asked))
    if (
        new < 0
        or any(n < 0 for n in shape)
        or any(not are_same(a, 1) and a not in (b, 1) for a, b in zip(x.shape, shape[new:], strict=True))
    ):
        raise ValueError(f"expand can only grow axes of size 1 and add leading ones; {x.shape} cannot become {asked}.")
    return expanded(x, shape)


def existing_axis(x: Tensor, dim: int, what: str) -> int:
    if not x.ndim:
        raise ValueError(f"{what} needs at least one axis; got a tensor of shape (). Add one with unsqueeze.")
    return axis_of(dim, x.ndim)


def chunk(x: TensorLike, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` equal parts along `dim`, of which the last may be smaller.

    As `torch.chunk`.

    Example:
        ```python
        import rnnx

        assert rnnx.chunk(rnnx.ones(4, 6), 3, -1)[0].shape == (4, 2)
        ```
    """
    x = as_tensor(x)
    axis = existing_axis(x, dim, "chunk")
    if chunks < 1:
        raise ValueError(f"chunk needs at least 1 chunk; got {chunks}.")
    size = x.shape[axis]
    each = -(-size // chunks)
    starts = range(0, size, each) if size else [0] * chunks
    return tuple(narrowed(x, axis, start, min(each, size - start)) for start in starts)


def flip(x: TensorLike, *axes: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    """Reversed along the given axes.

    As `torch.flip`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.flip(x, [0]).tolist() == [3.0, -2.0, 1.0]
        ```
    """
    x = as_tensor(x)
    for axis in axes_of(sizes_of(axes) if dims is None else dims, x.ndim):
        x = narrowed(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def _parts(tensors: Sequence[TensorLike], what: str) -> list[Tensor]:
    tensors = list(tensors)
    if not tensors:
        raise ValueError(f"{what} needs at least one tensor; got none.")
    return as_tensors(tensors, what)


def cat(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    """Joins tensors along an existing axis.

    As `torch.cat`.

    Example:
        ```python
        import rnnx

        assert rnnx.cat([rnnx.ones(2, 3), rnnx.ones(2, 1)], 1).shape == (2, 4)
        ```
    """
    parts = _parts(tensors, "cat")
    axis = existing_axis(parts[0], dim, "cat")
    others = [(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts]
    if others.count(others[0]) < len(parts):
        raise ValueError(f"cat needs shapes that differ only along dim {dim}; got {[part.shape for part in parts]}.")
    return joined(axis, *parts)


def stack(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis.

    As `torch.stack`.

    Example:
        ```python
        import rnnx

        assert rnnx.stack([rnnx.ones(3), rnnx.ones(3)], 1).shape == (3, 2)
        ```
    """
    parts = _parts(tensors, "stack")
    if any(part.shape != parts[0].shape for part in parts):
        raise ValueError(f"stack needs tensors of one shape; got {[part.shape for part in parts]}. Pad them first.")
    return joined(axis_of(dim, parts[0].ndim + 1), *(unsqueeze(part, dim) for part in parts))

"""Indexing. Indices are checked and flattened on the host, so a device only ever copies rows that exist."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._core import compute
from rnnx._core import tensor as _tensor
from rnnx._core.autograd import record
from rnnx._core.context import context, traceable
from rnnx._core.convert import as_tensor, axis_of, broadcast_shapes, check_range, integers, on_host
from rnnx._core.shapes import narrowed, permuted, reshaped
from rnnx.backends.array import Array
from rnnx.backends.errors import RangeError

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike
    from rnnx._core.tensor import Tensor

_LEAST_REPEATS = 4  # of an average row of a table, from which a Lookup pays


def take(x: Tensor, index: NDArray[np.integer], frozen: int | None = None, ids: Any = None) -> Tensor:
    """`x[index]`, for indices that are known to be in range. -1 gives zeros.

    The row `frozen` gets no gradient. `ids` is what the index was read from, which counts as an input if a tensor.
    """
    shape, rows, width = x.shape, x.shape[0], math.prod(x.shape[1:])
    flat = index.flatten()  # a copy, since the caller may refill its array before the backward pass
    output = x.device.take(compute.reshape(x._array, (rows, width)), flat)
    sources = [x, ids] if isinstance(ids, _tensor.Tensor) else [x]
    others = [None] * (len(sources) - 1)

    def backward(g: Array) -> list[Array | None]:
        targets = flat if frozen is None else np.where(flat == frozen, -1, flat)
        total = compute.scatter_add(compute.reshape(g, (len(flat), width)), targets, rows)
        return [compute.reshape(total, shape), *others]

    return record(compute.reshape(output, (*index.shape, *shape[1:])), sources, backward)


def _condition(rows: Tensor, table: Tensor, ids: Any) -> list[Any]:
    tensors = [t for t in (rows, table, ids) if isinstance(t, _tensor.Tensor)]
    return [context.grad_enabled, *((t._array, t._array.storage.version.writes, t._requires_grad) for t in tensors)]


class Lookup(NamedTuple):
    """How a tensor was read from a small table. A product with it can then be one with the table, looked up."""

    table: Tensor
    rows: NDArray[np.integer]
    ids: Any
    condition: list[Any]

    def holds_for(self, result: Tensor) -> bool:
        return self.condition == _condition(result, self.table, self.ids)


@traceable
def lookup(table: Tensor, ids: TensorLike, frozen: int | None) -> Tensor:
    """The rows of an embedding."""
    index = integers(ids, "Token ids")
    check_range(
        index, 0, len(table), f"A token id for an Embedding of {len(table)}", "Enlarge the table, or mask that step."
    )
    rows = take(table, index, frozen, ids)
    if frozen is None and index.size >= _LEAST_REPEATS * len(table):
        rows._lookup = Lookup(table, index.copy(), ids, _condition(rows, table, ids))
    return rows


def _wrapped(index: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    check_range(index, -size, size, f"An index into an axis of size {size}", "Negative ones count from the end.")
    return np.where(index < 0, index + size, index)


def _entries(key: Any, x: Tensor) -> list[Any]:
    """The key as None, slices and arrays, with `...` spelled out. A boolean array covers as many axes as it has."""
    entries: list[Any] = [
        entry if entry is None or entry is Ellipsis or isinstance(entry, (slice, int)) else on_host(entry)
        for entry in (key if isinstance(key, tuple) else (key,))
    ]
    entries = [np.asarray(entry) if isinstance(entry, bool) else entry for entry in entries]
    dots = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not Ellipsis for e in entries)
    if used > x.ndim or len(dots) > 1:
        raise RangeError(f"A tensor of shape {x.shape} takes at most {x.ndim} indices and one `...`; got {used}.")
    place = dots[0] if dots else len(entries)
    entries[place : place + 1] = [slice(None)] * (x.ndim - used)
    return entries


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, np.ndarray) and entry.dtype == bool


def getitem(x: Tensor, key: Any) -> Tensor:
    """PyTorch's rules: integers and slices apply first, then the arrays together."""
    shape: list[int] = []  # after the slices, integers and new axes
    chosen: dict[int, NDArray[np.int64]] = {}  # by axis of `shape`
    axis = 0
    for entry in _entries(key, x):
        if entry is None:
            shape.append(1)
        elif _is_mask(entry):
            sizes = x.shape[axis : axis + entry.ndim]
            if entry.shape != sizes:
                raise RangeError(f"A boolean index must have the shape of its axes, {sizes}; got {entry.shape}.")
            chosen.update(enumerate(np.atleast_1d(entry).nonzero(), len(shape)))
            shape += sizes or [1]
            axis += entry.ndim
        else:
            size = x.shape[axis]
            if isinstance(entry, slice):
                picked = range(size)[entry]
                x = narrowed(x, axis, picked.start, len(picked), picked.step)
                shape.append(len(picked))
            elif np.ndim(entry):
                chosen[len(shape)] = _wrapped(integers(entry, "Indices"), size)
                shape.append(size)
            else:
                x = narrowed(x, axis, int(_wrapped(integers(entry, "Indices"), size)), 1)
            axis += 1
    x = reshaped(x, tuple(shape))
    return _choose(x, chosen, key) if chosen else x


def _choose(x: Tensor, chosen: dict[int, NDArray[np.int64]], key: Any) -> Tensor:
    axes = list(chosen)
    rest = [axis for axis in range(x.ndim) if axis not in chosen]
    rank = len(broadcast_shapes([index.shape for index in chosen.values()], "Indexing"))
    flat = np.zeros((), np.int64)
    for axis, index in chosen.items():
        flat = flat * x.shape[axis] + index
    rows = (math.prod(x.shape[axis] for axis in axes), *(x.shape[axis] for axis in rest))
    result = take(reshaped(permuted(x, (*axes, *rest)), rows), flat, ids=key)
    if axes[-1] - axes[0] >= len(axes):  # the arrays were apart, so their axes go first
        return result
    before = range(rank, rank + axes[0])
    return permuted(result, (*before, *range(rank), *range(before.stop, result.ndim)))


def gather(x: TensorLike, dim: int, index: TensorLike) -> Tensor:
    """Along dim 1 of a matrix, `result[i, j] = x[i, index[i, j]]`; likewise along any axis."""
    x, chosen = as_tensor(x), integers(index, "gather's indices")
    axis = axis_of(dim, x.ndim)
    if chosen.ndim != x.ndim or any(n > x.shape[a] for a, n in enumerate(chosen.shape) if a != axis):
        raise ValueError(
            f"gather needs an index with as many axes as x, and no larger except along dim {dim}; "
            f"got {chosen.shape} for {x.shape}."
        )
    size = x.shape[axis] if x.ndim else 1
    check_range(chosen, 0, size, f"gather's index into an axis of size {size}", "Check that dim is the right axis.")
    flat = np.zeros(chosen.shape, np.int64)
    for a, places in enumerate(np.ix_(*map(np.arange, chosen.shape))):
        flat = flat * x.shape[a] + (chosen if a == axis else places)
    return take(reshaped(x, (math.prod(x.shape),)), flat, ids=index)

"""Indexing. Every index is checked and flattened first, so a device only ever copies rows that exist."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._core import batch_rows, compute, mirror
from rnnx._core.autograd import record, wants_gradient
from rnnx._core.context import context, traceable, traced_as
from rnnx._core.convert import as_tensor, axis_of, broadcast_shapes, integers, on_host
from rnnx._core.tensor import Tensor
from rnnx._ops.checks import check_ids
from rnnx._ops.ids import Rows, as_ids, is_on, rows_of, wrapped
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import narrowed, permuted, reshaped
from rnnx.backends.array import BOOL, Array, Shape, dense_strides
from rnnx.backends.errors import RangeError
from rnnx.backends.ir import expr
from rnnx.backends.ir.expr import COPY, program
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.ids import Bounds
from rnnx.backends.symbolic import Size, derive_array
from rnnx.backends.thresholds import host as thresholds

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike
    from rnnx._ops.ids import Ids


_RANGE = "must be from {low} to {last}; got {id}."
TOKEN_RULE = f"A token id for an Embedding of {{size}} {_RANGE} Enlarge the table, or mask that step."
_INDEX_RULE = f"An index into an axis of size {{size}} {_RANGE} Negative ones count from the end."
_GATHER_RULE = f"gather's index into an axis of size {{size}} {_RANGE} Check that dim is the right axis."
_CLASS_RULE = f"A class for one_hot with num_classes={{size}} {_RANGE}"

_KEEP = program(lambda x, live: expr.where(live, x, 0))


def _taken_in_a_cell(x: Tensor, index: Rows | NDArray[np.integer], frozen: int | None = None) -> Tensor:
    rows = index if isinstance(index, Rows) else Rows.constant(index, x.shape[0], x.device)
    indices = Tensor._wrap(rows.index).reshape(-1, *[1] * (x.ndim - 1))
    result: Tensor = x._trace.gathered(x, 0, indices.clip(min=0), (len(indices), *x.shape[1:]))
    return reshaped(where(indices < 0, False, result), (*index.shape, *x.shape[1:]))


@traced_as(_taken_in_a_cell)
def take(x: Tensor, index: Rows | NDArray[np.integer], frozen: int | None = None) -> Tensor:
    """`x[index]`, for indices that are known to be in range. -1 gives zeros. The row `frozen` gets no gradient."""
    shape, width, device = x.shape, math.prod(x.shape[1:]), x.device
    matrix = compute.reshape(x._array, (shape[0], width))
    if isinstance(index, Rows):
        output = device.take(matrix, index.index)
    else:
        index = index.copy()  # the caller may refill its array before the backward pass
        output = device.take(matrix, index.reshape(-1))
        mirror.note_move(output, matrix, index.reshape(-1))
    flat = output.shape

    def backward(g: Array) -> list[Array]:
        g = compute.reshape(g, flat)
        if isinstance(index, Rows):
            total = device.sum_groups(device.dense(g), index.groups)
        else:
            total = compute.scatter_add(g, index.reshape(-1), shape[0])
        if frozen is not None:
            device.map(COPY, [0], [total.narrow(0, frozen, 1)], total.dtype)
        return [compute.reshape(total, shape)]

    result = record(compute.reshape(output, (*index.shape, *shape[1:])), [x], backward)
    if context.cell is not None:
        rank, sources = len(index.shape), index.sources if isinstance(index, Rows) else ()
        batch_rows.inherit(result, [(x, rank - 1), *((ids, rank - ids.ndim) for ids in sources)])
        batch_rows.after_working_along(result, x, 0)
    return result


def kept(x: Tensor, live: Array) -> Tensor:
    """x, with zeros where `live` is zero, whatever x holds there. So is its gradient."""

    def keep(array: Array) -> list[Array]:
        return compute.run(_KEEP, [array, live], array.shape, array.dtype)

    return record(keep(x._array)[0], [x], keep)


def _versions(*tensors: Tensor) -> list[Any]:
    return [context.grad_enabled, *((t._array, t._array.storage.version.writes, t._requires_grad) for t in tensors)]


class Lookup(NamedTuple):
    """How a tensor was read from a small table.

    A matmul with it can then be done on the table, and its rows looked up.
    """

    table: Tensor
    rows: Rows
    versions: list[Any]
    recorder: object  # a replay could not tell whether a lookup from before its recording still holds

    def holds_for(self, result: Tensor) -> bool:
        return self.recorder is recording.active.recorder and self.versions == _versions(result, self.table)

    def used_table(self, weight: Tensor) -> Tensor:
        """The table to multiply by `weight`. A row that nobody read has a gradient of zeros, which would turn into NaN
        when multiplied by an infinity or a NaN, be that in the row or in the weight. So such rows are cut off."""
        table, rows = self.table, self.rows
        if not (wants_gradient(table) or wants_gradient(weight)):
            return table
        ones = table.device.full((rows.index.size, 1), 1, table.dtype)
        return kept(table, table.device.sum_groups(ones, rows.groups))


@traceable
def lookup(table: Tensor, ids: TensorLike, frozen: int | None) -> Tensor:
    """The rows of an embedding."""
    rows = rows_of(as_ids(ids, table.device, "Token ids"), Bounds(TOKEN_RULE, len(table)), table.device)
    result = take(table, rows, frozen)
    if frozen is None and rows.index.size >= thresholds.LOOKUP_MIN_REPEATS * len(table):
        result._lookup = Lookup(table, rows, _versions(result, table), recording.active.recorder)
    return result


def rows_between(x: Tensor, first: int, end: int) -> Tensor:
    """`x[first:end]` as a new leaf, which still knows the small table that it was read from, if it needs no graph."""
    part, found = record(x._array.narrow(0, first, end - first), [x], None), x._lookup
    if found is None or context.grad_enabled or found.rows.shape != x.shape[:1] or not found.holds_for(x):
        return part
    if end - first >= thresholds.LOOKUP_MIN_REPEATS * len(found.table):
        rows = Rows(x.device.whole(found.rows.index.narrow(0, first, end - first)), (end - first,), found.rows.count)
        part._lookup = found._replace(rows=rows, versions=_versions(part, found.table))
    return part


def one_hot(tensor: TensorLike, num_classes: int = -1) -> Tensor:
    """Maps classes, (...), to int64 vectors, (..., num_classes), that are 1 at the class and 0 elsewhere.

    As `torch.nn.functional.one_hot`. Without `num_classes`, the values decide the result's shape, so the host reads
    them.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        assert F.one_hot(rnnx.tensor([2, 0]), 3).tolist() == [[0, 0, 1], [1, 0, 0]]
        ```
    """
    classes = as_tensor(tensor)
    device, count = classes.device, int(classes.amax()) + 1 if num_classes == -1 else num_classes
    if count < 1:
        raise ValueError(f"one_hot needs at least one class; got {count}.")
    if (trace := classes._trace) is not None and trace.needs_loop(classes):
        as_ids(classes, device, "one_hot's classes")
        check_ids(classes, Bounds(_CLASS_RULE, count))
        wide = classes.to(dtype=trace.dtype).unsqueeze(-1).expand(*classes.shape, count)
        hits = (wide == trace.indices_along(wide, classes.ndim)).to(dtype=trace.dtype)
        if not trace.can_raise:
            hits = where((wide >= 0) & (wide < count), hits, math.nan)
        result: Tensor = trace.as_indices(hits, 2)
        return result
    # Each row of the identity is a window onto one line, which has a 1 in its middle.
    line = device.upload((np.arange(1 - count, count) == 0).astype(np.int64))
    identity = Tensor._wrap(line.view((count, count), (-1, 1), count - 1))
    if trace is not None:
        return lookup(identity, classes, None)
    return take(identity, rows_of(as_ids(classes, device, "one_hot's classes"), Bounds(_CLASS_RULE, count), device))


def either_end(size: int) -> Bounds:
    return Bounds(_INDEX_RULE, size, -size)


def _entry(entry: Any, x: Tensor) -> Any:
    """A tensor of ids stays one. Booleans decide the result's shape, and a single number gives a view, as in PyTorch:
    so the host has to read those."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice) or type(entry) is int:
        return entry
    if is_on(entry, x.device) and entry.ndim and entry.dtype != BOOL:
        return entry
    if isinstance(entry, Tensor) and entry._rows_of is not None:
        entry._rows_of.note_read()
    return on_host(entry)


def _entries(key: Any, x: Tensor) -> list[Any]:
    """The key as None, slices and arrays, with `...` spelled out. A boolean array covers as many axes as it has."""
    entries = [_entry(entry, x) for entry in (key if isinstance(key, tuple) else (key,))]
    dots = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not Ellipsis for e in entries)
    if used > x.ndim or len(dots) > 1:
        raise RangeError(f"A tensor of shape {x.shape} takes at most {x.ndim} indices and one `...`; got {used}.")
    position = dots[0] if dots else len(entries)
    entries[position : position + 1] = [slice(None)] * (x.ndim - used)
    return entries


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, np.ndarray) and entry.dtype == bool


def _is_computed(entry: Any) -> bool:
    """Whether it is ids that a cell is tracing."""
    return isinstance(entry, Tensor) and entry._trace is not None and entry.dtype.kind == "i"


def _one_of_each_row(x: Tensor, ids: Tensor) -> Tensor:
    """`x[arange(batch), ids]`, where each row may have any number of ids."""
    if ids._trace is None:
        indices = Tensor._wrap(rows_of(ids, either_end(x.shape[1]), x.device).index)
    else:
        indices = ids._trace.wrapped_indices(ids, x.shape[1])
    shape = (x.shape[0], math.prod(ids.shape[1:]), *x.shape[2:])
    result = (x._trace or ids._trace).gathered(x, 1, indices.reshape(*shape[:2], *[1] * (x.ndim - 2)), shape)
    return reshaped(result, (*ids.shape, *x.shape[2:]))


def _names_each_row(first: Any, x: Tensor, ids: Tensor) -> bool:
    """Whether it is `arange(batch)`, with as many axes as the ids."""
    if not ids.ndim or len(ids) != len(x) or isinstance(first, slice) or _is_computed(first):
        return False
    rows = on_host(first)
    return rows.dtype.kind in "iu" and np.array_equal(rows, np.arange(len(x)).reshape(-1, *[1] * (ids.ndim - 1)))


def _by_computed_ids(x: Tensor, first: Any, ids: Tensor) -> Tensor | None:
    """`x[first, ids]`, in the forms that stay within a row."""
    is_table, is_vector = x._trace is None, ids.ndim == 1
    if is_table and is_vector and isinstance(first, slice):
        return getitem(getitem(x, first).transpose(0, 1), ids).transpose(0, 1)
    if is_table and _is_computed(first) and first.shape == ids.shape == (ids._trace.batch,):
        return _one_of_each_row(getitem(x, first), ids)
    return _one_of_each_row(x, ids) if _names_each_row(first, x, ids) else None


def _within_a_row(x: Tensor, entries: tuple[Any, ...]) -> Tensor | None:
    """Indexing by a tensor of ids, if it is traced and has a fused form."""
    if not 0 < sum(entry is not Ellipsis for entry in entries) <= x.ndim:
        return None
    while len(entries) > 1 and (entries[-1] is Ellipsis or _is_whole(entries[-1])):
        entries = entries[:-1]
    ids = entries[-1]
    if len(entries) == 1 and _is_computed(ids) and x._trace is None:
        rows: Tensor = ids._trace.lookup(x, ids, None, is_index=True)
        return rows
    if len(entries) != 2 or entries[0] is Ellipsis or entries[0] is None:
        return None
    if _is_computed(ids):
        return _by_computed_ids(x, *entries)
    are_given = x._trace is not None and is_on(ids, x.device) and ids.dtype.kind == "i" and 0 not in ids.shape
    return _one_of_each_row(x, ids) if are_given and _names_each_row(entries[0], x, ids) else None


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry == slice(None)


def getitem(x: Tensor, key: Any) -> Tensor:
    """PyTorch's rules: integers and slices apply first, then the arrays together."""
    if context.cell is not None and (found := _within_a_row(x, key if type(key) is tuple else (key,))) is not None:
        return found
    x, chosen = selection(x, key)
    return _choose(x, chosen) if chosen else x


def _sliced(x: Tensor, axis: int, entry: slice) -> Tensor:
    size, (start, stop, step) = x.shape[axis], (entry.start, entry.stop, entry.step)
    if Size in map(type, (size, start, stop)) and (step is None or step == 1):  # which `range` would pin
        start, stop = _within(start, size, 0), _within(stop, size, size)
        return narrowed(x, axis, start, max(stop - start, 0))
    picked = range(size)[entry]
    return narrowed(x, axis, picked.start, len(picked), picked.step)


def _within(end: Any, size: int, default: int) -> int:
    """One end of a slice, from 0 to `size`."""
    if end is None:
        return default
    end = end if type(end) is Size else operator.index(end)
    found: int = max(end + size, 0) if end < 0 else min(end, size)
    return found


def selection(x: Tensor, key: Any) -> tuple[Tensor, dict[int, Ids]]:
    """The view of x that a key's slices, integers and new axes give, and the key's arrays by the axes of that."""
    shape: list[int] = []  # after the slices, integers and new axes
    chosen: dict[int, Ids] = {}  # by axis of `shape`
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
                x = _sliced(x, axis, entry)
                shape.append(x.shape[axis])
            elif getattr(entry, "ndim", 0):
                chosen[len(shape)] = as_ids(entry, x.device, "Indices")
                shape.append(size)
            elif type(entry) is int and -size <= entry < size:
                x = narrowed(x, axis, entry + size if entry < 0 else entry, 1)
            else:
                x = narrowed(x, axis, int(wrapped(integers(entry, "Indices"), either_end(size))), 1)
            axis += 1
    return reshaped(x, tuple(shape)), chosen


def flat_index(x: Tensor, chosen: dict[int, Ids]) -> Rows | NDArray[np.int64]:
    """One index into the chosen axes, laid end to end. The host adds up its own parts, and the device the rest."""
    sizes = tuple(x.shape[axis] for axis in chosen)
    constant, parts = np.zeros((), np.int64), []
    for ids, size, stride in zip(chosen.values(), sizes, dense_strides(sizes), strict=True):
        if isinstance(ids, np.ndarray):
            constant = constant + wrapped(ids, either_end(size)) * stride
        else:
            parts.append((rows_of(ids, either_end(size), x.device), stride))
    if not parts:
        return constant
    if len(chosen) == 1:
        return parts[0][0]
    flat = Rows.constant(constant, math.prod(sizes), x.device)
    for rows, stride in parts:
        flat = flat.further(rows, stride)
    return flat


def _takes_own_rows(x: Tensor, chosen: dict[int, Ids], rank: int) -> bool:
    """Whether this is `x[arange(batch), ...]` in a step with padding, which leaves each row where it is."""
    first, found = chosen.get(0), batch_rows.batch_axis(x)
    if first is None or found is None or found.axis != 0 or first.shape != (len(x), *[1] * (rank - 1)):
        return False
    return getattr(first, "_rows_of", None) is None and np.array_equal(on_host(first).reshape(-1), np.arange(len(x)))


def _choose(x: Tensor, chosen: dict[int, Ids]) -> Tensor:
    axes = list(chosen)
    rest = [axis for axis in range(x.ndim) if axis not in chosen]
    rank = len(broadcast_shapes([index.shape for index in chosen.values()], "Indexing"))
    rows = (math.prod(x.shape[axis] for axis in axes), *(x.shape[axis] for axis in rest))
    result = take(reshaped(permuted(x, (*axes, *rest)), rows), flat_index(x, chosen))
    if x._rows_of is not None and _takes_own_rows(x, chosen, rank):
        tensors = [ids for ids in chosen.values() if isinstance(ids, Tensor)]
        batch_rows.inherit(result, [(x, 0), *((ids, rank - ids.ndim) for ids in tensors)])
    if axes[-1] - axes[0] >= len(axes):  # the arrays were apart, so their axes go first
        return result
    before = range(rank, rank + axes[0])
    return permuted(result, (*before, *range(rank), *range(before.stop, result.ndim)))


def _line_starts(shape: Shape, of_index: Shape, axis: int) -> NDArray[np.int64]:
    """For each element of an index, where its line along the axis starts in the flattened tensor."""
    starts = np.zeros(of_index, np.int64)
    for own, indices in enumerate(np.ix_(*map(np.arange, of_index))):
        starts = starts * shape[own] + (0 if own == axis else indices)
    return starts


def gather(x: TensorLike, dim: int, index: TensorLike) -> Tensor:
    """Along dim 1 of a matrix, `result[i, j] = x[i, index[i, j]]`; likewise along any axis.

    As `torch.gather`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert rnnx.gather(x, 1, rnnx.tensor([[1], [0]])).tolist() == [[2.0], [3.0]]
        ```
    """
    x = as_tensor(x)
    chosen, axis = as_ids(index, x.device, "gather's indices"), axis_of(dim, x.ndim)
    if chosen.ndim != x.ndim or any(n > x.shape[a] for a, n in enumerate(chosen.shape) if a != axis):
        raise ValueError(
            f"gather needs an index with as many axes as x, and no larger except along dim {dim}; "
            f"got {chosen.shape} for {x.shape}."
        )
    if trace := x._trace or getattr(chosen, "_trace", None):
        if isinstance(chosen, np.ndarray):
            chosen = as_tensor(wrapped(chosen, Bounds(_GATHER_RULE, x.shape[axis])), x)
        else:
            check_ids(chosen, Bounds(_GATHER_RULE, x.shape[axis]))
        result: Tensor = trace.gathered(x, axis, chosen, chosen.shape)
        return result
    size, stride = (x.shape[axis], math.prod(x.shape[axis + 1 :])) if x.ndim else (1, 1)
    flat, bounds = reshaped(x, (math.prod(x.shape),)), Bounds(_GATHER_RULE, size)
    starts = derive_array(chosen.shape, _line_starts, x.shape, chosen.shape, axis)
    if isinstance(chosen, np.ndarray):
        result = take(flat, np.asarray(starts + wrapped(chosen, bounds) * stride))
    else:
        lines = Rows.constant(starts, flat.shape[0], x.device)
        result = take(flat, lines.further(rows_of(chosen, bounds, x.device), stride))
    if x._rows_of is not None:
        batch_rows.inherit(result, [(source, 0) for source in (x, chosen) if isinstance(source, Tensor)])
        batch_rows.after_working_along(result, x, axis)
    return result

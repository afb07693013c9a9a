"""Operations on bare arrays, of which forward and backward passes are both made."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rnnx._core import mirror
from rnnx._core.context import context
from rnnx.backends.array import Array, DType, Shape, are_same_shape, collapse, dense_strides, is_one
from rnnx.backends.device import Device, Job, Operand
from rnnx.backends.ir.expr import ADD, Program
from rnnx.backends.runtime.recording import operation
from rnnx.backends.symbolic import are_same, derive, derive_array, open_scopes


def run(
    program: Program, inputs: Sequence[Operand], shape: Shape, dtype: DType, result: DType | None = None
) -> list[Array]:
    """A pointwise program computed in `dtype`, with the inputs broadcast to `shape`."""
    operands, outputs = list(inputs), []
    for index, x in enumerate(inputs):
        if type(x) is Array:
            device = x.storage.device
            if open_scopes or x.shape != shape:
                operands[index] = x.broadcast(shape)
    for _ in program:
        outputs.append(device.empty(shape, dtype if result is None else result))
    device.map(program, operands, outputs, dtype)
    return outputs


def added(a: Array, b: Array) -> Array:
    """a + b, of one shape. The sum is laid out like b if that is transposed, as a weight's gradient often is."""
    if len(b.shape) == 2 and not b.is_surely_dense and b.mT.is_surely_dense:
        return added(a.mT, b.mT).mT
    return run(ADD, [a, b], b.shape, b.dtype)[0]


def _before_write(array: Array) -> None:
    if context.before_write is not None:
        context.before_write(array)
    array.storage.touch()


def update(program: Program, inputs: Sequence[Operand], outputs: Sequence[Array]) -> None:
    """A pointwise program that writes over `outputs`, which others may have seen."""
    first = outputs[0]
    inputs = [x.broadcast(first.shape) if isinstance(x, Array) else x for x in inputs]
    for output in outputs:
        _before_write(output)
    first.device.map(program, inputs, outputs, first.dtype)


def update_many(program: Program, jobs: Sequence[Job]) -> None:
    """`update` for independent jobs, on any devices, whose arrays need no broadcasting."""
    together: dict[tuple[Device, DType], list[Job]] = {}
    for job in jobs:
        together.setdefault((job[1][0].storage.device, job[1][0].dtype), []).append(job)
        for output in job[1]:
            _before_write(output)
    for (device, dtype), own in together.items():
        device.map_many(program, own, dtype)


def put(x: Array, leading: int, index: Array, rows: Array) -> None:
    """Writes `rows` over those of x that `index` names, counting along its `leading` axes together."""
    device, count, inner = x.device, math.prod(x.shape[:leading]), x.shape[leading:]
    lines, _ = collapse(inner, [x.strides[leading:]])
    shape = (count, math.prod(lines[:-1]), math.prod(lines[-1:]))
    rows = reshape(device.copy(rows) if rows.storage is x.storage else rows, (index.size, *shape[1:]))
    _before_write(x)
    if (target := x.reshaped(shape)) is not None:
        device.put(target, index, device.dense(rows))
        return
    whole = device.copy(x)
    device.put(reshape(whole, shape), index, device.dense(rows))
    device.assign(x, whole)


def parts(flat: Array, shapes: Sequence[Shape]) -> list[Array]:
    """Views of these shapes, which lie one after another in a dense array."""
    starts = itertools.accumulate(map(math.prod, shapes), initial=0)
    return [flat.view(shape, dense_strides(shape), start) for shape, start in zip(shapes, starts, strict=False)]


def side_by_side(
    program: Program, sources: Sequence[Operand], shapes: Sequence[Shape], device: Device, dtype: DType
) -> Array:
    """A program of one argument on each source, with the results as the `parts` of one vector."""
    flat = device.empty((sum(map(math.prod, shapes)),), dtype)
    device.map_many(program, [([x], [part]) for x, part in zip(sources, parts(flat, shapes), strict=True)], dtype)
    return flat


def reshape(x: Array, shape: Shape) -> Array:
    if are_same_shape(shape, x.shape):
        return x
    if view := x.reshaped(shape):
        return view
    dense: Array = x.device.copy(x)
    mirror.note_move(dense, x)
    return dense.view(shape, dense_strides(shape))


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else x.device.copy(x, dtype)


@functools.lru_cache(maxsize=1024)
def _passes(shape: Shape, axes: Shape) -> tuple[tuple[Shape, Shape], ...]:
    """A device reduces the middle axis of three, so each run of neighbouring axes takes one pass, the largest first.

    Gives each pass's (outer, size, inner), and the shape that it leaves.
    """
    groups = itertools.groupby((axis for axis, size in enumerate(shape) if size != 1), key=axes.__contains__)
    runs = [list(run) for is_reduced, run in groups if is_reduced]
    passes = []
    for run in sorted(runs, key=lambda run: math.prod(shape[axis] for axis in run), reverse=True):
        first, end = run[0], run[-1] + 1
        three = math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])
        shape = (*shape[:first], *[1] * (end - first), *shape[end:])
        passes.append((three, shape))
    return tuple(passes)


def reduce(reduction: str, x: Array, axes: Sequence[int]) -> Array:
    """Reduce the ascending `axes`, and keep each with size 1."""
    if all(are_same(x.shape[axis], 1) for axis in axes):
        return x
    return _reduced(reduction, x, tuple(axes))


@operation(lambda reduction, x, axes: [tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))])
def _reduced(reduction: str, x: Array, axes: Shape) -> Array:
    device = x.storage.device
    for three, shape in _passes(x.shape, axes):
        stacked = device.dense(x).view(three, dense_strides(three))
        x = device.reduce(reduction, stacked).view(shape, dense_strides(shape))
    return x


@functools.lru_cache(maxsize=1024)
def _broadcast_axes(before: Shape, after: Shape) -> Shape:
    sizes = zip((*(1,) * (len(after) - len(before)), *before), after, strict=True)
    return tuple(axis for axis, (old, new) in enumerate(sizes) if is_one(old, new))


def sum_to(x: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`."""
    return x if are_same_shape(x.shape, shape) else reshape(reduce("sum", x, _broadcast_axes(shape, x.shape)), shape)


def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    """The matmul of two matrices, plus a bias if there is one."""
    left, right = a.view((1, *a.shape), (0, *a.strides)), b.view((1, *b.shape), (0, *b.strides))
    result: Array = a.storage.device.matmul(left, right, bias)
    return result.view(result.shape[1:], result.strides[1:])


def weight_gradient(left: Array, gradient: Array, weight: Array) -> Array:
    """The gradient of `weight` in `left @ weight`, laid out like it so that a parameter's is dense."""
    if weight.strides[0] < weight.strides[1]:
        return matmul(gradient.mT, left).mT
    return matmul(left.mT, gradient)


def _inverse(index: NDArray[np.integer], rows: int) -> NDArray[np.integer] | None:
    """For each row, where the index names it, or -1. None if it names one twice."""
    inverse = np.full(rows + 1, -1, np.int32)
    inverse[index] = np.arange(len(index), dtype=np.int32)
    inverse = inverse[:rows]
    return inverse if np.count_nonzero(inverse + 1) == np.count_nonzero(index + 1) else None


def scatter_add(x: Array, index: NDArray[np.integer], rows: int) -> Array:
    """A matrix of `rows` rows, with row i of x added to row `index[i]`, or to none where that is -1."""
    device: Device = x.device
    inverse = derive_array((rows,), _inverse, index, rows)
    if derive(operator.is_not, inverse, None):
        return device.take(x, inverse)
    return device.sum_groups(device.dense(x), device.group(device.index(index), rows))

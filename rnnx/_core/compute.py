"""Operations on bare arrays, of which forward and backward passes are both made."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rnnx._core import mirror
from rnnx._core.context import context
from rnnx.backends.array import Array, DType, Shape, dense_strides
from rnnx.backends.device import Device, Job, Operand
from rnnx.backends.ir.expr import ADD, Program


def run(
    program: Program, inputs: Sequence[Operand], shape: Shape, dtype: DType, result: DType | None = None
) -> list[Array]:
    """A pointwise program computed in `dtype`, with the inputs broadcast to `shape`."""
    operands, outputs = list(inputs), []
    for index, x in enumerate(inputs):
        if type(x) is Array:
            device = x.storage.device
            if x.shape != shape:
                operands[index] = x.broadcast(shape)
    for _ in program:
        outputs.append(device.empty(shape, dtype if result is None else result))
    device.map(program, operands, outputs, dtype)
    return outputs


def added(a: Array, b: Array) -> Array:
    """a + b, of one shape. The sum is laid out like b if that is transposed, as a weight's gradient often is."""
    if len(b.shape) == 2 and not b.contiguous and b.mT.contiguous:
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
    if shape == x.shape:
        return x
    if view := x.reshaped(shape):
        return view
    dense = x.device.copy(x)
    mirror.note_move(dense, x)
    return reshape(dense, shape)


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
    device = x.storage.device
    for three, shape in _passes(x.shape, tuple(axes)):
        stacked = device.dense(x).view(three, dense_strides(three))
        x = device.reduce(reduction, stacked).view(shape, dense_strides(shape))
    return x


@functools.lru_cache(maxsize=1024)
def _broadcast_axes(before: Shape, rank: int) -> Shape:
    return tuple(axis for axis, size in enumerate((*(1,) * (rank - len(before)), *before)) if size == 1)


def sum_to(x: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`."""
    return x if x.shape == shape else reshape(reduce("sum", x, _broadcast_axes(shape, len(x.shape))), shape)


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


def scatter_add(x: Array, index: NDArray[np.integer], rows: int) -> Array:
    """A matrix of `rows` rows, with row i of x added to row `index[i]`, or to none where that is -1."""
    device: Device = x.device
    if np.bincount(index + 1)[1:].max(initial=0) <= 1:
        inverse = np.full(rows + 1, -1, np.int64)
        inverse[index] = np.arange(len(index))
        return device.take(x, inverse[:rows])
    return device.sum_groups(device.dense(x), device.group(device.index(index), rows))

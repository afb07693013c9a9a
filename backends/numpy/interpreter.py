"""Pointwise programs and time loops, run with NumPy's functions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import DType, Shape
from rnnx.backends.ir.expr import Arg, Call, Const, Expr, Program, nodes
from rnnx.backends.ir.functions import FUNCTIONS, REDUCTIONS
from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Steps, Store
from rnnx.backends.numpy.solver import solve


def evaluate(program: Program, inputs: Sequence[Any], dtype: DType) -> list[Any]:
    values: dict[Expr, Any] = {}
    for node in nodes(program):
        if type(node) is Call:
            operands = [values[operand] for operand in node.operands]
            values[node] = np.asarray(FUNCTIONS[node.function].numpy(*operands), dtype)
        elif type(node) is Arg:
            values[node] = inputs[node.number](values[node.operands[0]]) if node.operands else inputs[node.number]
        elif type(node) is Const:
            values[node] = dtype.type(node.value)
    if len(program) == 1:
        return [values[program[0]]]
    # An input passed straight through must survive a write of an earlier output over it.
    return [np.array(values[node]) if type(node) is Arg else values[node] for node in program]


def _fetch(table: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """`table` has its own axis last."""
    inside = np.broadcast_to((indices >= 0) & (indices < table.shape[-1]), table.shape[:-1])
    chosen = np.where(inside, indices, 0).astype(np.int64)[..., None]
    return np.where(inside, np.take_along_axis(table, chosen, -1)[..., 0], 0)


def _strided(slot: NDArray[Any], first: int, rows: int, ref: Ref, axes: Shape) -> NDArray[Any]:
    """(rows, *axes), and then the axis of its table."""
    width = slot.shape[1]
    shape, strides = [rows, *axes], [0 if ref.at is At.SHARED else width, *ref.strides]
    if ref.table:
        shape, strides = [*shape, ref.table.size], [*strides, ref.table.stride]
    start = slot.reshape(-1)[first * width + ref.column :]
    return np.lib.stride_tricks.as_strided(start, shape, [stride * slot.itemsize for stride in strides])


def _store(value: Any, store: Store, target: NDArray[Any], stage: Stage) -> None:
    if store.reduce:
        reduced = [1 + axis for axis, stride in enumerate(store.target.strides) if not stride] if stage.axes else [1]
        combine: Any = FUNCTIONS[REDUCTIONS[store.reduce][0]].numpy
        terms = np.broadcast_to(value, (len(target), *(stage.axes or [stage.units])))
        value = combine.reduce(terms, axis=tuple(reduced), keepdims=True)
        target = target[tuple(map(slice, value.shape))]
    if store.add:
        target += value
    else:
        target[...] = value


def _contract(arrays: Sequence[NDArray[Any]], add: bool) -> None:
    """Of two operands and a target, which have one shape. Unlike a nest's program, it never holds all the products."""
    left, right, target = arrays

    def axes_of(x: NDArray[Any]) -> list[int]:
        return [axis for axis, stride in enumerate(x.strides) if stride]

    def distinct(x: NDArray[Any], axes: Sequence[int]) -> NDArray[Any]:
        return x[(*(slice(None) if axis in axes else 0 for axis in range(x.ndim)), ...)]

    of_right, of_target = axes_of(right), axes_of(target)
    of_left = [axis for axis, stride in enumerate(left.strides) if stride or axis not in of_right]
    total = np.einsum(distinct(left, of_left), of_left, distinct(right, of_right), of_right, of_target, optimize=True)
    target = distinct(target, of_target)
    target[...] = target + total if add else total


def run_loop(loop: Loop, steps: Steps, slots: Sequence[NDArray[Any]], weights: Sequence[NDArray[Any]]) -> None:
    first_rows = {at: steps.first_rows(at).tolist() for at in At}
    counts = steps.counts.tolist()
    dtype = slots[0].dtype

    def block(ref: Ref, t: int, stage: Stage) -> Any:
        slot, first = slots[ref.slot], first_rows[ref.at][t]
        if not stage.axes:
            return slot[first : first + counts[t], ref.column : ref.column + ref.width]
        elements = _strided(slot, first, counts[t], ref, stage.axes)
        return functools.partial(_fetch, elements) if ref.table else elements

    def matrices(ref: Ref, t: int, shape: Shape) -> NDArray[Any]:
        return _strided(slots[ref.slot], first_rows[ref.at][t], counts[t], ref, shape).reshape(-1, *shape[1:])

    for t in reversed(range(len(steps))) if loop.backward else range(len(steps)):
        for stage in loop.stages:
            if stage.contraction:
                _contract([block(ref, t, stage) for ref in stage.refs], stage.stores[0].add)
                continue
            if solver := stage.solver:
                operands = [
                    matrices(ref, t, shape) for ref, shape in zip(stage.loads, solver.operand_shapes, strict=True)
                ]
                block(stage.stores[0].target, t, stage)[...] = solve(solver, *operands).reshape(-1, solver.width)
                continue
            units, inputs = stage.units, []
            for left, weight, column, gates in stage.matmuls:
                result = block(left, t, stage) @ weights[weight][:, column : column + gates * units]
                inputs += [result[:, gate * units : (gate + 1) * units] for gate in range(gates)]
            inputs += [block(ref, t, stage) for ref in stage.loads]
            for value, store in zip(evaluate(stage.program, inputs, dtype), stage.stores, strict=True):
                _store(value, store, block(store.target, t, stage), stage)

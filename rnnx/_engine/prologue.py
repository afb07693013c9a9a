"""Computes what a loop takes from outside, for all its steps at once, under eager autograd."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Graph, Source
from rnnx._compiler.ir.lowered_ops import Matmul
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx._core import Tensor, random
from rnnx._core.autograd import Patch, record
from rnnx._engine.inputs import Inputs, named
from rnnx._engine.layout import Index, Layout
from rnnx._ops import convolution, creation, indexing, matmul, reductions, shapes
from rnnx._ops.pointwise import pointwise, where
from rnnx.backends.array import INT64, Array, DType
from rnnx.backends.ir.expr import walk
from rnnx.backends.symbolic import derive_array


def _viewed(x: Tensor, view: View) -> Tensor:
    """Of each row of a matrix."""
    sizes = tuple(size if stride else 1 for size, stride in zip(view.sizes, view.strides, strict=True))

    def locate(array: Array) -> Array:
        row_stride, step = array.strides
        strides = (row_stride, *(stride * step for stride in view.strides))
        return array.view((x.shape[0], *sizes), strides, view.start * step)

    before = x.shape
    distinct = record(locate(x._array), [x], lambda g: [Patch(before, locate, g)])
    return shapes.expanded(distinct, (x.shape[0], *view.sizes))


def _cast(operand: Any, dtype: DType) -> Any:
    """Integers and booleans keep their dtype until a float is made of them."""
    return operand.to(dtype=dtype) if isinstance(operand, Tensor) and operand.dtype != dtype else operand


class _Evaluator:
    """`positions` gives each row's position in the caller's input, as step * batch + row. Where `live` is given, the
    ids of the other rows are not looked up."""

    def __init__(self, trace: Trace, inputs: Mapping[Any, Tensor], positions: Index, live: Tensor | None) -> None:
        self._trace, self._inputs, self._positions, self._live = trace, inputs, positions, live

    def evaluate(self, roots: Sequence[Node]) -> list[Tensor]:
        """Each as (positions, width), in the loop's dtype."""
        values: dict[Node, Any] = {}
        for node in walk(roots):
            if isinstance(node.op, ops.Scalar):
                values[node] = self._trace.scalars[node.op.index]
            elif isinstance(node.op, ops.Constant):
                values[node] = node.op.value
            else:
                operands = [values[operand] for operand in node.operands]
                value = self._operation(node, operands) if operands else self._leaf(node)
                values[node] = shapes.reshaped(value, (self._positions.size, node.width))
        return [_cast(values[root], self._trace.dtype) for root in roots]

    def _leaf(self, node: Node) -> Tensor:
        trace, shape = self._trace, (self._positions.size, node.width)
        match node.op:
            case ops.Input(name):
                return self._inputs[name]
            case ops.Shared(tensor):
                return trace.tensors[tensor].reshape(1, -1).expand(shape)
            case ops.Iota():
                return creation.arange(node.width, device=trace.device).expand(shape)
            case ops.PerRow(tensor):
                whole = trace.tensors[tensor].reshape(-1, node.width)
                rows = derive_array(self._positions.shape, operator.mod, self._positions, whole.shape[0])
                is_in_order = isinstance(rows, np.ndarray) and np.array_equal(rows, np.arange(len(whole)))
                return whole if is_in_order else indexing.take(whole, rows)
            case ops.Noise(key):
                return random.noise(trace.device, trace.noises[key], shape, trace.dtype, self._positions)
        raise NotImplementedError(f"{type(node.op).__name__} cannot be in the prologue.")

    def _operation(self, node: Node, operands: Sequence[Any]) -> Tensor:
        """With a row for each position, and any axes after that."""
        count, dtype, first = self._positions.size, self._trace.dtype, operands[0]
        match node.op:
            case ops.Pointwise(function):
                return pointwise(function, *(_cast(operand, dtype) for operand in operands))
            case ops.ExactPointwise(function, computes_in):
                return pointwise(function, *(_cast(operand, computes_in) for operand in operands))
            case Matmul(tensor):
                weight, left = self._trace.tensors[tensor], _cast(first, dtype)
                if left.shape[1] != len(weight):
                    left = left.reshape(count, left.shape[1] // len(weight), len(weight))
                return matmul.affine(left, weight, None)
            case ops.Convolution(images, groups, channels, outputs, windows):
                shared = node.operands[1].op
                assert isinstance(shared, ops.Shared)
                x = _cast(first, dtype).reshape(count * images, groups * channels, *(w.size for w in windows))
                weight = self._trace.tensors[shared.tensor].reshape(
                    groups * outputs, channels, *(w.taps for w in windows)
                )
                return convolution.convolve(x, weight, None, windows, groups)
            case ops.Embed(tensor, _, frozen, is_index):
                table, ids = self._trace.tensors[tensor], self._ids(node.operands[0], first)
                return table[ids] if is_index else indexing.lookup(table, ids, frozen)
            case ops.Slice(start):
                return shapes.narrowed(first, 1, start, node.width)
            case ops.Strided(view):
                return _viewed(first, view)
            case ops.Concat(lines):
                views = build.concatenated_views(node, lines)
                parts = [part.reshape(count, *view.sizes) for part, view in zip(operands, views, strict=True)]
                return shapes.joined(2, *parts)
            case ops.Reduce(kind, into):
                terms = first if first.dtype.kind == "f" else _cast(first, INT64)
                return reductions.reduced(terms.reshape(count, *into.sizes), kind, [1 + axis for axis in into.repeated])
        raise NotImplementedError(f"{type(node.op).__name__} cannot be in the prologue.")

    def _ids(self, node: Node, value: Tensor) -> Tensor:
        if isinstance(node.op, ops.Input):  # as they were given, so that the host can check them
            return self._inputs[node.op.name]
        ids: Tensor = _cast(value if self._live is None else where(self._live[:, None], value, 0), INT64)
        return ids


def _first(positions: Index, count: int) -> Index:
    return positions[:count]


def compute(graph: Graph, trace: Trace, x: Inputs, layout: Layout) -> dict[Source, Tensor]:
    """The results of a graph's prologue."""
    results: dict[Source, Tensor] = {}
    for kind in (ops.PerStep, ops.PerSegment):
        if own := {leaf: node for leaf, node in graph.prologue.items() if isinstance(leaf, kind)}:
            positions = layout.positions
            if kind is ops.PerSegment:
                positions = derive_array((layout.steps.started,), _first, positions, layout.steps.started)
            evaluator = _Evaluator(trace, named(x), positions, layout.step_mask.live)
            results.update(zip(own, evaluator.evaluate(list(own.values())), strict=True))
    return results

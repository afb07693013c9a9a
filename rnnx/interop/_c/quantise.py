"""A pass that stores a graph's matrices in 8 bits, with a scale for each output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx.interop._c.program import Constant

_LEVELS = 127
_MIN_DEPTH = 4  # with fewer weights to an output, its scale would take most of what is saved


def quantised(values: NDArray[Any], summed: Sequence[int]) -> tuple[Constant, Constant] | None:
    """Whole numbers and their scales, which are shared along the axes `summed`. None if it is better left in floats."""
    largest = np.abs(values).max(tuple(summed), keepdims=True)
    if values.dtype.kind != "f" or values.size < _MIN_DEPTH * largest.size or not (largest < 1e38).all():
        return None
    least = np.maximum(largest / _LEVELS, np.finfo(np.float32).tiny).astype(np.float32)
    rounded_up = ((least.view(np.uint32) + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)).view(np.float32)
    # A power of two keeps a matrix of small whole numbers exact, such as the ones with which `cumsum` adds.
    power = np.exp2(np.ceil(np.log2(least)))
    scales = np.where((values % power == 0).all(tuple(summed), keepdims=True), power, rounded_up)
    return Constant(np.rint(values / scales), "int8"), Constant(scales, "bfloat16")


class _Quantiser:
    def __init__(self, constants: list[Constant]) -> None:
        self._constants = constants

    def _split(self, tensor: int, shape: Sequence[int], summed: Sequence[int]) -> tuple[int, int] | None:
        """The numbers of the two constants that replace one."""
        values = self._constants[tensor].values
        if (found := quantised(values.reshape(shape), summed)) is None:
            return None
        whole, scales = found
        self._constants += [whole._replace(values=whole.values.reshape(values.shape)), scales]
        return len(self._constants) - 2, len(self._constants) - 1

    def _scaled(self, node: Node, side: int, shape: Sequence[int], summed: Sequence[int], spread: View) -> Node:
        """`spread` says which scale each element of the result has."""
        matrix = node.operands[side]
        if not isinstance(matrix.op, (ops.Weight, ops.Shared)):
            return node
        if not (found := self._split(matrix.op.tensor, shape, summed)):
            return node
        operands = list(node.operands)
        operands[side] = Node(replace(matrix.op, tensor=found[0]), (), matrix.shape, matrix.dtype)
        scales = Node(ops.Shared(found[1]), (), (spread.distinct,), node.dtype)
        return build.pointwise("mul", node.with_operands(operands), build.view(scales, spread))

    def _contraction(self, node: Node, op: ops.Contract) -> Node:
        for side, axes in ((1, op.right), (0, op.left)):
            summed = [number for number, axis in enumerate(axes) if axis not in op.result]
            kept = [op.result.index(axis) for axis in axes if axis in op.result]
            if summed and kept:
                spread = View.over([op.sizes[axis] for axis in op.result], kept)
                if (scaled := self._scaled(node, side, [op.sizes[axis] for axis in axes], summed, spread)) is not node:
                    return scaled
        return node

    def _embedding(self, node: Node, op: ops.Embed) -> Node:
        (ids,) = node.operands
        if not (found := self._split(op.tensor, (op.entries, -1), [1])):
            return node
        rows = Node(replace(op, tensor=found[0]), (ids,), node.shape, node.dtype)
        scales = Node(replace(op, tensor=found[1]), (ids,), ids.shape, node.dtype)
        return build.pointwise(
            "mul", rows, build.view(scales, View.repeating((ids.width, node.width // ids.width), [1]))
        )

    def __call__(self, node: Node) -> Node:
        match node.op:
            case ops.Contract():
                return self._contraction(node, node.op)
            case ops.Embed():
                return self._embedding(node, node.op)
            case ops.Convolution(images, groups, _, outputs):
                filters = groups * outputs
                spread = View.over((images, filters, node.width // (images * filters)), [1])
                return self._scaled(node, 1, (filters, -1), [1], spread)
        return node


def quantise(graph: Graph, constants: list[Constant]) -> Graph:
    """Of matmuls, contractions, convolutions and embeddings. It adds to `constants`, which the graph's tensors number.

    Before:  a = contract[j,jk->k] state0 weight0
    After:   a = contract[j,jk->k] state0 weight1
             b = mul a shared2
    """
    return graph.rewritten(_Quantiser(constants))

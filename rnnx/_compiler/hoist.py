"""Takes out of the loop what needs no state: above all the input's products, which become one large product."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._compiler.trace import Trace
from rnnx._core import Tensor, indexing, products, random, reductions, shapes
from rnnx._core.pointwise import pointwise
from rnnx.backends.array import INT64, DType
from rnnx.backends.expr import Expr, Program, nodes, walk

# Pointwise work on these stays in the loop, where it is fused and costs no pass over memory.
_HOISTED = ("input", "rows", "noise", "embed", "product", "pick", "integer")


@functools.lru_cache(maxsize=512)
def split(outputs: Program) -> tuple[Program, Program]:
    """The nodes to compute beforehand, and the outputs with the j-th of them replaced by `sequence j`."""
    stateful: set[Expr] = set()
    for node in walk(outputs):
        if node.op == "state" or not stateful.isdisjoint(node.args):
            stateful.add(node)

    def hoists(node: Expr) -> bool:
        return node.op in _HOISTED and node not in stateful

    hoisted: list[Expr] = []
    inside: dict[Expr, Expr] = {}
    for node in walk(outputs, hoists):
        if hoists(node):
            inside[node] = Expr("sequence", attr=len(hoisted), width=node.width)
            hoisted.append(node)
        else:
            inside[node] = Expr(node.op, tuple(inside[a] for a in node.args), node.attr, node.width)
    return tuple(hoisted), tuple(inside[node] for node in outputs)


def compute(
    hoisted: Program, trace: Trace, inputs: Mapping[Any, Tensor], positions: NDArray[np.integer]
) -> list[Tensor]:
    """Each hoisted node for all the rows of the inputs at once, under eager autograd.

    `positions` gives each row's place in the caller's input, as step * batch + row.
    """
    count, tensors = len(positions), trace.tensors

    def cast(operand: Any, dtype: DType) -> Any:
        """Integers and booleans keep their dtype until a float is made of them."""
        return operand.to(dtype=dtype) if isinstance(operand, Tensor) and operand.dtype != dtype else operand

    def value(node: Expr, args: Sequence[Any]) -> Any:
        shape = (count, node.width)
        match node.op:
            case "input":
                return shapes.reshaped(inputs[node.attr], shape)
            case "vector":
                return tensors[node.attr].reshape(1, -1).expand(shape)
            case "rows":
                return indexing.take(tensors[node.attr].reshape(trace.batch, node.width), positions % trace.batch)
            case "noise":
                key, per_step = trace.noises[node.attr]
                ids = positions if per_step else positions % trace.batch
                return random.noise(trace.device, key, shape, trace.dtype, ids)
            case "embed":
                table, frozen = node.attr
                return shapes.reshaped(indexing.lookup(tensors[table], inputs[node.args[0].attr], frozen), shape)
            case "product":
                return products.affine(cast(args[0], trace.dtype), tensors[node.attr.tensor], None)
            case "pick":
                return shapes.narrowed(args[0], 1, node.attr.start, node.width, node.attr.step)
            case "integer":
                return pointwise(node.attr.function, *(cast(a, node.attr.dtype) for a in args))
            case "slice":
                return shapes.narrowed(args[0], 1, node.attr, node.width)
            case "concat":
                return shapes.joined(1, *args)
            case "reduce":
                terms = args[0] if args[0].dtype.kind == "f" else cast(args[0], INT64)
                return reductions.reduced(terms, node.attr, [1])
            case "broadcast":
                return shapes.expanded(args[0], shape)
        return pointwise(node.op, *(cast(a, trace.dtype) for a in args))

    values: dict[Expr, Any] = {}
    for node in nodes(hoisted):
        values[node] = trace.scalars[node.attr] if node.op == "scalar" else value(node, [values[a] for a in node.args])
    return [cast(values[node], trace.dtype) for node in hoisted]

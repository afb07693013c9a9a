"""Takes out of the loop what needs no state: above all the input's products, which become one large product."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rnnx._compiler.ir import build
from rnnx._compiler.ir.views import View
from rnnx._core import Tensor, random
from rnnx._core.autograd import Patch, record
from rnnx._ops import creation, indexing, reductions, shapes
from rnnx._ops import matmul as products
from rnnx._ops.pointwise import pointwise, where
from rnnx.backends.array import INT64, Array, DType
from rnnx.backends.ir.expr import Expr, Program, nodes, walk

if TYPE_CHECKING:
    from rnnx._compiler.frontend.captures import Captures

Index = NDArray[np.integer]

# Pointwise work on these stays in the loop, where it is fused and costs no pass over memory.
_HOISTED = ("input", "rows", "noise", "embed", "product", "integer")
_MOST_COPIES = 2048  # numbers that are worth writing out for every position, although they are the same in many


def _must_stay(node: Expr) -> bool:
    repeats = node.op == "rows" or (node.op == "view" and node.width > node.args[0].width > 1)
    return node.op in ("state", "gather", "custom", "seed") or (repeats and node.width > _MOST_COPIES)


@functools.lru_cache(maxsize=4096)
def stays(node: Expr) -> bool:
    """Whether it is computed inside the loop, whatever reads it."""
    return any(map(_must_stay, walk([node])))


@functools.lru_cache(maxsize=512)
def split(outputs: Program) -> tuple[dict[Expr, Expr], Program]:
    """The nodes to compute beforehand, by the leaf that stands for each; and the outputs in terms of those leaves."""
    staying: set[Expr] = set()
    for node in walk(outputs):
        if _must_stay(node) or not staying.isdisjoint(node.args):
            staying.add(node)

    def hoists(node: Expr) -> bool:
        return node.op in _HOISTED and (node not in staying or not node.args)

    hoisted: dict[Expr, Expr] = {}
    inside: dict[Expr, Expr] = {}
    for node in walk(outputs, hoists):
        if hoists(node):
            inside[node] = Expr("memory" if node.op == "rows" else "sequence", attr=len(hoisted), width=node.width)
            hoisted[inside[node]] = node
        else:
            inside[node] = Expr(node.op, tuple(inside[a] for a in node.args), node.attr, node.width)
    return hoisted, tuple(inside[node] for node in outputs)


def _viewed(x: Tensor, view: View) -> Tensor:
    """Of each row of a matrix."""
    sizes = tuple(size if stride else 1 for size, stride in zip(view.sizes, view.strides, strict=True))

    def locate(array: Array) -> Array:
        rows, step = array.strides
        return array.view((len(x), *sizes), (rows, *(stride * step for stride in view.strides)), view.start * step)

    before = x.shape
    distinct = record(locate(x._array), [x], lambda g: [Patch(before, locate, g)])
    return shapes.expanded(distinct, (len(x), *view.sizes))


def _cast(operand: Any, dtype: DType) -> Any:
    """Integers and booleans keep their dtype until a float is made of them."""
    return operand.to(dtype=dtype) if isinstance(operand, Tensor) and operand.dtype != dtype else operand


def _value(
    node: Expr,
    args: Sequence[Any],
    trace: Captures,
    inputs: Mapping[Any, Tensor],
    positions: Index,
    live: Tensor | None,
) -> Any:
    """With a row for each position, and any axes after that."""
    count, tensors = len(positions), trace.tensors
    match node.op:
        case "input":
            return inputs[node.attr]
        case "vector":
            return tensors[node.attr].reshape(1, -1).expand(count, node.width)
        case "count":
            return creation.arange(node.width, device=trace.device).expand(count, node.width)
        case "rows":
            rows, tensor = positions % trace.batch, tensors[node.attr].reshape(trace.batch, node.width)
            return tensor if np.array_equal(rows, np.arange(trace.batch)) else indexing.take(tensor, rows)
        case "noise":
            return random.noise(trace.device, trace.noises[node.attr], (count, node.width), trace.dtype, positions)
        case "embed":
            if node.args[0].op == "input":
                tokens = inputs[node.args[0].attr]
            else:
                tokens = _cast(args[0] if live is None else where(live[:, None], args[0], 0), INT64)
            table = tensors[node.attr.tensor]
            return table[tokens] if node.attr.is_index else indexing.lookup(table, tokens, node.attr.frozen)
        case "product":
            weight, left = tensors[node.attr.tensor], _cast(args[0], trace.dtype)
            if left.shape[1] != len(weight):
                left = left.reshape(count, left.shape[1] // len(weight), len(weight))
            return products.affine(left, weight, None)
        case "integer":
            return pointwise(node.attr.function, *(_cast(a, node.attr.dtype) for a in args))
        case "slice":
            return shapes.narrowed(args[0], 1, node.attr, node.width)
        case "view":
            return _viewed(args[0], node.attr)
        case "concat":
            lines = [part.reshape(count, *view.sizes) for part, view in zip(args, build.parts_of(node), strict=True)]
            return shapes.joined(2, *lines)
        case "reduce":
            kind, into = node.attr
            terms = args[0] if args[0].dtype.kind == "f" else _cast(args[0], INT64)
            return reductions.reduced(terms.reshape(count, *into.sizes), kind, [1 + axis for axis in into.repeated])
    return pointwise(node.op, *(_cast(a, trace.dtype) for a in args))


def compute(
    hoisted: Program, trace: Captures, inputs: Mapping[Any, Tensor], positions: Index, live: Tensor | None = None
) -> list[Tensor]:
    """Each hoisted node for all the rows of the inputs at once, under eager autograd.

    `positions` gives each row's place in the caller's input, as step * batch + row. Where `live` is given,
    the ids of the other rows are not looked up.
    """
    values: dict[Expr, Any] = {}
    for node in nodes(hoisted):
        if node.op == "scalar":
            values[node] = trace.scalars[node.attr]
        else:
            value = _value(node, [values[a] for a in node.args], trace, inputs, positions, live)
            values[node] = shapes.reshaped(value, (len(positions), node.width))
    return [_cast(values[node], trace.dtype) for node in hoisted]

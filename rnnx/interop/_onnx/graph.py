"""Builds ONNX graphs, and writes a traced graph into one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Graph as CellGraph
from rnnx._compiler.ir.lowered_ops import Matmul, StridedContract
from rnnx._compiler.ir.node import Node, Operation, Outputs
from rnnx._compiler.passes.decompose import decompose_composites, lower_contractions
from rnnx._compiler.passes.flatten import flatten
from rnnx._compiler.passes.tile import tile_contractions
from rnnx.backends.array import FLOAT32, DType
from rnnx.backends.ir.contraction import Contraction, offsets
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.functions import FUNCTIONS
from rnnx.interop._onnx.layers import onnx_module

OPSET = 17

_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}

Leaves = dict[Operation, str]  # the values that stand for a traced graph's inputs and states


@dataclass(frozen=True, slots=True)
class IntegerInput(ops.Leaf):
    """Names an input as it was given, before it was cast to floats."""

    name: Any


class Graph:
    """A value is its name. Constants all go to the outermost graph."""

    def __init__(self, dtype: DType, outer: Graph | None = None) -> None:
        self.dtype, self.nodes = dtype, list[Any]()
        self.constants: list[Any] = outer.constants if outer else []
        self._numbers: itertools.count[int] = outer._numbers if outer else itertools.count()

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def constant(self, value: Any, dtype: Any = None) -> str:
        array = np.asarray(value, dtype or self.dtype)
        self.constants.append(onnx_module().numpy_helper.from_array(array, self.name("constant")))
        return str(self.constants[-1].name)

    def ints(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def several(self, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self.name(op.lower()) for _ in range(count)]
        self.nodes.append(onnx_module().helper.make_node(op, inputs, outputs, self.name(op), **attributes))
        return outputs

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.several(op, inputs, 1, **attributes)[0]

    def cast(self, value: str, dtype: Any = None) -> str:
        return self("Cast", value, to=onnx_module().helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)))

    def slice(self, value: str, axis: int, start: int, count: int) -> str:
        return self("Slice", value, self.ints(start), self.ints(start + count), self.ints(axis))

    def described(self, value: str, shape: Sequence[int | str] | None, dtype: Any = None) -> Any:
        helper = onnx_module().helper
        return helper.make_tensor_value_info(
            value, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)), shape
        )

    def _log1p(self, x: str) -> str:
        """The logarithm of 1 + x as it was rounded, scaled by what that rounding lost."""
        one = self.constant(1)
        rounded = self("Add", x, one)
        kept = self("Sub", rounded, one)
        scale = self("Where", self("Equal", kept, x), one, self("Div", x, kept))
        return self("Where", self("Equal", rounded, one), x, self("Mul", self("Log", rounded), scale))

    def _log2(self, x: str) -> str:
        """Counted from the nearest power of two, so that there it is whole."""
        scale = self.constant(1 / math.log(2))
        whole = self._clipped(self("Round", self("Mul", self("Log", x), scale)), np.finfo(self.dtype).maxexp - 2)
        rest = self("Div", x, self("Pow", self.constant(2), whole))
        return self("Add", whole, self("Mul", self("Log", rest), scale))

    def _expm1(self, x: str) -> str:
        """tanh(x / 2) * (exp(x) + 1), in which nothing cancels near 0."""
        half = self("Mul", x, self.constant(0.5))
        return self("Mul", self("Tanh", half), self("Add", self("Exp", x), self.constant(1)))

    def _remainder(self, a: str, b: str) -> str:
        """Of floats, for which ONNX has only the one with the dividend's sign."""
        rest = self("Mod", a, b, fmod=1)
        signs_differ = self("Less", self("Mul", rest, self("Sign", b)), self.constant(0))
        return self("Where", signs_differ, self("Add", rest, b), rest)

    @property
    def is_double(self) -> bool:
        """onnxruntime has no float64 kernel for LSTM, GRU, RNN, Conv, Softplus, Atan or Erf."""
        return self.dtype != FLOAT32

    def _clipped(self, x: str, bound: float) -> str:
        return self._pointwise("clip", [x, self.constant(-bound), self.constant(bound)])

    def _softplus(self, x: str) -> str:
        return self("Add", self("Relu", x), self._log1p(self("Exp", self("Neg", self("Abs", x)))))

    def _atan(self, x: str) -> str:
        """That of float32, plus the tangent of the angle that is left, which is so small as to equal it."""
        x = self._clipped(x, 1e20)
        rough = self.cast(self("Atan", self.cast(x, FLOAT32)))
        sin, cos = self("Sin", rough), self("Cos", rough)
        left = self("Div", self("Sub", self("Mul", x, cos), sin), self("Add", self("Mul", x, sin), cos))
        return self("Add", rough, left)

    def _erf(self, x: str) -> str:
        """x / sqrt(pi) times the integral of exp(-(x t)^2) over [-1, 1], by Gauss and Legendre. From 6 on, erf is 1."""
        points, weights = (half[24:] for half in np.polynomial.legendre.leggauss(48))
        x = self._clipped(x, 6)
        heights = self(
            "Exp", self("Mul", self("Unsqueeze", self("Mul", x, x), self.ints(-1)), self.constant(-(points**2)))
        )
        terms = self("Mul", heights, self.constant(weights * 2 / math.sqrt(math.pi)))
        return self("Mul", x, self("ReduceSum", terms, self.ints(-1), keepdims=0))

    def _on_integers(self, function: str, args: list[str]) -> str:
        if function == "remainder":
            return self("Mod", *args)
        if function == "floor_divide":
            return self("Div", self("Sub", args[0], self("Mod", *args)), args[1])
        return self._pointwise(function, args)

    def _reshaped(self, x: str, like: str, *sizes: int) -> str:
        """With the leading axes of `like`, which has one more."""
        return self("Reshape", x, self("Concat", self("Shape", like, end=-1), self.ints(*sizes), axis=0))

    def _reduced(self, x: str, how: ops.Reduce) -> str:
        terms, axes = self._reshaped(x, x, *how.into.sizes), [a - len(how.into.sizes) for a in how.into.repeated]
        total = self("ReduceSum", terms, self.ints(*axes)) if how.kind == "sum" else self("ReduceMax", terms, axes=axes)
        return self._reshaped(total, x, how.into.distinct)

    def _contracted(self, args: Sequence[str], how: StridedContract) -> str:
        """Gathers each operand into a stack of matrices, and puts the elements of their products in order."""
        views = (how.left, how.right, how.into)
        groups, rows, columns, inner = map(offsets, Contraction.of(how.into.sizes, *(view.strides for view in views)))
        left, right, into = (
            view.start + groups[array][:, None, None] + down[array][:, None] + across[array]
            for array, (view, down, across) in enumerate(
                zip(views, (rows, inner, rows), (inner, columns, columns), strict=True)
            )
        )
        a, b = (
            self("Gather", x, self.constant(at, np.int64), axis=-1) for x, at in zip(args, (left, right), strict=True)
        )
        products = self("MatMul", a, b)
        flat = self("Reshape", products, self("Concat", self("Shape", products, end=-3), self.ints(into.size), axis=0))
        return self("Gather", flat, self.constant(np.argsort(into, axis=None), np.int64), axis=-1)

    def _leaf(self, node: Node, trace: Trace) -> str:
        match node.op:
            case ops.Scalar(index):
                return self.constant([trace.scalars[index]])
            case ops.Constant(value):
                return self.constant([value])
            case ops.Iota():
                return self.constant(np.arange(node.width))
            case ops.Shared(tensor):
                return self.constant(trace.tensors[tensor].numpy().reshape(-1))
            case ops.PerRow(tensor):
                rows = trace.tensors[tensor].numpy().reshape(trace.batch, -1)
                if (rows != rows[0]).any():
                    raise Untraceable("it reads a tensor from outside that has a row for each row of the batch")
                return self.constant(rows[0])
        raise Untraceable(f"ONNX has no {type(node.op).__name__}")

    def _operation(self, node: Node, args: list[str], trace: Trace) -> str:
        first = args[0]
        match node.op:
            case ops.Pointwise(function):
                return self._pointwise(function, args)
            case Matmul(tensor):
                weight = trace.tensors[tensor].numpy()
                if (lines := node.operands[0].width // len(weight)) == 1:
                    return self("MatMul", first, self.constant(weight))
                result = self("MatMul", self._reshaped(first, first, lines, len(weight)), self.constant(weight))
                return self._reshaped(result, first, node.width)
            case StridedContract():
                return self._contracted(args, node.op)
            case ops.Embed(tensor):
                table = trace.tensors[tensor].numpy()
                rows = self("Gather", self.constant(table.reshape(len(table), -1)), first)
                return self._reshaped(rows, first, node.width)
            case ops.Slice(start):
                return self.slice(first, -1, start, node.width)
            case ops.Strided(view):
                return self("Gather", first, self.constant(view.offsets(), np.int64), axis=-1)
            case ops.Concat(lines):
                whole = self("Concat", *args, axis=-1)
                order = np.argsort(np.concatenate([part.offsets() for part in build.concatenated_views(node, lines)]))
                return whole if lines == 1 else self("Gather", whole, self.constant(order, np.int64), axis=-1)
            case ops.Reduce():
                return self._reduced(first, node.op)
            case ops.Gather(firsts, axis):
                moved = self("Mul", self.cast(args[1], np.int64), self.ints(axis.stride))
                chosen = self("Add", moved, self.constant(firsts.offsets(), np.int64))
                return self("GatherElements", first, chosen, axis=-1)
            case ops.Solve():
                raise Untraceable("ONNX has no linalg.solve, inv, cholesky, solve_triangular or slogdet")
        raise Untraceable(f"ONNX has no {type(node.op).__name__}")

    def _pointwise(self, op: str, args: list[str]) -> str:
        match op:
            case "expm1":
                return self._expm1(*args)
            case "softplus" if self.is_double:
                return self._softplus(*args)
            case "atan" if self.is_double:
                return self._atan(*args)
            case "erf" if self.is_double:
                return self._erf(*args)
            case "log1p":
                return self._log1p(*args)
            case "log2":
                return self._log2(*args)
            case "fmod":
                return self("Mod", *args, fmod=1)
            case "remainder":
                return self._remainder(*args)
            case "floor_divide":
                return self("Round", self("Div", self("Sub", args[0], self._remainder(*args)), args[1]))
            case "clip":
                return self("Min", self("Max", *args[:2]), args[2])
            case "where":
                return self("Where", self.cast(args[0], bool), *args[1:])
            case "ne":
                return self.cast(self("Not", self("Equal", *args)))
            case "and" | "or":
                return self.cast(self(op.capitalize(), *(self.cast(a, bool) for a in args)))
        if op in _COMPARISONS:
            return self.cast(self(_COMPARISONS[op], *args))
        if (operator := FUNCTIONS[op].onnx) is None:
            raise Untraceable(f"ONNX has no {op}")
        return self(operator, *args)

    def write(self, outputs: Outputs, trace: Trace, leaves: Leaves, like: str) -> list[str]:
        """Each node is (..., width), with the leading axes of `like`."""
        values: dict[Node, str] = {}
        exact: dict[Node, str] = {}  # of integers, which `values` has as floats
        full: set[Node] = set()  # those that have the leading axes already

        def as_integer(node: Node) -> str:
            if isinstance(node.op, ops.Scalar):
                return self.constant([trace.scalars[node.op.index]], np.int64)
            return exact.get(node) or self.cast(values[node], np.int64)

        def widened(node: Node) -> str:
            if node in full:
                return values[node]
            shape = self("Concat", self("Shape", like, end=-1), self.ints(node.width), axis=0)
            return self("Expand", values[node], shape)

        graph = decompose_composites(CellGraph(outputs, trace.dtype))
        outputs = flatten(lower_contractions(tile_contractions(graph))).outputs
        for node in walk(outputs):
            op, joins = node.op, isinstance(node.op, (ops.Concat, ops.Gather))  # which broadcast nothing
            if op in leaves:
                values[node] = leaves[op]
                if isinstance(op, ops.Input) and IntegerInput(op.name) in leaves:
                    exact[node] = leaves[IntegerInput(op.name)]
            elif isinstance(op, ops.Leaf):
                values[node] = self._leaf(node, trace)
            elif isinstance(op, ops.ExactPointwise):
                result = self._on_integers(op.function, list(map(as_integer, node.operands)))
                exact[node], values[node] = self.cast(result, np.int64), self.cast(result)
            else:
                spelled = widened if joins else as_integer if isinstance(op, ops.Embed) else values.__getitem__
                values[node] = self._operation(node, list(map(spelled, node.operands)), trace)
            if op in leaves or joins or not full.isdisjoint(node.operands):
                full.add(node)
        return [widened(node) for node in outputs]

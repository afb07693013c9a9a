"""Integers in a cell. A loop has only floats, in which two large ones could cancel to a wrong one."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.ir import ops
from rnnx._compiler.ir.node import Node
from rnnx._compiler.passes.hoist import needs_loop
from rnnx._core import Tensor, mirror
from rnnx._core.convert import NUMBERS
from rnnx.backends.array import BOOL, DType
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.functions import FUNCTIONS
from rnnx.backends.runtime import recording

_SMALL = 1 << 22  # exact in float32, and far from cancelling one that is not
_CURE = "may be too large for a float (clamp them, or keep them as floats)"

_WITHIN_ONE = ("sign", "sigmoid", "tanh", "sin", "cos")
_WITHIN_OPERAND = ("detach", "neg", "abs", "relu")


def is_integer(operand: Any) -> bool:
    return isinstance(operand, (int, np.integer)) if isinstance(operand, NUMBERS) else operand.dtype.kind == "i"


def _bound_of(tensor: Tensor) -> float:
    """From what the host already knows of its values. A replay keeps only those that were made while it recorded."""
    if tensor.dtype == BOOL:
        return 1
    source, recorder = mirror.origin_of(tensor._array).array, recording.active.recorder
    storage = source.storage
    if recorder and storage not in recorder.uploaded:
        return math.inf
    values = mirror.Origin(storage.whole(source.dtype)).values()  # of which a view may be far larger, as one_hot's is
    if values is None:
        return math.inf
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


class Integers:
    def __init__(self, scalars: Sequence[float], tensors: Sequence[Tensor]) -> None:
        self._scalars, self._tensors = scalars, tensors
        self.bounds: dict[Node, float] = {}  # of the magnitude of a node's elements
        # If the caller will look at their values after the loop, the nodes that may be large. None is then refused.
        self.watched: list[Node] | None = None

    def _bound(self, node: Node, of_operands: Sequence[float]) -> float:
        match node.op:
            case ops.Scalar(index):
                return math.fabs(self._scalars[index])
            case ops.Shared(tensor) | ops.PerRow(tensor) | ops.Embed(tensor):
                return _bound_of(self._tensors[tensor])
            case ops.Pointwise(function) | ops.ExactPointwise(function):
                return self._bound_of_function(function, node, of_operands)
            case ops.Reduce("sum"):
                return of_operands[0] * (node.operands[0].width // node.width)
            case ops.Contract(sizes):
                return self._bound_of_function("mul", node, of_operands) * (math.prod(sizes) // node.width)
            case ops.Reduce() | ops.Slice() | ops.Strided() | ops.Gather():
                return of_operands[0]
            case ops.Concat():
                return max(of_operands)
        return math.inf

    def _bound_of_function(self, function: str, node: Node, of_operands: Sequence[float]) -> float:
        last = node.operands[-1].op
        number = self._scalars[last.index] if isinstance(last, ops.Scalar) else None
        match function, of_operands:
            case "add" | "sub", [a, b]:
                return a + b
            case "mul", [a, b]:
                return a * b if a and b else 0
            case "div" | "floor_divide", [a, b] if number:
                return a / b + 1
            case "pow", [a, _] if number == 2:
                return a * a
            case "floor" | "round", [a]:
                return a + 1
            case "where" | "clip" | "remainder" | "fmod", _:
                return max(of_operands[1:])
            case "maximum" | "minimum", _:
                return max(of_operands)
        if function in _WITHIN_ONE or FUNCTIONS[function].result == "bool":
            return 1
        return of_operands[0] if function in _WITHIN_OPERAND else math.inf

    def may_be_large(self, integer: Node) -> bool:
        for node in walk([integer], self.bounds.__contains__):
            if node not in self.bounds:
                self.bounds[node] = self._bound(node, [self.bounds[a] for a in node.operands])
        return not self.bounds[integer] <= _SMALL

    def check_ranks(self, integer: Node) -> None:
        if self.may_be_large(integer) and self.watched is not None:
            self.watched.append(integer)
        elif self.may_be_large(integer):
            raise Untraceable(f"it ranks integers that {_CURE}")

    def exact(self, node: Node, function: str, dtype: DType, integers: Collection[Node]) -> Node:
        """A pointwise node on integers, in a form that gives exact results: in the prologue if it can be, and otherwise
        in floats if those are large enough. `integers` are its operands that are no booleans."""
        if not needs_loop(node):
            return Node(ops.ExactPointwise(function, dtype), node.operands, node.shape, node.dtype)
        large = [operand for operand in integers if self.may_be_large(operand)]
        tolerated = 0 if function in ("floor_divide", "remainder", "fmod") else 1
        if self.watched is not None:
            self.watched += [*large, node] if large and node.dtype != BOOL else large
        elif function != "where" and len(large) > tolerated:
            raise Untraceable(f"it combines integers that depend on its state and {_CURE}")
        if function == "floor_divide":  # which, unlike that of floats, never grows
            self.bounds[node] = self.bounds.get(node.operands[0], 1)
        return node

"""Integers in a cell. A loop has only floats, in which two large ones could cancel to a wrong one."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.ir import build
from rnnx._compiler.passes.hoist import stays
from rnnx._core import Tensor, mirror
from rnnx._core.convert import NUMBERS
from rnnx.backends.array import BOOL, DType
from rnnx.backends.ir.expr import Expr, call, walk
from rnnx.backends.ir.functions import FUNCTIONS
from rnnx.backends.runtime import recording

_SMALL = 1 << 22  # exact in float32, and far from cancelling one that is not
_CURE = "may be too large for a float (clamp them, or keep them as floats)"

_WITHIN_ONE = ("sign", "sigmoid", "tanh", "sin", "cos")
_WITHIN_FIRST = ("slice", "view", "gather", "reduce", "detach", "neg", "abs", "relu")


def is_integer(operand: Any) -> bool:
    return isinstance(operand, (int, np.integer)) if isinstance(operand, NUMBERS) else operand.dtype.kind == "i"


def _bound_of(tensor: Tensor) -> float:
    """From what the host already knows of its values. A replay keeps only those that were made while it recorded."""
    if tensor.dtype == BOOL:
        return 1
    source, recorder = mirror.origin_of(tensor._array).array, recording.active.recorder
    storage = source.storage
    values = mirror.Origin(storage.whole(source.dtype)).values()  # of which a view may be far larger, as one_hot's is
    if values is None or (recorder and (storage not in recorder.uploaded or storage in recorder.written)):
        return math.inf
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


class Integers:
    def __init__(self, scalars: Sequence[float], tensors: Sequence[Tensor]) -> None:
        self._scalars, self._tensors = scalars, tensors
        self.bounds: dict[Expr, float] = {}  # of the magnitude of a node's elements

    def _bound(self, node: Expr, of_arguments: Sequence[float]) -> float:
        op = node.attr.function if node.op == "integer" else node.op
        match op, of_arguments:
            case "scalar", _:
                return math.fabs(self._scalars[node.attr])
            case "vector" | "rows", _:
                return _bound_of(self._tensors[node.attr])
            case "embed", _:
                return _bound_of(self._tensors[node.attr.tensor])
            case "add" | "sub", [a, b]:
                return a + b
            case "mul", [a, b]:
                return a * b if a and b else 0
            case "div" | "floor_divide", [a, b] if node.args[1].op == "scalar" and b:
                return a / b + 1
            case "pow", [a, _] if node.args[1].op == "scalar" and self._scalars[node.args[1].attr] == 2:
                return a * a
            case "floor" | "round", [a]:
                return a + 1
            case "reduce", [a] if node.attr.kind == "sum":
                return a * (node.args[0].width // node.width)
            case "where" | "clip" | "remainder" | "fmod", _:
                return max(of_arguments[1:])
            case "concat" | "maximum" | "minimum", _:
                return max(of_arguments)
        if op in _WITHIN_ONE or (op in FUNCTIONS and FUNCTIONS[op].result == "bool"):
            return 1
        return of_arguments[0] if op in _WITHIN_FIRST else math.inf

    def _may_be_large(self, integer: Expr) -> bool:
        for node in walk([integer], self.bounds.__contains__):
            if node not in self.bounds:
                self.bounds[node] = self._bound(node, [self.bounds[a] for a in node.args])
        return not self.bounds[integer] <= _SMALL

    def check_ranks(self, integer: Expr) -> None:
        if self._may_be_large(integer):
            raise Untraceable(f"it ranks integers that {_CURE}")

    def call(self, op: str, dtype: DType, args: Sequence[Expr], integers: Collection[Expr]) -> Expr:
        """Exact, before the loop, if it can be hoisted. `integers` are the arguments that are no booleans."""
        node = call(op, *args)
        if not stays(node):
            return Expr("integer", node.args, build.Integer(op, dtype), node.width)
        large = [a for a in integers if self._may_be_large(a)]
        if op != "where" and len(large) > (0 if op in ("floor_divide", "remainder", "fmod") else 1):
            raise Untraceable(f"it combines integers that depend on its state and {_CURE}")
        if op == "floor_divide":  # which, unlike that of floats, never grows
            self.bounds[node] = self.bounds.get(args[0], 1)
        return node

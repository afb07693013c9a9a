"""Integers in a cell. A loop has only floats, in which two large ones could cancel to a wrong one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rnnx._compiler import graph
from rnnx._compiler.hoist import stays
from rnnx._compiler.symbolic import Untraceable
from rnnx._core.convert import NUMBERS
from rnnx.backends.array import DType
from rnnx.backends.expr import Expr, call, walk
from rnnx.backends.functions import FUNCTIONS

_SMALL = 1 << 12  # sums and products of such numbers are exact in float32


def is_integer(operand: Any) -> bool:
    return isinstance(operand, (int, np.integer)) if isinstance(operand, NUMBERS) else operand.dtype.kind == "i"


class Integers:
    def __init__(self, scalars: Sequence[float]) -> None:
        self._scalars = scalars
        self.places: set[Expr] = set()  # nodes that number the elements along some axis

    def _may_be_large(self, integer: Expr) -> bool:
        def is_small(node: Expr) -> bool:
            return node in self.places or (node.op in FUNCTIONS and FUNCTIONS[node.op].result == "bool")

        leaves = [node for node in walk([integer], is_small) if not node.args and not is_small(node)]
        return any(node.op != "scalar" or abs(self._scalars[node.attr]) > _SMALL for node in leaves)

    def call(self, op: str, dtype: DType, args: Sequence[Expr], integers: Collection[Expr]) -> Expr:
        """Exact, before the loop, if it can be hoisted. `integers` are the arguments that are no booleans."""
        node = call(op, *args)
        if not stays(node):
            return Expr("integer", node.args, graph.Integer(op, dtype), node.width)
        large = [a for a in integers if self._may_be_large(a)]
        if op != "where" and len(large) > (0 if op in ("floor_divide", "remainder") else 1):
            raise Untraceable("it combines integers that depend on its state, and may be too large for a float")
        return node

"""Operations that are defined by primitive ones.

The first pass replaces each by its definition, so it gets its gradient, its kernels and its export to ONNX from those.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from rnnx._compiler.ir import build
from rnnx._compiler.ir.node import Node, Operation, require

_FAR = 2.0**62  # stands for NaN and for anything larger, so that a bad id can become an integer again


@dataclass(frozen=True, slots=True)
class Composite(Operation):
    def decomposed(self, node: Node) -> Node:
        """The same value, made of `node.operands` with the functions of `build`."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class BadId(Composite):
    """Of the operands (ids, low, size): one of a row's ids that is not from `low` to `size - 1`, or else zero."""

    arity: ClassVar[int | None] = 3

    def verify(self, node: Node) -> None:
        require(node.width == 1, "a check gives one number")

    def decomposed(self, node: Node) -> Node:
        call, (ids, low, size) = build.pointwise, node.operands
        finite = call("where", call("eq", ids, ids), call("clip", ids, -_FAR, _FAR), -_FAR)
        is_inside = call("and", call("le", low, ids), call("lt", ids, size))
        bad = call("where", is_inside, 0, finite)
        if bad.width == 1:
            return bad
        highest = build.reduce("max", bad)
        lowest = call("neg", build.reduce("max", call("neg", bad)))
        return call("where", call("lt", 0, highest), highest, lowest)

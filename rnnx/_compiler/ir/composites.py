"""Operations that are defined by primitive ones.

The first pass replaces each by its definition, so it gets its gradient, its kernels and its export to ONNX from those.
For example, `y[..., i] = x[..., i + 1] - x[..., i]` takes this record:

    @dataclass(frozen=True, slots=True)
    class Difference(Composite):
        length: int  # of the last axis

        def decomposed(self, node: Node) -> Node:
            (x,) = node.operands
            lines = View.dense([x.width // self.length, self.length])
            later, earlier = (build.view(x, lines.narrowed(1, start, self.length - 1)) for start in (1, 0))
            return build.pointwise("sub", later, earlier)

an eager function in `rnnx/_ops`:

    @traceable
    def difference(x: Tensor) -> Tensor:
        return x[..., 1:] - x[..., :-1]

and, in `frontend/trace.py`, the method to which `traceable` hands symbolic tensors, which has that function's name:

    def difference(self, x: Symbolic) -> Symbolic:
        self.check_not_batch_axis(x.ndim - 1, x._axis)
        shape = (*x.shape[:-1], x.shape[-1] - 1)
        node = Node(Difference(x.shape[-1]), (x._node,), self.sizes(shape, x._axis), x.dtype)
        return self.symbolic(node, shape, x.dtype, x._axis)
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

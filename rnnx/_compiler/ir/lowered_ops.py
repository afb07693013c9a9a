"""The operations that only the last passes make, and that map directly onto a loop's stages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.node import Node, Operation, require
from rnnx._compiler.ir.views import View
from rnnx.backends.array import DType
from rnnx.backends.ir.contraction import Contraction
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.loop import Table


@dataclass(frozen=True, slots=True)
class Matmul(Operation):
    """Its operand times a captured matrix, on the device's tuned tiles."""

    tensor: int
    transposed: bool = False  # as the backward pass uses it


def is_shared(node: Node) -> bool:
    """Whether it is a tensor that all rows share, or a view of one."""
    while isinstance(node.op, (ops.Slice, ops.Strided)):
        node = node.operands[0]
    return isinstance(node.op, ops.Shared)


@dataclass(frozen=True, slots=True)
class StridedContract(Operation):
    """`result[into]` is the sum of `first[left] * second[right]`. The three views have the same sizes."""

    arity: ClassVar[int | None] = 2
    left: View
    right: View
    into: View
    is_tiled: bool  # it is worth a matmul, and so a stage of its own

    @staticmethod
    def node(first: tuple[Node, View], second: tuple[Node, View], into: View, dtype: DType) -> Node:
        (a, left), (b, right) = first, second
        is_tiled = Contraction.of(into.sizes, left.strides, right.strides, into.strides).fills_tiles(
            is_shared(a), is_shared(b)
        )
        return Node(StridedContract(left, right, into, is_tiled), (a, b), (into.distinct,), dtype)

    def swapped(self) -> StridedContract:
        return StridedContract(self.right, self.left, self.into, self.is_tiled)

    def verify(self, node: Node) -> None:
        require(self.left.sizes == self.right.sizes == self.into.sizes, "a contraction's views have the same axes")
        require(self.into.distinct == node.width, "a contraction writes each of its elements")
        for view, value in zip((self.left, self.right, self.into), (*node.operands, node), strict=True):
            require(view.lies_within(value.width), "a contraction's views lie inside its operands and its result")


@dataclass(frozen=True, slots=True)
class Read(Operation):
    """A leaf of a nest's term: elements of a node that is in memory. With a table, its operand is the index."""

    arity: ClassVar[int | None] = None
    source: Node
    view: View
    table: Table | None = None


class Statement(NamedTuple):
    """`result[into] = term`, or a reduction into it, in loops whose sizes are those of `into`."""

    term: Node  # pointwise functions of reads
    into: View
    reduction: str | None = None
    is_tiled: bool = False  # a contraction that shares its loops with nothing, so that it can be a matmul

    @property
    def reads(self) -> list[Read]:
        return [node.op for node in walk([self.term]) if isinstance(node.op, Read)]


@dataclass(frozen=True, slots=True)
class Nest(Operation):
    """Loops over a row's axes, which compute the whole result into memory. Its operands are what they read."""

    arity: ClassVar[int | None] = None
    statements: tuple[Statement, ...]

    def verify(self, node: Node) -> None:
        written = sum(statement.into.distinct for statement in self.statements)
        require(written == node.width, "a nest writes each of its elements")
        for statement in self.statements:
            require(statement.into.lies_within(node.width), "a nest writes inside its result")
            for read in statement.reads:
                require(read.source in node.operands, "a nest reads only its operands")
                require(read.view.lies_within(read.source.width), "a nest reads inside its operands")

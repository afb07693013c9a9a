"""The operations that only the last passes make, and that map directly onto a loop's stages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rnnx._compiler.ir.node import Node, Operation, require
from rnnx._compiler.ir.views import View
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.loop import Table


@dataclass(frozen=True, slots=True)
class Matmul(Operation):
    """Its operand times a captured matrix, on the device's tuned tiles."""

    tensor: int
    transposed: bool = False  # as the backward pass uses it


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

"""A node of a cell's graph: an operation, its operands, and the shape and the dtype of its result."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import ClassVar

from rnnx.backends.array import DType, Shape
from rnnx.backends.ir.expr import walk
from rnnx.backends.symbolic import open_scopes, pinned


class InvalidGraphError(AssertionError):
    """A fault of the compiler's, never of the user's."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise InvalidGraphError(rule)


@dataclasses.dataclass(frozen=True, slots=True)
class Operation:
    """The base of the records in `ops.py`. A subclass's fields are its parameters."""

    arity: ClassVar[int | None] = 1  # how many operands it takes, or None for any number

    def verify(self, node: Node) -> None:
        """States the operation's rules for the shapes and the dtypes of a node, with `require`."""


_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


class Node:
    """A value for each row of the batch. Rows never mix, so `shape` leaves the batch out, and axes of size 1 too.

    An operation reads an operand's elements in row-major order, and converts them to its own dtype. So a reshape or a
    cast needs no node. Equal nodes are one object: a whole graph hashes and compares at once, and serves as a key.
    """

    __slots__ = ("__weakref__", "dtype", "op", "operands", "shape", "width")
    op: Operation
    operands: tuple[Node, ...]
    shape: Shape
    dtype: DType
    width: int  # its number of elements

    def __new__(cls, op: Operation, operands: tuple[Node, ...], shape: Shape, dtype: DType) -> Node:
        if open_scopes:  # of a recording's sizes, only the batch may vary under one graph
            fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
            op, shape = dataclasses.replace(op, **pinned(fields)), pinned(shape)
        if 1 in shape:
            shape = tuple([size for size in shape if size != 1])
        key = (op, operands, shape, dtype)
        node = _interned.get(key)
        if node is None:
            node = object.__new__(cls)
            node.op, node.operands, node.shape, node.dtype = key
            node.width = math.prod(shape)
            _interned[key] = node
        return node

    def with_operands(self, operands: Iterable[Node]) -> Node:
        return Node(self.op, tuple(operands), self.shape, self.dtype)


Outputs = tuple[Node, ...]  # a step's new states, of which the first is also its output


def rewritten(roots: Sequence[Node], replace: Callable[[Node], Node]) -> dict[Node, Node]:
    """What each node under `roots` becomes. `replace` gets a node whose operands have been replaced already."""
    new: dict[Node, Node] = {}
    for node in walk(roots):
        new[node] = replace(node.with_operands(new[operand] for operand in node.operands))
    return new

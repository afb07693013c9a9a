"""Where a plan keeps its values: in slots that go by name, until a loop numbers them."""

from __future__ import annotations

from typing import NamedTuple

from rnnx._compiler.ir.node import Operation
from rnnx._compiler.ir.views import View
from rnnx.backends.array import Shape
from rnnx.backends.ir.loop import At, Table


class Internal(NamedTuple):
    """The name of a slot that the plan makes for itself. A leaf's slot is named by the leaf's operation."""

    kind: str
    which: int | str = ""


SlotName = Operation | Internal

SCALARS = Internal("scalars")
TAPE = Internal("tape")  # the residuals: what the forward loop saves for the backward one
SUMS = Internal("sums")  # each row's part of the gradients of shared tensors


class BufferRef(NamedTuple):
    """A loop's `Ref`, to a slot that has no number yet."""

    slot: SlotName
    at: At
    column: int
    width: int
    strides: Shape = ()
    table: Table | None = None

    def part(self, column: int, width: int) -> BufferRef:
        return BufferRef(self.slot, self.at, self.column + column, width)

    def viewed(self, view: View, table: Table | None = None) -> BufferRef:
        return BufferRef(self.slot, self.at, self.column + view.start, self.width, view.strides, table)


class Slots:
    """A slot grows as its columns are handed out."""

    def __init__(self) -> None:
        self.widths: dict[SlotName, int] = {}

    def allocate(self, slot: SlotName, at: At, width: int) -> BufferRef:
        column = self.widths.get(slot, 0)
        self.widths[slot] = column + width
        return BufferRef(slot, at, column, width)

    def share(self, slot: SlotName, at: At, column: int, width: int) -> BufferRef:
        """Columns that several may ask for."""
        self.widths[slot] = max(self.widths.get(slot, 0), column + width)
        return BufferRef(slot, at, column, width)

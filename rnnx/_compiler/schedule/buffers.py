"""Where a plan keeps its values: slots that go by name, until a loop numbers them."""

from __future__ import annotations

from typing import Any, NamedTuple

from rnnx._compiler.ir.views import View
from rnnx.backends.array import Shape
from rnnx.backends.ir.loop import At, Table

SlotName = tuple[str, Any]


class Place(NamedTuple):
    """Like a Ref."""

    slot: SlotName
    at: At
    column: int
    width: int
    strides: Shape = ()
    table: Table | None = None

    def part(self, column: int, width: int) -> Place:
        return Place(self.slot, self.at, self.column + column, width)

    def viewed(self, view: View, table: Table | None = None) -> Place:
        return Place(self.slot, self.at, self.column + view.start, self.width, view.strides, table)


class Slots:
    """A slot grows as runs of its columns are handed out."""

    def __init__(self) -> None:
        self.widths: dict[SlotName, int] = {}

    def allocate(self, slot: SlotName, at: At, width: int) -> Place:
        column = self.widths.get(slot, 0)
        self.widths[slot] = column + width
        return Place(slot, at, column, width)

    def share(self, slot: SlotName, at: At, column: int, width: int) -> Place:
        """Columns that several may ask for."""
        self.widths[slot] = max(self.widths.get(slot, 0), column + width)
        return Place(slot, at, column, width)

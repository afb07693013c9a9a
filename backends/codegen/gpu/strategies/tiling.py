"""How a group's items share a product, and where its weights stay. kernels_cl/gpu/loop.cl describes the layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rnnx.backends.array import Array
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import Matmul
from rnnx.backends.runtime.packed_weights import pack_cached

QUAD = 4  # elements that move in one load
_BANKS = 32  # of local memory
_BARRIER_COST = 40  # in an item's instructions


class Tiling(NamedTuple):
    product: Matmul
    units: int
    own: int  # units to a group
    group: int
    item_columns: int
    slab_quads: int = 1  # an item's quads are padded to a multiple of this
    in_registers: int = 0  # of an item's quads, in each of its columns
    in_local: int = 0
    word_terms: int = 0  # rounded terms to 32 bits, on tensor cores

    @property
    def columns(self) -> int:
        return self.product.gates * self.own

    @property
    def across(self) -> int:
        return ceil_div(self.columns, self.item_columns)

    @property
    def slices(self) -> int:
        return min(self.group // self.across, ceil_div(self.product.left.width, QUAD))

    @property
    def quads(self) -> int:
        return ceil_div(self.product.left.width, QUAD * self.slices * self.slab_quads) * self.slab_quads

    @property
    def streamed(self) -> int:
        """The quads that are read from global memory at every step."""
        return self.quads - self.in_registers - self.in_local

    @property
    def sum_pitch(self) -> int:
        return self.group + self.across % _BANKS

    def elements(self, quads: int) -> int:
        """The size of a group's weights for so many quads to an item."""
        return quads * QUAD * self.item_columns * self.group

    def meeting_room(self, rows: int) -> int:
        """The local memory in which the slices' sums meet."""
        return rows * self.item_columns * self.sum_pitch if self.slices > 1 else 0

    def instructions(self, rows: int) -> int:
        """An item's, roughly. More columns share each load of the left factor, but leave more sums to meet."""
        multiplying = rows * self.quads * QUAD * (self.item_columns + 1)
        meeting = rows * self.item_columns + ceil_div(rows * self.columns, self.group) * self.slices
        return multiplying + (2 * meeting + _BARRIER_COST if self.slices > 1 else 0)

    def sizes(self) -> dict[str, int]:
        """Under the names that the kernels use."""
        return {
            "COLUMNS": self.columns,
            "ITEM_COLUMNS": self.item_columns,
            "ACROSS": self.across,
            "SLICES": self.slices,
            "QUADS": self.quads,
            "IN_REGISTERS": self.in_registers,
            "IN_LOCAL": self.in_local,
            "SUM_PITCH": self.sum_pitch,
        }

    def pack(self, device: KernelDevice, weight: Array, members: int) -> Array:
        """A parameter keeps the result until it is written."""
        return pack_cached([weight], (members, self), lambda: self._pack(device, weight, members))

    def _pack(self, device: KernelDevice, weight: Array, members: int) -> Array:
        left, _, column, gates = self.product
        packed = device.empty((members, self.elements(self.quads)), weight.dtype)
        matrix = (weight.storage.data, weight.offset + column * weight.strides[1], *weight.strides)
        shape = (left.width, gates, self.units, self.own)
        layout = (self.group, self.across, self.slices, self.item_columns, self.quads)
        kernel = device.file_kernel("gpu/pack", weight.dtype)
        device.run_tasks(kernel, packed.size, packed.size, *matrix, *shape, *layout, packed.storage.data)
        return packed


def best_tiling(product: Matmul, units: int, own: int, group: int, rows: int, item_columns: int) -> Tiling:
    """With at most `item_columns`, unless the group then has too few items for its columns."""
    fewest = ceil_div(product.gates * own, group)
    options = [Tiling(product, units, own, group, columns) for columns in range(fewest, max(fewest, item_columns) + 1)]
    return min(options, key=lambda tiling: tiling.instructions(rows))


def settled(tilings: Sequence[Tiling], registers: int, room: int) -> list[Tiling]:
    """The same with their weights on the chip, as far as an item's `registers` and a group's `room` go."""
    placed = []
    for tiling in tilings:
        in_registers = min(tiling.quads, max(0, registers) // (QUAD * tiling.item_columns))
        in_local = min(tiling.quads - in_registers, max(0, room) // tiling.elements(1))
        registers -= in_registers * QUAD * tiling.item_columns
        room -= tiling.elements(in_local)
        placed.append(tiling._replace(in_registers=in_registers, in_local=in_local))
    return placed

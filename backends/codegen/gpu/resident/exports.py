"""Where the loop leaves its parts of reductions, for the kernel that finishes them.

A position has a line of memory, with a tile of each export for each warp that has a different one. A tile holds
register after register, with the lanes side by side, so that stores coalesce. Where that saves enough memory, the warps
of a block first merge their tiles through shared memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from rnnx.backends.codegen.gpu.resident.axes import AxisLayout
from rnnx.backends.codegen.gpu.resident.dataflow import Value
from rnnx.backends.codegen.gpu.resident.split import reduced_axes
from rnnx.backends.thresholds import gpu as thresholds


def _flat_index(digits: Iterable[tuple[str, int]]) -> str:
    """C for a number with these digits, each given with its base. The last is the lowest."""
    terms, weight = [], 1
    for digit, base in reversed(list(digits)):
        if base > 1:
            terms.append(f"{digit} * {weight}")
        weight *= base
    return " + ".join(reversed(terms)) or "0"


class Exports:
    """The C that its methods give has r<n>, lane<n> and part<n> for an element's place along axis n.

    merged_warps  how many warps merge their tiles. They are a block, and differ only along `merged_axis`
    merged        the exports whose tiles they merge, each with its column in a warp's part of shared memory
    unshuffled    those of them whose lanes stage a tile each, in place of shuffling, and how many lanes that is
    staged        elements in a warp's part of shared memory
    width         elements in a position's line
    """

    def __init__(self, axes: Sequence[AxisLayout], values: Sequence[Value], max_warps: int) -> None:
        self._axes, self.values = axes, values
        self.merged_axis, self.merged_warps = len(axes) - 1, 1
        most_saved = float(thresholds.RESIDENT_MIN_MERGED_ELEMENTS)
        for number, axis in enumerate(axes):
            warps = math.gcd(axis.parts, max_warps)
            saved = (1 - 1 / warps) * sum(self.tile(value) for value in values if number in reduced_axes(value))
            if saved >= most_saved:
                self.merged_axis, self.merged_warps, most_saved = number, warps, saved
        merged = [value for value in values if self.merged_warps > 1 and self.merged_axis in reduced_axes(value)]
        self.unshuffled = {value: lanes for value in merged if (lanes := self._few_lanes(value))}
        sizes = [self.tile(value) * self.unshuffled.get(value, 1) for value in merged]
        *columns, self.staged = itertools.accumulate(sizes, initial=0)
        self.merged = dict(zip(merged, columns, strict=True))
        *columns, self.width = itertools.accumulate(map(self._size, values), initial=0)
        self._columns = dict(zip(values, columns, strict=True))

    def _few_lanes(self, value: Value) -> int | None:
        """The lanes that it is reduced over, if reading all their tiles costs less than shuffling every register."""
        lanes = math.prod(self._axes[n].lanes for n in reduced_axes(value))
        return lanes if lanes <= math.prod(self._axes[n].registers for n in value.axes) else None

    def tile(self, value: Value) -> int:
        """Its elements in one warp."""
        return math.prod(self._axes[n].registers * self._axes[n].lanes for n in value.axes)

    def parts(self, value: Value) -> int:
        """How many tiles, which lie one after another, are left to combine."""
        warps = math.prod(self._axes[n].parts for n in reduced_axes(value))
        return warps // self.merged_warps if value in self.merged else warps

    def _size(self, value: Value) -> int:
        return self.tile(value) * self.parts(value) * math.prod(self._axes[n].parts for n in value.axes)

    def within_tile(self, value: Value) -> str:
        axes = [(n, self._axes[n]) for n in sorted(value.axes)]
        return _flat_index([*((f"r{n}", a.registers) for n, a in axes), *((f"lane{n}", a.lanes) for n, a in axes)])

    def staged_tile(self, value: Value) -> str:
        """The column of this thread's tile in its warp's part of shared memory."""
        apart = sorted(reduced_axes(value)) if value in self.unshuffled else []
        lane = _flat_index((f"lane{n}", self._axes[n].lanes) for n in apart)
        return f"{self.merged[value]} + ({lane}) * {self.tile(value)}"

    def first_tile(self, value: Value) -> str:
        """The column of the first of the tiles that combine."""
        kept = _flat_index((f"part{n}", self._axes[n].parts) for n in sorted(value.axes))
        return f"{self._columns[value]} + ({kept}) * {self.parts(value) * self.tile(value)}"

    def own_tile(self, value: Value) -> str:
        """The column of this warp's tile, or of this block's if it is merged."""
        warps = {n: self.merged_warps if n == self.merged_axis else 1 for n in sorted(reduced_axes(value))}
        part = _flat_index((f"part{n} / {count}", self._axes[n].parts // count) for n, count in warps.items())
        return f"{self.first_tile(value)} + ({part}) * {self.tile(value)}"

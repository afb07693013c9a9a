"""How threads share the axes of a state, and the cost model that chooses among the ways."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from rnnx.backends.array import Shape
from rnnx.backends.codegen.gpu.instructions import instructions_for
from rnnx.backends.codegen.gpu.resident.axes import AxisLayout
from rnnx.backends.codegen.gpu.resident.dataflow import (
    Axes,
    Constant,
    Dataflow,
    Input,
    Pointwise,
    Reduction,
    State,
    axes_of,
)
from rnnx.backends.codegen.gpu.resident.exports import Exports
from rnnx.backends.codegen.gpu.resident.split import Split, split_step
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import At, Ref
from rnnx.backends.thresholds import gpu as thresholds

WARP = 32  # the most threads that reduce together. Only CUDA takes them for a hardware warp.
_SECTOR = 8  # elements that memory moves together


class _Census:
    """What a step holds and does, counted for each set of axes, which is all that a layout's cost depends on."""

    def __init__(self, split: Split) -> None:
        self.held = collections.Counter[Axes]()
        self.instructions = collections.Counter[Axes]()
        self.reductions = [value for value in split.values if isinstance(value, Reduction)]
        self.accesses = [ref for ref, _ in split.writes if ref.at in (At.STEP, At.NEW, At.AFTER)]
        used_later = {
            operand
            for value in split.values
            for operand in value.operands
            if isinstance(value, Pointwise)
            and (value.axes, split.levels[value]) != (operand.axes, split.levels[operand])
        }
        # Inputs as large as the state, which have the whole first level in which to arrive.
        first_used = {each for value in split.values for each in value.operands if split.computed_at(value) == 0}
        widest = max(len(value.axes) for value in split.values)
        self.late_inputs = [
            value
            for value in split.values
            if isinstance(value, Input)
            and not value.is_invariant
            and len(value.axes) == widest
            and value not in first_used
        ]
        for value in split.values:
            if isinstance(value, Input) and not value.is_invariant:
                self.held[value.axes] += 2  # this step's, and the next one's
                self.accesses.append(value.ref)
            elif isinstance(value, Input | State | Reduction) or (
                value in used_later and not isinstance(value, Constant)
            ):
                self.held[value.axes] += 1
            if isinstance(value, Pointwise):
                self.instructions[value.axes] += instructions_for(value.function)
            elif isinstance(value, Reduction):
                self.instructions[value.axes | value.reduced] += 1


@functools.lru_cache(maxsize=4096)
def _sectors(lanes: Shape, strides: Shape) -> int:
    """How many one access of a warp touches."""
    offsets = itertools.product(
        *([lane * stride for lane in range(n)] for n, stride in zip(lanes, strides, strict=True))
    )
    return len({sum(offset) // _SECTOR for offset in offsets})


class Layout:
    """Each thread holds a tile of every value. Along the axes that a value lacks, threads have copies of it.

    held      a thread's registers for values
    reloaded  the inputs that are loaded in place at the end of the step before, if there is no room to prefetch them
    """

    def __init__(
        self, axes: tuple[AxisLayout, ...], split: Split, census: _Census, max_block: int, max_held: int
    ) -> None:
        self.axes, self.split, self._census, self._max_block = axes, split, census, max_block
        self.warp_size = math.prod(axis.lanes for axis in axes)
        self.warps = math.prod(axis.parts for axis in axes)  # of a row
        self._tile = [axis.registers for axis in axes]
        self.held = sum(count * self.registers(each) for each, count in census.held.items())
        self.reloaded = census.late_inputs if self.held > max_held else []
        self.held -= sum(self.registers(value.axes) for value in self.reloaded)

    def registers(self, axes: Iterable[int]) -> int:
        return math.prod(self._tile[axis] for axis in axes)

    def lanes(self, axes: Iterable[int]) -> int:
        return math.prod(self.axes[axis].lanes for axis in axes)

    @functools.cached_property
    def exports(self) -> Exports:
        return Exports(self.axes, self.split.exports, self._max_block // self.warp_size)

    @property
    def block_size(self) -> int:
        if self.exports.merged:
            return self.exports.merged_warps * self.warp_size
        return min(self._max_block, max(WARP, 1 << (self.warps * self.warp_size - 1).bit_length()))

    def quad_axis(self, ref: Ref) -> int | None:
        """The axis, if any, along which a thread's elements of `ref` lie in aligned quads."""
        for number, axis in enumerate(self.axes):
            others = ref.strides[:number] + ref.strides[number + 1 :]
            if ref.strides[number] == 1 and math.gcd(axis.run, ref.width, ref.column, *others) == QUAD:
                return number
        return None

    def copied_along(self, axes: Axes) -> list[int]:
        """The other axes that have more than one thread."""
        return [number for number, axis in enumerate(self.axes) if number not in axes and axis.threads > 1]

    def is_owned(self, state: State) -> bool:
        """Whether each element of a state is read only by the thread that writes it."""
        ref = state.ref
        written = [target._replace(at=ref.at) for target, _ in self.split.writes]
        return ref in written and not self.copied_along(axes_of(ref))

    @property
    def _shuffled(self) -> list[Reduction]:
        return [reduction for reduction in self._census.reductions if reduction not in self.exports.unshuffled]

    @functools.cached_property
    def _instructions(self) -> float:
        census, lanes = self._census, tuple(axis.lanes for axis in self.axes)
        total: float = sum(count * self.registers(axes) for axes, count in census.instructions.items())
        for reduction in self._shuffled:
            shuffles = self.registers(reduction.axes) * math.log2(self.lanes(reduction.reduced))
            total += thresholds.SHUFFLE_INSTRUCTIONS * shuffles
        for ref in census.accesses:
            accesses = self.registers(axes_of(ref)) / (1 if self.quad_axis(ref) is None else QUAD)
            lane_strides = tuple(axis.run * stride for axis, stride in zip(self.axes, ref.strides, strict=True))
            total += accesses * (thresholds.ACCESS_INSTRUCTIONS + _sectors(lanes, lane_strides) / 2)
        exported = sum(self.registers(value.axes) for value in self.split.exports)
        barrier = thresholds.BLOCK_BARRIER_INSTRUCTIONS if self.exports.merged else 0
        return total + barrier + 2 * thresholds.ACCESS_INSTRUCTIONS * exported  # which are read again too

    def cycles(self, rows: int, cores: int) -> float:
        """The estimate for one step: that of a warp alone, or of a core's share of the warps."""
        slowdown = max(1, rows * self.warps / (cores * thresholds.WARPS_AT_FULL_SPEED))
        shuffles = sum(math.log2(self.lanes(reduction.reduced)) for reduction in self._shuffled)
        waiting = thresholds.GLOBAL_LATENCY_CYCLES + thresholds.SHUFFLE_CYCLES * shuffles
        exporting = 2 * rows * self.exports.width / (cores * thresholds.GLOBAL_LOADS_PER_CYCLE)
        return waiting + exporting + thresholds.NEST_NODE_CYCLES * self._instructions * slowdown


def _powers_of_two(sizes: Iterable[int], most: int) -> list[Shape]:
    """A power of two for each size, up to the first that covers it, with a product of at most `most`."""
    found: list[Shape] = [()]
    for size in sizes:
        powers = [1 << power for power in range((size - 1).bit_length() + 1)]
        found = [(*others, power) for others in found for power in powers if math.prod(others) * power <= most]
    return found


def layouts_of(flow: Dataflow, max_block: int, max_held: int) -> Iterator[Layout]:
    """All whose threads hold at most `max_held` elements, in blocks of at most `max_block`."""

    @functools.cache
    def divided(spread: Axes) -> tuple[Split, _Census] | None:
        split = split_step(flow, spread)
        return split and (split, _Census(split))

    choices = _powers_of_two(flow.space, min(WARP, max_block))
    warp_size = max(map(math.prod, choices))
    for lanes in (choice for choice in choices if math.prod(choice) == warp_size):
        per_lane = [ceil_div(size, count) for size, count in zip(flow.space, lanes, strict=True)]
        for tile in _powers_of_two(per_lane, thresholds.RESIDENT_MAX_TILE):
            axes = tuple(map(AxisLayout, flow.space, lanes, map(ceil_div, per_lane, tile)))
            if found := divided(frozenset(number for number, axis in enumerate(axes) if axis.parts > 1)):
                layout = Layout(axes, *found, max_block, max_held)
                if layout.held <= max_held:
                    yield layout

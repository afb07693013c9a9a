"""How the threads of a team split a nest among them."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from rnnx.backends.codegen.cpu.nest_axes import lane_axis
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.expr import nodes
from rnnx.backends.ir.loop import Stage
from rnnx.backends.thresholds import cpu as thresholds


def nest_macs(stage: Stage) -> int:
    """The work of one row, in multiply-accumulates."""
    return math.prod(stage.axes) * 2 * len(nodes(stage.program))


class Split(NamedTuple):
    """Each thread takes a run of whole grains along one axis."""

    nest: Stage
    axis: int | None  # None is the batch's rows
    grain: int
    block: int  # vectors by which the innermost loop is unrolled

    def longest_macs(self, threads: int) -> float:
        """The busiest thread's work on one row."""
        grains = 1 if self.axis is None else ceil_div(self.nest.axes[self.axis], self.grain)
        return nest_macs(self.nest) * ceil_div(grains, threads) / grains


def _along(nest: Stage, axis: int | None, lanes: int, threads: int = 1) -> Split:
    """A vectorised axis is unrolled only so far that each of `threads` gets a block."""
    lane = lane_axis(nest, lanes)
    vectors = ceil_div(nest.axes[lane], lanes)
    max_block = min(thresholds.MAX_UNROLLED_VECTORS, thresholds.MAX_UNROLLED_OPERATIONS // len(nodes(nest.program)))
    if axis == lane:
        max_block = min(max_block, vectors // threads)
    block = ceil_div(vectors, ceil_div(vectors, max(1, max_block)))
    return Split(nest, axis, block * lanes if axis == lane else 1, block)


def kept_axes(nest: Stage) -> list[int]:
    """Those that nothing reduces, and so threads can split."""
    return [axis for axis, size in enumerate(nest.axes) if size > 1 and not nest.reduces(axis)]


def split_into(nest: Stage, axis: int, parts: int, lanes: int) -> Split:
    """With an axis of `parts` grains."""
    return _along(nest, None, lanes)._replace(axis=axis, grain=nest.axes[axis] // parts)


class Forms(NamedTuple):
    """A nest's plain form, and one that is more even for teams of `from_threads` or more, if there is any."""

    plain: Split
    even: Split | None = None
    from_threads: int = 0

    def for_team(self, threads: int) -> Split:
        return self.even if self.even and threads >= self.from_threads else self.plain


def forms_of(nest: Stage, lanes: int, max_threads: int) -> Forms:
    """The plain form splits the first axis that nothing reduces. The even one splits another, or unrolls less."""
    if not (kept := kept_axes(nest)):
        return Forms(_along(nest, None, lanes))
    plain = _along(nest, kept[0], lanes)
    even = min((_along(nest, axis, lanes, max_threads) for axis in kept), key=lambda s: s.longest_macs(max_threads))

    def is_better(threads: int) -> bool:
        saved = plain.longest_macs(threads) - thresholds.EVEN_NEST_MIN_GAIN * even.longest_macs(threads)
        return saved >= thresholds.MIN_THREAD_MACS

    return Forms(plain, even, next(filter(is_better, itertools.count(2)))) if is_better(max_threads) else Forms(plain)

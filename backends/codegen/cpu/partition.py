"""Rewrites a loop of nests so that threads can take its heads or channels through all the steps, with no barrier.

Each thread gets columns of its own in the scratch slots, so that no two write one cache line. A sum over the heads that
the loop never reads, such as the gradient of an input that they share, becomes a partial sum for each thread.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from rnnx.backends.codegen.cpu.fission import Fission, fission
from rnnx.backends.codegen.dependences import as_nests, footprint, independent_parts
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Store

_LINE = 16  # floats in a cache line
_GAP = 2 * _LINE  # which some processors fetch together


class PartialSum(NamedTuple):
    target: Ref  # in the original loop
    column: int  # among a thread's own


class Partition(NamedTuple):
    loop: Loop
    parts: int  # into which the first axis of every nest is cut
    max_threads: int
    private_columns: dict[int, int]  # how many each thread has, by slot
    partial_sums: dict[int, tuple[At, list[PartialSum]]]  # by slot. Those are added after the original loop's
    around: Fission | None = None  # if `loop` was made from the core of that


def _is_unread_sum(store: Store, stage: Stage, nests: Loop) -> bool:
    """Whether it sums over the first axis into whole columns that nothing else touches, at each step or over all."""
    target = store.target
    if store.reduce != "sum" or target.strides[0] or target.at is not (At.ROW if store.add else At.STEP):
        return False
    written = math.prod(size for size, stride in zip(stage.axes, target.strides, strict=True) if stride)
    own = footprint(target, stage)
    others = [footprint(ref, other) for other in nests.stages for ref in other.refs if ref.slot == target.slot]
    is_whole = (own.low, own.high) == (target.column, target.column + written) and written == target.width
    return is_whole and sum(other.low < own.high and own.low < other.high for other in others) == 1


def fewest_threads(parts: int, max_threads: int) -> int:
    """That leave the busiest with no more of the parts than `max_threads` do."""
    return ceil_div(parts, ceil_div(parts, max(1, max_threads)))


def _partitioned(nests: Loop, max_threads: int) -> Partition | None:
    widths, stages, without_sums = list(nests.widths), [], []
    slots: dict[At, int] = {}
    sums: dict[int, tuple[At, list[PartialSum]]] = {}
    for stage in nests.stages:
        stores, others = [], []
        for store in stage.stores:
            if not stage.solver and _is_unread_sum(store, stage, nests):
                target = store.target
                slot = slots.setdefault(target.at, len(widths))
                if slot == len(widths):
                    widths.append(0)
                sums.setdefault(slot, (target.at, []))[1].append(PartialSum(target, widths[slot]))
                stores.append(store._replace(target=target._replace(slot=slot, column=widths[slot])))
                widths[slot] += target.width
            else:
                stores.append(store)
                others.append(store)
        stages.append(stage._replace(stores=tuple(stores)))
        without_sums.append(stage._replace(stores=tuple(others)))

    private = {slot: widths[slot] + _GAP for slot in sorted(nests.scratch_slots)}
    private |= {slot: ceil_div(widths[slot], _GAP) * _GAP for slot in sums}
    if At.STEP in slots:  # the partial sums of every step may take as much memory as the loop's other sequences
        sequences = {ref.slot for stage in nests.stages for ref in stage.refs if ref.at is At.STEP}
        max_threads = min(max_threads, sum(widths[slot] for slot in sequences) // private[slots[At.STEP]])
    parts = independent_parts(Loop(tuple(without_sums), nests.widths, nests.backward))
    if parts % _LINE == 0 and parts >= _LINE * max_threads:  # so that threads write whole lines of the output
        parts //= _LINE
    threads = fewest_threads(parts, max_threads)
    if threads == 1:
        return None
    for slot, columns in private.items():
        widths[slot] = threads * columns
    return Partition(Loop(tuple(stages), tuple(widths), nests.backward), parts, threads, private, sums)


def partitioned(loop: Loop, max_threads: int) -> Partition | None:
    """For a loop without matmuls. None if only one thread can work on a row."""
    if max_threads < 2:
        return None
    nests = Loop(as_nests(loop).stages, loop.widths, loop.backward)
    if whole := _partitioned(nests, max_threads):
        return whole
    around = fission(nests, max_threads)
    core = around and _partitioned(around.core, max_threads)
    return core._replace(around=around) if core else None

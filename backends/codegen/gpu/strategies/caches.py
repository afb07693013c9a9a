"""What a block that carries its rows through all the steps keeps in shared memory. See gpu/block_persistent.cl."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnx.backends.codegen.dependences import footprints
from rnnx.backends.codegen.gpu.strategies.emitter import epilogue_reads
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import At, Loop, Ref, Stage
from rnnx.backends.thresholds import gpu as thresholds

# Where a step writes a state, by where it reads it.
WRITTEN_AT = {At.OLD: At.NEW, At.PING: At.PONG, At.BEFORE: At.AFTER}
_READ_AT = {written: read for read, written in WRITTEN_AT.items()}


class Kind(enum.IntEnum):
    """In the order in which they get room."""

    STATE = enum.auto()  # in two halves, which alternate as those of an At.PING and At.PONG slot do
    WRITTEN = enum.auto()  # scratch space, a sum over the steps, or a step's own record
    INPUT = enum.auto()  # new at every step, and prefetched through registers
    CONSTANT = enum.auto()


class Cache(NamedTuple):
    """Holds a block's part of some columns of a slot: `width` of them, from `column + part * width` on."""

    kind: Kind
    slot: int
    at: At  # where the step reads it
    column: int
    width: int

    @property
    def name(self) -> str:
        return f"cache{self.slot}_{self.at.name.lower()}{self.column}"

    def ref(self, at: At) -> Ref:
        return Ref(self.slot, at, self.column, self.width)

    def size(self, rows: int) -> int:
        return self.width * (1 if self.at is At.SHARED else rows) * (2 if self.kind is Kind.STATE else 1)

    def prefetch_registers(self, rows: int, block_size: int) -> int:
        return ceil_div(self.size(rows), block_size) if self.kind is Kind.INPUT else 0


class _Access(NamedTuple):
    ref: Ref
    stage: Stage
    low: int
    high: int
    in_runs: bool  # each of the independent parts has one run of these columns


def _accesses(loop: Loop) -> Iterator[_Access]:
    of_nests = footprints(stage for stage in loop.stages if stage.axes and not stage.solver)
    for stage in loop.stages:
        for ref in stage.refs:
            if loop.is_flat or stage.solver:
                yield _Access(ref, stage, 0, loop.widths[ref.slot], in_runs=False)
            elif stage.axes:
                low, high, split = of_nests[ref, stage.axes]
                yield _Access(ref, stage, low, high, in_runs=split == "in runs")
            else:
                yield _Access(ref, stage, ref.column, ref.column + ref.width, in_runs=False)


def _overlapping(accesses: Iterable[_Access]) -> list[list[_Access]]:
    """In groups that share no column."""
    groups: list[list[_Access]] = []
    end = 0
    for access in sorted(accesses, key=lambda access: access.low):
        if not groups or access.low >= end:
            groups.append([])
        groups[-1].append(access)
        end = max(end, access.high)
    return groups


def reads(stage: Stage) -> list[Ref]:
    return [*(matmul.left for matmul in stage.matmuls), *epilogue_reads(stage)]


def _cache_for(group: Sequence[_Access], loop: Loop, parts: int) -> Cache | None:
    """For accesses that must all see the same memory."""
    slot, low, high = group[0].ref.slot, group[0].low, max(access.high for access in group)
    is_written = any(store.target == each.ref for each in group for store in each.stage.stores)
    ats = {_READ_AT.get(each.ref.at, each.ref.at) if is_written else each.ref.at for each in group}
    is_read = any(each.ref in reads(each.stage) for each in group)
    is_split = parts == 1 or all(each.in_runs and (each.low, each.high) == (low, high) for each in group)
    is_inside = low >= 0 and high <= loop.widths[slot]
    if len(ats) > 1 or not (is_read and is_split and is_inside) or any(each.stage.solver for each in group):
        return None
    (at,) = ats
    if not is_written:
        kind = Kind.CONSTANT if at in (At.SHARED, At.ROW) else Kind.INPUT
    elif at is At.STEP and not loop.is_flat:  # a nest may leave some columns as the host filled them
        return None
    else:
        kind = Kind.STATE if at in WRITTEN_AT else Kind.WRITTEN
    return Cache(kind, slot, at, low, (high - low) // parts)


def possible_caches(loop: Loop, parts: int) -> Iterator[tuple[Cache, list[Ref]]]:
    """Each with the refs that it would serve. A loop of vectors has one for all the columns of each slot."""
    written_slots = {store.target.slot for stage in loop.stages for store in stage.stores}

    def rows_of(access: _Access) -> tuple[int, int]:
        """A slot that is only read may have two caches, as a state's history has for At.OLD and At.NEW."""
        return access.ref.slot, 0 if access.ref.slot in written_slots else access.ref.at

    for _, accesses in itertools.groupby(sorted(_accesses(loop), key=rows_of), rows_of):
        for group in _overlapping(accesses):
            if cache := _cache_for(group, loop, parts):
                yield cache, [access.ref for access in group]


def allocate_caches(loop: Loop, parts: int, rows: int, block_size: int, shared: int) -> dict[Ref, Cache]:
    """The cache of each ref that gets one, within so much `shared` memory."""
    allocated: dict[Ref, Cache] = {}
    registers = thresholds.MAX_PREFETCH_REGISTERS
    for cache, refs in sorted(possible_caches(loop, parts), key=lambda item: (item[0].kind, item[0].width)):
        size, prefetched = QUAD * ceil_div(cache.size(rows), QUAD), cache.prefetch_registers(rows, block_size)
        if size <= shared and prefetched <= registers:
            shared, registers = shared - size, registers - prefetched
            allocated.update(dict.fromkeys(refs, cache))
    return allocated

"""Moves the stages that all heads share out of a loop of nests, into loops of their own before it and after it.

Such a stage, as an activation of Mamba's B and C, would otherwise need a barrier in every step.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnnx.backends.codegen.cpu.nest_splits import nest_macs
from rnnx.backends.codegen.dependences import footprint
from rnnx.backends.ir.loop import At, Loop, Ref, Stage

_LASTING = (
    At.SHARED,
    At.ROW,
    At.STEP,
    At.OLD,
    At.NEW,
)  # still there after the loop, once scratch is kept for each step


class Fission(NamedTuple):
    """Three loops on the same slots. The last slot is new, and has a row for each position."""

    before: Loop
    core: Loop
    after: Loop


class _Columns(NamedTuple):
    slot: int
    low: int
    high: int

    @staticmethod
    def of(ref: Ref, stage: Stage) -> _Columns:
        return _Columns(ref.slot, *footprint(ref, stage)[:2])

    def overlap(self, other: _Columns) -> bool:
        return self.slot == other.slot and self.low < other.high and other.low < self.high


def _written(stages: Iterable[Stage]) -> list[_Columns]:
    return [_Columns.of(store.target, stage) for stage in stages for store in stage.stores]


def _touched(stages: Iterable[Stage]) -> list[_Columns]:
    return [_Columns.of(ref, stage) for stage in stages for ref in stage.refs]


def _meet(some: Sequence[_Columns], others: Sequence[_Columns]) -> bool:
    return any(a.overlap(b) for a in some for b in others)


def _joined(columns: Iterable[_Columns]) -> list[_Columns]:
    """The runs of columns that these cover, with those that overlap as one."""
    runs: list[_Columns] = []
    for own in sorted(columns):
        if runs and runs[-1].overlap(own):
            runs[-1] = runs[-1]._replace(high=max(runs[-1].high, own.high))
        else:
            runs.append(own)
    return runs


def _movable(stages: Sequence[Stage], max_threads: int) -> list[int]:
    """Those that take no part in a recurrence, and either are not along the heads or are too small to matter."""
    heads, small = max(stages, key=nest_macs).axes[0], sum(map(nest_macs, stages)) / max_threads**2
    return [
        number
        for number, stage in enumerate(stages)
        if (stage.axes[0] % heads or nest_macs(stage) <= small)
        and all(ref.at in _LASTING for ref in stage.loads)
        and all(store.target.at in (At.ROW, At.STEP) for store in stage.stores)
    ]


def _moved_out(stages: Sequence[Stage], movable: Sequence[int]) -> tuple[list[int], list[int]]:
    """The stages that can run before all the others, for every step, and those that can run after them."""
    before: list[int] = []
    for number in movable:
        own = [stages[number]]
        earlier, later = [stages[n] for n in range(number) if n not in before], stages[number + 1 :]
        if not _meet(_touched(own), _written([*earlier, *later])) and not _meet(_written(own), _touched(earlier)):
            before.append(number)
    after: list[int] = []
    for number in reversed([n for n in movable if n not in before]):
        own, staying = [stages[number]], [n for n in range(len(stages)) if n != number and n not in after]
        others, later = ([stages[n] for n in staying if n >= first] for first in (0, number))
        if not _meet(_written(own), _touched(others)) and not _meet(_touched(own), _written(later)):
            after.insert(0, number)
    return before, after


def fission(nests: Loop, max_threads: int) -> Fission | None:
    """None if no stage can move."""
    stages, scratch = nests.stages, nests.scratch_slots
    accumulated = _written(stage._replace(stores=tuple(s for s in stage.stores if s.add)) for stage in stages)
    read = _touched(stage._replace(stores=()) for stage in stages)
    is_rewritten = any(itertools.starmap(_Columns.overlap, itertools.combinations(_written(stages), 2)))
    if is_rewritten or _meet(accumulated, read) or any(stage.solver for stage in stages):
        return None
    before, after = _moved_out(stages, _movable(stages, max_threads))
    core = [number for number in range(len(stages)) if number not in before and number not in after]
    if len(core) in (0, len(stages)):
        return None

    # The scratch that a moved stage uses gets a row for each position.
    moved = _touched(stages[number] for number in (*before, *after))
    runs = [run for run in _joined(_touched(stages)) if run.slot in scratch and _meet([run], moved)]
    *starts, width = itertools.accumulate((run.high - run.low for run in runs), initial=0)

    def relocated(ref: Ref, stage: Stage) -> Ref:
        for run, start in zip(runs, starts, strict=True):
            if run.overlap(_Columns.of(ref, stage)):
                return ref._replace(slot=len(nests.widths), at=At.STEP, column=ref.column - run.low + start)
        return ref

    def rewritten(stage: Stage) -> Stage:
        stores = tuple(store._replace(target=relocated(store.target, stage)) for store in stage.stores)
        return stage._replace(loads=tuple(relocated(ref, stage) for ref in stage.loads), stores=stores)

    parts = (tuple(rewritten(stages[number]) for number in numbers) for numbers in (before, core, after))
    return Fission(*(Loop(part, (*nests.widths, max(1, width)), nests.backward) for part in parts))

"""Loop distribution: takes what is no part of the recurrence out of a loop with a matrix state.

Work on a step's inputs, such as normalising its keys, runs before the loop. Work that no state waits for, such as the
gradient of that normalisation, runs after it. Both take all the steps at once, as the rows of one step.
Small states that the matrix does not depend on can have a trailing loop of their own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from rnnx.backends.codegen.dependences import as_nests
from rnnx.backends.codegen.gpu.resident.stores import Site, Stores, columns_of
from rnnx.backends.ir.expr import arguments_read, renumbered
from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Store


class RowSum(NamedTuple):
    """`target` gets the sum over a row's steps of the columns of the hand-over slot from `column` on."""

    target: Ref
    column: int


class Distributed(NamedTuple):
    """Loops that run in this order over the same slots. The last of those is new, and has a row for each position."""

    before: Loop
    core: Loop
    trailing: Loop
    after: Loop
    sums: list[RowSum]


def _loads(site: Site) -> list[Ref]:
    return [site.stage.loads[number] for number in sorted(arguments_read((site.result,)))]


def _span(ref: Ref, stage: Stage) -> tuple[int, int, int]:
    """The slot, and the first and the last column."""
    columns = columns_of(ref, stage.axes)
    return ref.slot, int(columns.min()), int(columns.max())


def _is_movable(stores: Stores, index: int, matrix_size: int) -> bool:
    """Whether a store is small, and touches only rows that lie one after another through the steps."""
    site = stores.sites[index]
    target = site.store.target
    if site.stage.units == matrix_size or stores.overlapping(target, site.stage.axes) != [index]:
        return False
    if any(ref.at not in (At.SHARED, At.STEP, At.NEW) and ref.slot not in stores.scratch for ref in _loads(site)):
        return False
    if site.store.add:
        _, first, last = _span(target, site.stage)
        return target.at is At.ROW and target.slot not in stores.scratch and last - first + 1 == site.size
    return target.at in (At.STEP, At.NEW, At.ROW)


def _needs(stores: Stores, loads: Callable[[Site], Iterable[Ref]] = _loads) -> list[set[int]]:
    """For each store, those that write its `loads`, in this step or in another."""
    return [
        {index for ref in loads(site) for index in stores.overlapping(ref, site.stage.axes)} for site in stores.sites
    ]


def _trailing(stores: Stores, matrix_size: int, before: set[int], after: set[int]) -> set[int]:
    """The most small stores that can run once the others have taken all their steps."""

    def fleeting(site: Site) -> list[Ref]:
        """What a later step may overwrite, or a later store of this one."""
        refs = [
            ref for ref in _loads(site) if ref.at not in (At.STEP, At.OLD, At.NEW) and ref.slot not in stores.scratch
        ]
        return [*refs, site.store.target]

    needs, needs_at_once = _needs(stores), _needs(stores, fleeting)
    core = {index for index, site in enumerate(stores.sites) if site.stage.units == matrix_size}
    while True:
        needed = {other for index in core for other in needs[index] | needs_at_once[index]} - before
        tied = {index for index, others in enumerate(needs_at_once) if others & core}
        if needed | tied <= core:
            return set(range(len(needs))) - core - before - after
        core |= needed | tied


def _outside(stores: Stores, matrix_size: int) -> tuple[set[int], set[int]]:
    """The stores that can go before the loop, and those that can go after it."""
    needs = _needs(stores)
    movable = [index for index in range(len(needs)) if _is_movable(stores, index, matrix_size)]
    before, after = set[int](), set[int]()
    for index in reversed(movable):
        if all(other in after for other, needed in enumerate(needs) if index in needed):
            after.add(index)
    for index in movable:
        site = stores.sites[index]
        if index not in after and needs[index] <= before and site.store.target.at is not At.NEW and not site.store.add:
            before.add(index)
    return before, after


class _HandOver:
    """The slot that takes the scratch columns which anything outside the loop touches."""

    def __init__(self, stores: Stores, outside: Collection[int], slot: int) -> None:
        self.slot, self.width = slot, 0
        self._shifts: dict[tuple[int, int, int], int] = {}
        spans = [
            (_span(ref, site.stage), index in outside)
            for index, site in enumerate(stores.sites)
            for ref in (*_loads(site), site.store.target)
            if ref.slot in stores.scratch
        ]
        runs: list[list[tuple[int, int, int]]] = []  # of spans that overlap, and so move together
        for span in sorted({span for span, _ in spans}):
            if not runs or not any(span[0] == other[0] and span[1] <= other[2] for other in runs[-1]):
                runs.append([])
            runs[-1].append(span)
        for run in runs:
            if any((span, True) in spans for span in run):
                first, last = run[0][1], max(span[2] for span in run)
                self._shifts.update(dict.fromkeys(run, self.allocate(last - first + 1) - first))

    def allocate(self, width: int) -> int:
        self.width += width
        return self.width - width

    def moved(self, ref: Ref, stage: Stage) -> Ref:
        shift = self._shifts.get(_span(ref, stage))
        return ref if shift is None else ref._replace(slot=self.slot, at=At.STEP, column=ref.column + shift)


def _stages(sites: Iterable[Site], hand_over: _HandOver, retarget: Callable[[Site], Store]) -> list[Stage]:
    """With only these stores."""
    stages = []
    for _, group in itertools.groupby(sites, key=lambda site: site.number):
        own = list(group)
        stage, program = own[0].stage, tuple(site.result for site in own)
        read = sorted(arguments_read(program))
        loads = tuple(hand_over.moved(stage.loads[number], stage) for number in read)
        stores = tuple(store._replace(target=hand_over.moved(store.target, stage)) for store in map(retarget, own))
        stages.append(stage._replace(loads=loads, program=renumbered(program, read), stores=stores))
    return stages


def distribute(loop: Loop, with_trailing: bool) -> Distributed:
    """For a loop without matmuls, solvers or tables."""
    stores = Stores(as_nests(loop))
    matrix_size = max(stage.units for stage in loop.stages)
    before, after = _outside(stores, matrix_size)
    trailing = _trailing(stores, matrix_size, before, after) if with_trailing else set()
    core = set(range(len(stores.sites))) - before - trailing - after
    hand_over, sums = _HandOver(stores, before | trailing | after, len(loop.widths)), []

    def apart(site: Site) -> Store:
        """Positions that run at once cannot add to one row."""
        if not site.store.add:
            return site.store
        target = site.store.target
        first, column = _span(target, site.stage)[1], hand_over.allocate(site.size)
        sums.append(RowSum(Ref(target.slot, At.ROW, first, site.size), column))
        own = target._replace(slot=hand_over.slot, at=At.STEP, column=target.column - first + column)
        return site.store._replace(target=own, add=False)

    def stages(indices: set[int], retarget: Callable[[Site], Store] = lambda site: site.store) -> tuple[Stage, ...]:
        return tuple(_stages((stores.sites[index] for index in sorted(indices)), hand_over, retarget))

    parts = stages(before), stages(core), stages(trailing), stages(after, apart)
    widths = (*loop.widths, max(1, hand_over.width))
    first, second, third, last = (Loop(part, widths, loop.backward) for part in parts)
    return Distributed(first, second, third, last, sums)

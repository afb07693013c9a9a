"""Makes a loop or a matmul of each group of a distribution. They pass values on through a new slot, the hand-over."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from rnnx.backends.codegen.dependences import as_nests
from rnnx.backends.codegen.gpu.resident.distribution import Distributor, Group, Kind
from rnnx.backends.codegen.gpu.resident.stores import Site, Stores
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.expr import arguments_read, renumbered
from rnnx.backends.ir.loop import At, Loop, Matmul, Ref, Stage


class RowSum(NamedTuple):
    """`target` gets the sum over a row's steps of the columns of the hand-over from `column` on."""

    target: Ref
    column: int


class Nests(NamedTuple):
    kind: Kind
    loop: Loop


class Projection(NamedTuple):
    """`result` gets `left` times as many columns of a weight, from `column` on."""

    left: Ref
    weight: int
    column: int
    result: Ref


class Distributed(NamedTuple):
    """The parts run in this order over the same slots. The hand-over is the last, and has a row for each position."""

    before: list[Nests | Projection]
    core: Loop
    after: list[Nests | Projection]
    sums: list[RowSum]


def _span(ref: Ref, stage: Stage) -> tuple[int, int, int]:
    """The slot, and the first and the last column."""
    moves = [(size - 1) * stride for size, stride in zip(stage.axes, ref.strides, strict=True)]
    return ref.slot, ref.column + sum(min(move, 0) for move in moves), ref.column + sum(max(move, 0) for move in moves)


class _HandOver:
    """It takes the scratch columns which anything outside the core touches."""

    def __init__(self, stores: Stores, core: Collection[int], slot: int) -> None:
        self.slot, self.width = slot, 0
        self.sums: list[RowSum] = []
        self._shifts: dict[tuple[int, int, int], int] = {}
        spans = [
            (_span(ref, site.stage), index not in core)
            for index, site in enumerate(stores.sites)
            for ref in (*site.loads, site.store.target)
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
                self._shifts.update(dict.fromkeys(run, self._allocate(last - first + 1) - first))

    def _allocate(self, width: int) -> int:
        column = self.width
        self.width += QUAD * ceil_div(width, QUAD)
        return column

    def moved(self, ref: Ref, stage: Stage) -> Ref:
        shift = self._shifts.get(_span(ref, stage))
        return ref if shift is None else ref._replace(slot=self.slot, at=At.STEP, column=ref.column + shift)

    def summed_later(self, site: Site) -> Site:
        """A store that adds to a row, as one that leaves each step's term here."""
        target = site.store.target
        first, column = _span(target, site.stage)[1], self._allocate(site.size)
        self.sums.append(RowSum(Ref(target.slot, At.ROW, first, site.size), column))
        own = target._replace(slot=self.slot, at=At.STEP, column=target.column - first + column)
        return site._replace(store=site.store._replace(target=own, add=False))

    def stages(self, sites: list[Site]) -> Iterator[Stage]:
        """With only these stores."""
        for _, group in itertools.groupby(sites, key=lambda site: site.number):
            own = list(group)
            stage, program = own[0].stage, tuple(site.result for site in own)
            read = sorted(arguments_read(program))
            loads = tuple(self.moved(stage.loads[number], stage) for number in read)
            stores = tuple(site.store._replace(target=self.moved(site.store.target, stage)) for site in own)
            yield stage._replace(loads=loads, program=renumbered(program, read), stores=stores)


def _as_nests(loop: Loop) -> tuple[Loop, dict[int, Matmul]]:
    """The loop with a place for the hand-over, and its matmuls by the numbers of their nests. No two share a slot."""
    stages, widths, matmuls = list[Stage](), (*loop.widths, 1), dict[int, Matmul]()
    for stage in loop.stages:
        nests = as_nests(Loop((stage,), widths, loop.backward))
        matmuls.update(enumerate(stage.matmuls, len(stages)))
        stages, widths = [*stages, *nests.stages], nests.widths
    return Loop(tuple(stages), widths, loop.backward), matmuls


def _built(
    loop: Loop, stores: Stores, matmuls: Mapping[int, Matmul], groups: list[Group], sums: set[int]
) -> Distributed:
    place = [group.kind for group in groups].index(Kind.CORE)
    hand_over, sites = _HandOver(stores, groups[place].sites, len(loop.widths)), list(stores.sites)
    for kind, indices in groups:
        for index in sorted(indices & sums):
            # Positions that run at once cannot add to one row, nor can warps that each have a part of a reduction.
            if kind is Kind.PARALLEL or sites[index].reduced:
                sites[index] = hand_over.summed_later(sites[index])
    widths = (*loop.widths, max(1, hand_over.width))

    def loop_of(group: Group) -> Loop:
        return Loop(tuple(hand_over.stages([sites[index] for index in sorted(group.sites)])), widths, loop.backward)

    def part(group: Group) -> Nests | Projection:
        if group.kind is not Kind.MATMUL:
            return Nests(group.kind, loop_of(group))
        (stage,), matmul = loop_of(group).stages, matmuls[min(group.sites)]
        return Projection(stage.loads[0], matmul.weight, matmul.column, stage.stores[0].target)

    before, after = ([*map(part, side)] for side in (groups[:place], groups[place + 1 :]))
    return Distributed(before, loop_of(groups[place]), after, hand_over.sums)


def distribute(loop: Loop) -> Iterator[Distributed]:
    """The ways for a loop without solvers or tables, those with the fewest loops first."""
    nests, by_stage = _as_nests(loop)
    stores = Stores(nests)
    matmuls = {index: by_stage[site.number] for index, site in enumerate(stores.sites) if site.number in by_stage}
    distributor = Distributor(stores, matmuls)
    for groups in distributor.distributions():
        yield _built(loop, stores, matmuls, groups, distributor.sums)

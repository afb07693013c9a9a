"""Loop distribution: takes what is no part of the recurrence out of a loop with a matrix state.

What has no recurrence at all, such as normalising keys or projecting the output, runs for all the steps at once,
before the loop or after it. Small states, such as a convolution's window, may have loops of their own.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnx.backends.codegen.gpu.resident.stores import Site, Stores, columns_of
from rnnx.backends.ir.loop import At, Ref


class Kind(enum.Enum):
    CORE = enum.auto()  # the loop with the matrix
    SERIAL = enum.auto()  # another loop
    PARALLEL = enum.auto()  # nests that take all the positions as the rows of one step
    MATMUL = enum.auto()  # one, with a row for each position


class Group(NamedTuple):
    kind: Kind
    sites: frozenset[int]


def _reached(starts: Iterable[int], edges: Sequence[Collection[int]]) -> set[int]:
    found, waiting = set[int](), list(starts)
    while waiting:
        if (index := waiting.pop()) not in found:
            found.add(index)
            waiting += edges[index]
    return found


class Distributor:
    """For the stores of a loop, of which `matmuls` multiply by a weight. Stores go by their numbers."""

    def __init__(self, stores: Stores, matmuls: Collection[int]) -> None:
        self._stores, self._matmuls, sites = stores, set(matmuls), stores.sites
        size = max(site.stage.units for index, site in enumerate(sites) if index not in matmuls)
        self._matrices = {index for index, site in enumerate(sites) if site.stage.units == size} - self._matmuls
        self._needs = [set[int]() for _ in sites]  # which must run in the same loop, or in an earlier one
        self._loaded = set[int]()
        for index, site in enumerate(sites):
            for ref in site.loads:
                for writer in stores.overlapping(ref, site.stage.axes):
                    self._needs[index].add(writer)
                    self._loaded.add(writer)
                    if self._is_overwritten(ref, site, sites[writer]):
                        self._needs[writer].add(index)
            self._needs[index].update(set(stores.overlapping(site.store.target, site.stage.axes)) - {index})
        self._users = [
            {user for user, needs in enumerate(self._needs) if index in needs} for index in range(len(sites))
        ]
        # Small sums over a row's steps, which can as well be added up afterwards.
        self.sums = {index for index, site in enumerate(sites) if site.size < size and self._is_a_sum(index)}
        self._parallel = {index for index in range(len(sites)) if self._is_parallel(index)} - self._matrices

    def _is_overwritten(self, ref: Ref, reader: Site, writer: Site) -> bool:
        """Whether what a load sees is gone once the loop has run."""
        if ref.at in (At.STEP, At.NEW) or ref.slot in self._stores.scratch:
            return writer.number >= reader.number
        return ref.at is not At.OLD

    def _is_a_sum(self, index: int) -> bool:
        site = self._stores.sites[index]
        target, columns = site.store.target, columns_of(site.store.target, site.stage.axes)
        is_kept = site.store.add and target.at is At.ROW and target.slot not in self._stores.scratch
        is_alone = index not in self._loaded and self._stores.overlapping(target, site.stage.axes) == [index]
        return bool(is_kept and is_alone and columns.max() - columns.min() + 1 == site.size)

    def _is_parallel(self, index: int) -> bool:
        """Whether a store touches only rows that lie one after another through the steps."""
        site = self._stores.sites[index]
        refs = site.loads if index in self.sums else [*site.loads, site.store.target]
        are_in_order = all(ref.at in (At.SHARED, At.STEP, At.NEW) or ref.slot in self._stores.scratch for ref in refs)
        return are_in_order and (index in self.sums or not site.store.add)

    def _ordered(self, sites: set[int]) -> list[Group] | None:
        """Groups for stores that need only each other and what has run already. None if a matmul is recurrent."""
        groups, waiting = [], set(sites)
        while waiting:
            ready = set[int]()
            for index in sorted(waiting & self._parallel - self._matmuls):
                if self._needs[index] & waiting <= ready:
                    ready.add(index)
            matmuls = [index for index in sorted(waiting & self._matmuls) if not self._needs[index] & waiting]
            if ready:
                group = Group(Kind.PARALLEL, frozenset(ready))
            elif matmuls and matmuls[0] in self._parallel:
                group = Group(Kind.MATMUL, frozenset(matmuls[:1]))
            else:
                serial = waiting - self._parallel - _reached(waiting & self._matmuls, self._users)
                group = Group(Kind.SERIAL, frozenset(_reached(serial, self._needs) & waiting))
            if not group.sites:
                return None
            groups.append(group)
            waiting -= group.sites
        return groups

    def _cores(self) -> list[frozenset[int]]:
        """With all the small states, with those that the matrix needs, and with as few as can be."""
        serial = set(range(len(self._needs))) - self._parallel
        upstream = serial & _reached(self._matrices, self._needs)
        cores = [
            _reached(each, self._needs) & _reached(each, self._users) for each in (serial, upstream, self._matrices)
        ]
        return list(dict.fromkeys(frozenset(core) for core in cores if not core & self._matmuls))

    def distributions(self) -> Iterator[list[Group]]:
        """Each gives the groups in the order in which they run. The first has the fewest loops."""
        sites = set(range(len(self._needs)))
        on_inputs = sites - _reached(sites - self._parallel | self._matmuls, self._users)
        for core in self._cores():
            early = _reached(core, self._needs) - core
            if early & on_inputs:  # then the rest of that work can share its launch
                early |= on_inputs
            before, after = self._ordered(early), self._ordered(sites - early - core)
            if before is not None and after is not None:
                yield [*before, Group(Kind.CORE, core), *after]

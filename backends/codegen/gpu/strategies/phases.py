"""Where the blocks that split a row's units need a barrier."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Store


class Phase(NamedTuple):
    """Consecutive stages in which no block needs another's results.

    A reduction takes two phases. In the first each block reduces its own units, and in the second each combines the
    partial results of all. So it needs only the barrier that its readers would need anyway.

    A nest is a phase of its own, in which blocks split the rows instead of the units. Whether two nests need a barrier
    between them depends on each call's `RowSplit`.
    """

    finishes: tuple[Store, ...]  # the reductions that the phase before began
    stages: tuple[Stage, ...]
    needs_barrier: bool = True  # before it, whatever the split

    @property
    def is_nest(self) -> bool:
        return any(stage.axes for stage in self.stages)


class _Access(NamedTuple):
    ref: Ref
    writes: bool
    by_owner: bool  # each column is touched only by the thread that has that unit


def reductions(*stages: Stage) -> tuple[Store, ...]:
    """The stores that reduce over the units."""
    return tuple(store for stage in stages if not stage.axes for store in stage.stores if store.reduce)


def _accesses(stages: Sequence[Stage], finishes: Sequence[Store]) -> Iterator[_Access]:
    in_shared_memory = {store.target for store in finishes}  # every block has these totals in its shared memory
    for stage in stages:
        for matmul in stage.matmuls:
            yield _Access(matmul.left, writes=False, by_owner=False)
        for ref in stage.loads:
            if ref not in in_shared_memory:
                yield _Access(ref, writes=False, by_owner=ref.width == stage.units)
        for store in stage.stores:
            yield _Access(store.target, writes=True, by_owner=not store.reduce)


def _all_accesses(phase: Phase) -> list[_Access]:
    totals = [_Access(store.target, writes=True, by_owner=False) for store in phase.finishes]
    return [*totals, *_accesses(phase.stages, phase.finishes)]


def _races(first: _Access, second: _Access, same_step: bool) -> bool:
    """Whether two threads could touch one element, with at least one of them writing it."""
    a, b = first.ref, second.ref
    if a.slot != b.slot or not (first.writes or second.writes):
        return False
    same_rows = a.at is b.at if same_step else a.at is not At.STEP
    overlap = a.column < b.column + b.width and b.column < a.column + a.width
    same_thread = first.by_owner and second.by_owner and (a.column, a.width) == (b.column, b.width)
    return same_rows and overlap and not same_thread


def _can_join(phase: Phase, stage: Stage) -> bool:
    earlier = _all_accesses(phase)
    return not any(_races(a, b, same_step=True) for b in _accesses([stage], phase.finishes) for a in earlier)


def _vector_phases(stages: Iterable[Stage]) -> list[Phase]:
    phases = [Phase((), ())]
    for stage in stages:
        while not _can_join(phases[-1], stage):
            phases.append(Phase(reductions(*phases[-1].stages), ()))
        phases[-1] = phases[-1]._replace(stages=(*phases[-1].stages, stage))
    if unfinished := reductions(*phases[-1].stages):
        phases.append(Phase(unfinished, ()))
    return phases


def _needs_barrier_between_steps(last: Phase, first: Phase) -> bool:
    if last.is_nest or first.is_nest:
        return last.is_nest != first.is_nest
    # A backward step ends with a matmul and starts with an epilogue on the same units, which needs no barrier.
    return any(_races(a, b, same_step=False) for a in _all_accesses(last) for b in _all_accesses(first))


def phases_of(loop: Loop) -> list[Phase]:
    phases: list[Phase] = []
    for are_nests, stages in itertools.groupby(loop.stages, key=lambda stage: bool(stage.axes)):
        if are_nests:
            phases += [Phase((), (stage,), needs_barrier=number == 0) for number, stage in enumerate(stages)]
        else:
            phases += _vector_phases(stages)
    phases[0] = phases[0]._replace(needs_barrier=_needs_barrier_between_steps(phases[-1], phases[0]))
    return phases

"""Where groups that share out a row's units have to wait for each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Store


class Phase(NamedTuple):
    """Stages between which no group needs another's work.

    A reduction takes two phases. In the first each group reduces its own units, and in the second each combines the
    shares of all. So it needs only the barrier that its readers would need anyway.
    """

    finishes: tuple[Store, ...]  # the reductions that the phase before began
    stages: tuple[Stage, ...]
    waits: bool = True  # for the phase before. Only a step's first may have no need to.


class _Access(NamedTuple):
    ref: Ref
    writes: bool
    by_owner: bool  # each column is touched only by the item that has that unit


def folds(*stages: Stage) -> tuple[Store, ...]:
    return tuple(store for stage in stages for store in stage.stores if store.reduce)


def _accesses(stages: Sequence[Stage], finishes: Sequence[Store]) -> Iterator[_Access]:
    at_hand = {store.target for store in finishes}  # every group has these totals in its local memory
    for stage in stages:
        for product in stage.matmuls:
            yield _Access(product.left, writes=False, by_owner=False)
        for ref in stage.loads:
            if ref not in at_hand:
                yield _Access(ref, writes=False, by_owner=ref.width == stage.units)
        for store in stage.stores:
            yield _Access(store.target, writes=True, by_owner=not store.reduce)


def _all_accesses(phase: Phase) -> list[_Access]:
    totals = [_Access(store.target, writes=True, by_owner=False) for store in phase.finishes]
    return [*totals, *_accesses(phase.stages, phase.finishes)]


def _clash(first: _Access, second: _Access, same_step: bool) -> bool:
    a, b = first.ref, second.ref
    if a.slot != b.slot or not (first.writes or second.writes):
        return False
    same_rows = a.at is b.at if same_step else a.at is not At.STEP
    overlap = a.column < b.column + b.width and b.column < a.column + a.width
    same_item = first.by_owner and second.by_owner and (a.column, a.width) == (b.column, b.width)
    return same_rows and overlap and not same_item


def _can_join(phase: Phase, stage: Stage) -> bool:
    earlier = _all_accesses(phase)
    return not any(_clash(a, b, same_step=True) for b in _accesses([stage], phase.finishes) for a in earlier)


def phases_of(loop: Loop) -> list[Phase]:
    phases = [Phase((), ())]
    for stage in loop.stages:
        while not _can_join(phases[-1], stage):
            phases.append(Phase(folds(*phases[-1].stages), ()))
        phases[-1] = phases[-1]._replace(stages=(*phases[-1].stages, stage))
    if unfinished := folds(*phases[-1].stages):
        phases.append(Phase(unfinished, ()))
    # A backward step ends with a product and starts with a tail on the same units, which need not wait.
    first, last = _all_accesses(phases[0]), _all_accesses(phases[-1])
    phases[0] = phases[0]._replace(waits=any(_clash(a, b, same_step=False) for a in last for b in first))
    return phases

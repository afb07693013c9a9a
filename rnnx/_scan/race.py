"""Finds out whether a step's own loop is faster than its fused form, by timing both once a call has come again.

The two differ in rounding. So that results repeat, a race is run beside a call and never in its place, its verdict
holds for the rest of the process, and the next process overturns that only by a wide margin.
"""

from __future__ import annotations

import collections
import functools
import math
import time
from collections.abc import Callable, Hashable

from rnnx._compiler.frontend.tracing import Traced
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.printing import graph_text
from rnnx._engine.layout import Layout
from rnnx._jit.auto_replay import cache_of
from rnnx.backends import debug
from rnnx.backends.runtime import cache
from rnnx.backends.thresholds import host as thresholds

Work = Callable[[], object]  # a forward and a backward pass, which has ended when it returns
Contenders = Callable[[int], tuple[Work, Work]]  # the fused form and the loop, on the first so many steps

_LOOP, _FUSED = b"loop", b"fused"


def _size_class(size: int) -> int:
    """There are two to each doubling."""
    return int(2 * math.log2(size)) if size else -1


def kind_of_call(layout: Layout) -> Hashable:
    """Calls of one kind share a verdict."""
    return _size_class(layout.length), _size_class(layout.batch), layout.is_dense


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _slowdown(fused: Work, loop: Work, limit: float) -> float:
    """The fused form's best time over the loop's. They take turns, so that other load slows both alike."""
    deadline = time.perf_counter() + thresholds.AUTOTUNE_MAX_SECONDS
    best_fused = best_loop = math.inf
    for finished in range(1, thresholds.RACE_MAX_ROUNDS + 1):
        best_fused, best_loop = min(best_fused, _seconds(fused)), min(best_loop, _seconds(loop))
        is_clear = best_fused * thresholds.RACE_CLEAR_LEAD < best_loop * limit
        if finished >= 2 and (is_clear or time.perf_counter() > deadline):  # the first round is cold
            break
    return best_fused / best_loop


class Races:
    """Those of one site or module, by the graph and the kind of call."""

    def __init__(self) -> None:
        self._calls = collections.Counter[Hashable]()
        self._verdicts: dict[Hashable, str | None] = {}

    def why_slower(self, traced: Traced, layout: Layout, kind: Hashable) -> str | None:
        if traced.trace.noises:
            is_short = layout.is_dense and layout.length < thresholds.MIN_FUSED_STEPS_WITH_NOISE
            return f"its own loop is faster for only {layout.length} steps" if is_short else None
        return self._verdicts.get((traced.graph, kind))

    def is_due(self, traced: Traced, layout: Layout, kind: Hashable) -> bool:
        """Counts a fused call. A step that draws is never timed, since a clock would then decide what a seed gives."""
        key = traced.graph, kind
        if key in self._verdicts or traced.trace.noises or not layout.steps.total:
            return False
        if len(self._calls) + len(self._verdicts) >= thresholds.MAX_RACES:
            self._calls.clear()
            self._verdicts.clear()
        self._calls[key] += 1
        is_large = layout.steps.total * sum(node.width for node in traced.graph) >= thresholds.RACE_LARGE_ELEMENTS
        return self._calls[key] >= (
            thresholds.RACE_AFTER_LARGE_CALLS if is_large else thresholds.RACE_AFTER_SMALL_CALLS
        )

    def run(self, traced: Traced, layout: Layout, kind: Hashable, contenders: Contenders) -> None:
        """Fusing gains with the steps, so a fused form that wins on the first few needs no longer race."""
        self._verdicts[traced.graph, kind] = None
        trace = traced.trace
        key = "\n".join([str(trace.device), repr(kind), graph_text(Graph(traced.graph, trace.dtype))])
        earlier = cache.read("races", key)
        limit = {None: thresholds.RACE_FIRST_MARGIN, _FUSED: thresholds.RACE_MARGIN}.get(
            earlier, 1 / thresholds.RACE_MARGIN
        )
        slowdown = functools.partial(_slowdown, limit=limit)
        found = slowdown(*contenders(min(layout.length, thresholds.RACE_FIRST_STEPS)))
        if found > limit and layout.length > thresholds.RACE_FIRST_STEPS:
            found = slowdown(*contenders(layout.length))
        winner = _LOOP if found > limit else _FUSED
        if winner != earlier:
            cache.write("races", key, winner)
        measured = f"fused, {layout.length} steps of {layout.batch} rows took {found:.2f} times as long"
        if winner == _LOOP:
            self._verdicts[traced.graph, kind] = f"its own loop is the faster: {measured}"
        if "cache" in debug.topics:
            debug.report("cache", f"chose '{winner.decode()}' for a scan, by timing it: {measured}")


def races_of(owner: object) -> Races:
    return cache_of(owner, Races)

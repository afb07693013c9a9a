"""What following a step's bytecode has shown, kept for its later calls.

Following takes far longer than tracing. So it leaves guards on what the step read. While they hold, the code takes the
same path again, and is traced without being followed.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from rnnx._observe.guards import Guards
from rnnx._observe.locations import Location
from rnnx._observe.patterns import Pattern
from rnnx.backends.thresholds import compiler as thresholds


class Findings(NamedTuple):
    matches: Pattern  # of the step's functions
    guards: Guards
    has_effect: bool  # so that it can be traced only while it is followed
    locals: Sequence[Location]  # what it sets before it reads it
    refusals: dict[Hashable, str]  # why calls of a kind take a plain loop, for a caller that can then skip the trace


class KeptSteps:
    """What a cell that runs step by step keeps for its later calls. Like findings, its guards may hold the cell."""

    def __init__(self) -> None:
        self.entries: list[Any] = []  # a replayer's. The list is replaced, never changed
        self.taken = 0  # steps, since one was last recorded
        self.is_useful = True  # the latest recording served later calls too


class EffectCache:
    """One module's findings, by the form of the call."""

    def __init__(self) -> None:
        self._findings: dict[Hashable, list[Findings]] = {}
        self.has_written = False  # at every step, the last time that it was followed
        self.steps = KeptSteps()

    def clear(self) -> None:
        self._findings = {}

    def find(self, form: Hashable, functions: Any) -> Findings | None:
        for findings in self._findings.get(form, ()):
            if findings.matches(functions):
                if findings.guards.first_change() is None:
                    return findings
                self.clear()  # the others would fail too, and hold on to what was replaced
                break
        return None

    def replace(self, form: Hashable, old: Findings | None, new: Findings | None) -> None:
        """The dict is replaced, not changed, since other threads may be reading it."""
        is_full = sum(map(len, self._findings.values())) >= thresholds.MAX_GUARDED_INPUT_SHAPES
        kept = {} if is_full else self._findings
        others = [findings for findings in kept.get(form, ()) if findings is not old]
        self._findings = {**kept, form: others if new is None else [new, *others]}


class HasEffectCache:
    """The base of modules whose code is traced. In a slot the cache is no part of a copy or a pickle, and guards that
    lead back to the module do not keep it alive."""

    __slots__ = ("_effect_cache",)
    _framework: str | None = None  # whose operations its tracer checks


_SLOT = vars(HasEffectCache)["_effect_cache"]


def effect_cache(module: HasEffectCache) -> EffectCache:
    try:
        cache: EffectCache = _SLOT.__get__(module)
    except AttributeError:
        _SLOT.__set__(module, cache := EffectCache())
    return cache

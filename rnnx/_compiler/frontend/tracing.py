"""Traces a step, and makes sure that the one trace can stand for all the steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rnnx._compiler.frontend.effects import HasEffectCache, StepObserver, Stopped, effect_cache
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.ir.node import Outputs
from rnnx._core import Tensor
from rnnx._core.context import context, setting
from rnnx._core.frames import with_users_line
from rnnx._observe.tracer import observed
from rnnx.backends.runtime.recording import Refusal


class Traced(NamedTuple):
    graph: Outputs
    trace: Trace
    results: Sequence[Tensor]

    def equals(self, other: Traced) -> bool:
        a, b = self.trace, other.trace
        if (self.graph, a.scalars, a.noises, len(a.tensors)) != (other.graph, b.scalars, b.noises, len(b.tensors)):
            return False
        return all(x is y or np.array_equal(x, y) for x, y in zip(a.tensors, b.tensors, strict=True))


def _trace(trace: Trace, step: Callable[[Trace], Sequence[Tensor]]) -> Traced:
    with setting(context, "cell", trace):
        try:
            results = step(trace)
        finally:
            if trace.failure is not None:
                failure, trace.failure = trace.failure, None
                raise failure
        return Traced(tuple(map(trace.row, results)), trace, results)


def _refusing(effect: Refusal) -> Untraceable:
    return Untraceable(with_users_line(f"{effect.reason} at every step", effect.frames))


def traced(
    module: HasEffectCache, form: Hashable, new_trace: Callable[[], Trace], step: Callable[[Trace], Sequence[Tensor]]
) -> Traced:
    """`step` runs the code of `module`. `form` tells apart the calls in which that code might take another path.

    A cell may make something at its first call, such as a parameter or a constant. It is then traced once more. If it
    cannot be fused, the stores that it was seen to make are taken back.
    """
    cache, form = effect_cache(module), (form, context.grad_enabled)
    if cache.is_free_of_effects(form):
        return _trace(new_trace(), step)

    observers: list[StepObserver] = []

    def followed(allows_stores: bool) -> Traced:
        observers.append(observer := StepObserver(module, allows_stores))
        try:
            found = observed(observer, _trace, (new_trace(), step))
        except Stopped:
            pass
        except Untraceable:  # as it will be the next time, for which it need not be followed either
            cache.keep(form, observer)
            raise
        if effect := observer.effect or observer.leaked():
            raise _refusing(effect)
        cache.keep(form, observer)
        return found

    try:
        first = followed(allows_stores=not cache.has_written)
        if (store := observers[0].first_effect()) is not None:
            second = followed(allows_stores=True)
            again = observers[1].first_effect()
            cache.has_written = again is not None
            if again or not first.equals(second):
                raise _refusing(again or store)
            return second
    except BaseException:
        for observer in reversed(observers):
            observer.journal.undo()
        raise
    cache.has_written = False
    return first

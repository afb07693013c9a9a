"""Traces a step, and makes sure that the one trace can stand for all the steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnx._compiler.frontend import local_attributes
from rnnx._compiler.frontend.effect_cache import HasEffectCache, effect_cache
from rnnx._compiler.frontend.effects import StepObserver, Stopped
from rnnx._compiler.frontend.local_attributes import Local
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.ir.node import Outputs
from rnnx._core import Tensor
from rnnx._core.context import context, setting
from rnnx._core.frames import with_users_line
from rnnx._observe.locations import Location
from rnnx._observe.tracer import observed
from rnnx.backends.runtime.recording import Refusal

Step = Callable[[Trace], Sequence[Tensor]]


class Traced(NamedTuple):
    graph: Outputs
    trace: Trace
    results: Sequence[Tensor]
    locals: Sequence[Local] = ()  # the attributes that the step sets before it reads them

    def equals(self, other: Traced) -> bool:
        a, b = self.trace, other.trace
        if (self.graph, a.scalars, a.noises, len(a.tensors)) != (other.graph, b.scalars, b.noises, len(b.tensors)):
            return False
        if local_attributes.computed(self.locals) != local_attributes.computed(other.locals):
            return False
        return all(x is y or np.array_equal(x, y) for x, y in zip(a.tensors, b.tensors, strict=True))


def _refusing(effect: Refusal) -> Untraceable:
    return Untraceable(with_users_line(f"{effect.reason} at every step", effect.frames))


class Tracer:
    """One call's tracing of the code of `module`.

    form           tells apart the calls in which that code might take another path
    functions      what the step calls, if each call may make that anew
    allows_locals  whether the caller stores the attributes that the step sets before it reads them
    known          what following the code has shown, if that holds for this call
    """

    def __init__(
        self, module: HasEffectCache, form: Hashable, functions: Any = (), allows_locals: bool = False
    ) -> None:
        self._module, self._functions, self._allows_locals = module, functions, allows_locals
        self._cache, self._form = effect_cache(module), (form, context.grad_enabled, allows_locals)
        self.known = self._cache.find(self._form, functions)

    def _trace(self, trace: Trace, step: Step, locations: Callable[[], Sequence[Location]]) -> Traced:
        with setting(context, "cell", trace):
            try:
                results = step(trace)
                attributes = local_attributes.collected(trace, locations())
            except TypeError as error:
                if "__array_ufunc__" not in str(error):
                    raise
                raise TypeError(
                    "A step must compute with rnnx's functions, such as rnnx.tanh, but it gave a tensor to one of "
                    "NumPy's. Do not convert the tensor with .numpy(), since no gradient would pass through that."
                ) from error
            finally:
                trace.foreign = None  # which leads back to the trace, and would keep the call's tensors alive
                if trace.failure is not None:
                    failure, trace.failure = trace.failure, None
                    raise failure
            return Traced(tuple(map(trace.row, results)), trace, results, attributes)

    def traced(self, new_trace: Callable[[], Trace], step: Step) -> Traced:
        """It leaves the local attributes as they were. If it raises, it has taken back all the stores that it saw."""
        if self.known is None or self.known.has_effect:
            return self._traced_and_followed(new_trace, step)
        locations = self.known.locals
        before = [location.get() for location in locations]
        try:
            return self._trace(new_trace(), step, lambda: locations)
        finally:
            for location, value in zip(locations, before, strict=True):
                location.put(value)

    def _followed(self, observer: StepObserver, trace: Trace, step: Step) -> Traced:
        with contextlib.suppress(Stopped):
            found = observed(observer, self._trace, (trace, step, observer.local_locations))
        if effect := observer.effect or observer.leaked():
            raise _refusing(effect)
        return found

    def _traced_and_followed(self, new_trace: Callable[[], Trace], step: Step) -> Traced:
        """A cell may make something at its first call, such as a parameter or a constant. It is then traced once more.

        So is one that has local attributes. If anything reads the first trace's unseen, the two differ.
        """
        cache = self._cache
        first = last = StepObserver(self._module, not cache.has_written, self._allows_locals)
        try:
            found = self._followed(first, new_trace(), step)
            if change := first.first_effect():
                last = StepObserver(self._module, True, self._allows_locals)
                last.holders |= first.holders
                earlier, found = found, self._followed(last, new_trace(), step)
                again = last.first_store() or last.other_local(first)
                cache.has_written = again is not None
                if again or not earlier.equals(found):
                    raise _refusing(again or change)
        except BaseException as error:
            if isinstance(error, Untraceable):  # as it will be the next time, for which it need not be followed either
                self._keep(last, is_complete=False)
            last.journal.undo()
            first.journal.undo()
            raise
        cache.has_written = False
        self._keep(last, is_complete=True)
        for observer in (last, first):
            observer.journal.undo(only=last.locals)
        return found

    def _keep(self, observer: StepObserver, is_complete: bool) -> None:
        outdated, self.known = self.known, observer.findings(self._functions, is_complete)
        self._cache.replace(self._form, outdated, self.known)


def traced(module: HasEffectCache, form: Hashable, new_trace: Callable[[], Trace], step: Step) -> Traced:
    """`step` runs the code of `module`, which may set no attribute."""
    return Tracer(module, form).traced(new_trace, step)

"""One call of a scan, in any framework: fused where that can be done and pays, and otherwise by the step's own loop."""

from __future__ import annotations

import abc
import copy
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

from rnnx._compiler.frontend.captures import MIXES_ROWS
from rnnx._compiler.frontend.effect_cache import HasEffectCache
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.tracing import Traced, Tracer
from rnnx._core.context import context, side_effect
from rnnx._core.frames import users_level, with_users_line
from rnnx._engine import dispatch, inputs
from rnnx._engine.layout import Layout, Masks
from rnnx._scan import race
from rnnx._scan.recurrence import Recurrence, Results
from rnnx.backends.runtime import recording, tuner

mix_rows: weakref.WeakSet[object] = weakref.WeakSet()  # the owners of steps that do, as a trace has shown
_warned: weakref.WeakSet[object] = weakref.WeakSet()


class _Slower(Untraceable):
    """It could be fused."""


class Call(abc.ABC):
    """A subclass has a framework's two ways to run it.

    owner      the site or the module that keeps what is known of the step, and in whose name its path is reported
    x          (steps, batch, ...), or a dict of any number of such tensors
    states     None is zeros
    step_axis  that of the stacked outputs
    """

    folders: tuple[str, ...] = ()  # of the framework's code, which no message points into
    where = ""  # the plain loop runs, for the warning

    def __init__(
        self,
        owner: HasEffectCache,
        recurrence: Recurrence,
        x: Any,
        layout: Any,
        states: Sequence[Any],
        step_axis: int = 0,
        recompute: bool = False,
    ) -> None:
        self.owner, self.recurrence, self.x, self.layout, self.states = owner, recurrence, x, layout, states
        self.step_axis, self.recompute = step_axis, recompute
        self._traced: Traced | None = None

    @abc.abstractmethod
    def obstacle(self) -> str | None:
        """Why nothing can fuse just now, whatever the step."""

    @abc.abstractmethod
    def settings(self) -> Hashable:
        """The devices and the modes on which a trace or a timing depends."""

    @abc.abstractmethod
    def fused(self, tracer: Tracer, admit: Callable[[Traced], None]) -> Results:
        """`admit` is called between tracing and running. Raises Untraceable, having changed nothing."""

    @abc.abstractmethod
    def looped(self, keeps_rows_apart: bool) -> Results: ...

    @abc.abstractmethod
    def timed(self, run: Callable[[Call], Results]) -> race.Work:
        """`run` and its backward pass, as work that leaves no gradient anywhere."""

    def may_be_timed(self) -> bool:
        """Whether the faster path may be taken. `recompute` asks for the one that saves memory."""
        return tuner.is_on() and not (self.recompute or dispatch.options.recompute or recording.active.recorder)

    def _tracer(self) -> Tracer:
        recurrence, contract = self.recurrence, self.recurrence.contract
        x = tuple([(name, part.shape[1:], part.dtype) for name, part in inputs.named(self.x).items()])
        form = contract.form, x, tuple(contract.states), self.layout.batch, self.settings()
        functions = recurrence.function, recurrence.until, recurrence.context
        return Tracer(self.owner, form, functions, allows_locals=recording.active.recorder is None)

    def _fused(self, tracer: Tracer, kind: Hashable) -> Results:
        def admit(traced: Traced) -> None:
            self._traced = traced
            if kind is not None and (reason := race.races_of(self.owner).why_slower(traced, self.layout, kind)):
                raise _Slower(reason)

        with dispatch.recomputing(self.recompute):
            return self.fused(tracer, admit)

    def first_steps(self, count: int) -> Call:
        call, layout = copy.copy(self), self.layout
        if count < layout.length:
            live, cuts, fresh = layout.masks
            call.layout = Layout(Masks(live[:count], cuts[: count + 1], fresh), layout.reverse)
            call.x = inputs.each(itemgetter(slice(count)), self.x)
        return call

    def _race_if_due(self, kind: Hashable) -> None:
        def contenders(steps: int) -> tuple[race.Work, race.Work]:
            call = self.first_steps(steps)
            return call.timed(lambda own: own._fused(own._tracer(), None)), call.timed(lambda own: own.looped(True))

        races, traced = race.races_of(self.owner), self._traced
        if traced is None or not races.is_due(traced, self.layout, kind):
            return
        kept = [(local.location, local.location.get()) for local in traced.locals]
        try:
            races.run(traced, self.layout, kind, contenders)
        except (Untraceable, RuntimeError, ValueError, IndexError, MemoryError):
            pass  # the call itself has succeeded, and so its path stays
        finally:
            for location, value in kept:
                location.put(value)

    def _refused(self, reason: str) -> Results:
        if reason.startswith(MIXES_ROWS):
            mix_rows.add(self.owner)
        results = self.looped(keeps_rows_apart=False)
        dispatch.report(self.owner, "stepwise", reason)
        if dispatch.options.fuse and dispatch.options.outcomes is None and self.owner not in _warned:
            _warned.add(self.owner)
            message = f"{self.recurrence.name} runs step by step{self.where}, which is slow, because {reason}"
            warnings.warn(f"{message}\n{dispatch.ADVICE}", stacklevel=users_level(*self.folders))
        return results

    def _outrun(self, reason: str) -> Results:
        """It would fuse, so it keeps its rows apart, and there is nothing to warn of."""
        dispatch.report(self.owner, "stepwise", reason)
        return self.looped(keeps_rows_apart=True)

    def _reason(self, error: Untraceable) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        return with_users_line(str(error), [frame for frame in frames if not frame.filename.startswith(self.folders)])

    def run(self) -> Results:
        side_effect("it runs a whole sequence inside one step")
        if reason := self.obstacle() if dispatch.options.fuse else "fusing is turned off":
            return self._refused(reason)
        tracer, is_explained = self._tracer(), dispatch.options.outcomes is not None
        kind = (race.kind_of_call(self.layout), context.grad_enabled, self.settings()) if self.may_be_timed() else None
        if tracer.known is not None:  # the plain loop needs no trace to be chosen again
            if reason := tracer.known.refusals.get(self.layout.is_dense):
                return self._refused(reason)
            if reason := tracer.known.refusals.get(kind):
                return self._outrun(reason)

        try:
            results = self._fused(tracer, kind)
        except Untraceable as error:
            is_slower = isinstance(error, _Slower)
            reason = str(error) if is_slower else self._reason(error)
        else:
            if kind is not None and not is_explained:
                self._race_if_due(kind)
            return results

        results = self._outrun(reason) if is_slower else self._refused(reason)
        if tracer.known is not None and not is_explained:
            tracer.known.refusals[kind if is_slower else self.layout.is_dense] = reason
        return results

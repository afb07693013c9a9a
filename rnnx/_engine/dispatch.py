"""Chooses the path on which a cell runs over a sequence, and says which it took."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import traceback
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnx._compiler.frontend import local_attributes
from rnnx._compiler.frontend.captures import MIXES_ROWS
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.frontend.tracing import Traced
from rnnx._core import Tensor, batch_rows, random
from rnnx._core.context import context, setting, side_effect
from rnnx._core.frames import users_level, with_users_line
from rnnx._engine import fused, inputs, library, replay, row_count, stacked, stepwise, windows
from rnnx._engine.bound import Body, Bound
from rnnx._engine.inputs import Inputs
from rnnx._engine.layout import Layout
from rnnx._engine.stacked import Results, States
from rnnx._engine.step_scope import SiteKey
from rnnx._jit import trace_cache
from rnnx._ops.creation import zeros
from rnnx.backends.array import DType, Shape
from rnnx.backends.device import Device
from rnnx.backends.runtime import recording

_FASTEST = "the fastest path"
_WHOLE_SEQUENCE = "it runs a whole sequence inside one step"


class Outcome(NamedTuple):
    owner: object
    path: str
    reason: str


class _Options(threading.local):
    fuse = True  # tests turn it off, to compare with the step-by-step path
    recompute = False  # inside a module that has it set
    outcomes: list[Outcome] | None = None  # `explain` collects them here


options = _Options()
ADVICE = 'For the usual cures, see "Why did it not fuse?" in the manual.'
_warned: weakref.WeakSet[object] = weakref.WeakSet()


def report(owner: object, path: str, reason: str) -> None:
    if options.outcomes is not None:
        options.outcomes.append(Outcome(owner, path, reason))


def recomputing(asked: bool) -> setting:
    """Inside it, if `asked`, cells keep states only at intervals and compute the rest again in the backward pass."""
    return setting(options, "recompute", asked or options.recompute)


class _ArraySpec(NamedTuple):
    shape: Shape
    dtype: DType


class _CellCall:
    """One call of a cell. It is traced when that is first needed, and only once, since tracing draws dropout's key."""

    def __init__(
        self,
        owner: object,
        step: stepwise.Step,
        one_step: Any,
        device: Device,
        widths: Sequence[int],
        dtype: DType,
        allows_locals: bool = False,
    ) -> None:
        """`one_step` describes one step's input: an `_ArraySpec`, or a dict of them."""
        self._owner, self._step, self._one_step, self._device = owner, step, one_step, device
        self._widths, self._dtype, self._allows_locals = widths, dtype, allows_locals
        self._site_key: SiteKey = random.CallKey().of_site
        self._traced: Traced | str | None = None if options.fuse else "fusing is turned off"

    def _new_trace(self) -> Trace:
        trace = Trace(inputs.first(self._one_step).shape[0], self._dtype, self._device, self._site_key)
        trace.can_raise = True
        return trace

    def _first_step(self, trace: Trace) -> Sequence[Tensor]:
        x = {name: trace.input(name, *spec) for name, spec in inputs.named(self._one_step).items()}
        results = self._step(x if isinstance(self._one_step, dict) else x[None], trace.states(self._widths))
        return trace.with_checks(results)

    def traced(self) -> Traced | str:
        """The cell's trace, or the reason why it has none."""
        if self._traced is None:
            try:
                self._traced = trace_cache.traced(
                    self._owner, self._step, self._one_step, self._new_trace, self._first_step, self._allows_locals
                )
            except Untraceable as error:
                self._traced = _reason(error)
        return self._traced

    def _trace_on(self, rows: int) -> object:
        """Traces the cell for a batch of another size."""
        one_step = inputs.each(lambda spec: spec._replace(shape=(rows, *spec.shape[1:])), self._one_step)
        step = row_count.on_copies(self._step, 0, rows)
        call = _CellCall(self._owner, step, one_step, self._device, self._widths, self._dtype)
        call._site_key = random.Key().under
        with setting(context, "cell", trace := call._new_trace()):
            return call._first_step(trace)

    def __call__(self, x: Any, layout: Layout, states: States) -> Results:
        traced = self.traced()
        if isinstance(traced, str):
            return self._stepwise(traced, x, layout, states)
        try:
            if not (layout.is_dense and layout.step_mask.live is None) and not trace_cache.is_declared(self._step):
                row_count.refuse_if_counting(self._owner, traced.graph, self._trace_on, layout)
            return _run_with_locals(self._owner, traced, x, layout, states)
        except Untraceable as error:
            return self._stepwise(_reason(error), x, layout, states)

    def _stepwise(self, reason: str, x: Inputs, layout: Layout, states: States) -> Results:
        given = [
            zeros(layout.batch, width, dtype=self._dtype, device=self._device) if state is None else state
            for state, width in zip(states, self._widths, strict=True)
        ]
        mixes_rows = reason.startswith(MIXES_ROWS)
        outputs = stepwise.run(self._owner, self._step, self._site_key, x, layout, given, options.fuse, mixes_rows)
        report(self._owner, "stepwise", reason)
        if options.fuse and options.outcomes is None and self._owner not in _warned:
            _warned.add(self._owner)
            message = f"{type(self._owner).__name__} runs step by step, which is slow, because {reason}"
            warnings.warn(f"{message}\n{ADVICE}", stacklevel=users_level())
        return outputs


def _run_compiled(owner: object, traced: Traced, x: Any, layout: Layout, states: States) -> Results:
    """Runs the cell on a library, or fused. Raises Untraceable if neither can."""
    trace = traced.trace
    if isinstance(x, dict):  # as no standard cell's input is
        layer: library.Taken | str = str(trace.device.take_layer(None, layout.steps, trace.dtype))
    else:
        layer = library.find([traced], layout)
    if not isinstance(layer, str):
        report(owner, layer.path, _FASTEST)
        return layer.run(x, layout, states)
    results = fused.run(traced.graph, trace, x, layout, states)
    report(owner, "fused", layer)
    return results


def run_traced(owner: object, traced: Traced, x: Inputs, layout: Layout, states: States) -> Results:
    """`run`, for a step that the caller has traced. Raises Untraceable if it cannot be fused after all."""
    return _run_traced(owner, functools.partial(_run_compiled, owner, traced), [traced], x, layout, states)


def _run_with_locals(owner: object, traced: Traced, x: Inputs, layout: Layout, states: States) -> Results:
    """The attributes that the cell sets before it reads them are further states, and get the last step's values."""
    if not traced.locals:
        return run_traced(owner, traced, x, layout, states)
    graph, indices = local_attributes.with_states(traced.graph, traced.locals)
    y, finals = run_traced(
        owner, traced._replace(graph=graph), x, layout, [*states, *[None] * (len(graph) - len(states))]
    )
    pairs = zip(local_attributes.computed(traced.locals), indices, strict=True)
    if layout.steps.total:
        local_attributes.store(traced.locals, (leaf.from_state(finals[index]) for leaf, index in pairs).__next__)
    return y, finals[: len(states)]


def _run_traced(owner: object, body: Body, traces: Sequence[Traced], x: Any, layout: Layout, states: States) -> Results:
    """Runs `body`, in windows where that saves memory. A repeated call, or window, is replayed."""
    cells = Bound(body, traces, x, states)
    if windows.are_needed(cells, layout, options.recompute):
        return windows.run(owner, cells, layout)
    return replay.run(owner, cells, layout)


def _reason(error: Untraceable) -> str:
    return with_users_line(str(error), traceback.extract_tb(error.__traceback__)[1:])


def _pass_on_outer_rows(x: Inputs, layout: Layout, starts: States, y: Tensor, finals: Sequence[Tensor]) -> None:
    """For a sequence that runs inside another cell's padded step: where that step's rows lie in the results."""
    parts = [part for part in inputs.named(x).values() if batch_rows.mark_of(part)]
    states = [state for state in starts if state is not None and batch_rows.mark_of(state)]
    if not layout.is_dense:  # which has sorted the rows, so that they cannot be followed
        for result in (y, *finals):
            result._rows_of = None
        for source in (*parts, *states):
            source._rows_of.call.note_read()
        return
    first_steps = [part[: layout.batch] for part in parts]
    for final in finals:
        of_inputs = [(part, final.ndim - 2) for part in first_steps]
        batch_rows.inherit(final, [*of_inputs, *((state, 0) for state in states)])
    if (mark := finals[0]._rows_of) is not None:  # each step of y has its rows as a final state has
        y._rows_of = mark._replace(stride=mark.stride // finals[0].shape[-1] * y.shape[-1])


def run(
    owner: object, step: stepwise.Step, x: Inputs, layout: Layout, states: States, widths: Sequence[int], dtype: DType
) -> Results:
    """Runs `step` over x, which is laid out by `layout`. Returns the outputs in that layout, and the final states.

    A state of None is zeros. `owner` is the module in whose name the path is reported.
    """
    side_effect(_WHOLE_SEQUENCE)
    starts = layout.step_mask.starts(states)
    one_step = inputs.each(lambda part: _ArraySpec((layout.batch, *part.shape[1:]), part.dtype), x)
    allows_locals = recording.active.recorder is None  # which carries only the attributes that it sees set
    call = _CellCall(owner, step, one_step, inputs.first(x).device, widths, dtype, allows_locals)
    y, finals = call(x, layout, starts)
    if context.cell is not None:
        _pass_on_outer_rows(x, layout, starts, y, finals)
    return y, layout.step_mask.finals(finals, starts)


def run_stack(
    owner: object,
    layers: Sequence[Sequence[stepwise.Step]],
    x: Tensor,
    layout: Layout,
    states: States,
    widths: Sequence[int],
) -> Results:
    """`run`, for layers that each have a step for one direction or both. A state is (cells, batch, width)."""
    side_effect(_WHOLE_SEQUENCE)
    directions = len(layers[0])
    lowest, upper = (_ArraySpec((layout.batch, width), x.dtype) for width in (x.shape[1], directions * widths[0]))
    calls = [
        _CellCall(owner, step, upper if number else lowest, x.device, widths, x.dtype)
        for number, steps in enumerate(layers)
        for step in steps
    ]
    starts = layout.step_mask.starts(states)
    y, finals = _run_cells(owner, calls, directions, x, layout, starts)
    if context.cell is not None:
        _pass_on_outer_rows(x, layout, starts, y, finals)
    return y, layout.step_mask.finals(finals, starts)


def _run_cells(
    owner: object, calls: Sequence[_CellCall], directions: int, x: Tensor, layout: Layout, states: States
) -> Results:
    """Layers that all go one way share their windows, so that no output but the last is ever whole."""

    def run(cells: Sequence[Body], whole_stack: bool, x: Tensor, layout: Layout, states: States) -> Results:
        layer = library.find((call.traced() for call in calls), layout, directions) if whole_stack else "cell by cell"
        if isinstance(layer, str):
            return stacked.cell_by_cell(cells, directions, x, layout, states)
        report(owner, layer.path, _FASTEST)
        return layer.run(x, layout, states)

    if len(calls) > 1 and directions == 1:
        traces: list[Any] = list(
            itertools.takewhile(lambda traced: not isinstance(traced, str), (call.traced() for call in calls))
        )
        if len(traces) == len(calls):
            cells = [functools.partial(_run_compiled, owner, traced) for traced in traces]
            with contextlib.suppress(Untraceable):
                return _run_traced(owner, functools.partial(run, cells, True), traces, x, layout, states)
    return run(calls, directions == 2 and not (options.recompute and context.grad_enabled), x, layout, states)

"""Keeps the traces of cells whose code is rnnx's own. A user's cell may read anything, and is traced at every call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from rnnx._compiler.frontend import tracing
from rnnx._compiler.frontend.effects import signature
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.frontend.tracing import Traced
from rnnx._compiler.ir.node import Outputs
from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._ops.shapes import permuted
from rnnx.backends.runtime import recording
from rnnx.backends.thresholds import compiler as thresholds


class Declared(NamedTuple):
    """All that a cell's `forward` reads, beside its arguments."""

    settings: Hashable
    weights: Sequence[Tensor]


class _Capture(NamedTuple):
    weight: int
    transposed: bool


class _Kept(NamedTuple):
    graph: Outputs
    scalars: tuple[float, ...]
    captures: Sequence[_Capture]


_kept: dict[Hashable, _Kept] = {}


def _keep(key: Hashable, found: Traced, weights: Sequence[Tensor]) -> None:
    """Unless it draws random numbers, or captures more than the weights as they are or transposed."""
    views = {w._array.mT.view_key: _Capture(i, True) for i, w in enumerate(weights) if w.ndim == 2}
    own = {id(w): _Capture(i, False) for i, w in enumerate(weights)}
    captures: list[Any] = [own.get(id(tensor)) or views.get(tensor._array.view_key) for tensor in found.trace.tensors]
    are_tied = len({w._array.storage for w in weights}) < len(weights)  # then a capture could be of either
    if None in captures or are_tied or found.trace.noises:
        return
    if len(_kept) >= thresholds.MAX_CACHED_TRACES:
        _kept.clear()
    _kept[key] = _Kept(found.graph, tuple(found.trace.scalars), captures)


def _traced_anew(
    owner: Any,
    code: Any,
    one_step: Any,
    new_trace: Callable[[], Trace],
    step: Callable[[Trace], Any],
    allows_locals: bool = False,
) -> Traced:
    module = getattr(getattr(code, "func", code), "__self__", owner)
    form = tuple(one_step.items()) if isinstance(one_step, dict) else one_step
    return tracing.Tracer(module, (signature(code), form), (), allows_locals).traced(new_trace, step)


def is_declared(code: Any) -> bool:
    """Whether a step is all rnnx's own."""
    declare = getattr(getattr(code, "__self__", None), "_declared", None)
    return declare is not None and declare() is not None


def traced(
    owner: Any,
    code: Any,
    one_step: Any,
    new_trace: Callable[[], Trace],
    step: Callable[[Trace], Any],
    allows_locals: bool,
) -> Traced:
    """`Tracer.traced`, where `step` runs `code`, a step of `owner`, on an input with the form `one_step`."""
    declare = getattr(getattr(code, "__self__", None), "_declared", None)
    declared: Declared | None = declare() if declare and recording.active.recorder is None else None
    if declared is None or isinstance(one_step, dict):
        return _traced_anew(owner, code, one_step, new_trace, step, allows_locals)
    trace, weights = new_trace(), declared.weights
    forms = [(array.shape, array.dtype, array.storage.device) for array in [weight._array for weight in weights]]
    key = (declared.settings, one_step, trace.device, trace.dtype, context.grad_enabled, *forms)
    kept = _kept.get(key)
    if kept is None:
        found = _traced_anew(owner, code, one_step, new_trace, step)
        _keep(key, found, weights)
        return found
    trace.scalars = list(kept.scalars)
    trace.tensors = [permuted(weights[i], (1, 0)) if transposed else weights[i] for i, transposed in kept.captures]
    return Traced(kept.graph, trace, ())

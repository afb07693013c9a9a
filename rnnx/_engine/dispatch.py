"""Chooses the path on which a cell runs over a sequence, and says which it took."""

from __future__ import annotations

import os
import threading
import traceback
import warnings
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from rnnx._compiler.trace import Trace, Untraceable, state_leaves
from rnnx._core import Tensor, random
from rnnx._core.context import context, setting, side_effect
from rnnx._core.creation import zeros
from rnnx._engine import fused, library, stepwise
from rnnx._engine.layout import Layout
from rnnx.backends.array import DType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Outcome(NamedTuple):
    owner: object
    path: str
    reason: str


class _Options(threading.local):
    fuse = True  # tests turn it off, for a second opinion
    outcomes: list[Outcome] | None = None  # `explain` collects them here


options = _Options()
_warned: weakref.WeakSet[object] = weakref.WeakSet()


def report(owner: object, path: str, reason: str) -> None:
    if options.outcomes is not None:
        options.outcomes.append(Outcome(owner, path, reason))


def _reason(error: Untraceable) -> str:
    """With the line of the user's code at which tracing stopped."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_PACKAGE)]
    if not frames:
        return str(error)
    frame = frames[-1]
    return f"{error}, at {frame.filename}:{frame.lineno}" + (f": {frame.line}" if frame.line else "")


def run(
    owner: object,
    step: stepwise.Step,
    x: Tensor,
    layout: Layout,
    states: Sequence[Tensor | None],
    widths: Sequence[int],
    dtype: DType,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Runs `step` over x, which is laid out by `layout`. Returns the outputs in that layout, and the final states.

    A state of None is zeros. `owner` is the module in whose name the path is reported.
    """
    side_effect("it runs a whole sequence inside one step")
    call_key: list[int] = []

    def site_key(site: int) -> int:
        if not call_key:  # only a cell that drops out advances the random state
            call_key.append(random.dropout_key())
        return random.derive(call_key[0], site)

    reason = "fusing is turned off"
    if options.fuse:
        trace = Trace(layout.batch, dtype, x.device, site_key)
        try:
            with setting(context, "cell", trace):
                new = step(
                    trace.leaf("input", None, (layout.batch, *x.shape[1:]), x.dtype), state_leaves(trace, widths)
                )
            graph = tuple(map(trace.row, new))
            layer = library.find(graph, trace, layout)
            if isinstance(layer, str):
                path, reason, result = "fused", layer, fused.run(graph, trace, x, layout, states)
            else:
                path, reason, result = layer.path, "the fastest path", library.run(layer, trace, x, layout, states)
        except Untraceable as error:
            reason = _reason(error)
        else:
            report(owner, path, reason)
            return result

    given = [
        zeros(layout.batch, width, dtype=dtype, device=x.device) if state is None else state
        for state, width in zip(states, widths, strict=True)
    ]
    outputs = stepwise.run(step, site_key, x, layout, given)
    report(owner, "stepwise", reason)
    if options.fuse and options.outcomes is None and owner not in _warned:
        _warned.add(owner)
        warnings.warn(f"{type(owner).__name__} runs step by step, which is slow, because {reason}", stacklevel=2)
    return outputs

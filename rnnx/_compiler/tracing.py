"""Traces a step, and makes sure that the one trace can stand for all the steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnx._compiler.effects import Snapshot
from rnnx._compiler.symbolic import Untraceable
from rnnx._compiler.trace import Trace
from rnnx._core import Tensor
from rnnx._core.context import context, setting
from rnnx.backends.expr import Program


class Traced(NamedTuple):
    graph: Program
    trace: Trace
    results: Sequence[Tensor]

    def equals(self, other: Traced) -> bool:
        a, b = self.trace, other.trace
        if (self.graph, a.scalars, a.noises, len(a.tensors)) != (other.graph, b.scalars, b.noises, len(b.tensors)):
            return False
        return all(x is y or np.array_equal(x, y) for x, y in zip(a.tensors, b.tensors, strict=True))


def traced(code: Any, new_trace: Callable[[], Trace], step: Callable[[Trace], Sequence[Tensor]]) -> Traced:
    """`step` runs `code`, a module or a method of one. If that cannot be fused, whatever it changed is changed back.

    A cell may make something at its first call, such as a parameter or a constant. It is then traced once more.
    """

    def once() -> Traced:
        trace = new_trace()
        with setting(context, "cell", trace):
            try:
                results = step(trace)
            finally:
                if trace.failure is not None:
                    failure, trace.failure = trace.failure, None
                    raise failure
            return Traced(tuple(map(trace.row, results)), trace, results)

    snapshots = [Snapshot(code)]
    if reason := snapshots[0].irreversible():
        raise Untraceable(reason)
    try:
        first = once()
        if (change := snapshots[0].change()) is None:
            return first
        snapshots.append(Snapshot(code))
        second = once()
        if (again := snapshots[1].change()) or not first.equals(second):
            raise Untraceable(again or change)
        return second
    except BaseException:
        for snapshot in reversed(snapshots):
            snapshot.undo()
        raise

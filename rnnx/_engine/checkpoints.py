"""Checkpoints, for states that are too large to keep at every step.

The forward pass keeps every k-th state. The backward pass takes one checkpoint interval at a time, last first: it
computes the interval's states again, and uses them while they are still in the cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._engine.symbolic_steps import steps_from
from rnnx.backends.array import Array
from rnnx.backends.device import Device
from rnnx.backends.ir.loop import At, Loop, Steps
from rnnx.backends.runtime.recording import operation
from rnnx.backends.symbolic import derive_object
from rnnx.backends.thresholds import host as thresholds


class Interval(Steps):
    """A span of a call's steps, which addresses the slots of the whole call.

    `state_rows` gives the first row of the checkpointed state before each of the call's steps, and after the last.
    `height` is the number of rows in such a state's slot.
    """

    def __init__(self, steps: Steps, span: slice, state_rows: NDArray[np.integer], height: int) -> None:
        super().__init__(steps.counts[span], steps.rows)
        self.table = {at: rows[span] for at, rows in steps.table.items()}
        self.table[At.BEFORE] = state_rows[:-1][span]
        self.table[At.AFTER] = state_rows[1:][span]
        self._heights = {at: height if at in (At.BEFORE, At.AFTER) else steps.height(at) for at in At}

    def height(self, at: At) -> int:
        return self._heights[at]


class _Intervals:
    """The layout of a checkpointed state's slot: the checkpoints, then scratch space for one interval's other states.

    intervals  the steps that the backward pass takes together
    forward    all the steps. If there are several intervals, it ping-pongs between two entries of the scratch space
    """

    def __init__(self, steps: Steps, length: int) -> None:
        heights = np.concatenate([[steps.rows], steps.counts])  # of the state before each step, and after the last
        checkpoints, scratch = heights[::length], heights[1:length]
        starts = np.cumsum([0, *checkpoints, *scratch])
        height = int(starts[-1])
        interval, within = np.divmod(np.arange(len(heights)), length)

        def state_rows(scratch_entry: NDArray[np.integer]) -> NDArray[np.integer]:
            """`scratch_entry` counts from 1, and is used for the states that are not checkpoints."""
            return np.take(starts, np.where(within == 0, interval, len(checkpoints) - 1 + scratch_entry))

        spans = [slice(first, first + length) for first in range(0, len(steps), length)]
        self.intervals = [Interval(steps, span, state_rows(within), height) for span in spans]
        if len(spans) == 1:
            self.forward = self.intervals[0]
        else:
            self.forward = Interval(steps, slice(None), state_rows(2 - within % 2), height)


def _intervals(steps: Steps, row_bytes: int, interval_bytes: int) -> _Intervals:
    """They are cached on `steps`."""
    length = max(thresholds.CHECKPOINT_MIN_INTERVAL, interval_bytes // max(1, row_bytes * steps.rows))
    if (_Intervals, length) not in steps.built:
        steps.built[_Intervals, length] = _Intervals(steps, length)
    intervals: _Intervals = steps.built[_Intervals, length]
    return intervals


class LoopCall(NamedTuple):
    loop: Loop
    slots: Sequence[Array]
    weights: Sequence[Array]


@operation()
def _run_backward(device: Device, intervals: _Intervals, recompute: LoopCall, backward: LoopCall) -> None:
    for interval in reversed(intervals.intervals):
        if interval is not intervals.forward:
            device.run_loop(recompute.loop, interval, recompute.slots, recompute.weights)
        device.run_loop(backward.loop, interval, backward.slots, backward.weights)


class Checkpoints:
    """Those of one call, with intervals whose states take about `interval_bytes`. `forward` is its forward steps."""

    def __init__(self, steps: Steps, row_bytes: int, interval_bytes: int) -> None:
        self._intervals = derive_object(_intervals, steps, row_bytes, interval_bytes)
        sizes = {"rows": steps.rows, "total": steps.total}
        self.forward: Steps = steps_from(getattr, self._intervals, "forward", **sizes, is_checkpointed=True)

    def run_backward(self, device: Device, recompute: LoopCall, backward: LoopCall) -> None:
        _run_backward(device, self._intervals, recompute, backward)

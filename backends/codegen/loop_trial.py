"""Synthetic inputs for a loop, on which the autotuner checks and times its candidates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.schedule import RunLoop
from rnnx.backends.device import Device
from rnnx.backends.ir.loop import At, Loop, Steps

_TRIAL_COUNTS = (19, 10, 3)  # live rows at each step: several tiles, none of them a round number
_ROW_CLASSES = (1, 4, 16, 64, 256)
_SHORT, _LONG = 2, 64  # steps. In a short call, such as `step`, bringing the weights onto the chip is most of the time.
_MAX_ELEMENTS, _MAX_MACS = 1 << 24, 1 << 31  # bounds on the memory and the time of a timed run, which set its steps


class SizeClass(NamedTuple):
    rows: int
    length: int

    @classmethod
    def of(cls, steps: Steps) -> SizeClass:
        rows = next((rows for rows in _ROW_CLASSES if steps.total <= 2 * rows * len(steps)), _ROW_CLASSES[-1])
        return cls(rows, _SHORT if len(steps) <= 2 * _SHORT else _LONG)


class LoopTrial:
    def __init__(self, device: Device, loop: Loop, dtype: DType) -> None:
        self.device, self.loop, self.dtype = device, loop, dtype
        self.kinds: dict[int, At] = {}
        self.weight_shapes: dict[int, tuple[int, int]] = {}
        for stage in loop.stages:
            self.kinds.update((ref.slot, ref.at) for ref in stage.refs)
            for left, weight, column, gates in stage.matmuls:
                _, columns = self.weight_shapes.get(weight, (0, 0))
                self.weight_shapes[weight] = left.width, max(columns, column + gates * stage.units)

    def title(self, size: SizeClass, sizes_vary: bool) -> str:
        """Where sizes vary, it is the same for all those up to a power of four."""
        largest = max(stage.units for stage in self.loop.stages)
        units = f"up to {4 ** ceil_div((largest - 1).bit_length(), 2)}" if sizes_vary else largest
        direction = "backward" if self.loop.backward else "forward"
        length = "short" if size.length == _SHORT else "long"
        return f"a {direction} loop of {units} units, on {length} batches of about {size.rows} rows"

    def slot_shapes(self, steps: Steps) -> list[tuple[int, int]]:
        return [(steps.height(self.kinds[slot]), width) for slot, width in enumerate(self.loop.widths)]

    def _uniform(self, shape: tuple[int, int], low: float, high: float, seed: int) -> Array:
        return self.device.upload(np.random.default_rng(seed).uniform(low, high, shape).astype(self.dtype))

    @functools.cached_property
    def weights(self) -> list[Array]:
        shapes = sorted(self.weight_shapes.items())
        return [self._uniform(shape, -(shape[0] ** -0.5), shape[0] ** -0.5, seed) for seed, shape in shapes]

    def results(self, run: RunLoop) -> list[NDArray[Any]]:
        """All that the loop leaves. Its inputs are positive, so that a root or a logarithm of one is a number."""
        steps = Steps(np.array(_TRIAL_COUNTS), _TRIAL_COUNTS[0])
        slots = [self._uniform(shape, 0.25, 1, seed) for seed, shape in enumerate(self.slot_shapes(steps))]
        run(steps, slots, self.weights)
        written = {store.target.slot for stage in self.loop.stages for store in stage.stores}
        results = {slot: self.device.download(slots[slot]) for slot in sorted(written - self.loop.scratch_slots)}
        # Of a state without a history, only what each row's last step wrote is ever read.
        last_steps = np.zeros(steps.rows, int) if self.loop.backward else steps.lengths() - 1
        last_rows = steps.first_rows(At.PONG)[last_steps] + np.arange(steps.rows)
        return [each[last_rows] if self.kinds[slot] in (At.PING, At.PONG) else each for slot, each in results.items()]

    def workload(self, size: SizeClass, run: RunLoop) -> Callable[[], None]:
        macs = sum(depth * columns for depth, columns in self.weight_shapes.values())
        positions = min(_MAX_ELEMENTS // sum(self.loop.widths), _MAX_MACS // max(1, macs))
        steps = Steps(np.full(np.clip(positions // size.rows, _SHORT, size.length), size.rows), size.rows)
        slots = [self.device.full(shape, 0.5, self.dtype) for shape in self.slot_shapes(steps)]
        for weight in self.weights:
            weight.storage.cache = {}  # as a parameter's, which is packed once for many calls
        return lambda: run(steps, slots, self.weights)

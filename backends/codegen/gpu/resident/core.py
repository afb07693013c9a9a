"""Builds and launches the loop that keeps its states in registers, in one layout."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rnnx.backends.array import Array
from rnnx.backends.codegen.gpu.launch import iterations_per_element, max_steps_per_launch
from rnnx.backends.codegen.gpu.resident.dataflow import Dataflow
from rnnx.backends.codegen.gpu.resident.emitter import LoopEmitter
from rnnx.backends.codegen.gpu.resident.finish import FinishEmitter
from rnnx.backends.codegen.gpu.resident.layout import Layout
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec
from rnnx.backends.codegen.launch import Kernel, ceil_div, launches
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.codegen.loop_source import STEP_DEFINES, step_lines
from rnnx.backends.ir.loop import At, Steps
from rnnx.backends.thresholds import gpu as thresholds

_MAX_STATIC_BYTES = 48 << 10  # of shared memory that a CUDA kernel can declare
_FIELDS = STEP_DEFINES["STEP_FIELDS"]
TABLE_DEFINES = {**STEP_DEFINES, "KEPT": _FIELDS, "STEP_FIELDS": _FIELDS + 1}


def step_tables(device: Launcher, steps: Steps) -> tuple[Any, Any]:
    """Buffers of the steps' lines, and of the rows' lengths. A state is KEPT if no later one takes its place."""
    key = (device, step_tables)
    if key not in steps.built:
        kept = np.zeros(len(steps), np.int32)
        kept[::-1][np.unique(steps.table[At.AFTER][::-1], return_index=True)[1]] = 1
        lines = np.column_stack([step_lines(steps), kept])
        steps.built[key] = device.ints(lines), device.ints(steps.lengths())
    tables: tuple[Any, Any] = steps.built[key]
    return tables


class CoreLoop:
    """Runs on (steps, slots). Making one builds nothing."""

    def __init__(self, spec: LoopSpec, flow: Dataflow, layout: Layout) -> None:
        self.device, self.loop, self.dtype = spec.device, spec.loop, spec.dtype
        self.flow, self.layout = flow, layout
        self.blocks = ceil_div(layout.warps * layout.warp_size, layout.block_size)  # of a row
        self._emitter = LoopEmitter(self.loop, self.dtype, flow, layout, self.device.limits)
        self._finish = FinishEmitter(self.loop, self.dtype, flow, layout)
        self.text = self._emitter.text

    @functools.cached_property
    def steps_per_launch(self) -> int:
        per_element = sum(iterations_per_element(stage.program, self.dtype.itemsize) - 1 for stage in self.loop.stages)
        iterations = self._emitter.iterations * (1 + per_element) + 4 * len(TABLE_DEFINES)
        finishing = sum(map(self.layout.exports.parts, self.layout.split.exports)) * len(self.layout.split.deferred)
        return max_steps_per_launch(self.device.limits, iterations, iterations + finishing)

    @property
    def fits(self) -> bool:
        limits, exports = self.device.limits, self.layout.exports
        shared = self._emitter.exchanged * self.layout.block_size + 2 * exports.merged_warps * exports.staged
        shared_bytes = shared * self.dtype.itemsize
        buffers = len(self.loop.widths) + len(self._emitter.snapshots)
        has_room = (
            shared_bytes <= min(limits.local_bytes // 2, _MAX_STATIC_BYTES)
            and 8 * (buffers + 8) <= limits.parameter_bytes
        )
        return has_room and self.steps_per_launch > 0

    def defines(self) -> dict[str, int]:
        return {
            "GROUP": self.layout.block_size,
            "ROW_BLOCKS": self.blocks,
            "ROW_WARPS": self.layout.warps,
            "WARP_SIZE": self.layout.warp_size,
            "EXCHANGED": self._emitter.exchanged,
            "EXPORT_WIDTH": self.layout.exports.width,
            "STAGED": self.layout.exports.staged,
            "BACKWARD": int(self.loop.backward),
            "TIME_LOOP": 1,
            **TABLE_DEFINES,
        }

    @property
    def key(self) -> str:
        """Equal for plans that build the same kernel."""
        return f"{self.dtype} {self.defines()}\n{self.text}"

    def build(self) -> Kernel:
        if self.layout.split.deferred:
            sizes = {"WIDTH": self._finish.width, "EXPORT_WIDTH": self.layout.exports.width}
            self._finish_kernel = self.device.compile("gpu_resident_finish", self._finish.text, self.dtype, **sizes)
        return self.device.compile("gpu_resident", self.text, self.dtype, **self.defines())

    kernel = functools.cached_property(build)

    def _step_ranges(self, steps: Steps) -> Iterator[tuple[int, int]]:
        """The steps [low, high) of each launch, in the loop's direction."""
        step_bytes = steps.started * self.layout.exports.width * self.dtype.itemsize
        most = min(self.steps_per_launch, max(1, thresholds.WINDOW_BYTES // max(1, step_bytes)))
        spans = list(launches(len(steps), steps.started * sum(stage.units for stage in self.loop.stages), most))
        for low, count in reversed(spans) if self.loop.backward else spans:
            yield low, low + count

    def __call__(self, steps: Steps, slots: Sequence[Array]) -> None:
        device, kernel, tables = self.device, self.kernel, step_tables(self.device, steps)
        for low, high in self._step_ranges(steps):
            positions = int(steps.counts[low:high].sum())
            first_step, first_new = (int(steps.table[at][low]) for at in (At.STEP, At.NEW))
            exports = device.empty((max(1, positions * self.layout.exports.width),), self.dtype)
            snapshots = [device.copy(slots[slot]) for slot in self._emitter.snapshots]
            buffers = [array.storage.data for array in (exports, *slots)]
            arguments = [*tables, *buffers, *(copy.storage.data for copy in snapshots)]
            for first_block, count in launches(int(steps.counts[low]) * self.blocks, 1):
                kernel(count, first_block, low, high, first_step, *arguments)
            if tasks := positions * self._finish.width:
                device.run_tasks(self._finish_kernel, tasks, exports.size, first_step, first_new, *buffers)

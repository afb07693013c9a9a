"""The interface of a strategy, and the planning that all of them share."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu.launch import iterations_of, launches, steps_to_a_launch
from rnnx.backends.codegen.gpu.strategies.phases import folds
from rnnx.backends.codegen.gpu.strategies.text import LoopText, fold_parts
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling, best_tiling, settled
from rnnx.backends.codegen.launch import Kernel, ceil_div
from rnnx.backends.codegen.loop_source import STEP_DEFINES, step_table
from rnnx.backends.ir.loop import Loop, Matmul, Stage, Steps
from rnnx.backends.runtime.precision import HIGHEST

_DRIVER_BYTES = 1024  # of local memory, where a driver may keep a kernel's arguments
_WORKING_REGISTERS = 92  # that an item needs for addresses, sums and factors
_MOST_ITEM_COLUMNS = 8
_LEAST_GROUP = 32
_WEIGHTS_TO_AN_ITEM = 16  # a small cell takes a small group, whose barriers are quicker

# For the rule, what a core of a typical GPU does in a cycle, and the cycles of a pass through a stage's tail.
_MULTIPLICATIONS, _LOCAL_LOADS, _GLOBAL_LOADS, _TAIL_CYCLES = 64, 32, 8, 500
_TYPICAL_ROWS = 16


class Job(NamedTuple):
    device: KernelDevice
    loop: Loop
    dtype: DType
    precision: str = HIGHEST  # that its products must keep


class Shape(NamedTuple):
    """Bounds on a group's part of the work."""

    rows: int  # to a tile
    item_columns: int
    units: int | None = None  # of a stage; None is all


class Strategy(abc.ABC):
    """One way to run one loop. Making one only plans: ask whether it `fits`, and what `cycles` it promises.
    Its `kernel` is built at first use, and then it is called with (steps, slots, weights)."""

    def __init__(self, job: Job, shape: Shape) -> None:
        self.device, self.loop, self.dtype = job.device, job.loop, job.dtype
        self.shape, self.rows = shape, shape.rows
        stages, limits = self.loop.stages, self.device.limits
        self.room = (limits.local_bytes - _DRIVER_BYTES) // self.dtype.itemsize  # elements, in a group's local memory
        self.registers = limits.item_registers * 4 // self.dtype.itemsize  # elements, in an item's registers
        self.members = max(ceil_div(stage.units, self.own(stage)) for stage in stages)

        products = [(stage, product) for stage in stages for product in stage.matmuls]
        self.own_weights = sum(p.left.width * p.gates * self.own(stage) for stage, p in products)  # of a group
        elements = self.rows * max(map(self.own, stages))
        items = max(_LEAST_GROUP, self.own_weights // _WEIGHTS_TO_AN_ITEM, elements)
        self.group = min(self.device.schedule.group, 1 << (items - 1).bit_length())
        self.tilings = [self.tiling(product, stage) for stage, product in products]

    def tiling(self, product: Matmul, stage: Stage) -> Tiling:
        return best_tiling(product, stage.units, self.own(stage), self.group, self.rows, self.shape.item_columns)

    @abc.abstractmethod
    def own(self, stage: Stage) -> int:
        """How many of a stage's units a group has."""

    @abc.abstractmethod
    def body(self, text: LoopText) -> str:
        """The kernel."""

    @abc.abstractmethod
    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None: ...

    def defines(self) -> dict[str, int]:
        return {"GROUP": self.group, "ROWS": self.rows, "BACKWARD": int(self.loop.backward), **STEP_DEFINES}

    def areas(self) -> dict[str, int]:
        """The parts of a group's local memory, by name, with their sizes. Products and reductions take turns in `work`.
        `gates` has a stage's products, `parts` its reductions half done, and each `kept` some weights."""
        rows, stages = self.rows, self.loop.stages
        meetings = [tiling.meeting_room(rows) for tiling in self.tilings]
        reduced = [rows * len(folds(stage)) * self.own(stage) for stage in stages]
        return {
            "work": max(meetings + reduced),
            "gates": max(rows * self.own(stage) * sum(p.gates for p in stage.matmuls) for stage in stages),
            "parts": max(rows * len(folds(stage)) * fold_parts(self.own(stage)) for stage in stages),
            **{f"kept{number}": tiling.elements(tiling.in_local) for number, tiling in enumerate(self.tilings)},
        }

    @property
    def chip_quads(self) -> int:
        return max(1, sum(ceil_div(size, QUAD) for size in self.areas().values()))

    def keep_weights(self, busy_registers: int) -> None:
        """Gives the weights what is left of the chip."""
        busy = _WORKING_REGISTERS + busy_registers + max(len(stage.loads) for stage in self.loop.stages)
        room = self.room - QUAD * self.chip_quads
        self.tilings = settled(self.tilings, self.registers - busy, room)
        if any(tiling.in_registers < tiling.quads for tiling in self.tilings):
            # A weight that has to be loaded is used for all the rows at once, each with its own sums and factors,
            # while the next weights are on their way.
            self.tilings = settled(self.tilings, self.registers - busy - 2 * QUAD * (self.rows + 2), room)

    @property
    def fits(self) -> bool:
        few_columns = all(tiling.item_columns <= _MOST_ITEM_COLUMNS for tiling in self.tilings)
        return few_columns and QUAD * self.chip_quads <= self.room and self.steps_to_a_launch > 0

    def multiplying_cycles(self, tiling: Tiling) -> int:
        return self.rows * tiling.elements(tiling.quads) // _MULTIPLICATIONS

    @property
    def cycles(self) -> float:
        """A guess at a step's time on a typical batch. It only ranks the candidates."""
        cores = self.device.limits.cores
        tile = _TAIL_CYCLES * sum(ceil_div(self.rows * self.own(stage), self.group) for stage in self.loop.stages)
        for tiling in self.tilings:
            from_global = tiling.elements(tiling.streamed) + self.rows * tiling.product.left.width * (self.members > 1)
            tile += self.multiplying_cycles(tiling)
            tile += tiling.elements(tiling.in_local) // _LOCAL_LOADS + from_global // _GLOBAL_LOADS
        groups = ceil_div(min(_TYPICAL_ROWS, cores), self.rows) * self.members
        return ceil_div(groups, cores) * tile

    def iterations(self) -> int:
        """A bound on an item's loops in a step.

        Clover unrolls nothing, and llvmpipe counts one more pass through every loop, even one that is not entered.
        """
        total = 8 * len(STEP_DEFINES)
        for tiling in self.tilings:
            to_a_quad = 8 * (self.rows + 1) * (tiling.item_columns + 2)
            meeting = (ceil_div(self.rows * tiling.columns, self.group) + 1) * (tiling.slices + 2)
            total += (tiling.quads + 4) * to_a_quad + meeting
        for stage in self.loop.stages:
            to_an_element = iterations_of(stage.program, self.dtype.itemsize)
            total += (ceil_div(self.rows * self.own(stage), self.group) + 1) * to_an_element + 1
            if count := len(folds(stage)):
                parts = fold_parts(max(self.own(stage), self.members))
                total += 4 * (ceil_div(self.rows * count * parts, self.group) + 1) * (parts + 3)
        return total

    @property
    def steps_to_a_launch(self) -> int:
        setting_up = 4 * self.chip_quads // self.group + self.registers + 64
        return steps_to_a_launch(self.device.limits, self.iterations(), setting_up)

    def spans(self, length: int, rows: int) -> Iterator[tuple[int, int]]:
        """The steps [low, high) of each launch, in the loop's direction, where a launch works on so many rows."""
        runs = list(launches(length, rows * self.members * self.own_weights, self.steps_to_a_launch))
        for low, count in reversed(runs) if self.loop.backward else runs:
            yield low, low + count

    @functools.cached_property
    def text(self) -> str:
        return source.read("gpu/loop") + self.body(LoopText(self.loop, self.dtype, self.rows, self.tilings))

    @property
    def key(self) -> str:
        """All that the kernel is made from."""
        return f"{self.dtype} {self.defines()}\n{self.text}"

    def build(self) -> Kernel:
        return self.device.compile("gpu_loop", self.text, self.dtype, CHIP_QUADS=self.chip_quads, **self.defines())

    kernel = functools.cached_property(build)

    def buffers(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> list[Any]:
        """The arguments with which every strategy's kernel ends."""
        packed = [tiling.pack(self.device, weights[tiling.product.weight], self.members) for tiling in self.tilings]
        return [step_table(self.device, steps), *(array.storage.data for array in (*packed, *slots))]

"""The interface of a strategy, and the planning and the cost model that all of them share."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.dependences import epilogue_as_nest
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu.launch import iterations_per_element, max_steps_per_launch
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter, reduction_threads
from rnnx.backends.codegen.gpu.strategies.nest_passes import Block
from rnnx.backends.codegen.gpu.strategies.nests import Nests
from rnnx.backends.codegen.gpu.strategies.phases import reductions
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling, allocate_weights
from rnnx.backends.codegen.launch import Kernel, ceil_div, launches
from rnnx.backends.codegen.loop_source import STEP_DEFINES, step_table
from rnnx.backends.ir.loop import Loop, Matmul, Ref, Stage, Steps
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.precision import HIGHEST
from rnnx.backends.thresholds import gpu as thresholds

_DRIVER_BYTES = 1024  # of shared memory are left free, since a driver may keep a kernel's arguments there


class LoopSpec(NamedTuple):
    """What a kernel is built for."""

    device: KernelDevice
    loop: Loop
    dtype: DType
    precision: str = HIGHEST  # the lowest that its matmuls may use
    sizes_vary: bool = False  # the kernel must also serve the same loop with nests and slots of other sizes


class Tile(NamedTuple):
    """A block's part of the work."""

    rows: int
    thread_columns: int  # the most columns of a matmul that one thread should have
    max_units: int | None = None  # of a stage


def _pointwise_stages_as_nests(loop: Loop) -> Loop:
    """Beside other nests they need no barrier between blocks, and their sizes may vary."""
    if loop.is_flat:
        return loop
    stages = tuple(stage if stage.axes or stage.matmuls else epilogue_as_nest(stage) for stage in loop.stages)
    return Loop(stages, loop.widths, loop.backward)


class Strategy(abc.ABC):
    """A plan for running one loop, and then the callable that runs it on (steps, slots, weights).

    Making one builds nothing: ask whether it `fits`, and how many `cycles` it should take. Its `kernel` is built at
    first use. A strategy says how blocks share the `vector_stages`; all run the `nests` between those alike.
    Sizes of registers and of shared memory are in elements of the loop's dtype.
    """

    def __init__(self, spec: LoopSpec, tile: Tile) -> None:
        self.device, self.dtype, self.sizes_vary = spec.device, spec.dtype, spec.sizes_vary
        self.loop = _pointwise_stages_as_nests(spec.loop)
        self.vector_stages = stages = [stage for stage in self.loop.stages if not stage.axes]
        self.tile, self.rows = tile, tile.rows
        limits = self.device.limits
        self.shared_capacity = (limits.local_bytes - _DRIVER_BYTES) // self.dtype.itemsize  # of a block
        self.registers = limits.item_registers * 4 // self.dtype.itemsize  # of a thread
        # For each tile of rows.
        self.blocks = max((ceil_div(stage.units, self.block_units(stage)) for stage in stages), default=1)

        matmuls = [(stage, matmul) for stage in stages for matmul in stage.matmuls]
        self.block_weights = sum(m.left.width * m.gates * self.block_units(stage) for stage, m in matmuls)
        threads = max(
            self.device.schedule.group if self.sizes_vary else thresholds.MIN_LOOP_BLOCK_SIZE,
            self.block_weights // thresholds.MIN_WEIGHTS_PER_THREAD,
            # One for each element of an epilogue or of a nest.
            *(stage.units if stage.axes else self.rows * self.block_units(stage) for stage in self.loop.stages),
        )
        self.block_size = min(self.device.schedule.group, 1 << (threads - 1).bit_length())
        self.nests = Nests(self.loop, Block(self.block_size, limits, self.dtype.itemsize, self.sizes_vary))
        self.dims = functools.cache(self._upload_dims)
        self.tilings = [self.best_tiling(matmul, stage) for stage, matmul in matmuls]

    @abc.abstractmethod
    def block_units(self, stage: Stage) -> int:
        """How many of a stage's units one block computes."""

    @abc.abstractmethod
    def body(self, emitter: Emitter) -> str:
        """The kernel's source."""

    @abc.abstractmethod
    def cycles(self, rows: int) -> float:
        """The cost model's estimate for one step. It only ranks the candidates."""

    @abc.abstractmethod
    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None: ...

    def tiling(self, matmul: Matmul, stage: Stage, thread_columns: int) -> Tiling:
        return Tiling(matmul, stage.units, self.block_units(stage), self.block_size, thread_columns)

    def best_tiling(self, matmul: Matmul, stage: Stage) -> Tiling:
        """The one with the fewest instructions. It exceeds the tile's `thread_columns` only if threads are too few."""
        fewest = self.tiling(matmul, stage, 1).min_thread_columns
        options = [self.tiling(matmul, stage, n) for n in range(fewest, max(fewest, self.tile.thread_columns) + 1)]
        return min(options, key=lambda tiling: tiling.instructions(self.rows))

    def defines(self) -> dict[str, int]:
        return {"GROUP": self.block_size, "ROWS": self.rows, "BACKWARD": int(self.loop.backward), **STEP_DEFINES}

    def shared_buffers(self) -> dict[str, int]:
        """The name and size of each buffer in a block's shared memory.

        scratch         the slices' sums during a matmul, and afterwards the values that a stage reduces
        gates           the results of a stage's matmuls
        partials        each thread's partial result of a reduction
        shared_weights  for each matmul, the weights that stay in shared memory
        """
        scratch = [tiling.scratch_size(self.rows) for tiling in self.tilings]
        gates, partials = [0], [self.block_size if self.nests else 0]
        for stage in self.vector_stages:
            units, reduced = self.block_units(stage), self.rows * len(reductions(stage))
            scratch.append(reduced * units)
            gates.append(self.rows * units * sum(matmul.gates for matmul in stage.matmuls))
            partials.append(reduced * reduction_threads(units))
        buffers = {"scratch": max(scratch, default=0), "gates": max(gates), "partials": max(partials)}
        for number, tiling in enumerate(self.tilings):
            buffers[f"shared_weights{number}"] = tiling.elements(tiling.shared_quads)
        return buffers

    @property
    def shared_memory_quads(self) -> int:
        return max(1, sum(ceil_div(size, QUAD) for size in self.shared_buffers().values()))

    @property
    def free_shared_memory(self) -> int:
        return self.shared_capacity - QUAD * self.shared_memory_quads

    @property
    def stage_registers(self) -> int:
        """For the values that a stage loads."""
        loads = max((len(stage.loads) for stage in self.vector_stages), default=0)
        return loads + (thresholds.NEST_WORKING_REGISTERS if self.nests else 0)

    def allocate_weights(self, reserved_registers: int = 0) -> None:
        """Gives the weights the registers and the shared memory that nothing else needs."""
        registers = self.registers - thresholds.WORKING_REGISTERS - reserved_registers - self.stage_registers
        shared = self.free_shared_memory
        self.tilings = allocate_weights(self.tilings, registers, shared)
        if any(tiling.register_quads < tiling.quads for tiling in self.tilings):
            # A weight that has to be loaded is applied to all the rows at once. That takes registers for each row's
            # sums and left operand, and for prefetching the next weights.
            self.tilings = allocate_weights(self.tilings, registers - 2 * QUAD * (self.rows + 2), shared)

    @property
    def fits(self) -> bool:
        few_columns = all(tiling.thread_columns <= thresholds.MAX_THREAD_COLUMNS for tiling in self.tilings)
        return few_columns and self.free_shared_memory >= 0

    def arithmetic_cycles(self, tiling: Tiling) -> int:
        return self.rows * tiling.elements(tiling.quads) // thresholds.MULTIPLICATIONS_PER_CYCLE

    def vector_cycles(self, rows: int) -> int:
        """Of the vector stages, without any barrier between blocks."""
        rounds = sum(ceil_div(self.rows * self.block_units(stage), self.block_size) for stage in self.vector_stages)
        per_block = thresholds.EPILOGUE_CYCLES * rounds
        for tiling in self.tilings:
            global_loads = tiling.elements(tiling.global_quads)
            if self.blocks > 1:  # other blocks wrote the left operand
                global_loads += self.rows * tiling.matmul.left.width
            per_block += self.arithmetic_cycles(tiling)
            per_block += tiling.elements(tiling.shared_quads) // thresholds.SHARED_LOADS_PER_CYCLE
            per_block += global_loads // thresholds.GLOBAL_LOADS_PER_CYCLE
        cores = self.device.limits.cores
        tiles = ceil_div(min(rows, cores), self.rows)
        waves = ceil_div(tiles * self.blocks, cores)
        return waves * per_block

    def iterations(self) -> int:
        """A bound on a thread's loop iterations in a step's vector stages, for drivers that cap them.

        Clover unrolls nothing, and llvmpipe counts one more iteration for every loop, even one that is not entered.
        """

        def rounds(tasks: int) -> int:
            return ceil_div(tasks, self.block_size) + 1

        total = 8 * len(STEP_DEFINES)
        for tiling in self.tilings:
            per_quad = 8 * (self.rows + 1) * (tiling.thread_columns + 2)
            total += (tiling.quads + 4) * per_quad
            total += rounds(self.rows * tiling.columns) * (tiling.slices + 2)
        for stage in self.vector_stages:
            per_element = iterations_per_element(stage.program, self.dtype.itemsize)
            total += rounds(self.rows * self.block_units(stage)) * per_element + 1
            if count := len(reductions(stage)):
                threads = reduction_threads(max(self.block_units(stage), self.blocks))
                total += 4 * rounds(self.rows * count * threads) * (threads + 3)
        return total

    def steps_per_launch(self, nest_iterations: int = 0) -> int:
        """0 if one step is too long for the driver."""
        setup_iterations = QUAD * self.shared_memory_quads // self.block_size + self.registers + 64
        return max_steps_per_launch(self.device.limits, self.iterations() + nest_iterations, setup_iterations)

    def step_ranges(self, length: int, rows: int, nest_iterations: int = 0) -> Iterator[tuple[int, int]]:
        """The steps [low, high) of each launch over so many rows, in the loop's direction."""
        work = rows * (self.blocks * self.block_weights + self.nests.row_elements)
        spans = list(launches(length, work, self.steps_per_launch(nest_iterations)))
        for low, count in reversed(spans) if self.loop.backward else spans:
            yield low, low + count

    def load_left(self, emitter: Emitter, left: Ref) -> str:
        """C that copies a left operand from its slot to `left_tile`."""
        row_quads = ceil_div(left.width, QUAD)
        return emitter.load_left("gpu/load_left", left, row_quads, QUAD * self.dtype.itemsize, self.block_size)

    def left_tile_matmul(self, emitter: Emitter, number: int, results: str) -> str:
        """C that multiplies `left_tile` by a matmul's weights."""
        depth = ceil_div(self.tilings[number].matmul.left.width, QUAD) * QUAD
        return emitter.persistent_matmul(number, results, "left_tile", depth, pitch=depth, aligned=True)

    def left_tile_size(self, lefts: Iterable[Ref]) -> int:
        return self.rows * QUAD * max((ceil_div(left.width, QUAD) for left in lefts), default=0)

    def emitter(self, parts: int) -> Emitter:
        return Emitter(self.loop, self.dtype, self.rows, self.tilings, self.sizes_vary, parts)

    @functools.cached_property
    def text(self) -> str:
        """It is the same for any number of parts, which changes only `dims`."""
        return source.read("gpu/loop") + self.nests.functions() + self.body(self.emitter(parts=1))

    def _upload_dims(self, parts: int) -> Any:
        emitter = self.emitter(parts)
        self.body(emitter)
        with recording.unrecorded():
            return self.device.ints(emitter.dims)

    @property
    def key(self) -> str:
        """Equal for plans that build the same kernel."""
        return f"{self.dtype} {self.defines()}\n{self.text}"

    def build(self) -> Kernel:
        defines = {"SHARED_MEMORY_QUADS": self.shared_memory_quads, "TIME_LOOP": 1, **self.defines()}
        return self.device.compile("gpu_loop", self.text, self.dtype, **defines)

    kernel = functools.cached_property(build)

    def buffers(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array], parts: int) -> list[Any]:
        """The last arguments of every strategy's kernel: the table of steps, the packed weights, the slots, `dims`."""
        packed = [tiling.pack(self.device, weights[tiling.matmul.weight], self.blocks) for tiling in self.tilings]
        dims = [] if self.loop.is_flat else [self.dims(parts)]
        return [step_table(self.device, steps), *(array.storage.data for array in (*packed, *slots)), *dims]

"""The grid-persistent strategy with its matmuls on tensor cores, in bfloat16 or TF32. See kernels_cl/gpu/wmma.cl."""

from __future__ import annotations

import math

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter, enumerators
from rnnx.backends.codegen.gpu.strategies.grid_persistent import GridPersistent
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Tile
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling, allocate_weights
from rnnx.backends.codegen.launch import Kernel, ceil_div
from rnnx.backends.ir.loop import Matmul, Ref, Stage
from rnnx.backends.runtime import precision
from rnnx.backends.thresholds import gpu as thresholds

_WARP, _FRAGMENT_LINES, _FRAGMENT_WORDS = 32, 16, 8  # as in gpu/wmma.cl
_PANEL_WORDS, _PANEL_PITCH = 32, 36  # the layout of `left_tile`, which gpu/wmma.cl describes
_SUM_PADDING = 8  # floats between rows of sums, which must begin at multiples of 32 bytes


class WarpTiling(Tiling):
    """A Tiling of warps instead of threads. `thread_columns` counts a warp's tiles of 16 columns, and a quad is one
    thread's part of a fragment."""

    @property
    def warps(self) -> int:
        return self.block_size // _WARP

    @property
    def fragments(self) -> int:
        """Along the inner dimension."""
        return ceil_div(self.matmul.left.width, _FRAGMENT_WORDS * self.word_values)

    @property
    def min_thread_columns(self) -> int:
        return ceil_div(self.columns, _FRAGMENT_LINES * self.warps)

    @property
    def slice_width(self) -> int:
        return ceil_div(self.columns, _FRAGMENT_LINES * self.thread_columns)

    @property
    def slices(self) -> int:
        return min(self.warps // self.slice_width, self.fragments)

    @property
    def quads(self) -> int:
        return ceil_div(self.fragments, self.slices)

    @property
    def sum_pitch(self) -> int:
        return self.slice_width * self.thread_columns * _FRAGMENT_LINES + _SUM_PADDING

    def scratch_size(self, rows: int) -> int:
        return self.slices * _FRAGMENT_LINES * self.sum_pitch

    def instructions(self, rows: int) -> int:
        multiplying = self.quads * QUAD * (self.thread_columns + 1)
        reducing = 2 * QUAD * self.thread_columns + ceil_div(rows * self.columns, self.block_size) * self.slices
        return multiplying + reducing

    def sizes(self) -> dict[str, int]:
        return {**super().sizes(), "FRAGMENTS": self.fragments}

    def _launch_pack(self, device: KernelDevice, weight: Array, packed: Array) -> None:
        def build() -> Kernel:
            text = source.read("gpu/wmma") + source.read("gpu/wmma_pack")
            return device.compile("gpu_wmma_pack", text, weight.dtype, GROUP=_WARP, WORD_VALUES=self.word_values)

        kernel = device.kernel(("gpu_wmma_pack", self.word_values), build)
        kernel(packed.size // (QUAD * _WARP), *self._pack_arguments(weight, self.warps, packed))


class TensorCores(GridPersistent):
    def __init__(self, spec: LoopSpec, tile: Tile, partitions: int) -> None:
        self.word_values = precision.WORD_VALUES[spec.precision]
        gates = [matmul.gates for stage in spec.loop.stages for matmul in stage.matmuls]
        # Every matmul's columns are then a multiple of 16, so that no padding takes registers or shared memory.
        self.unit_multiple = max(QUAD, _FRAGMENT_LINES // math.gcd(_FRAGMENT_LINES, *gates))
        super().__init__(spec, tile, partitions)

    def tiling(self, matmul: Matmul, stage: Stage, thread_columns: int) -> Tiling:
        return WarpTiling(*super().tiling(matmul, stage, thread_columns))._replace(word_values=self.word_values)

    def allocate_weights(self, reserved_registers: int = 0) -> None:
        reserved = thresholds.TENSOR_WORKING_REGISTERS + reserved_registers + self.stage_registers
        reserved += thresholds.TENSOR_REGISTERS_PER_COLUMN_TILE * max(tiling.thread_columns for tiling in self.tilings)
        self.tilings = allocate_weights(self.tilings, self.registers - reserved, self.free_shared_memory)

    def defines(self) -> dict[str, int]:
        panels = {"PANEL_WORDS": _PANEL_WORDS, "PANEL_PITCH": _PANEL_PITCH}
        return {**super().defines(), "WORD_VALUES": self.word_values, **panels}

    def shared_buffers(self) -> dict[str, int]:
        """`left_tile` and `scratch` come first, since wmma needs them aligned to 32 bytes."""
        others = super().shared_buffers()
        del others["left_tile"]
        panels = max(ceil_div(tiling.matmul.left.width, _PANEL_WORDS * self.word_values) for tiling in self.tilings)
        left_tile = ((panels - 1) * self.rows + _FRAGMENT_LINES) * _PANEL_PITCH
        return {"left_tile": left_tile, "scratch": others.pop("scratch"), **others}

    def arithmetic_cycles(self, tiling: Tiling) -> int:
        return tiling.elements(tiling.quads) // thresholds.TENSOR_WORDS_PER_CYCLE

    def load_left(self, emitter: Emitter, left: Ref) -> str:
        row_quads = ceil_div(left.width, _FRAGMENT_WORDS * self.word_values) * _FRAGMENT_WORDS // QUAD
        quad_bytes = QUAD * self.word_values * self.dtype.itemsize
        return emitter.load_left("gpu/wmma_load_left", left, row_quads, quad_bytes, self.block_size)

    def left_tile_matmul(self, emitter: Emitter, number: int, results: str) -> str:
        sizes = enumerators(self.tilings[number].sizes())
        return source.fill("gpu/wmma_matmul", sizes=sizes, results=results, **emitter.weights(number))

    def body(self, emitter: Emitter) -> str:
        return source.read("gpu/wmma") + super().body(emitter)

"""The wide strategy with its products on tensor cores, in bfloat16 or TF32. See kernels_cl/gpu/wmma.cl."""

from __future__ import annotations

import math

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu.strategies.grid_persistent import Wide
from rnnx.backends.codegen.gpu.strategies.strategy import Job, Shape
from rnnx.backends.codegen.gpu.strategies.text import LoopText, enumerators
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling, settled
from rnnx.backends.codegen.launch import Kernel, ceil_div
from rnnx.backends.ir.loop import Matmul, Ref, Stage
from rnnx.backends.runtime import precision

_WARP, _FRAGMENT_LINES, _FRAGMENT_WORDS = 32, 16, 8  # as in gpu/wmma.cl
_RUN_WORDS, _RUN_PITCH = 32, 36
_SUM_GAP = 8  # floats between rows of sums, which must begin at multiples of 32 bytes
_BATCH_QUADS = 8  # of a left factor, that an item has in flight
_WORKING_REGISTERS = 116  # that an item needs for addresses and factors
_COLUMN_REGISTERS = 12  # and for each run of columns: its sums, and weights on their way
_WORDS_TO_A_CYCLE = 32  # that a core's tensor cores take from a right factor, at the least


class WarpTiling(Tiling):
    """A warp takes an item's place. A column is a run of 16, and a quad is an item's share of a fragment."""

    @property
    def warps(self) -> int:
        return self.group // _WARP

    @property
    def fragments(self) -> int:
        """Along the depth."""
        return ceil_div(self.product.left.width, _FRAGMENT_WORDS * self.word_terms)

    @property
    def across(self) -> int:
        return ceil_div(self.columns, _FRAGMENT_LINES * self.item_columns)

    @property
    def slices(self) -> int:
        return min(self.warps // self.across, self.fragments)

    @property
    def quads(self) -> int:
        return ceil_div(self.fragments, self.slices)

    @property
    def sum_pitch(self) -> int:
        return self.across * self.item_columns * _FRAGMENT_LINES + _SUM_GAP

    def meeting_room(self, rows: int) -> int:
        return self.slices * _FRAGMENT_LINES * self.sum_pitch

    def instructions(self, rows: int) -> int:
        """An item's. More columns share each fragment of the left factor, but leave more sums to meet."""
        meeting = 2 * QUAD * self.item_columns + ceil_div(rows * self.columns, self.group) * self.slices
        return self.quads * QUAD * (self.item_columns + 1) + meeting

    def sizes(self) -> dict[str, int]:
        return {**super().sizes(), "FRAGMENTS": self.fragments}

    def _pack(self, device: KernelDevice, weight: Array, members: int) -> Array:
        def build() -> Kernel:
            text = source.read("gpu/wmma") + source.read("gpu/wmma_pack")
            return device.compile("gpu_wmma_pack", text, weight.dtype, GROUP=_WARP, WORD_TERMS=self.word_terms)

        left, _, column, gates = self.product
        packed = device.empty((members, self.elements(self.quads)), weight.dtype)
        matrix = (weight.storage.data, weight.offset + column * weight.strides[1], *weight.strides)
        shape = (left.width, gates, self.units, self.own)
        layout = (self.warps, self.across, self.slices, self.item_columns, self.quads)
        kernel = device.kernel(("gpu_wmma_pack", self.word_terms), build)
        kernel(packed.size // (QUAD * _WARP), *matrix, *shape, *layout, packed.storage.data)
        return packed


class TensorCores(Wide):
    def __init__(self, job: Job, shape: Shape, teams: int) -> None:
        self.word_terms = 2 if job.precision == precision.MEDIUM else 1
        gates = [product.gates for stage in job.loop.stages for product in stage.matmuls]
        # So many units have whole runs of columns in every product, and no weights of zero take room on the chip.
        self.granule = max(QUAD, _FRAGMENT_LINES // math.gcd(_FRAGMENT_LINES, *gates))
        super().__init__(job, shape, teams)

    def tiling(self, product: Matmul, stage: Stage) -> Tiling:
        own = self.own(stage)
        fewest = ceil_div(product.gates * own, _FRAGMENT_LINES * (self.group // _WARP))
        options = [
            WarpTiling(product, stage.units, own, self.group, columns, word_terms=self.word_terms)
            for columns in range(fewest, max(fewest, self.shape.item_columns) + 1)
        ]
        return min(options, key=lambda tiling: tiling.instructions(self.rows))

    def keep_weights(self, busy_registers: int) -> None:
        busy = _WORKING_REGISTERS + busy_registers + max(len(stage.loads) for stage in self.loop.stages)
        busy += _COLUMN_REGISTERS * max(tiling.item_columns for tiling in self.tilings)
        self.tilings = settled(self.tilings, self.registers - busy, self.room - QUAD * self.chip_quads)

    def defines(self) -> dict[str, int]:
        return {**super().defines(), "WORD_TERMS": self.word_terms, "RUN_WORDS": _RUN_WORDS, "RUN_PITCH": _RUN_PITCH}

    def areas(self) -> dict[str, int]:
        """`staged` and `work` come first, since the tensor cores want them at multiples of 32 bytes."""
        areas = super().areas()
        runs = max(ceil_div(tiling.product.left.width, _RUN_WORDS * self.word_terms) for tiling in self.tilings)
        del areas["staged"]
        return {"staged": ((runs - 1) * self.rows + _FRAGMENT_LINES) * _RUN_PITCH, "work": areas.pop("work"), **areas}

    def multiplying_cycles(self, tiling: Tiling) -> int:
        return tiling.elements(tiling.quads) // _WORDS_TO_A_CYCLE

    def stage_left(self, text: LoopText, left: Ref) -> str:
        quads = ceil_div(left.width, _FRAGMENT_WORDS * self.word_terms) * _FRAGMENT_WORDS // QUAD
        batch = min(_BATCH_QUADS // self.word_terms, ceil_div(self.rows * quads, self.group))
        sizes = {**text.global_left(left), "ROW_QUADS": quads, "BATCH": batch}
        return source.fill("gpu/wmma_left", sizes=enumerators(sizes), left=text.address(left, "first_row"))

    def multiply(self, text: LoopText, number: int, results: str) -> str:
        sizes = enumerators(self.tilings[number].sizes())
        return source.fill("gpu/wmma_multiply", sizes=sizes, results=results, **text.places(number))

    def body(self, text: LoopText) -> str:
        return source.read("gpu/wmma") + super().body(text)

"""How a block's threads split a matmul, and where its weights are kept. kernels_cl/gpu/loop.cl describes the layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnx.backends.array import Array
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import Matmul
from rnnx.backends.runtime.packed_weights import pack_cached
from rnnx.backends.thresholds import gpu as thresholds

QUAD = 4  # elements that move in one vector load
_BANKS = 32  # of shared memory


class Tiling(NamedTuple):
    """The threads form `slices` slices of `slice_width`. Each slice covers all of the block's `columns`, and its own
    part of the inner dimension. A thread has `quads` quads of weights in each of its `thread_columns`."""

    matmul: Matmul
    units: int  # of the stage
    block_units: int
    block_size: int
    thread_columns: int
    k_tile_quads: int = 1  # `quads` is padded to a multiple of this
    register_quads: int = 0  # how many of the `quads` stay in registers...
    shared_quads: int = 0  # ...and in shared memory
    word_values: int = 0  # rounded values in 32 bits, on tensor cores

    @property
    def columns(self) -> int:
        return self.matmul.gates * self.block_units

    @property
    def min_thread_columns(self) -> int:
        """With fewer, one slice would need more threads than the block has."""
        return ceil_div(self.columns, self.block_size)

    @property
    def slice_width(self) -> int:
        return ceil_div(self.columns, self.thread_columns)

    @property
    def slices(self) -> int:
        return min(self.block_size // self.slice_width, ceil_div(self.matmul.left.width, QUAD))

    @property
    def k_tile_depth(self) -> int:
        """How much of the inner dimension the block covers with `k_tile_quads` for each thread."""
        return self.k_tile_quads * self.slices * QUAD

    @property
    def quads(self) -> int:
        return ceil_div(self.matmul.left.width, self.k_tile_depth) * self.k_tile_quads

    @property
    def global_quads(self) -> int:
        """How many of the `quads` are read from global memory at every step."""
        return self.quads - self.register_quads - self.shared_quads

    @property
    def sum_pitch(self) -> int:
        return self.block_size + self.slice_width % _BANKS

    def elements(self, quads: int) -> int:
        """How many of the block's weights make up so many of the `quads`."""
        return quads * QUAD * self.thread_columns * self.block_size

    def scratch_size(self, rows: int) -> int:
        """The shared memory in which the slices' sums are added up."""
        return rows * self.thread_columns * self.sum_pitch if self.slices > 1 else 0

    def instructions(self, rows: int) -> int:
        """Roughly, for one thread. More columns reuse each load of the left operand, but leave more sums to reduce."""
        multiplying = rows * self.quads * QUAD * (self.thread_columns + 1)
        if self.slices == 1:
            return multiplying
        reducing = rows * self.thread_columns + ceil_div(rows * self.columns, self.block_size) * self.slices
        return multiplying + 2 * reducing + thresholds.BLOCK_BARRIER_INSTRUCTIONS

    def sizes(self) -> dict[str, int]:
        """Under the names that the kernels use."""
        return {
            "COLUMNS": self.columns,
            "THREAD_COLUMNS": self.thread_columns,
            "SLICE_WIDTH": self.slice_width,
            "SLICES": self.slices,
            "QUADS": self.quads,
            "REGISTER_QUADS": self.register_quads,
            "SHARED_QUADS": self.shared_quads,
            "SUM_PITCH": self.sum_pitch,
        }

    def pack(self, device: KernelDevice, weight: Array, blocks: int) -> Array:
        """The weights in the order in which threads read them. For a parameter, that is cached until it is written."""

        def pack() -> Array:
            packed = device.empty((blocks, self.elements(self.quads)), weight.dtype)
            self._launch_pack(device, weight, packed)
            return packed

        return pack_cached([weight], (blocks, self), pack)

    def _pack_arguments(self, weight: Array, workers: int, packed: Array) -> tuple[Any, ...]:
        """Of the packing kernel. `workers` is the number of threads in a block, or on tensor cores that of warps."""
        matrix = (weight.storage.data, weight.offset + self.matmul.column * weight.strides[1], *weight.strides)
        shape = (self.matmul.left.width, self.matmul.gates, self.units, self.block_units)
        layout = (workers, self.slice_width, self.slices, self.thread_columns, self.quads)
        return (*matrix, *shape, *layout, packed.storage.data)

    def _launch_pack(self, device: KernelDevice, weight: Array, packed: Array) -> None:
        kernel = device.file_kernel("gpu/pack", weight.dtype)
        device.run_tasks(kernel, packed.size, packed.size, *self._pack_arguments(weight, self.block_size, packed))


def allocate_weights(tilings: Sequence[Tiling], registers: int, shared: int) -> list[Tiling]:
    """The tilings with as many weights as fit in a thread's `registers`, and then in the block's `shared` memory."""
    allocated = []
    for tiling in tilings:
        register_quads = min(tiling.quads, max(0, registers) // (QUAD * tiling.thread_columns))
        shared_quads = min(tiling.quads - register_quads, max(0, shared) // tiling.elements(1))
        registers -= register_quads * QUAD * tiling.thread_columns
        shared -= tiling.elements(shared_quads)
        allocated.append(tiling._replace(register_quads=register_quads, shared_quads=shared_quads))
    return allocated

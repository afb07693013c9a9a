"""What bounds a launch of a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from rnnx.backends.errors import DeviceError
from rnnx.backends.thresholds import cpu as thresholds
from rnnx.backends.thresholds import gpu as gpu_thresholds

# Of an array that a device allocates. Kernels index with ints, which may overshoot by a tile or a grid.
MAX_ELEMENTS = 2**31 - 2**25
LOOP_CAP = 65_535
MAX_BLOCKS = 65_535  # in a GPU's grid, on the oldest devices


class Limits(NamedTuple):
    cores: int
    vector_bytes: int
    group_size: int
    local_bytes: int
    allocation_bytes: int
    parameter_bytes: int
    loops_are_capped: bool  # a work-item silently leaves its loops after LOOP_CAP iterations in all
    item_registers: int = 184  # of 32 bits, that an item in a GPU's group of 256 can count on
    has_grid_barrier: bool = False  # grid_barrier(), in a kernel built with COOPERATIVE
    has_shuffles: bool = False  # between neighbouring threads, as kernels_cl/gpu/lanes.cl uses them
    shuffle_lanes: int = 1  # the threads that those reach in every kernel
    has_tensor_cores: bool = False  # for bfloat16 and TF32, as kernels_cl/gpu/wmma.cl uses them
    coherent: bool = False  # groups see each other's writes after an atomic operation, as a CPU's cores do
    cache_bytes: int = 512 << 10  # that a CPU's core has to itself
    vector_registers: int = 16  # of a CPU, at least
    bfloat16_pairs: str = ""  # a CPU's bfloat16 dot-product instructions, as kernels_cl/cpu/pairs.cl names them
    wake_macs: int = thresholds.DRIVER_WAKE_MACS  # the multiply-accumulates that are worth another core of a CPU
    wake_elements: int = thresholds.DRIVER_WAKE_ELEMENTS  # likewise, the elements of pointwise work
    wakes_serially: bool = False  # a launch wakes those cores one after another


class Kernel(Protocol):
    def __call__(self, groups: int, *arguments: object) -> None:
        """Queue `groups` work-groups."""


def launches(parts: int, multiplications_each: int, max_parts: int | None = None) -> Iterator[tuple[int, int]]:
    """Splits work into launches, and gives the (first part, number of parts) of each.

    The parts are blocks, unless `max_parts` gives the bound for another kind, such as steps.
    """
    within_watchdog = gpu_thresholds.MAX_MULTIPLICATIONS_PER_LAUNCH // max(multiplications_each, 1)
    each = max(1, min(max_parts or MAX_BLOCKS, within_watchdog))
    return ((first, min(each, parts - first)) for first in range(0, parts, each))


def index_type(reach: int) -> str:
    """The INDEX of a kernel whose offsets and counts go up to `reach`. A borrowed storage may have any size."""
    return "long" if reach > MAX_ELEMENTS else "int"


def beyond_32_bits(what: str) -> DeviceError:
    return DeviceError(
        f"An operation's sizes may be at most {MAX_ELEMENTS:,}, except on NumPy; got {what}. Work on a slice at a time."
    )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)

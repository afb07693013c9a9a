"""What a kernel needs in order to reduce across its threads with COMBINE_LANES. See kernels_cl/gpu/lanes.cl."""

from __future__ import annotations

from rnnx.backends.codegen import source
from rnnx.backends.codegen.launch import Limits


def text(limits: Limits) -> str:
    """The source that defines the macro."""
    return source.header({"SHUFFLES": int(limits.has_shuffles)}) + source.read("gpu/lanes")


def exchanged(limits: Limits, count: int, mask: int) -> int:
    """The elements of shared memory that it takes for each thread of the block."""
    return count if mask >= limits.shuffle_lanes else 0


def iterations(count: int, mask: int) -> int:
    """A bound on a thread's loop iterations in it."""
    return (count + 2) * ((1 << mask.bit_count()) + 7)

"""What a schedule decides for the device that has it. `cpu/` and `gpu/` each implement one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from rnnx.backends.array import Array, DType
from rnnx.backends.ir.loop import Loop, Steps

RunLoop = Callable[[Steps, Sequence[Array], Sequence[Array]], None]


class Schedule(Protocol):
    """How work is cut up for one kind of processor."""

    name: str
    group: int  # work-items in a group
    span: int  # neighbouring elements in a pointwise task
    own_math: tuple[str, ...]  # functions whose version in math/common.cl is the faster one

    def lanes(self, dtype: DType) -> int: ...

    def reduce_span(self, inner: int) -> int:
        """How many elements a work-item combines in one pass of a reduction."""

    def spread(self, tasks: int, elements: int) -> tuple[int, int]:
        """(work-groups, tasks per work-item), for tasks that touch `elements` in all."""

    def precision(self, allowed: str) -> str:
        """The precision of its matmuls: the one that is allowed, or a higher one where rounding would gain nothing."""

    def matmul(self, a: Array, b: Array, bias: Array | None) -> Array: ...

    def contract(self, a: Array, b: Array, summed: int) -> Array: ...

    def build_loop(self, loop: Loop, dtype: DType, level: str) -> RunLoop:
        """What runs the loop on (steps, slots, weights), at that precision. Raises DeviceError if the device cannot."""

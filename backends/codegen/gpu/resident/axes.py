"""How threads share one axis of a state."""

from __future__ import annotations

import math
from typing import NamedTuple

from rnnx.backends.codegen.gpu.strategies.tiling import QUAD
from rnnx.backends.codegen.launch import ceil_div


class AxisLayout(NamedTuple):
    """The threads, numbered `part * lanes + lane`, take turns to hold a `run` of neighbouring indices."""

    size: int
    lanes: int  # of one warp: a power of two
    parts: int  # warps

    @property
    def threads(self) -> int:
        return self.lanes * self.parts

    @property
    def registers(self) -> int:
        return ceil_div(self.size, self.threads)

    @property
    def run(self) -> int:
        return 1 if self.is_padded else math.gcd(self.registers, QUAD)

    @property
    def is_padded(self) -> bool:
        return self.size % self.threads != 0

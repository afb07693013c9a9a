"""The CPU schedule, where it can do better in the process than through a driver."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING

from rnnx.backends.array import DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.cpu.schedule import CpuSchedule
from rnnx.backends.codegen.launch import Kernel
from rnnx.backends.cpu.launches import NativeKernel

if TYPE_CHECKING:
    from rnnx.backends.cpu.device import CpuDevice

_EXPORT = "void shared_tile(const Tile *t, int rows, int vectors) { tile(t, rows, vectors); }\n"


class NativeSchedule(CpuSchedule):
    device: CpuDevice

    def __init__(self, device: CpuDevice) -> None:
        super().__init__(device)
        self._tiles: dict[tuple[DType, int], int] = {}  # their addresses, by the terms to a word

    def cores_for(self, work: int, least: int) -> int:
        # Helpers are called one by one, so the time is like work / cores + cores * least / 2.
        best = max(1, math.isqrt(2 * work // least))
        cores = self.device.limits.cores
        return cores if best >= cores else 1 << (best.bit_length() - 1)  # a power of two divides into teams

    def with_tile(self, name: str, body: str, dtype: DType, terms: int = 1, **defines: object) -> Kernel:
        """All kernels share one build of the tile, which would be most of each one's time to build."""
        kernel = super().with_tile(name, body, dtype, terms, TILE_IS_LINKED=1, **defines)
        if (dtype, terms) not in self._tiles:
            settings = {"LANES": self.lanes(dtype), **self.product_defines(terms)}
            tile = source.read("cpu/pairs") + source.read("cpu/tile") + _EXPORT
            text = source.assemble("cpu", tile, dtype, settings, libraries=["dialects/vector"])
            self._tiles[dtype, terms] = self.device.load("tile", text).address_of("shared_tile")
        native: NativeKernel = inspect.unwrap(kernel)
        native.library.set_pointer("rnnx_tile", self._tiles[dtype, terms])
        return kernel

"""The CPU schedule inside the process, where kernels can call one shared build of the micro-kernel."""

from __future__ import annotations

import functools
import inspect
from typing import Protocol, cast

from rnnx.backends.array import DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.cpu.contraction import CpuContractions
from rnnx.backends.codegen.cpu.matmul import CpuMatmul
from rnnx.backends.codegen.cpu.schedule import CpuSchedule
from rnnx.backends.codegen.launch import Kernel
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.cpu.compiler import Library
from rnnx.backends.cpu.launches import NativeKernel

_EXPORT = "void shared_tile(const Tile *t, int rows, int vectors) { tile(t, rows, vectors); }\n"
_EXPORT_CONTRACTION = """
void shared_contract(CONTRACTION_PARAMETERS)
{
    contract(table, batch, left, right, packed, result, add, part, parts, scratch);
}
void shared_pack_panel(PACK_PARAMETERS) { pack_panel(right, across, columns, down, depth, panel); }
"""


class _Loader(Protocol):
    def load(self, name: str, text: str) -> Library: ...


class _LinkedMatmul(CpuMatmul):
    """Links each kernel to one build of the micro-kernel, which would otherwise be most of its build time."""

    def __init__(self, device: Launcher) -> None:
        super().__init__(device)
        self._tile_addresses: dict[tuple[DType, int], int] = {}

    def _tile_address(self, dtype: DType, packing: int) -> int:
        if (dtype, packing) not in self._tile_addresses:
            defines = {"LANES": self.lanes(dtype), **self.defines(packing)}
            body = source.read("cpu/pairs") + source.read("cpu/tile") + _EXPORT
            text = source.assemble("cpu", body, dtype, defines, libraries=["dialects/vector"])
            library = cast(_Loader, self.device).load("tile", text)
            self._tile_addresses[dtype, packing] = library.address_of("shared_tile")
        return self._tile_addresses[dtype, packing]

    def compile_with_tile(self, name: str, body: str, dtype: DType, packing: int, **defines: object) -> Kernel:
        kernel = super().compile_with_tile(name, body, dtype, packing, TILE_IS_LINKED=1, **defines)
        native: NativeKernel = inspect.unwrap(kernel)
        native.library.set_pointer("rnnx_tile", self._tile_address(dtype, packing))
        return kernel


class _LinkedContractions(CpuContractions):
    """The same for `contract` and `pack_panel`."""

    def __init__(self, matmuls: CpuMatmul) -> None:
        super().__init__(matmuls)
        self._library = functools.cache(self._build)

    def _build(self, dtype: DType) -> Library:
        defines = {"LANES": self.matmuls.lanes(dtype), **self.matmuls.defines(1), **self.defines(), "TILE_IS_LINKED": 1}
        body = source.read("cpu/tile") + self.source() + _EXPORT_CONTRACTION
        text = source.assemble("cpu", body, dtype, defines, libraries=["dialects/vector"])
        return cast(_Loader, self.device).load("contraction", text)

    def compile(self, name: str, body: str, dtype: DType, packing: int = 1, **defines: object) -> Kernel:
        kernel = super().compile(name, body, dtype, packing, CONTRACTION_IS_LINKED=1, **defines)
        native: NativeKernel = inspect.unwrap(kernel)
        for function in ("contract", "pack_panel"):
            native.library.set_pointer(f"rnnx_{function}", self._library(dtype).address_of(f"shared_{function}"))
        return kernel


class NativeSchedule(CpuSchedule):
    matmul_type = _LinkedMatmul
    contractions_type = _LinkedContractions

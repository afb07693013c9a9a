"""The CPU schedule inside the process, where kernels can call one shared build of the micro-kernel."""

from __future__ import annotations

import inspect
from typing import Protocol, cast

from rnnx.backends.array import DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.cpu.matmul import CpuMatmul
from rnnx.backends.codegen.cpu.schedule import CpuSchedule
from rnnx.backends.codegen.launch import Kernel
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.cpu.compiler import Library
from rnnx.backends.cpu.launches import NativeKernel

_EXPORT = "void shared_tile(const Tile *t, int rows, int vectors) { tile(t, rows, vectors); }\n"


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


class NativeSchedule(CpuSchedule):
    matmul_type = _LinkedMatmul

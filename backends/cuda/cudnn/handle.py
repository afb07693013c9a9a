"""cuDNN's handle and workspace on one card."""

from __future__ import annotations

import functools
from ctypes import byref, c_void_p
from typing import Any

from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.cuda.card import Card
from rnnx.backends.cuda.cudnn import api
from rnnx.backends.errors import DeviceError


class Handle:
    """ctypes passes it as a cudnnHandle_t. `tf32` lets the layers that use it round their matmuls' operands."""

    def __init__(self, device: KernelDevice, card: Card, tf32: bool) -> None:
        self.device, self.card, self.tf32 = device, card, tf32
        number = api.library().cudnnGetVersion()
        self.version = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
        if number >= 91100 and card.capability < (7, 5):
            raise DeviceError(f"cuDNN {self.version} does not run on cards older than Turing; 9.10 was the last to")
        self.identity = f"{device.identity}|cuDNN {self.version}|{tf32}"
        self.tolerance = 1e-2 if tf32 else 1e-4
        self._as_parameter_ = pointer = c_void_p()
        with card.active("start cuDNN"):
            api.call("Create", byref(pointer))
            card.add_stream_listener(functools.partial(api.call, "SetStream", pointer))
            self.no_dropout = api.Descriptor("Dropout", "SetDropoutDescriptor", pointer, 0.0, None, 0, 0)
        self._workspace: tuple[int, Any] = (0, None)

    def workspace(self, size_bytes: int) -> tuple[int, int]:
        """(size, address) of a workspace. All calls share one, since they run in order on one stream."""
        if size_bytes >= self._workspace[0]:
            self._workspace = (0, None)  # frees the old one first
            self._workspace = size_bytes + 1, self.card.allocate(size_bytes + 1)
        return size_bytes, self._workspace[1].ptr

"""CLBlast's float32 matmul, where that library is installed."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
from ctypes import POINTER, c_float, c_int, c_size_t, c_void_p
from typing import Any

from rnnx.backends import debug
from rnnx.backends.array import Array
from rnnx.backends.device import Device
from rnnx.backends.errors import DeviceError
from rnnx.backends.opencl import drivers
from rnnx.backends.opencl.command_queue import CommandQueue
from rnnx.backends.runtime import recording

_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112  # from clblast_c.h
_MATRIX = (c_void_p, c_size_t, c_size_t)  # buffer, offset, leading dimension


def _matrix(array: Array) -> tuple[int, tuple[int, int, int]]:
    """CLBlast's transpose flag for a matrix, and its three arguments."""
    transpose, leading = (_PLAIN, array.strides[0]) if array.strides[1] == 1 else (_TRANSPOSED, array.strides[1])
    return transpose, (array.storage.data.int_ptr, array.offset, leading)


class CLBlast:
    name, tuned = "CLBlast", False

    def __init__(self, library: ctypes.CDLL, device: Device, commands: CommandQueue) -> None:
        self._device, self._commands = device, commands
        self._gemm = library.CLBlastSgemm
        self._gemm.restype = c_int
        self._gemm.argtypes = [
            *(c_int, c_int, c_int, c_size_t, c_size_t, c_size_t),
            *(c_float, *_MATRIX, *_MATRIX, c_float, *_MATRIX),
            *(POINTER(c_void_p), c_void_p),
        ]

    def __call__(self, a: Array, b: Array, out: Array, add: bool, level: str) -> None:
        submit = functools.partial(self._commands.submit, self._enqueue, add)
        recording.run_library(debug.timed(self.name, submit, self._device.synchronize), a, b, out)

    def _enqueue(self, queue: Any, add: bool, a: Array, b: Array, out: Array) -> Any:
        (a_op, left), (b_op, right) = _matrix(a), _matrix(b)
        sizes = (*out.shape, a.shape[1])
        operands = (1, *left, *right, add, *_matrix(out)[1])
        handle, event = c_void_p(queue.int_ptr), c_void_p()
        status = self._gemm(_ROW_MAJOR, a_op, b_op, *sizes, *operands, ctypes.byref(handle), ctypes.byref(event))
        if status:
            raise DeviceError(f"CLBlast's matmul of {a.shape} and {b.shape} failed with status {status}.")
        return drivers.pyopencl().Event.from_int_ptr(event.value, retain=False)


def load(device: Device, commands: CommandQueue) -> CLBlast | None:
    path = ctypes.util.find_library("clblast")
    try:
        return CLBlast(ctypes.CDLL(path), device, commands) if path else None
    except (OSError, AttributeError):
        return None

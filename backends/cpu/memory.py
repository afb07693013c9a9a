"""Host memory for kernels: aligned, and reused, since a fresh page costs more than the arithmetic on it."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array
from rnnx.backends.device import Device
from rnnx.backends.runtime.foreign import borrowed, bytes_at
from rnnx.backends.thresholds import cpu as thresholds

ALIGNMENT = 64  # of the widest vector, and of a cache line


class Buffer:
    """Bytes at an address. `memory` keeps their owner alive, whoever that is."""

    __slots__ = ("__weakref__", "address", "memory")

    def __init__(self, address: int, memory: memoryview) -> None:
        self.address = address
        self.memory = memory

    def __index__(self) -> int:
        return self.address


def borrow(device: Device, host: NDArray[Any]) -> Array:
    def buffer(start: int, size: int) -> Buffer:
        return Buffer(start, bytes_at(start, size, host).data)

    return borrowed(device, host, host.ctypes.data, ALIGNMENT, buffer)


class _Loan:
    """NumPy holds on to this, and so to the buffer. Its `memory` alone would not keep a block from the pool."""

    def __init__(self, array: Array) -> None:
        self._buffer, item = array.storage.data, array.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (self._buffer.address + array.offset * item, False),
            "shape": array.shape,
            "strides": tuple(stride * item for stride in array.strides),
            "typestr": array.dtype.str,
        }


def lend(array: Array) -> NDArray[Any]:
    return np.asarray(_Loan(array))


class Pool:
    """A caching allocator, with eight sizes to each power of two. It holds at most about twice the peak in use.

    A block comes back through a weak reference's callback, which is a list's `append`. That needs no lock, and runs
    no Python, in which a Ctrl-C could be lost as it is in a `__del__`.
    """

    def __init__(self) -> None:
        self._blocks: dict[weakref.ref[Buffer], tuple[int, memoryview]] = {}  # by their last buffer
        self._idle: dict[int, list[weakref.ref[Buffer]]] = collections.defaultdict(list)  # by size
        self._peak_bytes = 0
        self.held_bytes = 0

    def allocate(self, size: int) -> Buffer:
        """`size` bytes, or MemoryError."""
        return self.take(self.rounded(size))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def rounded(size: int) -> int:
        step = 1 << (size.bit_length() - 4) if size > 16 * ALIGNMENT else ALIGNMENT
        return size + -size % step

    def take(self, size: int) -> Buffer:
        """`allocate`, for a size that has been rounded."""
        idle = self._idle[size]
        try:
            block = self._blocks.pop(idle.pop())
        except IndexError:
            block = self._new_block(size)
        buffer = Buffer(block[0], block[1])
        self._blocks[weakref.ref(buffer, idle.append)] = block
        return buffer

    def _new_block(self, size: int) -> tuple[int, memoryview]:
        idle_bytes = sum(own * len(idle) for own, idle in self._idle.copy().items())
        self._peak_bytes = max(self._peak_bytes, self.held_bytes - idle_bytes + size)
        if self.held_bytes + size > 2 * self._peak_bytes + thresholds.POOL_SPARE_BYTES:
            self._release_idle()
        try:
            raw = np.empty(size + ALIGNMENT, np.uint8)
        except MemoryError:
            self._release_idle()
            raw = np.empty(size + ALIGNMENT, np.uint8)
        self.held_bytes += size
        base = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
        start = -base % ALIGNMENT
        return base + start, raw.data[start : start + size]

    def _release_idle(self) -> None:
        for size, idle in self._idle.copy().items():
            with contextlib.suppress(IndexError):  # another thread may take the last one
                while True:
                    del self._blocks[idle.pop()]
                    self.held_bytes -= size

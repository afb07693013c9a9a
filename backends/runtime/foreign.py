"""Working beside another library: in its memory, on its stream and on its threads."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array, DType, Shape, Storage

HOST_MEMORY, CUDA_MEMORY = 1, 2  # as DLPack numbers them
PINNED_MEMORY = (3, 11)  # the host's, as CUDA and ROCm lock it
MANAGED_MEMORY = 13  # CUDA's, which a card reads as its own


class ForeignContext(NamedTuple):
    """The stream and the threads on which another library runs its work. Each device uses the fields that apply."""

    stream: int  # CUDA's handle
    threads: int
    library: str  # a loaded file, through which its OpenMP runtime is found if it has one


class Allocator(Protocol):
    def empty(self, shape: Shape, dtype: DType) -> Array: ...


@functools.lru_cache(maxsize=256)
def _extent(shape: Shape, byte_strides: Shape, item: int) -> tuple[Shape, int, int]:
    """An array's strides in elements, and where its bytes begin and end, counting from its first element."""
    spans = [stride * (size - 1) for stride, size in zip(byte_strides, shape, strict=True)]
    lowest, highest = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    # An axis of one element may have any stride, even one that no argument of a kernel holds.
    extent = highest + item - lowest
    strides = tuple((stride if abs(stride) < extent else extent) // item for stride in byte_strides)
    return strides, lowest, highest + item


def borrowed(device: Allocator, ndarray: Any, address: int, alignment: int, data: Callable[[int, int], Any]) -> Array:
    """A view of the memory of NumPy's or CuPy's `ndarray`, whose first element is at `address`.

    Like any storage, its own starts at an aligned address, so perhaps a little before the array. `data(start, size)`
    makes the device's handle for `size` bytes from the address `start`.
    """
    item, shape = ndarray.dtype.itemsize, tuple(ndarray.shape)
    if not ndarray.size:
        return device.empty(shape, ndarray.dtype)
    strides, lowest, end = _extent(shape, tuple(ndarray.strides), item)
    start = lowest - (address + lowest) % alignment
    storage = Storage(device, data(address + start, end - start), (end - start) // item)
    return Array(storage, ndarray.dtype, shape, strides, -start // item)


def bytes_at(address: int, size: int, owner: object) -> NDArray[np.uint8]:
    """Of the host's memory. They keep their owner alive."""
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))

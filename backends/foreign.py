"""Working beside another library: in its memory, on its stream and on its threads."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array, Storage

if TYPE_CHECKING:
    from collections.abc import Callable

    from rnnx.backends.protocol import Device

HOST_MEMORY, CUDA_MEMORY = 1, 2  # as DLPack numbers them


class Neighbour(NamedTuple):
    """How the other library runs its own work just now. Each device heeds what concerns it."""

    stream: int  # CUDA's handle
    threads: int
    library: str  # a loaded file, through which its OpenMP runtime is found if it has one


def borrowed(device: Device, ndarray: Any, address: int, alignment: int, data: Callable[[int, int], Any]) -> Array:
    """A view of the memory of NumPy's or CuPy's `ndarray`, whose first element is at `address`.

    Like any storage, its own starts at an aligned address, so perhaps a little before the array. `data(shift, size)`
    makes the device's handle for `size` bytes that start `shift` bytes from the first element.
    """
    item, shape = ndarray.dtype.itemsize, tuple(ndarray.shape)
    if not ndarray.size:
        return device.empty(shape, ndarray.dtype)
    reaches = [stride * (size - 1) for stride, size in zip(ndarray.strides, shape, strict=True)]
    lowest, end = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + item
    start = lowest - (address + lowest) % alignment
    storage = Storage(device, data(start, end - start), (end - start) // item)
    return Array(storage, ndarray.dtype, shape, tuple(stride // item for stride in ndarray.strides), -start // item)


def bytes_around(host: NDArray[Any], shift: int, size: int) -> NDArray[np.uint8]:
    """`size` bytes from `shift` after the first element of `host`, which they keep alive."""
    interface = {"version": 3, "data": (host.ctypes.data + shift, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=host))

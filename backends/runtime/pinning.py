"""Runs operations on arrays whose sizes may be symbolic, and records nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray

from rnnx.backends.array import AnyDevice, Array, DType, Shape, Storage, dense_strides, plain
from rnnx.backends.runtime.recording import Recorder, ResultShapes, recorded_by
from rnnx.backends.symbolic import Symbolic, pinned
from rnnx.backends.symbolic.nested import replaced

R = TypeVar("R")


def _pinned_argument(value: Array | Symbolic) -> Any:
    return plain(value, pinned) if isinstance(value, Array) else pinned(value)


class PinningRecorder(Recorder):
    """For the work that a recording does only once, and for a graph that outlives a recording."""

    allocated = uploaded = written = ()

    def __init__(self) -> None:
        self.guards, self.checks, self.feeds = [], [], []

    def refuse(self, reason: str) -> None:
        """There is nothing to refuse."""

    def empty(self, device: AnyDevice, shape: Shape, dtype: DType) -> Array:
        shape = pinned(tuple(shape))
        size = math.prod(shape)
        return Array(Storage(device, device.allocate(size, dtype), size), dtype, shape, dense_strides(shape))

    def fill(self, array: Array, data: NDArray[Any]) -> None:
        array.device.write(array, pinned(data))

    def feed(self, device: AnyDevice, make: Callable[..., NDArray[Any]], shape: Shape | None) -> Array:
        array: Array = device.upload(make() if shape is None else make(pinned(shape)))
        return array

    def operate(self, function: Callable[..., R], arguments: tuple[Any, ...], shapes: ResultShapes) -> R:
        arguments = replaced(arguments, (Array, Symbolic), _pinned_argument)
        with recorded_by(None):
            return function(*arguments)

    def launch(self, kernel: Callable[..., None], arguments: tuple[Any, ...], is_kernel: bool = True) -> None:
        kernel(*pinned(arguments))

    def note_write(self, storage: Storage) -> None:
        """No replay repeats it."""

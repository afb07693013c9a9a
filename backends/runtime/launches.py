"""The launches that operations come to at one set of sizes. They hold the numbers of buffers, not their memory."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from rnnx.backends.array import AnyDevice, Array, DType, Shape, Storage, dense_strides
from rnnx.backends.runtime.recording import Recorder, ResultShapes

R = TypeVar("R")

RunLaunches = Callable[[Sequence[Any]], None]  # on these buffers. Several threads may call it at once


class Numbered(NamedTuple):
    """Stands for a buffer among a launch's arguments."""

    number: int


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]  # a kernel's start with its number of blocks
    seconds: float  # how long it kept the host busy
    is_kernel: bool  # or else a library's call

    def arguments_for(self, buffers: Sequence[Any]) -> list[Any]:
        return [buffers[x.number] if type(x) is Numbered else x for x in self.arguments]


def one_by_one(launches: Sequence[Launch]) -> RunLaunches:
    """The way that works on every device: Python makes the calls."""

    def run(buffers: Sequence[Any]) -> None:
        for launch in launches:
            launch.kernel(*launch.arguments_for(buffers))

    return run


class Packing(Protocol):
    """Packed weights that launches read: see `packed_weights.SharedPacking`."""

    sources: Sequence[Storage]
    launches: Sequence[Launch]  # which pack them again, into the same memory

    def refresh(self) -> None:
        """Runs the launches if a source has been written since they last ran."""


class LaunchRecorder(Recorder):
    """What an operation allocates and drops is scratch. Those buffers are numbered from `first_scratch` on."""

    def __init__(self, first_scratch: int = 0) -> None:
        self.launches: list[Launch] = []
        self.packings: dict[Packing, None] = {}  # an ordered set
        self.scratch_bytes: list[int] = []  # the most that any operation needs of each
        self._first_scratch = first_scratch
        self._numbered = 0  # launches
        self._made: dict[int, tuple[weakref.ref[Storage], Any, int]] = {}  # with the buffer and its bytes, by its id

    def empty(self, device: AnyDevice, shape: Shape, dtype: DType) -> Array:
        size = math.prod(shape)
        storage = Storage(device, device.allocate(size, dtype), size)
        self._made[id(storage.data)] = weakref.ref(storage), storage.data, size * dtype.itemsize
        return Array(storage, dtype, shape, dense_strides(shape))

    def fill(self, array: Array, data: NDArray[Any]) -> None:
        array.device.write(array, data)
        self._made.pop(id(array.storage.data), None)  # a constant, which the launches keep

    def feed(self, device: AnyDevice, make: Callable[..., NDArray[Any]], shape: Shape | None) -> Array:
        raise AssertionError("An operation takes what changes from call to call as an argument.")

    def operate(self, function: Callable[..., R], arguments: tuple[Any, ...], shapes: ResultShapes) -> R:
        return function(*arguments)

    def launch(self, kernel: Callable[..., None], arguments: tuple[Any, ...], is_kernel: bool = True) -> None:
        start = time.perf_counter()
        kernel(*arguments)
        self.launches.append(Launch(kernel, arguments, time.perf_counter() - start, is_kernel))

    def note_write(self, storage: Storage) -> None:
        """Of an operation's own array."""

    def end_operation(self, numbers: Mapping[int, int]) -> None:
        """Numbers the buffers of its launches. `numbers` has those of its arguments and results, by their ids."""
        numbered = {key: Numbered(number) for key, number in numbers.items()}
        dropped = [(size, key) for key, (alive, _, size) in self._made.items() if key not in numbers and not alive()]
        self.scratch_bytes += [0] * (len(dropped) - len(self.scratch_bytes))
        for index, (size, key) in enumerate(sorted(dropped, reverse=True)):
            numbered[key] = Numbered(self._first_scratch + index)
            self.scratch_bytes[index] = max(self.scratch_bytes[index], size)
        for index in range(self._numbered, len(self.launches)):
            kernel, arguments, seconds, is_kernel = self.launches[index]
            self.launches[index] = Launch(
                kernel, tuple([numbered.get(id(x), x) for x in arguments]), seconds, is_kernel
            )
        self._numbered, self._made = len(self.launches), {}

"""Records the operations that one thread gives a device, so that they can run again without the Python that chose them.

An array that the call made is a numbered buffer, and a replay gives it other memory. Older ones, such as parameters,
stay where they are. An upload is no command: it is a constant, or the host makes it again before each replay.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import AnyDevice, Array, DType, Shape, Storage, dense_strides, is_symbolic, next_serial, plain
from rnnx.backends.runtime.pinning import PinningRecorder
from rnnx.backends.runtime.recording import Recorder, ResultShapes, recorded_by
from rnnx.backends.symbolic import Scope, Size, Symbol, Symbolic, are_same, derive_object, value_of
from rnnx.backends.symbolic.nested import found_in, replaced
from rnnx.backends.symbolic.scope import Guard, inside, symbols_in, with_constants
from rnnx.backends.symbolic.source import Writer, Written

R = TypeVar("R")


def _plain_argument(value: Array | Symbolic) -> Any:
    return plain(value) if isinstance(value, Array) else value_of(value)


def _owns_storage(array: Array, since: int) -> bool:
    storage = array.storage
    return storage.serial > since and storage.size == array.size and array.contiguous and not array.offset


def exact(result: Any, since: int) -> Any:
    """An operation's result, in which each array is the whole of a storage that is newer than the serial `since`."""
    copies: list[tuple[Array, Array]] = []

    def owning(array: Array) -> Array:
        if _owns_storage(array, since):
            return array
        copies.append((array, array.device.empty(array.shape, array.dtype)))
        return copies[-1][1]

    result = replaced(result, Array, owning)
    if copies:
        copies[0][0].device.assign_many(copies)
    return result


class BufferSpec(NamedTuple):
    size: Any  # in elements
    dtype: DType


class View(Written):
    """An array among a command's arguments. Its `storage` is an older one, or the number of a buffer."""

    __slots__ = ("device", "dtype", "geometry", "size", "storage", "symbols")

    def __init__(self, storage: Storage | int, array: Array) -> None:
        self.storage, self.device, self.dtype = storage, array.device, array.dtype
        self.size, self.geometry = array.storage.size, (array.shape, array.strides, array.offset)
        self.symbols: Sequence[Symbol] = ()
        if not is_symbolic(array):
            return
        self.size, self.geometry = with_constants((self.size, self.geometry))
        if symbols_in(self.geometry):
            self.symbols = symbols_in((self.size, self.geometry))
        else:  # launches depend on a storage's size only for the width of their indices, and a recording's are narrow
            shape, strides, offset = self.geometry
            self.size = 1 + offset + sum(max((n - 1) * stride, 0) for n, stride in zip(shape, strides, strict=True))

    def array(self, buffers: Sequence[Any], size: int, geometry: tuple[Shape, Shape, int]) -> Array:
        storage = self.storage
        own = storage if isinstance(storage, Storage) else Storage(self.device, buffers[storage], size)
        return Array(own, self.dtype, *geometry)

    def constant_array(self, buffers: Sequence[Any]) -> Array:
        return self.array(buffers, self.size, self.geometry)

    def written_by(self, writer: Writer) -> str:
        if not self.symbols:
            return f"{writer.constant(self)}.constant_array(buffers)"
        return f"{writer.constant(self)}.array(buffers, {writer.text(self.size)}, {writer.text(self.geometry)})"


@dataclass
class Command:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # with a `View` for each array
    results: Sequence[int]  # the numbers of the buffers that it returns
    writes: Sequence[Storage]  # the older storages that it writes

    @functools.cached_property
    def views(self) -> list[View]:
        return found_in(self.arguments, View)

    @functools.cached_property
    def buffers(self) -> list[int]:
        """The numbers of all that it reads, writes or returns."""
        numbers = [view.storage for view in self.views if isinstance(view.storage, int)]
        return list(dict.fromkeys([*numbers, *self.results]))


class CommandRecorder(Recorder):
    """Each operation also runs at once, at this call's sizes. After a refusal, that is all that it does."""

    allocated: weakref.WeakKeyDictionary[Storage, int]  # with their numbers
    uploaded: weakref.WeakKeyDictionary[Storage, Storage]  # with the alias that the commands read
    written: weakref.WeakSet[Storage]
    guards_of_refusal: Sequence[Guard] | None = None  # those that came before it

    def __init__(self, watcher: Any = None, scope: Scope | None = None) -> None:
        self.watcher, self.scope = watcher, scope or Scope()
        self.device: AnyDevice = None
        self.aside = PinningRecorder()
        self.buffers: list[BufferSpec] = []
        self.arguments: list[int] = []  # the buffers that a replay is given
        self.overwritten: set[int] = set()  # those of them that it writes
        self.uploads: list[tuple[int, Any]] = []  # the buffers that are filled from a `HostArray`
        self.commands: list[Command] = []
        self.guards, self.checks, self.feeds = [], [], []
        self.allocated, self.uploaded = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
        self.written = weakref.WeakSet()
        self._writes: list[Storage] = []  # that the next command makes

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with inside(self.scope), recorded_by(self):
            yield

    @property
    def size_bytes(self) -> Any:
        """Of all that was allocated."""
        return sum(size * dtype.itemsize for size, dtype in self.buffers)

    def refuse(self, reason: str) -> None:
        if self.refusal is None:
            self.guards_of_refusal = list(self.scope.guards.values())
        super().refuse(reason)

    def use(self, device: AnyDevice) -> None:
        if self.device is None:
            self.device = device
        elif device is not self.device:
            self.refuse("it uses two devices")

    def _number(self, size: Any, dtype: DType) -> int:
        self.buffers.append(BufferSpec(size, dtype))
        return len(self.buffers) - 1

    def _adopt(self, device: AnyDevice, data: Any, shape: Shape, dtype: DType) -> Array:
        shape = with_constants(tuple(shape)) if Size in map(type, shape) else tuple(shape)
        storage = Storage(device, data, math.prod(shape))
        self.use(device)
        self.allocated[storage] = self._number(storage.size, dtype)
        return Array(storage, dtype, shape, dense_strides(shape))

    def add_argument(self, storage: Storage, dtype: DType) -> None:
        self.use(storage.device)
        self.allocated[storage] = self._number(storage.size, dtype)
        self.arguments.append(self.allocated[storage])

    def empty(self, device: AnyDevice, shape: Shape, dtype: DType) -> Array:
        return self._adopt(device, device.allocate(math.prod(value_of(tuple(shape))), dtype), shape, dtype)

    def fill(self, array: Array, data: NDArray[Any]) -> None:
        with recorded_by(None):
            array.device.write(plain(array), value_of(data))
        if isinstance(data, Symbolic) and data.scope is not None:
            self.uploads.append((self.allocated[array.storage], data))
        else:
            self.uploaded[array.storage] = plain(array).alias().storage

    def feed(self, device: AnyDevice, make: Callable[..., NDArray[Any]], shape: Shape | None) -> Array:
        feed = make if shape is None else derive_object(functools.partial, make, shape)
        with recorded_by(self.aside):
            array = device.upload(value_of(feed)())
        array = self._adopt(device, array.storage.data, array.shape if shape is None else shape, array.dtype)
        self.feeds.append((self.allocated[array.storage], feed))
        return array

    def view(self, array: Array) -> View:
        storage = array.storage
        self.use(storage.device)
        return View(self.uploaded.get(storage) or self.allocated.get(storage, storage), array)

    def _reference(self, value: Array | Symbolic | np.ndarray) -> Any:
        if isinstance(value, Array):
            return self.view(value)
        return value.copy() if isinstance(value, np.ndarray) else with_constants(value)

    def operate(self, function: Callable[..., R], arguments: tuple[Any, ...], shapes: ResultShapes) -> R:
        since = next_serial()
        with recorded_by(None):
            result = exact(function(*replaced(arguments, (Array, Symbolic), _plain_argument)), since)
        declared, numbers = iter(shapes(*arguments)), []

        def adopt(part: Array) -> Array:
            shape = next(declared)
            assert value_of(shape) == part.shape, function
            part = self._adopt(part.device, part.storage.data, shape, part.dtype)
            numbers.append(self.allocated[part.storage])
            return part

        adopted: R = replaced(result, Array, adopt)
        if self.refusal is None:
            references = replaced(arguments, (Array, Symbolic, np.ndarray), self._reference)
            self.commands.append(Command(function, references, numbers, self._writes))
            self._writes = []
        return adopted

    def launch(self, kernel: Callable[..., None], arguments: tuple[Any, ...], is_kernel: bool = True) -> None:
        self.refuse("it launches a kernel that is no part of an operation")
        kernel(*value_of(arguments))

    def note_write(self, storage: Storage) -> None:
        device = storage.device
        self.use(device)
        self.written.add(storage)
        if self.is_argument(storage):
            self.overwritten.add(self.allocated[storage])
        if storage not in self.allocated:
            self._writes.append(storage)
        elif (constant := self.uploaded.pop(storage, None)) is not None:  # each replay now starts it from a copy
            dtype = self.buffers[self.allocated[storage]].dtype
            with recorded_by(None):
                constant.data = device.copy(constant.whole(dtype)).storage.data
            device.assign(storage.whole(dtype), constant.whole(dtype))

    def is_argument(self, storage: Storage) -> bool:
        return self.allocated.get(storage) in self.arguments

    def is_temporary(self, storage: Storage) -> bool:
        """Whether each replay makes it anew."""
        number = self.allocated.get(storage)
        return number is not None and storage not in self.uploaded and number not in self.arguments

    def as_results(self, arrays: Sequence[Array], apart: bool = False) -> list[Array]:
        """Copies of those that a replay does not make anew. If `apart`, each is the whole of a storage of its own."""
        results, taken = [], set[Storage]()
        for array in arrays:
            storage = array.storage
            is_whole = are_same(array.offset, 0) and are_same(storage.size, array.size) and array.is_surely_dense
            if not self.is_temporary(storage) or (apart and (storage in taken or not is_whole)):
                array = storage.device.copy(array)
            taken.add(storage)
            results.append(array)
        return results

    def results(self, arrays: Sequence[Array]) -> list[View]:
        """For a `CommandBuffer`, of arrays from `as_results`. They keep no memory alive."""
        return [self.view(array) for array in arrays]

    @staticmethod
    def released(arrays: Sequence[Array]) -> list[Array]:
        """The same memory as a replay would return it: with plain sizes, and under storages of its own."""
        storages = {x.storage: Storage(x.device, x.storage.data, value_of(x.storage.size)) for x in arrays}
        return [Array(storages[x.storage], x.dtype, *value_of((x.shape, x.strides, x.offset))) for x in arrays]

    def detach_constants(self) -> None:
        """A constant that outlives the call gets memory of its own, since someone may write to it."""
        for storage, constant in list(self.uploaded.items()):
            dtype = self.buffers[self.allocated[storage]].dtype
            storage.data = storage.device.copy(constant.whole(dtype)).storage.data

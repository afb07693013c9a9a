"""Records the commands that one thread gives a device, so that they can run again without the Python that chose them.

A command holds raw buffers, never arrays or storages: a storage that outlives the recording is given another buffer.
An upload is not a command. Its contents are a constant of the recording, unless it was made by `upload_each_replay`.
"""

from __future__ import annotations

import functools
import math
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from rnnx.backends.array import Array, DType, Shape, Storage
from rnnx.backends.runtime.scopes import setting

Command = Callable[[], object]


class Memory(Protocol):
    """The part of a `Device` that a recording uses."""

    def empty(self, shape: Shape, dtype: DType) -> Array: ...
    def upload(self, data: NDArray[Any], /) -> Array: ...
    def write(self, array: Array, data: NDArray[Any], /) -> None: ...
    def assign_many(self, pairs: Sequence[tuple[Array, Array]], /) -> None: ...


class Packing(Protocol):
    """Packed weights that a recording reads: see `packed_weights.SharedPacking`."""

    sources: Sequence[Storage]
    commands: list[Command]  # which pack them again, into the same memory

    def refresh(self) -> None:
        """Runs the commands if a source has been written since they last ran."""


@dataclass(frozen=True, slots=True)
class Launch:
    """The command that runs a kernel. Any other command is a closure that calls a library."""

    kernel: Any
    arguments: tuple[Any, ...]  # the number of blocks first
    seconds: float  # how long it kept the host busy

    def __call__(self) -> None:
        self.kernel(*self.arguments)


class Input(NamedTuple):
    """A whole array that the commands read, and that is filled before each replay."""

    array: Array
    from_host: bool  # from a NumPy array of its shape and any dtype; otherwise from an array like it, of any strides


# Takes a source for each input, runs the commands, and returns a copy of each output.
Replay = Callable[[Sequence[Any]], list[Array]]


class Refusal(NamedTuple):
    reason: str  # completes "It cannot be replayed because ..."
    frames: Sequence[traceback.FrameSummary]


class Recorder:
    """Collects one recording. Before each replay, the host runs these, in this order:

    guards  each says whether the recording is still valid
    checks  each checks ids, and may raise; False means that only the device can find a bad one
    feeds   each has an effect on the host, and may return the new contents of the input that it is paired with
    """

    def __init__(self, watcher: Any, max_bytes: float = math.inf) -> None:
        self.watcher = watcher  # follows what lies above the device: tensors and modules
        self.device: Any = None
        self.refusal: Refusal | None = None
        self.commands: list[Command] = []
        self.guards: list[Callable[[], bool]] = []
        self.checks: list[Callable[[], bool]] = []
        self.feeds: list[tuple[Array | None, Callable[[], Any]]] = []
        self.bookkeeping: list[Callable[[], None]] = []  # the feeds whose effects no user can see
        self.packings: dict[Packing, None] = {}  # an ordered set
        self.allocated: weakref.WeakKeyDictionary[Storage, DType] = weakref.WeakKeyDictionary()  # while recording
        self.uploaded: weakref.WeakSet[Storage] = weakref.WeakSet()  # those of `allocated` that the host filled
        # The rest of `allocated`, as (buffer, elements, dtype) by the buffer's id. This keeps them all alive.
        self.temporaries: dict[int, tuple[Any, int, DType]] = {}
        self.written: weakref.WeakSet[Storage] = weakref.WeakSet()  # in place
        self.size_bytes, self.max_bytes = 0, max_bytes  # of everything allocated

    def refuse(self, reason: str) -> None:
        if self.refusal is None:
            self.refusal = Refusal(reason, traceback.extract_stack())
            self.commands.clear()
            self.temporaries.clear()

    def use(self, device: object) -> None:
        if self.device is None:
            self.device = device
        elif device is not self.device:
            self.refuse("it uses two devices")

    def add(self, device: object, command: Command) -> None:
        self.use(device)
        if self.refusal is None:
            self.commands.append(command)

    def note_allocation(self, array: Array) -> None:
        storage = array.storage
        self.use(storage.device)
        self.allocated[storage] = array.dtype
        self.size_bytes += storage.size * array.dtype.itemsize
        if self.refusal is None:
            self.temporaries[id(storage.data)] = storage.data, storage.size, array.dtype
        if self.size_bytes > self.max_bytes:
            self.refuse("its arrays are so large that Python is no part of its time")

    def note_read(self, array: Array, values: NDArray[Any]) -> None:
        self.refuse("it reads a tensor's values")

    def note_upload(self, storage: Storage) -> None:
        self.uploaded.add(storage)
        self.temporaries.pop(id(storage.data), None)

    def note_write(self, storage: Storage) -> None:
        self.use(storage.device)
        if storage in self.uploaded and storage not in self.written:
            # The upload is no longer a constant, so the first command of each replay restores it.
            device, whole = storage.device, storage.whole(self.allocated[storage])
            with unrecorded():
                original = device.copy(whole)
            device.assign(whole, original)
            if self.commands:
                self.commands.insert(0, self.commands.pop())
        self.written.add(storage)


class _Active(threading.local):
    recorder: Recorder | None = None


active = _Active()


def recorded_by(recorder: Recorder | None) -> setting:
    return setting(active, "recorder", recorder)


def unrecorded() -> setting:
    """A block for work that is done once, such as autotuning or making something that outlives the call."""
    return recorded_by(None)


def refuse(reason: str) -> None:
    """Marks the recording in progress, if there is one, as impossible to replay."""
    if active.recorder is not None:
        active.recorder.refuse(reason)


def run(device: object, command: Command) -> None:
    """Runs a library call, now and in every replay."""
    command()
    if active.recorder is not None:
        active.recorder.add(device, command)


def recordable(device: object, kernel: Callable[..., None]) -> Callable[..., None]:
    """`kernel`, wrapped so that each launch joins the recording in progress."""

    @functools.wraps(kernel, assigned=(), updated=())
    def launch(*arguments: object) -> None:
        recorder = active.recorder
        if recorder is None:
            kernel(*arguments)
            return
        start = time.perf_counter()
        kernel(*arguments)
        recorder.add(device, Launch(kernel, arguments, time.perf_counter() - start))

    return launch


def run_each_replay(effect: Callable[[], None]) -> None:
    """Runs an effect on the host, now and before every replay."""
    effect()
    if active.recorder is not None:
        active.recorder.feeds.append((None, effect))


def count_each_replay(count: Callable[[], None]) -> None:
    """`run_each_replay`, for a device's bookkeeping, which may also run for a replay whose results are discarded."""
    run_each_replay(count)
    if active.recorder is not None:
        active.recorder.bookkeeping.append(count)


def upload_each_replay(device: Memory, make: Callable[[], NDArray[Any]]) -> Array:
    """Uploads what `make` returns, now and before every replay."""
    recorder = active.recorder
    if recorder is None:
        return device.upload(make())
    with unrecorded():
        data = make()
    array = device.upload(data)
    recorder.uploaded.discard(array.storage)  # it is not a constant
    recorder.feeds.append((array.alias(), make))
    return array


def sequential_replay(
    device: Memory, commands: Sequence[Command], inputs: Sequence[Input], outputs: Sequence[Array]
) -> Replay:
    """The replay that works on every device: Python calls the commands one after another."""

    def replay(sources: Sequence[Any]) -> list[Array]:
        pairs = []
        for (array, from_host), source in zip(inputs, sources, strict=True):
            if from_host:
                device.write(array, source.astype(array.dtype, copy=False))
            else:
                pairs.append((source, array))
        device.assign_many(pairs)
        for command in commands:
            command()
        copies = [device.empty(output.shape, output.dtype) for output in outputs]
        device.assign_many(list(zip(outputs, copies, strict=True)))
        return copies

    return replay

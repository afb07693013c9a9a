"""Records what one thread asks of a device, so that it can be asked again without the Python that decided it.

A command holds buffers, never arrays or storages: a storage that outlives the recording is given another buffer.
An upload is not a command. It is a constant, unless it comes from `fed`.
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
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from rnnx.backends.runtime.scopes import setting

if TYPE_CHECKING:
    from rnnx.backends.array import Array, DType, Storage
    from rnnx.backends.device import Device
    from rnnx.backends.runtime.packed_weights import Preparation

Command = Callable[[], object]


@dataclass(frozen=True, slots=True)
class Launch:
    """The command that runs a kernel. Any other is a closure that calls a library."""

    kernel: Any
    arguments: tuple[Any, ...]  # the number of groups first
    seconds: float  # for which it held the host

    def __call__(self) -> None:
        self.kernel(*self.arguments)


class Input(NamedTuple):
    """A whole array that the commands read, and that is filled before each replay."""

    array: Array
    from_host: bool  # from a NumPy array of its shape and any dtype; otherwise from an array like it, of any strides


# Takes a source for each input, runs the commands, and returns a copy of each output.
Replay = Callable[[Sequence[Any]], list["Array"]]


class Refusal(NamedTuple):
    reason: str  # completes "It cannot be replayed because ..."
    frames: Sequence[traceback.FrameSummary]


class Recorder:
    """Before a replay, the host asks the guards, then runs the checks, and only then the feeds, which have effects."""

    def __init__(self, watcher: Any, most_bytes: float = math.inf) -> None:
        self.watcher = watcher  # of what lies above the device: tensors and modules
        self.device: Device | None = None
        self.refusal: Refusal | None = None
        self.commands: list[Command] = []
        self.guards: list[Callable[[], bool]] = []  # whether the recording still holds
        self.checks: list[Callable[[], bool]] = []  # may raise; False means that the device may note a fault
        self.feeds: list[tuple[Array | None, Callable[[], Any]]] = []  # in order, each with the input that it fills
        self.tallies: list[Callable[[], None]] = []  # a device's own bookkeeping, of which no user sees an effect
        self.preparations: dict[Preparation, None] = {}
        self.born: weakref.WeakKeyDictionary[Storage, DType] = weakref.WeakKeyDictionary()
        self.uploaded: weakref.WeakSet[Storage] = weakref.WeakSet()  # those among `born` that the host filled
        self.temporaries: dict[int, tuple[Any, int, DType]] = {}  # the others' buffers, by their ids, and sizes
        self.written: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.size_bytes, self.most_bytes = 0, most_bytes  # of the arrays that are born, all of which it keeps

    def refuse(self, reason: str) -> None:
        if self.refusal is None:
            self.refusal = Refusal(reason, traceback.extract_stack())
            self.commands.clear()
            self.temporaries.clear()

    def use(self, device: Device) -> None:
        if self.device is None:
            self.device = device
        elif device is not self.device:
            self.refuse("it uses two devices")

    def add(self, device: Device, command: Command) -> None:
        self.use(device)
        if self.refusal is None:
            self.commands.append(command)

    def note_birth(self, array: Array) -> None:
        self.use(array.device)
        self.born[array.storage] = array.dtype
        self.size_bytes += array.storage.size * array.dtype.itemsize
        if self.refusal is None:
            self.temporaries[id(array.storage.data)] = array.storage.data, array.storage.size, array.dtype
        if self.size_bytes > self.most_bytes:
            self.refuse("its arrays are so large that Python is no part of its time")

    def note_read(self, array: Array, values: NDArray[Any]) -> None:
        self.refuse("it reads a tensor's values")

    def note_upload(self, storage: Storage) -> None:
        self.uploaded.add(storage)
        self.temporaries.pop(id(storage.data), None)

    def note_write(self, storage: Storage) -> None:
        self.use(storage.device)
        if storage in self.uploaded and storage not in self.written:  # no longer a constant: each replay restores it
            device, whole = storage.device, storage.whole(self.born[storage])
            with unrecorded():
                original = device.copy(whole)
            device.assign(whole, original)
            self.commands[:] = [*self.commands[-1:], *self.commands[:-1]]
        self.written.add(storage)


class _Active(threading.local):
    recorder: Recorder | None = None


active = _Active()


def recorded_by(recorder: Recorder | None) -> setting:
    return setting(active, "recorder", recorder)


def unrecorded() -> setting:
    """For what happens once, such as a trial or the making of something that lasts."""
    return recorded_by(None)


def refuse(reason: str) -> None:
    """What is being recorded, if anything, cannot be replayed."""
    if active.recorder is not None:
        active.recorder.refuse(reason)


def run(device: Device, command: Command) -> None:
    """Run a library's call, now and in every replay."""
    command()
    if active.recorder is not None:
        active.recorder.add(device, command)


def recordable(device: Device, kernel: Callable[..., None]) -> Callable[..., None]:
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


def repeated(effect: Callable[[], None]) -> None:
    """Something that the host does, now and before every replay."""
    effect()
    if active.recorder is not None:
        active.recorder.feeds.append((None, effect))


def tallied(count: Callable[[], None]) -> None:
    """`repeated`, for what may also be done for a replay whose results are then thrown away."""
    repeated(count)
    if active.recorder is not None:
        active.recorder.tallies.append(count)


def fed(device: Device, make: Callable[[], NDArray[Any]]) -> Array:
    """An upload of what `make` returns, now and before every replay."""
    recorder = active.recorder
    if recorder is None:
        return device.upload(make())
    with unrecorded():
        data = make()
    array = device.upload(data)
    recorder.uploaded.discard(array.storage)  # it is no constant
    recorder.feeds.append((array.alias(), make))
    return array


def one_by_one(
    device: Device, commands: Sequence[Command], inputs: Sequence[Input], outputs: Sequence[Array]
) -> Replay:
    """The replay that every device can do."""

    def replay(sources: Sequence[Any]) -> list[Array]:
        jobs = []
        for (array, from_host), source in zip(inputs, sources, strict=True):
            if from_host:
                device.write(array, source.astype(array.dtype, copy=False))
            else:
                jobs.append((source, array))
        device.assign_many(jobs)
        for command in commands:
            command()
        copies = [device.empty(output.shape, output.dtype) for output in outputs]
        device.assign_many(list(zip(outputs, copies, strict=True)))
        return copies

    return replay

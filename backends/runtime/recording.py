"""What code that gives a device work tells the recording in progress on its thread, if there is one.

There are two kinds. `commands.CommandRecorder` records a call as device operations, whose sizes may be symbolic.
`launches.LaunchRecorder` notes the launches that some of those operations come to, at one set of sizes.
"""

from __future__ import annotations

import abc
import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from numpy.typing import NDArray

from rnnx.backends.array import AnyDevice, Array, DType, Shape, Storage
from rnnx.backends.runtime.scopes import setting

P = ParamSpec("P")
R = TypeVar("R")

ResultShapes = Callable[..., Sequence[Shape]]  # from an operation's arguments


class Refusal(NamedTuple):
    reason: str  # completes "It cannot be replayed because ..."
    frames: Sequence[traceback.FrameSummary]


class Recorder(abc.ABC):
    """Before each replay, the host runs these, in this order:

    guards  each says whether the recording is still valid
    checks  each is a symbol that checks ids, and may raise; False means that only the device can find a bad one
    feeds   each has an effect on the host, and may return the new contents of the buffer that it is paired with
    """

    guards: list[Callable[[], bool]]
    checks: list[Any]
    feeds: list[tuple[int | None, Callable[[], Any]]]
    allocated: Container[Storage]  # while recording
    uploaded: Container[Storage]  # those of `allocated` that the host filled with a constant
    written: Container[Storage]  # in place
    watcher: Any = None  # follows what lies above the device: tensors and modules
    aside: Recorder | None = None  # takes its place in `unrecorded` blocks
    refusal: Refusal | None = None
    graph_obstacle: Refusal | None = None  # a refusal that holds only if the results keep their graph

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or Refusal(reason, traceback.extract_stack())

    def is_argument(self, storage: Storage) -> bool:
        """Whether each replay is given it from outside."""
        return False

    def note_read(self, array: Array, values: NDArray[Any]) -> None:
        if self.watcher is None or not self.watcher.allows_read(array, values):
            self.refuse("it reads a tensor's values")

    @abc.abstractmethod
    def empty(self, device: AnyDevice, shape: Shape, dtype: DType) -> Array: ...

    @abc.abstractmethod
    def fill(self, array: Array, data: NDArray[Any]) -> None: ...

    @abc.abstractmethod
    def feed(self, device: AnyDevice, make: Callable[..., NDArray[Any]], shape: Shape | None) -> Array: ...

    @abc.abstractmethod
    def operate(self, function: Callable[..., R], arguments: tuple[Any, ...], shapes: ResultShapes) -> R: ...

    @abc.abstractmethod
    def launch(self, kernel: Callable[..., None], arguments: tuple[Any, ...], is_kernel: bool = True) -> None: ...

    @abc.abstractmethod
    def note_write(self, storage: Storage) -> None: ...


class _Active(threading.local):
    recorder: Recorder | None = None


active = _Active()


def recorded_by(recorder: Recorder | None) -> setting:
    return setting(active, "recorder", recorder)


def unrecorded() -> setting:
    """A block for work that is done once, such as autotuning or making something that outlives the call."""
    return recorded_by(active.recorder and active.recorder.aside)


def refuse(reason: str) -> None:
    """Marks the recording in progress, if there is one, as impossible to replay."""
    if active.recorder is not None:
        active.recorder.refuse(reason)


def refuse_keeping_graph(reason: str) -> None:
    """`refuse`, unless the backward pass is a part of the same recording, or there is none."""
    if active.recorder is not None:
        active.recorder.graph_obstacle = Refusal(reason, ())


def _no_results(*arguments: Any) -> Sequence[Shape]:
    return ()


def operation(shapes: ResultShapes = _no_results) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes a function one command of a recording. It gets plain sizes, and may branch on them as it likes.

    It must do nothing but give a device work. `shapes` takes the same arguments, and gives those of the new arrays that
    it returns, alone or in tuples, lists and dicts.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def recorded(*args: P.args, **kwargs: P.kwargs) -> R:
            recorder = active.recorder
            if recorder is None:
                return function(*args, **kwargs)
            return recorder.operate(
                function, inspect.signature(function).bind(*args, **kwargs).args if kwargs else args, shapes
            )

        return recorded

    return decorate


def recordable(kernel: Callable[..., None]) -> Callable[..., None]:
    """`kernel`, wrapped so that the recording in progress sees each launch."""

    @functools.wraps(kernel, assigned=(), updated=())
    def launch(*arguments: object) -> None:
        if active.recorder is None:
            kernel(*arguments)
        else:
            active.recorder.launch(kernel, arguments)

    return launch


def run_library(function: Callable[..., None], *arrays: Array | None) -> None:
    """`function(*arrays)`, which stands where a kernel would. A replay gives it other memory."""
    if active.recorder is None:
        function(*arrays)
        return
    views: list[Any] = [x and (x.device, x.storage.size, (x.dtype, x.shape, x.strides, x.offset)) for x in arrays]

    def on_buffers(*buffers: Any) -> None:
        pairs = zip(buffers, views, strict=True)
        with unrecorded():
            function(*[view and Array(Storage(view[0], buffer, view[1]), *view[2]) for buffer, view in pairs])

    active.recorder.launch(on_buffers, tuple(x and x.storage.data for x in arrays), is_kernel=False)


def run_each_replay(effect: Callable[[], None]) -> None:
    """Runs an effect on the host, now and before every replay."""
    effect()
    if active.recorder is not None:
        active.recorder.feeds.append((None, effect))


def upload_each_replay(device: AnyDevice, make: Callable[..., NDArray[Any]], shape: Shape | None = None) -> Array:
    """Uploads what `make` returns, now and before every replay. If its shape may vary, it is given that `shape`."""
    if active.recorder is not None:
        return active.recorder.feed(device, make, shape)
    array: Array = device.upload(make() if shape is None else make(shape))
    return array

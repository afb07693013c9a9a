"""One card's context and stream: making them current, copying to and from the card, and waiting for it."""

from __future__ import annotations

import atexit
import collections
import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array
from rnnx.backends.cuda import driver
from rnnx.backends.errors import DeviceError, OutOfMemoryError
from rnnx.backends.runtime import process, waiting
from rnnx.backends.thresholds import gpu as thresholds

_NOT_READY = 600  # cudaErrorNotReady

fork_guard = process.ForkGuard("CUDA")


def pointer(array: Array) -> Any:
    """A CuPy pointer to the array's first element, which keeps the memory alive."""
    return array.storage.data + array.offset * array.dtype.itemsize


class _Upload(NamedTuple):
    """A copy in flight. Its data waits in pinned memory until `event`, so that the host need not wait."""

    event: Any
    pinned: Any
    size_bytes: int


class _ThreadStream(threading.local):
    stream: Any = None  # instead of the default one


class _ForeignStream(NamedTuple):
    """Another library's stream, as CUDA's stream protocol has it."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class Card:
    """All work goes to `stream`. When that changes, the new stream first waits for the old one. So work always runs in
    the order in which it was queued, and all streams can share memory, workspaces and barrier counters."""

    def __init__(self, number: int, title: str) -> None:
        self.cupy, self._number, self.title = driver.cupy(), number, title
        self._thread = _ThreadStream()
        self._latest = self.cupy.cuda.Stream.null  # the stream that was last given work
        self._capturing: Any = None
        self._stream_listeners: list[Callable[[int], None]] = []
        self._lock = threading.RLock()  # cuDNN's handle and workspace are shared by all threads
        self._uploads: collections.deque[_Upload] = collections.deque()
        self._staged_bytes = 0
        atexit.register(self._at_exit)
        with self.active("report its limits"):
            self.properties = self.cupy.cuda.runtime.getDeviceProperties(number)
        self.capability: tuple[int, int] = self.properties["major"], self.properties["minor"]

    @property
    def stream(self) -> Any:
        """The calling thread's stream. The card must be active."""
        return self._capturing or self._thread.stream or self.cupy.cuda.Stream.null

    def _foreign_stream(self, address: int) -> Any:
        cuda = self.cupy.cuda
        if hasattr(cuda.Stream, "from_external"):  # since CuPy 14
            return cuda.Stream.from_external(_ForeignStream(address))
        return cuda.ExternalStream(address, self._number)

    @contextlib.contextmanager
    def on_stream(self, address: int) -> Iterator[None]:
        """Sends this thread's work to another library's stream."""
        with self.active("take another library's stream"):
            before, self._thread.stream = self._thread.stream, self._foreign_stream(address) if address else None
        try:
            yield
        finally:
            self._thread.stream = before

    def wait_for_callers_stream(self) -> None:
        """Makes later work wait for the stream that the caller has made current in CuPy, which `active` would hide."""
        fork_guard.check()
        theirs = self.cupy.cuda.get_current_stream(self._number)
        if theirs.ptr not in (0, self.stream.ptr):
            with self.active("wait for another stream"):
                self.stream.wait_event(theirs.record())

    def add_stream_listener(self, listener: Callable[[int], None]) -> None:
        """Calls `listener` with the stream's address now, and whenever that changes. cuDNN's handle needs this."""
        listener(self._latest.ptr)
        self._stream_listeners.append(listener)

    def _keep_order(self) -> None:
        stream = self.stream
        if stream.ptr != self._latest.ptr and not self._capturing:
            stream.wait_event(self._latest.record())
            self._latest = stream
            for listener in self._stream_listeners:
                listener(stream.ptr)

    @contextlib.contextmanager
    def active(self, doing: str) -> Iterator[None]:
        """Makes this card and its stream current, and turns CuPy's errors into ours.

        Since CUDA 12, choosing a card opens a context on it. A thread that has used none reports card 0, so going back
        to that, as CuPy's `with Device` does, would cost every MPI rank a context there. Such a thread stays here.
        """
        fork_guard.check()
        cuda = self.cupy.cuda
        try:
            before = cuda.runtime.getDevice() if cuda.driver.ctxGetCurrent() else None
            if before != self._number:
                cuda.runtime.setDevice(self._number)
            try:
                with self._lock, self.stream:
                    self._keep_order()
                    yield
            finally:
                if before not in (None, self._number):
                    cuda.runtime.setDevice(before)
        except DeviceError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(
                f"{self.title} is out of memory ({error}). Use a smaller batch or shorter sequences."
            ) from error
        except RuntimeError as error:
            raise DeviceError(f"{self.title} could not {doing}: {error}") from error

    def allocate(self, size_bytes: int) -> Any:
        """A MemoryPointer from CuPy's pool."""
        with self.active("allocate memory"):
            return self.cupy.cuda.alloc(size_bytes)

    def capture(self, launch: Callable[[], None]) -> Any:
        """A graph of the kernels that `launch` queues, which do not run. The default stream cannot capture."""
        with self.active("capture a graph"):
            self._capturing = self.cupy.cuda.Stream(non_blocking=True)
            try:
                self.stream.begin_capture()
                try:
                    launch()
                finally:
                    graph = self.stream.end_capture()
            finally:
                self._capturing = None
        return graph

    def _pending(self, event: Any) -> bool:
        """CuPy's `done` would stay false for ever after a kernel's fault."""
        return bool(self.cupy.cuda.runtime.eventQuery(event.ptr) == _NOT_READY)

    def _wait_for(self, event: Any, timeout: float = math.inf) -> bool:
        """Other threads may use the card meanwhile. The result is False if the time ran out."""

        def is_done() -> bool:
            with self.active("finish its work"):
                if self._pending(event):
                    return False
                event.synchronize()  # which raises a kernel's fault
                return True

        return waiting.wait_until(is_done, timeout)

    def finish(self, timeout: float = math.inf) -> bool:
        with self.active("finish its work"):
            event = self.stream.record()
        return self._wait_for(event, timeout)

    def _at_exit(self) -> None:
        """Freeing memory waits for the card, so a process that Ctrl-C has stopped would linger."""
        with contextlib.suppress(DeviceError):
            if fork_guard.inherited or not self.finish(thresholds.CUDA_EXIT_WAIT_SECONDS):
                process.abandon((self, self.cupy.get_default_memory_pool()))

    def _upload_to_wait_for(self) -> Any:
        """The event after which the uploads in flight are within their bound, or None if they are now."""
        excess, event = self._staged_bytes - thresholds.CUDA_MAX_STAGED_BYTES, None
        for upload in self._uploads:
            if excess <= 0:
                break
            excess, event = excess - upload.size_bytes, upload.event
        return event

    def _stage(self, chunks: Sequence[tuple[Any, NDArray[np.uint8]]]) -> None:
        """Queues the copy of each chunk to its target, from one buffer of pinned memory."""
        size_bytes = sum(len(chunk) for _, chunk in chunks)
        with self.active("copy from the host"):
            while self._uploads and not self._pending(self._uploads[0].event):
                self._staged_bytes -= self._uploads.popleft().size_bytes
            pinned, start = self.cupy.cuda.alloc_pinned_memory(size_bytes), 0
            staging = np.frombuffer(pinned, np.uint8, size_bytes)
            for target, chunk in chunks:
                staging[start : start + len(chunk)] = chunk
                target.copy_from_host_async(pinned.ptr + start, len(chunk), self.stream)
                start += len(chunk)
            self._uploads.append(_Upload(self.stream.record(), pinned, size_bytes))
            self._staged_bytes += size_bytes
            event = self._upload_to_wait_for()
        if event is not None:
            self._wait_for(event)

    def copy_in(self, copies: Sequence[tuple[Any, NDArray[Any]]]) -> None:
        """Queues an upload for each (target, data). It waits only if too many bytes are already in flight."""
        chunks: list[tuple[Any, NDArray[np.uint8]]] = []
        room = buffer_bytes = thresholds.CUDA_STAGING_BUFFER_BYTES
        for target, data in copies:
            source = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
            for start in range(0, len(source), buffer_bytes):
                chunk = source[start : start + buffer_bytes]
                if len(chunk) > room:
                    self._stage(chunks)
                    chunks, room = [], buffer_bytes
                chunks.append((target + start, chunk))
                room -= len(chunk)
        if chunks:
            self._stage(chunks)

    def copy_out(self, source: Any, result: NDArray[Any]) -> None:
        self.finish()  # the copy would wait too, but Ctrl-C could not interrupt it
        with self.active("copy to the host"):
            source.copy_to_host(result.ctypes.data, result.nbytes)

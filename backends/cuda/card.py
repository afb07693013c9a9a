"""One card's context and stream: making them current, copying to them, and waiting for them."""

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

STAGED_BYTES = 256 << 20  # of uploads in flight. They wait in pinned memory, so that the host need not.
_BLOCK_BYTES = 16 << 20  # so that the pool of pinned memory holds few sizes, and no huge block
_NOT_READY = 600  # cudaErrorNotReady
_SECONDS_AT_EXIT = 1.0

fork_guard = process.ForkGuard("CUDA")


def pointer(array: Array) -> Any:
    """To its first element. It keeps the memory alive."""
    return array.storage.data + array.offset * array.dtype.itemsize


class _Upload(NamedTuple):
    event: Any
    pinned: Any
    size_bytes: int


class _Choice(threading.local):
    stream: Any = None  # instead of the default one


class _Handle(NamedTuple):
    """Another library's stream, as CUDA's stream protocol has it."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class Card:
    """All work goes to `stream`. It runs in the order in which it was queued, even where that moves to another stream,
    so memory, workspaces and barriers' counters can serve all streams alike."""

    def __init__(self, number: int, title: str) -> None:
        self._cupy, self._number, self._title = driver.cupy(), number, title
        self._choice = _Choice()
        self._latest = self._cupy.cuda.Stream.null  # the stream that was last given work
        self._capturing: Any = None
        self._followers: list[Callable[[int], None]] = []
        self._lock = threading.RLock()  # cuDNN's handle and workspace are shared by all threads
        self._uploads: collections.deque[_Upload] = collections.deque()
        self._staged_bytes = 0
        atexit.register(self._leave)

    @property
    def stream(self) -> Any:
        """For a thread in which the card is active."""
        return self._capturing or self._choice.stream or self._cupy.cuda.Stream.null

    def _foreign_stream(self, address: int) -> Any:
        cuda = self._cupy.cuda
        if hasattr(cuda.Stream, "from_external"):  # since CuPy 14
            return cuda.Stream.from_external(_Handle(address))
        return cuda.ExternalStream(address, self._number)

    @contextlib.contextmanager
    def on_stream(self, address: int) -> Iterator[None]:
        """This thread's work goes to another library's stream."""
        with self.active("take another library's stream"):
            before, self._choice.stream = self._choice.stream, self._foreign_stream(address) if address else None
        try:
            yield
        finally:
            self._choice.stream = before

    def follow_callers_stream(self) -> None:
        """Later work waits for the stream that the caller has made current in CuPy, which `active` would hide."""
        fork_guard.check()
        theirs = self._cupy.cuda.get_current_stream(self._number)
        if theirs.ptr not in (0, self.stream.ptr):
            with self.active("wait for another stream"):
                self.stream.wait_event(theirs.record())

    def tell_of_streams(self, follower: Callable[[int], None]) -> None:
        """For a library that keeps a stream of its own: it is told the address now, and whenever that changes."""
        follower(self._latest.ptr)
        self._followers.append(follower)

    def _keep_order(self) -> None:
        stream = self.stream
        if stream.ptr != self._latest.ptr and not self._capturing:
            stream.wait_event(self._latest.record())
            self._latest = stream
            for follower in self._followers:
                follower(stream.ptr)

    @contextlib.contextmanager
    def active(self, doing: str) -> Iterator[None]:
        """Makes this card and its stream current, and turns CuPy's errors into ours.

        Since CUDA 12, choosing a card opens a context on it. A thread that has used none reports card 0, so going back
        to that, as CuPy's `with Device` does, would cost every MPI rank a context there. Such a thread stays here.
        """
        fork_guard.check()
        cuda = self._cupy.cuda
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
                f"{self._title} is out of memory ({error}). Use a smaller batch or shorter sequences."
            ) from error
        except RuntimeError as error:
            raise DeviceError(f"{self._title} could not {doing}: {error}") from error

    def capture(self, launch: Callable[[], None]) -> Any:
        """A graph of the kernels that `launch` queues, which do not run. The default stream cannot capture."""
        with self.active("capture a graph"):
            self._capturing = self._cupy.cuda.Stream(non_blocking=True)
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
        return bool(self._cupy.cuda.runtime.eventQuery(event.ptr) == _NOT_READY)

    def _wait_for(self, event: Any, timeout: float = math.inf) -> bool:
        """Other threads may use the card meanwhile. The result is False if the time ran out."""

        def over() -> bool:
            with self.active("finish its work"):
                if self._pending(event):
                    return False
                event.synchronize()  # which raises a kernel's fault
                return True

        return waiting.wait_until(over, timeout)

    def finish(self, timeout: float = math.inf) -> bool:
        with self.active("finish its work"):
            event = self.stream.record()
        return self._wait_for(event, timeout)

    def _leave(self) -> None:
        """Freeing memory waits for the card, so a process that Ctrl-C has stopped would linger."""
        with contextlib.suppress(DeviceError):
            if fork_guard.inherited or not self.finish(_SECONDS_AT_EXIT):
                process.abandon((self, self._cupy.get_default_memory_pool()))

    def _overdue(self) -> Any:
        """The event after which no more than STAGED_BYTES are in flight, or None if that is so now."""
        excess, event = self._staged_bytes - STAGED_BYTES, None
        for upload in self._uploads:
            if excess <= 0:
                break
            excess, event = excess - upload.size_bytes, upload.event
        return event

    def _stage(self, pieces: Sequence[tuple[Any, NDArray[np.uint8]]]) -> None:
        """Queues the copy of each piece to its target, from one block of pinned memory."""
        size_bytes = sum(len(piece) for _, piece in pieces)
        with self.active("copy from the host"):
            while self._uploads and not self._pending(self._uploads[0].event):
                self._staged_bytes -= self._uploads.popleft().size_bytes
            pinned, start = self._cupy.cuda.alloc_pinned_memory(size_bytes), 0
            block = np.frombuffer(pinned, np.uint8, size_bytes)
            for target, piece in pieces:
                block[start : start + len(piece)] = piece
                target.copy_from_host_async(pinned.ptr + start, len(piece), self.stream)
                start += len(piece)
            self._uploads.append(_Upload(self.stream.record(), pinned, size_bytes))
            self._staged_bytes += size_bytes
            overdue = self._overdue()
        if overdue is not None:
            self._wait_for(overdue)

    def copy_in(self, copies: Sequence[tuple[Any, NDArray[Any]]]) -> None:
        """Each (target, data). This waits only if the card is STAGED_BYTES of uploads behind."""
        pieces: list[tuple[Any, NDArray[np.uint8]]] = []
        room = _BLOCK_BYTES
        for target, data in copies:
            source = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
            for start in range(0, len(source), _BLOCK_BYTES):
                piece = source[start : start + _BLOCK_BYTES]
                if len(piece) > room:
                    self._stage(pieces)
                    pieces, room = [], _BLOCK_BYTES
                pieces.append((target + start, piece))
                room -= len(piece)
        if pieces:
            self._stage(pieces)

    def copy_out(self, source: Any, result: NDArray[Any]) -> None:
        self.finish()  # the copy would wait too, but deaf to Ctrl-C
        with self.active("copy to the host"):
            source.copy_to_host(result.ctypes.data, result.nbytes)

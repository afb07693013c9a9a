"""The commands in flight on a device's queue, and every wait for them.

A call that blocks in the driver is the quickest way to wait, and takes no core from a CPU's kernels. But it does not
hear Ctrl-C. So a wait that is expected to be long, or has proved so, polls instead. Any other blocks over no more
than a few launches at a time, each of which the schedules keep short.
"""

from __future__ import annotations

import atexit
import collections
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from rnnx.backends.opencl import drivers
from rnnx.backends.runtime import process
from rnnx.backends.runtime.waiting import wait_until

DEPTH = 256  # commands in flight, past which the host waits for the older half
_STRIDE = 4  # commands that one blocking call may span
_LONG_SECONDS = 0.2  # a wait that has lasted this long loses nothing by polling
_LONG_MULTIPLICATIONS = 1 << 33  # which take a CPU about that long
_GRACE_SECONDS = 0.5  # that an exit gives to work whose results nobody will read


def _has_ended(event: Any) -> bool:
    return bool(event.command_execution_status <= 0)  # complete, or failed


class Commands:
    def __init__(self, queue: Any, flushes: bool) -> None:
        """`flushes` hands each command to the device by itself, at once."""
        self._queue, self._flushes = queue, flushes
        self._events: collections.deque[Any] = collections.deque()
        self.multiplications = 0  # in the work queued since the queue was last empty, as far as they are known
        self._lock = threading.Lock()  # a kernel's arguments are shared by all threads
        atexit.register(self._leave)

    def __len__(self) -> int:
        return len(self._events)

    def submit(self, enqueue: Callable[..., Any], *arguments: object) -> None:
        """`enqueue(queue, *arguments)` returns an event, without waiting for it."""
        drivers.fork_guard.check()
        with self._lock:
            self._events.append(enqueue(self._queue, *arguments))
            if self._flushes:
                self._queue.flush()
            if len(self._events) >= DEPTH:
                self._wait(DEPTH // 2)

    def complete(self, call: Callable[[Any], object]) -> None:
        """`call(queue)` blocks until all the commands are done, and perhaps one of its own."""
        drivers.fork_guard.check()
        with self._lock:
            self._wait(0 if self.multiplications > _LONG_MULTIPLICATIONS else _STRIDE)
            call(self._queue)
            if self._flushes and self._events:  # Rusticl's `finish` passes over what has already been flushed
                self._events[-1].wait()
            self._events.clear()
            self.multiplications = 0

    def _wait(self, spared: int) -> None:
        """Until at most `spared` commands are left."""
        events, start = self._events, time.perf_counter()
        while len(events) > spared:
            waited = time.perf_counter() - start
            if waited > _LONG_SECONDS or self.multiplications > _LONG_MULTIPLICATIONS:
                self._queue.flush()
                wait_until(functools.partial(_has_ended, events[-1 - spared]), waited=max(waited, _LONG_SECONDS))
            passed = [events.popleft() for _ in range(min(_STRIDE, len(events) - spared))]
            passed[-1].wait()

    def _leave(self) -> None:
        """Drivers crash when they are unloaded with work in flight."""
        if drivers.fork_guard.inherited:
            return
        self._queue.flush()
        ends_soon = not self._events or wait_until(functools.partial(_has_ended, self._events[-1]), _GRACE_SECONDS)
        if ends_soon or not process.abandon(self):
            self._queue.finish()
            if self._events:
                self._events[-1].wait()

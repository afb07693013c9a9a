"""The commands in flight on a device's queue, and every wait for them.

A call that blocks in the driver is the quickest way to wait, and takes no core from a CPU's kernels. But Ctrl-C
cannot interrupt it. So a wait that is expected to be long, or has already been long, polls instead. Every other wait
blocks for a few launches at a time, and the schedules keep each launch short.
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
from rnnx.backends.thresholds import gpu as thresholds


def _has_ended(event: Any) -> bool:
    return bool(event.command_execution_status <= 0)  # complete, or failed


class CommandQueue:
    def __init__(self, queue: Any, flushes: bool) -> None:
        """With `flushes`, the queue is flushed after every command."""
        self._queue, self._flushes = queue, flushes
        self._events: collections.deque[Any] = collections.deque()
        self.multiplications = 0  # in the work queued since the queue was last empty, as far as they are known
        self._lock = threading.Lock()  # a kernel's arguments are shared by all threads
        atexit.register(self._at_exit)

    def __len__(self) -> int:
        return len(self._events)

    def submit(self, enqueue: Callable[..., Any], *arguments: object) -> None:
        """`enqueue(queue, *arguments)` returns an event, without waiting for it."""
        drivers.fork_guard.check()
        with self._lock:
            self._events.append(enqueue(self._queue, *arguments))
            if self._flushes:
                self._queue.flush()
            if len(self._events) >= thresholds.OPENCL_QUEUE_DEPTH:
                self._wait(thresholds.OPENCL_QUEUE_DEPTH // 2)

    def complete(self, call: Callable[[Any], object]) -> None:
        """`call(queue)` blocks until all the commands are done, and perhaps one of its own."""
        drivers.fork_guard.check()
        with self._lock:
            self._wait(0 if self._has_long_work() else thresholds.OPENCL_COMMANDS_PER_WAIT)
            call(self._queue)
            if self._flushes and self._events:  # Rusticl's `finish` does not wait for what has already been flushed
                self._events[-1].wait()
            self._events.clear()
            self.multiplications = 0

    def _has_long_work(self) -> bool:
        return self.multiplications > thresholds.OPENCL_LONG_WAIT_MULTIPLICATIONS

    def _wait(self, remaining: int) -> None:
        """Waits until at most `remaining` commands are in flight."""
        long_wait = thresholds.OPENCL_LONG_WAIT_SECONDS
        events, start = self._events, time.perf_counter()
        while len(events) > remaining:
            waited = time.perf_counter() - start
            if waited > long_wait or self._has_long_work():
                self._queue.flush()
                wait_until(functools.partial(_has_ended, events[-1 - remaining]), waited=max(waited, long_wait))
            count = min(thresholds.OPENCL_COMMANDS_PER_WAIT, len(events) - remaining)
            oldest = [events.popleft() for _ in range(count)]
            oldest[-1].wait()

    def _at_exit(self) -> None:
        """Drivers crash when they are unloaded with work in flight."""
        if drivers.fork_guard.inherited:
            return
        self._queue.flush()
        timeout = thresholds.OPENCL_EXIT_WAIT_SECONDS
        ends_soon = not self._events or wait_until(functools.partial(_has_ended, self._events[-1]), timeout)
        if ends_soon or not process.abandon(self):
            self._queue.finish()
            if self._events:
                self._events[-1].wait()

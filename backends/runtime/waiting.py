"""Waits that a user can see and stop: for a device's work, and for its compiler."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rnnx.backends import debug
from rnnx.backends.thresholds import host as thresholds

_NOTICE_SECONDS = 1.0  # of building in all, after which a terminal is told
_PROGRESS_SECONDS = 0.5  # between two updates of its line of progress


def wait_until(done: Callable[[], bool], timeout: float = math.inf, waited: float = 0.0) -> bool:
    """Unlike a driver's own wait, this one is interrupted by Ctrl-C. The result is False if the time ran out.

    It spins at first, and then sleeps for a hundredth of the wait so far, of which `waited` came before this call.
    """
    start = time.perf_counter() - waited
    while not done():
        elapsed = time.perf_counter() - start
        if elapsed > timeout:
            return False
        if elapsed > thresholds.WAIT_SPIN_SECONDS:
            time.sleep(min(elapsed / 100, thresholds.WAIT_MAX_SLEEP_SECONDS))
    return True


class _BuildNotice:
    """Once builds have taken a while in all, a terminal is told why, and then has a line of progress during each."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._kernels = 0
        self._given = False

    def _show(self, device: object, start: float, finished: threading.Event) -> None:
        line, delay = "", _NOTICE_SECONDS - self._seconds
        with contextlib.suppress(OSError, ValueError):  # the terminal may have gone
            if delay > 0 and finished.wait(delay):
                return
            if not self._given:
                self._given = True
                print(f"rnnx is building kernels for {device}. They are kept for later runs.", file=sys.stderr)
            while not line or not finished.wait(_PROGRESS_SECONDS):
                line = f"Kernel {self._kernels + 1}, {self._seconds + time.perf_counter() - start:.0f} s so far"
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def around(self, device: object) -> Iterator[None]:
        """Surrounds a build."""
        if not (sys.stderr and sys.stderr.isatty()):
            yield
            return
        start, finished = time.perf_counter(), threading.Event()
        display = threading.Thread(target=self._show, args=(device, start, finished), daemon=True)
        display.start()
        try:
            yield
        finally:
            finished.set()
            display.join()
            self._seconds += time.perf_counter() - start
            self._kernels += 1


showing_progress = _BuildNotice().around


@contextlib.contextmanager
def building(device: object, name: str, reason: str) -> Iterator[None]:
    """Surrounds the build of the kernel `name`. `reason` is why the cache could not supply it."""
    start = time.perf_counter()
    with showing_progress(device):
        yield
    if "cache" in debug.topics:
        debug.report("cache", f"built {name} for {device} in {time.perf_counter() - start:.2f} s: {reason}")

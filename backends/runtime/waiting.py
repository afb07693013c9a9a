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
    def __init__(self) -> None:
        self._seconds = 0.0
        self._given = False

    def _give(self, device: object) -> None:
        if not self._given:
            self._given = True
            print(f"rnnx is building kernels for {device}. They are kept for later runs.", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def around(self, device: object) -> Iterator[None]:
        """Surrounds a build. Once builds have taken a while in all, a terminal is told."""
        if self._given or not (sys.stderr and sys.stderr.isatty()):
            yield
            return
        start = time.perf_counter()
        timer = threading.Timer(_NOTICE_SECONDS - self._seconds, self._give, [device])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._seconds += time.perf_counter() - start


_notice = _BuildNotice()


@contextlib.contextmanager
def building(device: object, name: str, reason: str) -> Iterator[None]:
    """Surrounds the build of the kernel `name`. `reason` is why the cache could not supply it."""
    start = time.perf_counter()
    with _notice.around(device):
        yield
    if "cache" in debug.topics:
        debug.report("cache", f"built {name} for {device} in {time.perf_counter() - start:.2f} s: {reason}")

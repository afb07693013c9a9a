"""Drivers at the edges of a process: a fork, which their threads do not survive, and an exit while they work."""

from __future__ import annotations

import atexit
import ctypes
import os
import platform
import weakref

from rnnx.backends.errors import DeviceError


class ForkGuard:
    """Refuses a driver in the children of the process that loaded it, where any call to it may hang."""

    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._loaded = False
        self._owners: weakref.WeakSet[object] = weakref.WeakSet()
        self.inherited = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self) -> None:
        if self._loaded:
            self.inherited = True
            _never_release(list(self._owners))
            atexit.register(abandon, self)

    def keep(self, owner: object) -> None:
        """A child never releases what `owner` holds. That takes locks, which a thread may have held at the fork."""
        self._owners.add(owner)

    def check(self) -> None:
        """Comes before every call to the driver, the one that loads it included, and before taking any lock."""
        if self.inherited:
            raise DeviceError(
                f"{self._driver} does not survive a fork, and this process was forked after its parent had started to "
                "use it. Start processes with multiprocessing.get_context('spawn'), or fork before the first use of a "
                "device."
            )
        self._loaded = True


def _never_release(owner: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def abandon(owner: object) -> bool:
    """Let a process that is exiting end without calling a driver that is busy, or was lost in a fork.

    Releasing what `owner` holds would wait for the driver, so it is never released. The driver's own exit handlers
    may hang or crash, so the process ends before them, once Python has finished. The result says whether that could be
    arranged: only glibc hands the exit status to a handler.
    """
    _never_release(owner)
    if platform.libc_ver()[0] != "glibc":
        return False
    libc = ctypes.CDLL("libc.so.6")
    libc.fflush(None)
    return bool(libc.on_exit(libc._exit, None) == 0)

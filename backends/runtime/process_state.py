"""Puts back what loading a library or starting a driver changes in the process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import threading
from collections.abc import Iterator, Mapping

_STRUCT_BYTES = 512  # more than any system's fenv_t or struct sigaction

_signals_lock = threading.RLock()  # so that no thread takes a driver's handlers for the program's


@functools.cache
def _libc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if os.name == "posix" else None


@contextlib.contextmanager
def float_mode_kept() -> Iterator[None]:
    """A library that was linked with -ffast-math turns on flush-to-zero in the thread that loads it."""
    libc, before = _libc(), ctypes.create_string_buffer(_STRUCT_BYTES)
    is_saved = hasattr(libc, "fegetenv") and libc and libc.fegetenv(before) == 0
    try:
        yield
    finally:
        if libc and is_saved:
            libc.fesetenv(before)


@contextlib.contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """The LLVM in a driver takes over SIGINT, SIGTERM and a dozen more, and PoCL makes every thread ignore SIGFPE."""
    libc = _libc()
    if libc is None:
        yield
        return
    with _signals_lock:
        before = []
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            action = ctypes.create_string_buffer(_STRUCT_BYTES)
            if libc.sigaction(number, None, action) == 0:
                before.append((number, action, signal.getsignal(number)))
        try:
            yield
        finally:
            for number, action, handler in before:
                if signal.getsignal(number) is handler:  # otherwise the program has just set its own
                    libc.sigaction(number, action, None)


@contextlib.contextmanager
def environment(settings: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables for the block. Those with None are left as they are, and put back if the block sets them."""
    before = {name: os.environ.get(name) for name in settings}
    try:
        os.environ.update({name: value for name, value in settings.items() if value is not None})
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
                os.unsetenv(name)  # os.environ does not see what C has set
            else:
                os.environ[name] = value

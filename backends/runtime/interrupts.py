"""Keeps Ctrl-C from leaving something half done.

Python runs a signal's handler at the start of any function and after any call, so also at the start of an `__exit__`.
Compiled code runs none.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal`'s wrappers take ten times as long
import collections
import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")

# Those whose handlers commonly raise, or save a checkpoint.
_SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]


class CompiledExit(functools.partial[str]):
    """A type of its own, so that `capture` does not take what it holds for data that the user's function reads."""


def compiled_exit(undo: Callable[[], object]) -> Callable[..., Any]:
    """An `__exit__` that calls `undo` once, and runs no Python of its own.

    `str.format` takes and ignores the three arguments, the missing key calls `undo`, and the empty result is false.
    """
    return CompiledExit("{0[undo]!s:.0}".format, collections.defaultdict(undo))


class _Deferral:
    """Replaces the handlers of signals for a while, and calls them afterwards."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[..., Any]] = {}
        self.pending: dict[int, Any] = {}  # the frame in which each signal came

    def __call__(self, number: int, frame: Any) -> None:
        if number in self.pending:  # the user insists
            self.handlers[number](number, self.pending.pop(number))
        else:
            self.pending[number] = frame

    def begin(self) -> None:
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if callable(handler) and type(handler) is not _Deferral:
                self.handlers[number] = handler
                _signal.signal(number, self)

    def end(self) -> None:
        for number, handler in self.handlers.items():
            _signal.signal(number, handler)
        while self.pending:
            number, frame = self.pending.popitem()
            self.handlers[number](number, frame)


def uninterrupted(function: Callable[..., R], *arguments: Any) -> R:
    """`function(*arguments)`. A first Ctrl-C in it is raised when it has ended, and a second at once."""
    if threading.current_thread() is not threading.main_thread():  # which alone runs handlers
        return function(*arguments)
    deferral = _Deferral()
    try:
        deferral.begin()
        return function(*arguments)
    finally:
        try:
            deferral.end()
        except BaseException:  # from a handler that was back before the others
            deferral.end()
            raise

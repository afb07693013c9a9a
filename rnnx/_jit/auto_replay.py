"""Replays rnnx's own short calls, which nobody asked for."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

from rnnx._core import Tensor
from rnnx._jit.attributes import Watched
from rnnx._jit.replayer import Function, Replayer

MOST_ELEMENTS = 1 << 17  # of an input; with more, Python is a small part of a call
_FREE_RECORDINGS = 8
_REPLAYS_TO_A_RECORDING = 4
_CALLS_TO_A_RECORDING = 64


class QuietReplayer(Replayer):
    """It records only what is small and comes again, and only as often as the replays have paid for.

    A function is a module's method, which is recorded only if the module hides no Python, or one of the engine's.
    """

    most_entries = 8
    most_bytes, most_bytes_each = 16 << 20, 8 << 20
    is_users = waits = False

    def __init__(self) -> None:
        super().__init__()
        self._recent: list[list[Any]] = []  # the descriptions of calls that were not replayed
        self._misses = self._attempts = 0

    def _like(self, function: Function, arguments: Sequence[Any]) -> Tensor | None:
        module = getattr(function, "__self__", None)
        return module._any_parameter() if isinstance(module, Watched) else None

    def _is_worth_recording(self, function: Function, description: list[Any]) -> bool:
        self._misses += 1
        earned = self.replays // _REPLAYS_TO_A_RECORDING + self._misses // _CALLS_TO_A_RECORDING
        module = getattr(function, "__self__", None)
        if self._attempts >= _FREE_RECORDINGS + earned or (isinstance(module, Watched) and module._hides_python()):
            return False
        if description not in self._recent:
            self._recent = [description, *self._recent[: self.most_entries]]
            return False
        self._attempts += 1
        return True


T = TypeVar("T")
_kept: dict[int, dict[type, Any]] = {}  # by the id of their owner, of whose copies and pickles they are no part


def kept_for(owner: object, kind: type[T]) -> T:
    """The owner's one instance of a class that holds recordings."""
    own = _kept.get(id(owner))
    if own is None:
        own = _kept[id(owner)] = {}
        weakref.finalize(owner, _kept.pop, id(owner), None)
    found: T = own.get(kind) or own.setdefault(kind, kind())
    return found


def replayer_of(owner: object) -> QuietReplayer:
    return kept_for(owner, QuietReplayer)


def release(owner: object) -> None:
    """Lets go of the memory that an owner's recordings hold."""
    _kept.get(id(owner), {}).clear()

"""Automatic replay: records and replays short calls of built-in modules, without `capture`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

from rnnx._core import Tensor
from rnnx._jit import cache_log
from rnnx._jit.attributes import Watched
from rnnx._jit.replayer import Function, Replayer
from rnnx.backends import debug
from rnnx.backends.thresholds import host as thresholds


class AutoReplayer(Replayer):
    """Records a module's method when a small call comes a second time, unless the module may run a user's code.

    The number of recordings has a budget, which grows as they are replayed.
    """

    kind = "automatic replay"
    max_entries = thresholds.AUTO_REPLAY_MAX_RECORDINGS
    max_bytes = thresholds.AUTO_REPLAY_MAX_BYTES
    max_bytes_each = max_bytes // 2
    runs_user_code = waits = False

    def __init__(self) -> None:
        super().__init__()
        self._recent: list[list[Any]] = []  # the descriptions of calls that were not replayed
        self._misses = self._attempts = 0

    def _like(self, function: Function, arguments: Sequence[Any]) -> Tensor | None:
        module = getattr(function, "__self__", None)
        return module._any_parameter() if isinstance(module, Watched) else None

    def _is_worth_recording(self, function: Function, description: list[Any]) -> bool:
        self._misses += 1
        earned = self.replays // thresholds.REPLAYS_PER_RECORDING + self._misses // thresholds.MISSES_PER_RETRY
        if self._attempts >= thresholds.AUTO_REPLAY_MAX_RECORDINGS + earned:
            if "cache" in debug.topics:
                self._log(function).refused(cache_log.OVER_BUDGET)
            return False
        module = getattr(function, "__self__", None)
        if isinstance(module, Watched) and module._hides_python():
            if "cache" in debug.topics:
                self._log(function).refused("it may run your own code or a hook, which only rnnx.capture follows")
            return False
        if description not in self._recent:
            self._recent = [description, *self._recent[: self.max_entries]]
            return False
        self._attempts += 1
        return True


T = TypeVar("T")
_caches: dict[int, dict[type, Any]] = {}  # by their owner's id, so that its copies and pickles leave them out


def cache_of(owner: object, kind: type[T]) -> T:
    """The owner's one instance of a class that holds recordings."""
    own = _caches.get(id(owner))
    if own is None:
        own = _caches[id(owner)] = {}
        weakref.finalize(owner, _caches.pop, id(owner), None)
    found: T = own.get(kind) or own.setdefault(kind, kind())
    return found


def replayer_of(owner: object) -> AutoReplayer:
    return cache_of(owner, AutoReplayer)


def release(owner: object) -> None:
    """Frees the memory that an owner's recordings hold."""
    _caches.get(id(owner), {}).clear()

"""Keeps a function's recordings, and decides for each call whether to replay, to record or to run plainly."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._jit import trees
from rnnx._jit.attempt import Attempt, Entry
from rnnx._jit.watcher import Key
from rnnx.backends.registry import chosen
from rnnx.backends.runtime import precision
from rnnx.backends.runtime.recording import Refusal, active

Function = Callable[..., Any]


class Replayer:
    """A recording's memory serves one call at a time, so threads take turns."""

    most_entries = 32
    most_bytes, most_bytes_each = 512 << 20, 256 << 20
    is_users = True  # whether the functions may run the user's Python
    waits = True  # for another thread, instead of running plainly

    def __init__(self) -> None:
        self._entries: list[Entry] = []  # the latest used first
        self._carried: set[Key] = set()
        self._lock: Any = threading.RLock()  # which knows its owner
        self._had_effect = False  # in the latest call that was to be recorded
        self.replays = 0

    def _like(self, function: Function, arguments: Sequence[Any]) -> Tensor | None:
        """A tensor whose device and precision the arrays among the arguments take."""
        raise NotImplementedError

    def _plainly(self, function: Function, arguments: Sequence[Any], entry: Entry | None) -> Any:
        return function(*arguments)

    def _is_worth_recording(self, function: Function, description: list[Any]) -> bool:
        return True

    def _refused(self, function: Function, refusal: Refusal) -> None:
        """Called when a call that was to be recorded cannot be replayed."""

    def call(self, name: object, function: Function, arguments: Sequence[Any]) -> Any:
        """`name` tells apart the functions that share this replayer."""
        if active.recorder is not None or context.cell is not None or not context.replays:
            return self._plainly(function, arguments, None)
        grad_enabled = context.grad_enabled
        description, data = [name, grad_enabled, chosen(), precision.level], list[Any]()
        trees.describe(arguments, grad_enabled, description, data)
        lock, found = self._lock, None
        if lock._is_owned():  # as in a signal's handler
            return self._plainly(function, arguments, None)
        try:  # not `with`, which in Python 3.14 Ctrl-C can leave locked
            if not lock.acquire(self.waits):
                return self._plainly(function, arguments, None)
            entries = self._entries
            for place, entry in enumerate(entries):
                conditions, recording, _, _ = entry
                if conditions.description == description and (complete := conditions.complete(data)) is not None:
                    if place:
                        self._entries = [entry, *entries[:place], *entries[place + 1 :]]
                    if recording is None:
                        found = entry
                        break
                    self.replays += 1
                    return recording(complete)
            if found is None and self._is_worth_recording(function, description):
                return self._record(function, arguments, description)
        finally:
            try:  # noqa: SIM105 (nothing may run before the release)
                lock.release()
            except RuntimeError:  # it was never acquired
                pass
        return self._plainly(function, arguments, found)

    def _record(self, function: Function, arguments: Sequence[Any], description: list[Any]) -> Any:
        attempt = Attempt(description, self._like(function, arguments), self._carried, self.most_bytes_each)
        result = attempt.run(function, arguments, self.is_users)
        is_first_effect, self._had_effect = attempt.had_effect and not self._had_effect, attempt.had_effect
        if is_first_effect:  # it may only have made something that it will find there from now on
            return result
        if attempt.entry is not None:
            entries = [attempt.entry, *self._entries][: self.most_entries]
            while sum(entry.size_bytes for entry in entries) > self.most_bytes:
                entries.pop()
            self._entries = entries
        if attempt.refusal is not None:
            self._refused(function, attempt.refusal)
        return result

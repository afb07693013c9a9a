"""Keeps a function's recordings, and decides for each call whether to replay, to record or to run plainly."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._core.frames import with_users_line
from rnnx._jit import cache_log, trees
from rnnx._jit.attempt import Attempt, Entry
from rnnx._jit.watcher import AttributeKey
from rnnx.backends import debug
from rnnx.backends.registry import chosen
from rnnx.backends.runtime import precision
from rnnx.backends.runtime.recording import Refusal, active
from rnnx.backends.thresholds import host as thresholds

Function = Callable[..., Any]


class Replayer:
    """A recording's memory serves one call at a time, so threads take turns."""

    kind: str  # in RNNX_DEBUG's reports
    max_entries = thresholds.CAPTURE_MAX_RECORDINGS
    max_bytes = thresholds.CAPTURE_MAX_BYTES
    max_bytes_each = thresholds.RECORDING_MAX_BYTES
    runs_user_code = True
    waits = True  # for another thread, instead of running plainly

    def __init__(self) -> None:
        self._entries: list[Entry] = []  # the latest used first
        self._carried: set[AttributeKey] = set()
        self._lock: Any = threading.RLock()  # which knows its owner
        self._had_effect = False  # in the latest call that was to be recorded
        self._logs: dict[str, cache_log.CacheLog] = {}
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
        lock, unreplayable = self._lock, None
        if lock._is_owned():  # as in a signal's handler
            return self._plainly(function, arguments, None)
        try:  # not `with`, which in Python 3.14 Ctrl-C can leave locked
            if not lock.acquire(self.waits):
                return self._plainly(function, arguments, None)
            entries = self._entries
            for index, entry in enumerate(entries):
                conditions, recording, _, _, _ = entry
                if conditions.description == description and (all_data := conditions.admit(data)) is not None:
                    if index:
                        self._entries = [entry, *entries[:index], *entries[index + 1 :]]
                    if recording is None:
                        unreplayable = entry
                        break
                    self.replays += 1
                    return recording(all_data)
            if unreplayable is None and self._is_worth_recording(function, description):
                return self._record(function, arguments, description, data)
        finally:
            try:  # noqa: SIM105 (nothing may run before the release)
                lock.release()
            except RuntimeError:  # it was never acquired
                pass
        return self._plainly(function, arguments, unreplayable)

    def _record(self, function: Function, arguments: Sequence[Any], description: list[Any], data: list[Any]) -> Any:
        summary, cause = None, None
        if "cache" in debug.topics:  # before the call, which may change what the conditions look at
            summary = cache_log.summarise(self._named(function, arguments))
            cause = self._why_missed(description, data, summary)
        attempt = Attempt(description, self._like(function, arguments), self._carried, self.max_bytes_each)
        result = attempt.run(function, arguments, self.runs_user_code)
        if summary is not None:
            self._report(function, attempt, summary, cause)
        is_first_effect = attempt.had_effect and not self._had_effect
        self._had_effect = attempt.had_effect
        if is_first_effect:  # it may be lazy initialisation, which later calls will not repeat
            return result
        if attempt.entry is not None:
            entries = [attempt.entry._replace(summary=summary), *self._entries][: self.max_entries]
            while sum(entry.size_bytes for entry in entries) > self.max_bytes:
                entries.pop()
            self._entries = entries
        if attempt.refusal is not None:
            self._refused(function, attempt.refusal)
        return result

    # The rest runs only under RNNX_DEBUG=cache.

    def _log(self, function: Function) -> cache_log.CacheLog:
        subject = f"{self.kind} {cache_log.name_of(function)}"
        return self._logs.setdefault(subject, cache_log.CacheLog(subject))

    def _named(self, function: Function, arguments: Sequence[Any]) -> dict[str, Any]:
        return cache_log.named_arguments(function, arguments)

    def _why_missed(self, description: list[Any], data: list[Any], summary: cache_log.Summary) -> str | None:
        """What keeps the closest recording from serving this call. None if there is no recording yet."""
        for entry in self._entries:
            if entry.conditions.description == description:
                return entry.conditions.first_unmet(data)
        return cache_log.difference([entry.summary for entry in self._entries if entry.summary], summary)

    def _report(self, function: Function, attempt: Attempt, summary: cache_log.Summary, cause: str | None) -> None:
        log = self._log(function)
        if attempt.obstacle is not None:
            log.refused(with_users_line(*attempt.obstacle))
        elif attempt.entry is None:
            log.refused("this call made tensors that it keeps, so the next one is recorded instead")
        else:
            log.recorded(summary, cause)

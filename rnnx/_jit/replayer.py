"""Keeps a function's recordings, and decides for each call whether to replay, to record or to run plainly."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._core.frames import with_users_line
from rnnx._jit import cache_log
from rnnx._jit.attempt import Attempt
from rnnx._jit.cache_log import Change
from rnnx._jit.calls import Call, Rules
from rnnx._jit.conditions import Conditions
from rnnx._jit.pattern import MISS
from rnnx._jit.recording import INVALID, Recording
from rnnx._jit.watcher import AttributeKey, CallWatcher
from rnnx.backends import debug, registry
from rnnx.backends.array import Array, Shape, Storage
from rnnx.backends.registry import chosen
from rnnx.backends.runtime import precision
from rnnx.backends.runtime.binding import size_guards
from rnnx.backends.runtime.recording import Refusal, active
from rnnx.backends.symbolic.scope import Guard
from rnnx.backends.thresholds import host as thresholds

Function = Callable[..., Any]


class Entry(NamedTuple):
    """What to do in the calls that are like a recorded one: replay, or else run plainly."""

    description: list[Any]
    sizes: Shape
    conditions: Conditions
    recording: Recording | None
    failed_guard: Callable[[Shape], Guard | None] | None  # for one without a recording
    like: Tensor | None  # NumPy arrays among the arguments take its device and precision
    summary: cache_log.Summary


def _without_memory(like: Tensor | None) -> Tensor | None:
    """Only its device and its dtype matter. A parameter stays itself, since it may move."""
    if type(like) is not Tensor:
        return like
    return Tensor._wrap(Array(Storage(like.device, None, 0), like.dtype, (0,), (1,)))


class Replayer:
    """Recordings are paid for with credit, which replays earn, so that those which are never used cost little."""

    kind: str  # in RNNX_DEBUG's reports
    max_bytes: int = thresholds.CAPTURE_MAX_BYTES
    free_recordings = thresholds.FREE_RECORDINGS
    watcher_type = CallWatcher
    keeps_graph = False  # whether results may have a graph, for a backward pass that comes after the call
    waits = True  # for another thread, instead of running plainly

    def __init__(self) -> None:
        self._entries: list[Entry] = []  # the latest used first. The list is replaced, never changed
        self._missed = collections.deque[tuple[list[Any], Shape]](maxlen=thresholds.MAX_MISSES_SEEN)
        self._causes = collections.deque[Change | None](maxlen=thresholds.CAUSES_TO_AGREE)  # of the latest recordings
        self._carried: set[AttributeKey] = set()
        self._lock: Any = threading.RLock()  # which knows its owner
        self._had_effect = False  # in the latest call that was to be recorded
        self._logs: dict[str, cache_log.CacheLog] = {}
        self._credit, self._replays_credited = float(self.free_recordings), 0
        self.replays = self.recordings = 0
        self.misses = self._next_try = 0  # in a row; and how many of those it takes to record without credit
        self.skips = 0  # the coming calls that run plainly, without a look at the recordings

    def _like(self, function: Function, arguments: Sequence[Any]) -> Tensor | None:
        """A tensor whose device and precision the arrays among the arguments take."""
        return None

    def _plainly(self, function: Function, arguments: Sequence[Any], entry: Entry | None) -> Any:
        return function(*arguments)

    def _is_worth_recording(self, function: Function, is_new: bool) -> bool:
        """`is_new` if no recent call had this one's description."""
        return True

    def _refused(self, function: Function, refusal: Refusal) -> None:
        """Called when a call cannot be replayed."""

    def call(self, name: object, function: Function, arguments: Sequence[Any]) -> Any:
        """`name` tells apart the functions that share this replayer."""
        if active.recorder is not None or context.cell is not None or not context.replays:
            return self._plainly(function, arguments, None)
        if self.skips > 0:
            self.skips -= 1
            self.misses += 1
            return self._plainly(function, arguments, None)
        settings, entries = (name, context.grad_enabled, chosen(), precision.level), self._entries
        for entry in entries:
            if (recording := entry.recording) is not None and entry.description[0] == settings:
                replay = recording.replay
                result = self._alone(replay, arguments) if recording.has_effects else replay(arguments)
                if result is INVALID:
                    return self._plainly(function, arguments, entry)
                if result is not MISS:
                    if entry is not entries[0]:
                        self._entries = [entry, *(other for other in self._entries if other is not entry)]
                    self.replays += 1
                    self.misses = 0
                    return result
        return self._without_replay(
            function, arguments, Call(arguments, Rules(settings[1], self.keeps_graph), settings)
        )

    def _alone(self, function: Function, *arguments: Any) -> Any:
        """`function(*arguments)` while no other thread records or has effects, or MISS."""
        lock = self._lock
        if lock._is_owned():  # as in a signal's handler
            return MISS
        try:  # not `with`, which in Python 3.14 Ctrl-C can leave locked
            return function(*arguments) if lock.acquire(self.waits) else MISS
        finally:
            try:  # noqa: SIM105 (nothing may run before the release)
                lock.release()
            except RuntimeError:  # it was never acquired
                pass

    def _without_replay(self, function: Function, arguments: Sequence[Any], call: Call) -> Any:
        alike = [entry for entry in self._entries if entry.description == call.description]
        for entry in alike:
            fits = entry.failed_guard is not None and entry.failed_guard(call.sizes) is None
            if fits and entry.conditions.admit(call.data) is not None:
                return self._plainly(function, arguments, entry)
        result = self._alone(self._missed_call, function, arguments, call, alike)
        try:
            return self._plainly(function, arguments, None) if result is MISS else result
        except Exception:
            self._missed.clear()  # so that the same mistake, made again, gets the same message
            raise

    def _can_pay(self) -> bool:
        """For a recording, after one more miss. A function that only ever misses gets one more and more seldom."""
        if self.misses >= thresholds.MISSES_BEFORE_PAUSING:
            self.skips = min(self.misses // thresholds.MISSES_PER_SKIP, thresholds.MAX_SKIPS)
            if self.misses < self._next_try:
                return False
            self._next_try, self.skips = self.misses * thresholds.RETRY_GROWTH, 0
            return True
        self._next_try = 2 * thresholds.MISSES_BEFORE_PAUSING
        replays, self._replays_credited = self.replays - self._replays_credited, self.replays
        self._credit = min(self._credit + replays / thresholds.REPLAYS_PER_RECORDING, self.free_recordings)
        return self._credit >= 1

    def _missed_call(self, function: Function, arguments: Sequence[Any], call: Call, alike: Sequence[Entry]) -> Any:
        """Its result if it is recorded, and otherwise MISS."""
        earlier = [sizes for description, sizes in self._missed if description == call.description]
        earlier += [entry.sizes for entry in alike]
        self._missed.append((call.description, call.sizes))
        can_pay = self._can_pay()
        self.misses += 1
        if not can_pay:
            self._stopped_recording(function)
            return MISS
        if not self._is_worth_recording(function, not earlier):
            return MISS
        self._credit = max(self._credit - 1, 0)
        self.recordings += 1
        return self._record(function, arguments, call, alike, earlier)

    def _stopped_recording(self, function: Function) -> None:
        if "cache" in debug.topics:
            self._log(function).refused(cache_log.OVER_BUDGET)
        causes = self._causes
        if len(causes) == causes.maxlen and len({cause and cause.subject for cause in causes}) == 1 and causes[-1]:
            subject, predicate, frames, cure = causes[-1]
            details = "; ".join(filter(None, [f"it {predicate}" if predicate.startswith("is ") else None, cure]))
            self._refused(function, Refusal(f"{subject} keeps changing{f' ({details})' * bool(details)}", frames))
            causes.clear()

    def _record(
        self, function: Function, arguments: Sequence[Any], call: Call, alike: Sequence[Entry], earlier: Sequence[Shape]
    ) -> Any:
        summary, like = self._summary(function, arguments), _without_memory(self._like(function, arguments))
        self._causes.append(cause := self._why_missed(call, alike, summary))  # before the call changes anything
        tensors = [data for data in (like, *call.data) if isinstance(data, Tensor)]
        device = tensors[0].device if tensors else registry.device()
        watcher = self.watcher_type(call, earlier, self._carried)
        if not device._can_replay:
            watcher.note_like(like)
            watcher.recorder.watcher = None  # which would be a cycle
            entry = Entry(call.description, call.sizes, Conditions(watcher), None, size_guards(()), like, summary)
            self._add(entry, watcher)
            if "cache" in debug.topics:
                self._log(function).refused("it does no work on a device that can replay")
            return self._plainly(function, arguments, entry)

        attempt = Attempt(watcher, self.max_bytes)
        result = attempt.run(function, arguments, like)
        if "cache" in debug.topics:
            self._report(function, attempt, summary, cause)
        is_first_effect = attempt.had_effect and not self._had_effect
        self._had_effect = attempt.had_effect
        if is_first_effect:  # it may be lazy initialisation, which later calls will not repeat
            return result
        if attempt.conditions is not None:
            recorder = watcher.recorder
            guards = (
                None if attempt.recording else size_guards(recorder.guards_of_refusal or recorder.scope.guards.values())
            )
            entry = Entry(call.description, call.sizes, attempt.conditions, attempt.recording, guards, like, summary)
            self._add(entry, watcher)
        if attempt.refusal is not None:
            self._refused(function, attempt.refusal)
        return result

    def release_workspaces(self) -> None:
        for entry in self._entries:
            if entry.recording is not None:
                entry.recording.release_workspaces()

    def _add(self, entry: Entry, watcher: CallWatcher) -> None:
        self.release_workspaces()  # of those which this one may have superseded
        self._entries = [entry, *self._entries][: thresholds.MAX_RECORDINGS]

    def _summary(self, function: Function, arguments: Sequence[Any]) -> cache_log.Summary:
        return cache_log.summarise(cache_log.named_arguments(function, arguments))

    def _why_missed(self, call: Call, alike: Sequence[Entry], summary: cache_log.Summary) -> Change | None:
        """What keeps the closest recording from serving this call. None if there is no recording yet."""
        for entry in alike[:1]:
            if (data := entry.conditions.admit(call.data)) is None:
                return entry.conditions.first_unmet()
            if entry.recording is not None and (change := entry.recording.failed_guard(call, data)):
                return change
        others = alike or [entry for entry in self._entries if entry.description[0][0] == call.description[0][0]]
        return cache_log.difference([entry.summary for entry in others], summary)

    def _subject(self, function: Function) -> str:
        return f"{self.kind} {cache_log.name_of(function)}"

    def _log(self, function: Function) -> cache_log.CacheLog:
        subject = self._subject(function)
        return self._logs.setdefault(subject, cache_log.CacheLog(subject))

    def _report(self, function: Function, attempt: Attempt, summary: cache_log.Summary, cause: Change | None) -> None:
        log = self._log(function)
        if attempt.obstacle is not None:
            log.refused(with_users_line(*attempt.obstacle))
        elif attempt.conditions is None:
            log.refused("this call made tensors that it keeps, so the next one is recorded instead")
        else:
            log.recorded(summary, cause)

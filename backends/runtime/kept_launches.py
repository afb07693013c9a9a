"""Keeps the launches that a recording's segments come to at each set of sizes, up to a bound."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from rnnx.backends import debug
from rnnx.backends.array import AnyDevice, cached_storages
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.launches import LaunchRecorder, Packing, RunLaunches, one_by_one
from rnnx.backends.runtime.memory_plan import Workspaces
from rnnx.backends.runtime.segments import Segment
from rnnx.backends.thresholds import host as thresholds


class Prepared:
    """A segment's launches at one set of sizes."""

    __slots__ = ("_packed_at", "_packings", "_run", "count")

    def __init__(self, run: RunLaunches, packings: Sequence[Packing], count: int) -> None:
        self._run, self._packings, self.count = run, packings, count
        self._packed_at: object = None

    def run_packed(self, buffers: Sequence[Any]) -> None:
        if (latest := cached_storages.last_write) is not self._packed_at:
            for packing in self._packings:
                packing.refresh()
            self._packed_at = latest
        self._run(buffers)


class KeptLaunches:
    """Fills each segment's `prepared`. The recording has so many `buffers`, after which its scratch is numbered."""

    def __init__(self, device: AnyDevice, segments: Sequence[Segment], workspaces: Workspaces, buffers: int) -> None:
        self._device, self._workspaces, self._buffers = device, workspaces, buffers
        self._written = {storage for segment in segments for storage in segment.written}
        self._lock = threading.RLock()
        self._launches = self._misses = 0
        self._packings = set[Packing]()  # held, so that the launches at all sizes share them

    def _has_room(self, segment: Segment) -> bool:
        """For more launches. Once full, it makes room now and then, so that it follows sizes that drift."""
        if self._launches < thresholds.MAX_KEPT_LAUNCHES or not segment.prepared:
            return True
        self._misses += 1
        if self._misses % thresholds.MISSES_PER_EVICTION:
            return False
        with self._lock:
            oldest = next(iter(segment.prepared), None)
            self._launches -= 0 if oldest is None else segment.prepared.pop(oldest).count
        return True

    def operate(self, segment: Segment, key: tuple[int, ...] | None, values: Sequence[Any], buffers: list[Any]) -> None:
        """Calls the segment's operations, and keeps their launches under `key` if it may."""
        if key is None or not self._has_room(segment):
            segment.operate(values, buffers, None)
            return
        with recording.recorded_by(recorder := LaunchRecorder(self._buffers)):
            segment.operate(values, buffers, recorder)
        if recorder.refusal is not None:
            return
        # Weights that every replay writes must be packed in every replay, so those launches join the others.
        stale = [packing for packing in recorder.packings if not self._written.isdisjoint(packing.sources)]
        launches = [*(launch for packing in stale for launch in packing.launches), *recorder.launches]
        run = one_by_one(launches) if "time" in debug.topics else self._device.prepare(launches, segment.kept)
        self._workspaces.reserve_scratch(recorder.scratch_bytes)
        with self._lock:
            self._launches += len(launches) + 1
            self._packings.update(stale)
            segment.prepared[key] = Prepared(run, [p for p in recorder.packings if p not in stale], len(launches) + 1)

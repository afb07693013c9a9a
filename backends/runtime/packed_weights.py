"""Packed weights: copies of parameters in the layout that a kernel wants, cached until a parameter is written."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from rnnx.backends.array import Array, Storage
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.recording import Command, Recorder
from rnnx.backends.thresholds import host as thresholds


class _Cached(NamedTuple):
    array: Array
    writes: list[int]  # of each source, when it was packed


def _writes(sources: Sequence[Storage]) -> list[int]:
    return [source.version.writes for source in sources]


class SharedPacking:
    """Packed weights that recordings share, with the commands that pack them again into the same memory."""

    def __init__(self, sources: Sequence[Storage], pack: Callable[[], Array]) -> None:
        own, device = Recorder(None), sources[0].device
        with recording.recorded_by(own):
            self.array = pack()
        self.sources, self.refusal = sources, own.refusal
        self.commands: list[Command] = own.commands
        self._replay = device.replay(own.commands, [], [])
        self._packed_at = [(source.version, source.version.writes) for source in sources]

    def refresh(self) -> None:
        for version, writes in self._packed_at:
            if version.writes != writes:
                packed_at = [(version, version.writes) for version, _ in self._packed_at]
                self._replay([])
                self._packed_at = packed_at
                return


_packings: weakref.WeakValueDictionary[Hashable, SharedPacking] = weakref.WeakValueDictionary()


def _pack_while_recording(
    recorder: Recorder, sources: Sequence[Storage], key: Hashable, pack: Callable[[], Array]
) -> Array:
    """A replay packs before its first command, so it cannot share weights that the function itself makes or writes."""
    if any(source in recorder.allocated or source in recorder.written for source in sources):
        return pack()
    packing = _packings.get(key)
    if packing is None:
        packing = SharedPacking(sources, pack)
        if packing.refusal is not None:  # it has no commands, so a replay would use it after its sources had changed
            recorder.refuse(packing.refusal.reason)
            return packing.array
        _packings[key] = packing
    with recording.unrecorded():
        packing.refresh()
    recorder.packings[packing] = None
    return packing.array


def _make_room(cache: dict[Hashable, Any], size: int, source_size: int) -> None:
    """Evicts the oldest packed weights, so that ever new views, such as a growing slice, cannot fill the memory."""
    sizes = {key: cached.array.size for key, cached in cache.copy().items() if isinstance(cached, _Cached)}
    allowed = thresholds.PACKED_WEIGHTS_MAX_COPIES * max(source_size, size, *sizes.values())
    excess = sum(sizes.values()) + size - allowed
    for key, own in sizes.items():
        if excess <= 0:
            break
        cache.pop(key, None)
        excess -= own


def pack_cached(views: Sequence[Array], how: Hashable, pack: Callable[[], Array]) -> Array:
    """What `pack` computes from these views alone. `how` tells it from their other packings."""
    sources = [view.storage for view in views]
    cache = sources[0].cache
    if cache is None or any(source.cache is None for source in sources):  # not parameters, so used only once
        return pack()
    key = (how, *[view.view_key for view in views])
    if recording.active.recorder is not None:
        return _pack_while_recording(recording.active.recorder, sources, key, pack)
    cached: _Cached | None = cache.get(key)
    if cached is None or cached.writes != _writes(sources):
        cached = _Cached(pack(), _writes(sources))
        if cache:
            _make_room(cache, cached.array.size, sources[0].size)
        cache[key] = cached
    return cached.array

"""Packed weights: copies of parameters in the layout that a kernel wants, cached until a parameter is written."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from rnnx.backends import debug
from rnnx.backends.array import Array, Storage
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.launches import Launch, LaunchRecorder, one_by_one
from rnnx.backends.thresholds import host as thresholds


class _Cached(NamedTuple):
    array: Array
    writes: list[int]  # of each source, when it was packed


def _writes(sources: Sequence[Storage]) -> list[int]:
    return [source.version.writes for source in sources]


class SharedPacking:
    """Packed weights that recordings share, with the launches that pack them again into the same memory."""

    def __init__(self, sources: Sequence[Storage], pack: Callable[[], Array]) -> None:
        own, device = LaunchRecorder(), sources[0].device
        with recording.recorded_by(own):
            self.array = pack()
        self.sources, self.refusal = sources, own.refusal
        self.launches: Sequence[Launch] = own.launches
        self._run = one_by_one(own.launches) if "time" in debug.topics else device.prepare(own.launches, {})
        self._packed_at = [(source.version, source.version.writes) for source in sources]

    def refresh(self) -> None:
        for version, writes in self._packed_at:
            if version.writes != writes:
                packed_at = [(version, version.writes) for version, _ in self._packed_at]
                self._run([])
                self._packed_at = packed_at
                return


_packings: weakref.WeakValueDictionary[Hashable, SharedPacking] = weakref.WeakValueDictionary()


def _pack_while_recording(
    recorder: LaunchRecorder, sources: Sequence[Storage], key: Hashable, pack: Callable[[], Array]
) -> Array:
    packing = _packings.get(key)
    if packing is None:
        packing = SharedPacking(sources, pack)
        if packing.refusal is not None:  # a replay would use it after its sources had changed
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
    if isinstance(recorder := recording.active.recorder, LaunchRecorder):
        return _pack_while_recording(recorder, sources, key, pack)
    cached: _Cached | None = cache.get(key)
    if cached is None or cached.writes != _writes(sources):
        cached = _Cached(pack(), _writes(sources))
        if cache:
            _make_room(cache, cached.array.size, sources[0].size)
        cache[key] = cached
    return cached.array

"""Arrays that are computed from parameters alone, such as packed weights, and kept until those are written."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from rnnx.backends.array import Array, Storage
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.recording import Command, Recorder

_KEPT_COPIES = 4  # what a storage keeps may be this many times its size


class _Kept(NamedTuple):
    array: Array
    writes: list[int]  # of each source, when it was made


def _writes(sources: Sequence[Storage]) -> list[int]:
    return [source.version.writes for source in sources]


class Preparation:
    """A derived array that recordings share, with the commands that make it again in the same place."""

    def __init__(self, sources: Sequence[Storage], make: Callable[[], Array]) -> None:
        own, device = Recorder(None), sources[0].device
        with recording.recorded_by(own):
            self.array = make()
        self.sources, self.refusal = sources, own.refusal
        self.commands: list[Command] = own.commands
        self._replay = device.replay(own.commands, [], [])
        self._made_at = [(source.version, source.version.writes) for source in sources]

    def refresh(self) -> None:
        for version, writes in self._made_at:
            if version.writes != writes:
                made_at = [(version, version.writes) for version, _ in self._made_at]
                self._replay([])
                self._made_at = made_at
                return


_preparations: weakref.WeakValueDictionary[Hashable, Preparation] = weakref.WeakValueDictionary()


def _prepared(recorder: Recorder, sources: Sequence[Storage], key: Hashable, make: Callable[[], Array]) -> Array:
    """A replay prepares before its first command, so only from what the function has not made or written itself."""
    if any(source in recorder.born or source in recorder.written for source in sources):
        return make()
    found = _preparations.get(key)
    if found is None:
        found = Preparation(sources, make)
        if found.refusal is not None:  # it has no commands, so a replay would use it after its sources had changed
            recorder.refuse(found.refusal.reason)
            return found.array
        _preparations[key] = found
    with recording.unrecorded():
        found.refresh()
    recorder.preparations[found] = None
    return found.array


def _make_room(holder: dict[Hashable, Any], size: int, source_size: int) -> None:
    """What is derived from ever new views, such as a growing slice, pushes the oldest out."""
    sizes = {key: kept.array.size for key, kept in holder.copy().items() if isinstance(kept, _Kept)}
    excess = sum(sizes.values()) + size - _KEPT_COPIES * max(source_size, size, *sizes.values())
    for key, own in sizes.items():
        if excess <= 0:
            break
        holder.pop(key, None)
        excess -= own


def pack_cached(views: Sequence[Array], how: Hashable, make: Callable[[], Array]) -> Array:
    """What `make` computes from these views alone. `how` tells it from whatever else is derived from them."""
    sources = [view.storage for view in views]
    holder = sources[0].cache
    if holder is None or any(source.cache is None for source in sources):  # not a parameter: it will not come again
        return make()
    key = (how, *[view.view_key for view in views])
    if recording.active.recorder is not None:
        return _prepared(recording.active.recorder, sources, key, make)
    kept: _Kept | None = holder.get(key)
    if kept is None or kept.writes != _writes(sources):
        kept = _Kept(make(), _writes(sources))
        if holder:
            _make_room(holder, kept.array.size, sources[0].size)
        holder[key] = kept
    return kept.array

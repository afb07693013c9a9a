"""A parameter group: a dict, whose use a captured function has to notice."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from rnnx.backends.runtime import recording
from rnnx.backends.runtime.interrupts import uninterrupted

_rescheduling: weakref.WeakSet[recording.Recorder] = weakref.WeakSet()


def rescheduled(step: Callable[[], None]) -> None:
    """Runs a scheduler's step, now and before every replay. The optimiser's numbers are fed, and so follow it."""
    with recording.unrecorded():
        uninterrupted(step)
    if recording.active.recorder is not None:
        recording.active.recorder.feeds.append((None, functools.partial(uninterrupted, step)))
        _rescheduling.add(recording.active.recorder)


class Group(dict[str, Any]):
    # From a load until a scheduler's next step: the settings, without what schedulers' constructors have written since.
    loaded: dict[str, Any] | None = None

    def _note_read(self, name: str) -> None:
        if recording.active.recorder is not None:  # the function's own Python depends on it
            value = dict.get(self, name)
            recording.active.recorder.guards.append(lambda: dict.get(self, name) is value)
            if recording.active.recorder in _rescheduling and name in ("lr", "momentum", "betas"):
                recording.refuse("it reads a setting that its scheduler has changed")

    def __getitem__(self, name: str) -> Any:
        self._note_read(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._note_read(name)
        return super().get(name, default)

    def update(self, *others: Any, **settings: Any) -> None:
        for name, value in dict(*others, **settings).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        recording.refuse("it changes an optimiser's settings")
        super().__setitem__(name, value)
        if self.loaded is not None:
            self.loaded = {**self.loaded, name: value}

"""Objects whose attributes a recording may depend on, and may set."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from rnnx._core import Tensor
from rnnx._core.context import changes, watcher
from rnnx._observe.locations import ABSENT, Reporting, is_same, own_attributes
from rnnx._observe.tracer import note_module_write
from rnnx.backends.runtime import recording


class Watched(Reporting):
    """The base class of modules. It reports writes to its attributes, and while a call is recorded, reads too."""

    def _any_parameter(self) -> Tensor | None:
        raise NotImplementedError

    def _hides_python(self) -> bool:
        """Whether a call may run any code that a user wrote."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        changed = not is_same(own_attributes(self).get(name, ABSENT), value)
        note_module_write(self, name, value)
        super().__setattr__(name, value)
        if changed:
            changes.note()
        if (watching := watcher()) and name in own_attributes(self):
            watching.note_write(self, name)

    def __delattr__(self, name: str) -> None:
        recording.refuse("it deletes an attribute of a module")
        note_module_write(self, name, ABSENT)
        super().__delattr__(name)
        changes.note()


def _reported(self: Watched, name: str) -> Any:
    watching = watcher()
    return object.__getattribute__(self, name) if watching is None else watching.attribute(self, name)


_readers: list[None] = []  # an entry for each recording in progress
_readers_lock = threading.Lock()


@contextlib.contextmanager
def reads_reported() -> Iterator[None]:
    """Reporting makes every attribute of every module slow to read, so it is on only while some thread records."""
    with _readers_lock:
        _readers.append(None)
        setattr(Watched, "__getattribute__", _reported)  # noqa: B010 (mypy refuses the assignment)
    try:
        yield
    finally:
        with _readers_lock:
            _readers.pop()
            if not _readers:
                del Watched.__getattribute__


class AttributeRef(NamedTuple):
    """An attribute of a module or a tensor. The reference is weak, since a module may hold its own recordings."""

    owner: weakref.ref[Any]
    name: str

    def get(self) -> Any:
        owner = self.owner()
        if isinstance(owner, Watched):
            return own_attributes(owner).get(self.name, ABSENT)
        return getattr(owner, self.name, ABSENT)

    def describe(self) -> str:
        owner = self.owner()
        if isinstance(owner, Tensor):
            what = {"_array": "memory"}.get(self.name, self.name.lstrip("_"))
            return f"the {what} of a {type(owner).__name__} of shape {owner.shape}"
        return f"{type(owner).__name__}.{self.name}"

    def put(self, value: Any) -> None:
        owner = self.owner()
        if owner is None:
            return
        if self.name != "_grad" and not is_same(self.get(), value):  # no guard rests on a gradient
            changes.note()
        if isinstance(owner, Tensor):
            setattr(owner, self.name, value)
        else:
            own_attributes(owner)[self.name] = value

"""Memory that another library can write, as after DLPack. No version counts such a write, so copies must show it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from rnnx._core import compute
from rnnx.backends.array import Array, Storage, Version, next_serial
from rnnx.backends.ir.expr import arg, call
from rnnx.backends.runtime import recording

_DIFFERS = (call("ne", arg(0), arg(1)) * call("or", call("eq", arg(0), arg(0)), call("eq", arg(1), arg(1))),)  # NaN too


class Copy:
    """A snapshot of a view. It does not keep the view's memory alive."""

    def __init__(self, array: Array) -> None:
        self._storage, self._view = weakref.ref(array.storage), (array.dtype, array.shape, array.strides, array.offset)
        self._values = array.device.copy(array)
        self.serial = next_serial()

    def is_outdated(self) -> bool:
        """Whether the view's values have changed since. It waits for the device."""
        storage, values = self._storage(), self._values
        if storage is None:  # and so no backward pass can read it
            return False
        with recording.unrecorded():
            (differs,) = compute.run(_DIFFERS, [Array(storage, *self._view), values], values.shape, values.dtype)
            return bool(storage.device.download(compute.reduce("max", differs, range(len(values.shape)))).any())


class _Shared:
    def __init__(self, storage: Storage, before: Copy | None) -> None:
        version = storage.version
        self._alive: weakref.ref[Any] = weakref.ref(storage, lambda _: shared.pop(version, None))
        self.before = before  # for the operations that were recorded before it was shared
        self._copies: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()

    def copy_of(self, array: Array) -> Copy:
        """A current snapshot of `array`. One serves all the steps that use the same values."""
        copy = self._copies.get(array.view_key)
        if copy is None or copy.is_outdated():
            copy = self._copies[array.view_key] = Copy(array)
        return copy


shared: dict[Version, _Shared] = {}  # while it is empty, autograd pays nothing


def note(array: Array) -> None:
    """Notes that from now on another library can write to the array's storage."""
    storage = array.storage
    if array.size and storage.version not in shared:
        before = Copy(storage.whole(array.dtype)) if storage.version.is_in_graph else None
        shared[storage.version] = _Shared(storage, before)


def copies_for(inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Copy]:
    """Snapshots of an operation's shared inputs. A view reads no values, and a recording runs no other library."""
    is_view = len(inputs) == 1 and all(output.storage is inputs[0].storage for output in outputs)
    if is_view or recording.active.recorder is not None:
        return []
    return [found.copy_of(array) for array in inputs if array.size and (found := shared.get(array.storage.version))]


def is_written(copies: Sequence[Copy], versions: Sequence[Version], serial: int) -> bool:
    """Whether shared memory has changed since the operation with these copies, versions and serial was recorded."""
    later = [found.before for found in map(shared.get, set(versions)) if found and found.before]
    return any(copy.is_outdated() for copy in (*copies, *(copy for copy in later if copy.serial > serial)))

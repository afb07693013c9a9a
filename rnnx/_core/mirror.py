"""What the host knows of integers and booleans on a device, which spares it a wait.

An upload keeps a copy, its mirror. An array whose elements were merely moved from such a one keeps a note of where each
came from. A write forgets both.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array, Storage

_MIRROR, _MOVED = "host", "moved from"


def _viewed(flat: NDArray[Any], array: Array) -> NDArray[Any]:
    """What `array` shows of `flat`, which has an element for each of its storage's."""
    if not array.size:
        return np.empty(array.shape, flat.dtype)
    item = flat.itemsize
    return np.ndarray(array.shape, flat.dtype, flat, array.offset * item, [stride * item for stride in array.strides])


def _note(array: Array, key: str, value: object) -> None:
    if array.storage.cache is None:
        array.storage.cache = {}
    array.storage.cache[key] = value


def _picked(values: NDArray[Any], picks: NDArray[np.integer], absent: int) -> NDArray[Any]:
    """The flattened values at `picks`, with `absent` where a pick is -1."""
    result, present = np.full(picks.shape, absent, values.dtype), picks >= 0
    result[present] = values.flat[picks[present]]
    return result


class Origin(NamedTuple):
    """Where values came from: all of an array, or its flattened elements `picks`, of which -1 stands for a zero."""

    array: Array
    picks: NDArray[np.integer] | None = None

    def values(self) -> NDArray[Any] | None:
        """What the array's mirror now holds, if it has one. To read only."""
        flat = (self.array.storage.cache or {}).get(_MIRROR)
        if flat is None:
            return None
        values = _viewed(flat, self.array)
        return values if self.picks is None else _picked(values, self.picks, 0)

    def within(self, storage: Storage | None) -> Origin:
        """The same elements of another storage, if one is given."""
        array = self.array
        return Origin(
            Array(storage or array.storage, array.dtype, array.shape, array.strides, array.offset), self.picks
        )


def origin_of(array: Array) -> Origin:
    moved = (array.storage.cache or {}).get(_MOVED)
    if moved is not None:
        (source, picks), writes = moved
        if source.storage.version.writes == writes:
            return Origin(source, _viewed(picks, array))
    return Origin(array)


def keep(array: Array, host: NDArray[Any]) -> None:
    """`host` has the values of the whole of the array's storage."""
    _note(array, _MIRROR, host.flatten())


def pass_on(source: Array | NDArray[Any] | None, whole: Array) -> None:
    """An array has been given the values of `source`, or unknown ones. Its mirror becomes what is known of them."""
    values = origin_of(source).values() if isinstance(source, Array) else source
    whole.storage.cache = None
    if values is not None and whole.dtype.kind != "f":
        keep(whole, values.astype(whole.dtype, copy=False))


def note_move(result: Array, source: Array, rows: NDArray[np.integer] | None = None) -> None:
    """The new array `result` is a copy of `source`, or of these rows of that matrix, with zeros for -1."""
    if source.dtype.kind == "f":
        return
    root, picks = origin_of(source)
    if _MIRROR not in (root.storage.cache or {}):
        return
    if rows is None:
        indices = np.arange(source.size)
    else:
        width = source.shape[1]
        indices = np.where(rows[:, None] < 0, -1, rows[:, None] * width + np.arange(width)).reshape(-1)
    picks = indices if picks is None else _picked(picks, indices, -1)
    _note(result, _MOVED, (Origin(root, picks), root.storage.version.writes))


def read(array: Array) -> NDArray[Any]:
    """The values on the host, to read only. It waits at most once, and only if the device computed them."""
    values = origin_of(array).values()
    if values is not None:
        return values
    storage = array.storage
    flat = storage.device.read(storage.whole(array.dtype))
    _note(array, _MIRROR, flat)
    return _viewed(flat, array)

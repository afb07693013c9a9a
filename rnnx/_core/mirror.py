"""What the host knows of integers and booleans on a device, which spares it a wait.

An upload keeps a copy, its mirror. An array whose elements were merely moved from such a one keeps a note of where each
came from. A write forgets both.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array, DType, Shape, Storage, plain
from rnnx.backends.runtime import recording
from rnnx.backends.symbolic import counting, derive_array, derive_object, pinned, value_of
from rnnx.backends.symbolic.scope import current

_MIRROR, _MOVED = "host", "moved from"


def _view_of(flat: NDArray[Any] | None, shape: Shape, strides: Shape, offset: int) -> NDArray[Any] | None:
    if flat is None:
        return None
    if 0 in shape:
        return np.empty(shape, flat.dtype)
    item = flat.itemsize
    return np.ndarray(shape, flat.dtype, flat, offset * item, [stride * item for stride in strides])


def _viewed(flat: Any, array: Array) -> Any:
    """What `array` shows of `flat`, which has an element for each of its storage's."""
    return derive_array(array.shape, _view_of, flat, array.shape, array.strides, array.offset)


def _note(array: Array, key: str, value: object) -> None:
    if array.storage.cache is None:
        array.storage.cache = {}
    array.storage.cache[key] = value


def _picked(values: NDArray[Any] | None, picks: NDArray[np.integer], absent: int) -> NDArray[Any] | None:
    """The flattened values at `picks`, with `absent` where a pick is -1."""
    if values is None:
        return None
    result, present = np.full(picks.shape, absent, values.dtype), picks >= 0
    result[present] = values.flat[picks[present]]
    return result


def _mirror_now(storage: Storage) -> NDArray[Any] | None:
    return (storage.cache or {}).get(_MIRROR)


def _mirror(storage: Storage) -> Any:
    """In a recording, that of an older storage is looked up before each replay, and so before any write."""
    recorder, scope = recording.active.recorder, current.scope
    if scope is None or recorder is None or recorder.aside is None or storage in recorder.allocated:
        return _mirror_now(storage)
    return None if storage in recorder.written else scope.symbol(_mirror_now, storage)


class Origin(NamedTuple):
    """Where values came from: all of an array, or its flattened elements `picks`, of which -1 stands for a zero."""

    array: Array
    picks: NDArray[np.integer] | None = None

    def values(self) -> Any:
        """What the array's mirror now holds, or None. To read only, and in a recording only through `derive`."""
        return self.select(_mirror(self.array.storage))

    def plain_values(self) -> NDArray[Any] | None:
        """`values`, for an array from outside any recording in progress."""
        values: NDArray[Any] | None = self.select(_mirror_now(self.array.storage))
        return values

    def select(self, flat: Any) -> Any:
        """Its elements, from all those of its array's storage."""
        values = _viewed(flat, self.array)
        return values if self.picks is None else derive_array(self.picks.shape, _picked, values, self.picks, 0)


def origin_of(array: Array) -> Origin:
    moved = (array.storage.cache or {}).get(_MOVED)
    if moved is not None:
        (source, picks), writes = moved
        if source.storage.version.writes == writes:
            return Origin(source, _viewed(picks, array))
    return Origin(array)


def _flattened(values: NDArray[Any] | None, dtype: DType) -> NDArray[Any] | None:
    return None if values is None else values.astype(dtype, order="C").reshape(-1)


def keep(array: Array, host: Any) -> None:
    """`host` has the values of the whole of the array's storage. In a replay it may turn out to be None."""
    _note(array, _MIRROR, derive_object(_flattened, host, array.dtype))


def make_plain(storage: Storage) -> None:
    """For a storage that outlives the recording that made it."""
    if storage.cache:
        storage.cache.pop(_MOVED, None)
        if _MIRROR in storage.cache:
            storage.cache[_MIRROR] = value_of(storage.cache[_MIRROR])


def _elements_of_rows(rows: NDArray[np.integer], width: int) -> NDArray[np.integer]:
    return np.where(rows[:, None] < 0, -1, rows[:, None] * width + np.arange(width)).reshape(-1)


def note_move(result: Array, source: Array, rows: NDArray[np.integer] | None = None) -> None:
    """The new array `result` is a copy of `source`, or of these rows of that matrix, with zeros for -1."""
    if source.dtype.kind == "f":
        return
    root, picks = origin_of(source)
    if _MIRROR not in (root.storage.cache or {}):
        return
    flat = (result.size,)
    indices = counting(source.size) if rows is None else derive_array(flat, _elements_of_rows, rows, source.shape[1])
    picks = indices if picks is None else derive_array(flat, _picked, picks, indices, -1)
    _note(result, _MOVED, (Origin(root, picks), root.storage.version.writes))


def read(array: Array) -> NDArray[Any]:
    """The values on the host, to read only. It waits at most once, and only if the device computed them."""
    values: NDArray[Any] | None = pinned(origin_of(array).values())
    if values is not None:
        return values
    storage = array.storage
    flat = storage.device.read(storage.whole(array.dtype))
    _note(array, _MIRROR, flat)
    viewed: NDArray[Any] = _viewed(flat, plain(array, pinned))
    return viewed

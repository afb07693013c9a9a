"""Token ids, targets and indices, on their way to being the numbers of rows that exist.

A tensor's ids stay on their device, which checks them, so that no kernel strays and no launch depends on their values.
The host only makes the error come sooner, where it happens to know them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rnnx._core import compute, mirror
from rnnx._core.convert import broadcast_shapes, integers, not_integers
from rnnx._core.tensor import Tensor
from rnnx.backends.array import BOOL, Array, Shape
from rnnx.backends.device import Device
from rnnx.backends.errors import RangeError
from rnnx.backends.ir.expr import call, program, where
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.ids import Bounds, Groups
from rnnx.backends.symbolic import derive_object, value_of

if TYPE_CHECKING:
    Ids = Tensor | NDArray[np.int64]

_FURTHER = program(lambda base, row, stride: where(call("or", base < 0, row < 0), -1, base + row * stride))


class Rows:
    """A device's index into `count` rows, in which -1 stands for none. Nothing ever writes to it."""

    def __init__(self, index: Array, shape: Shape, count: int, sources: Sequence[Tensor] = ()) -> None:
        self.index, self.shape, self.count = index, shape, count
        self.sources = sources  # the tensors that it was made from
        self._groups: tuple[object, Groups] | None = None

    @staticmethod
    def constant(index: NDArray[np.integer], count: int, device: Device) -> Rows:
        return Rows(device.index(index.reshape(-1)), index.shape, count)

    @property
    def groups(self) -> Groups:
        """Sorted once, and again for each recording, since a replay changes the index."""
        recorder = recording.active.recorder
        by = recorder and weakref.ref(recorder)
        if self._groups is None or self._groups[0] != by:
            self._groups = by, self.index.device.group(self.index, self.count)
        return self._groups[1]

    def further(self, rows: Rows, stride: int) -> Rows:
        """These plus `stride` times `rows`, broadcast."""
        shape = broadcast_shapes([self.shape, rows.shape], "Indexing")
        operands = [compute.reshape(each.index, each.shape) for each in (self, rows)]
        (index,) = compute.run(_FURTHER, [*operands, stride], shape, self.index.dtype)
        return Rows(compute.reshape(index, (index.size,)), shape, self.count, [*self.sources, *rows.sources])


def is_on(value: Any, device: Device) -> bool:
    return isinstance(value, Tensor) and value.device is device


def as_ids(value: Any, device: Device, what: str) -> Ids:
    """A tensor of this device as it is, and anything else on the host."""
    if not is_on(value, device):
        return integers(value, what)
    ids: Tensor = value
    if 0 in ids.shape:  # of any dtype, since that of rnnx.tensor([]) is float32
        return np.zeros(ids.shape, np.int64)
    if ids.dtype.kind != "i":
        raise not_integers(ids, ids.dtype, what)
    return ids


def check_on_host(ids: NDArray[Any] | None, live: NDArray[Any] | None, bounds: Bounds, is_masked: bool) -> bool:
    """The one place where the host looks at a tensor's ids. It has their mirror, and that of their mask, or None.

    The result is False if they cannot settle the matter, so that the device may note a fault.
    """
    if ids is None:
        return False
    wrong = bounds.outside(ids)
    if is_masked and wrong.any():
        if live is None:
            return False
        wrong = wrong & (live != 0)
    if wrong.any():
        raise RangeError(bounds.error(ids[wrong][0]))
    return True


def on_host_at_every_call(check: Callable[..., bool], arrays: Sequence[Array | None], *others: Any) -> bool:
    """`check` takes what the host knows of each array, or None, and then the others: now and before every replay."""
    known = [None if array is None else mirror.origin_of(array).values() for array in arrays]
    settled = derive_object(check, *known, *others)
    if recording.active.recorder is not None:
        recording.active.recorder.checks.append(settled)
    return bool(value_of(settled))


def _masked(ids: NDArray[Any] | None, live: NDArray[Any] | None) -> NDArray[Any] | None:
    return None if ids is None or live is None else np.where(live, ids, 0)


def note_masked(result: Array, ids: Array, live: Array) -> None:
    """`result` is `where(live, ids, 0)`, which the host can then check if it knows both."""
    known = derive_object(_masked, mirror.origin_of(ids).values(), mirror.origin_of(live).values())
    if known is not None:
        mirror.keep(result, known)


def locate(ids: Array, bounds: Bounds, mask: Array | None = None) -> Array:
    """A flat index from ids of any shape. An id is passed over where the mask, of that shape, is zero."""
    device, flat = ids.device, (ids.size,)
    settled = on_host_at_every_call(check_on_host, [ids, mask], bounds, mask is not None)
    live = None if mask is None else compute.reshape(compute.cast(mask, BOOL), flat)
    index: Array = device.locate(compute.reshape(ids, flat), bounds, live)
    if not settled:
        device.faults.expect()
    return index


def wrapped(ids: NDArray[np.int64], bounds: Bounds) -> NDArray[np.int64]:
    """Ids on the host, checked, and counted from the start."""
    bounds.check(ids)
    return np.where(ids < 0, ids + bounds.size, ids) if bounds.low else ids


def rows_of(ids: Ids, bounds: Bounds, device: Device) -> Rows:
    if isinstance(ids, np.ndarray):
        return Rows.constant(wrapped(ids, bounds), bounds.size, device)
    return Rows(locate(ids._array, bounds), ids.shape, bounds.size, [ids])

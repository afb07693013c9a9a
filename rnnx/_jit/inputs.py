"""What a function sees of its arguments as it is recorded: copies, whose sizes and values on the host are symbols."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._core import Tensor, mirror
from rnnx._core.autograd import record
from rnnx._core.convert import as_tensor, on_host
from rnnx._jit import trees
from rnnx._jit.calls import Call, HostInput
from rnnx.backends.array import Array, DType, Shape, Storage, dense_strides, plain
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.commands import CommandRecorder
from rnnx.backends.symbolic import Scope, Symbol
from rnnx.backends.symbolic.scope import DATA, HOSTS, SIZES, Guard
from rnnx.backends.symbolic.size import size_of


def _symbolic_sizes(scope: Scope, given: Symbol, earlier: Sequence[Shape]) -> list[Any]:
    """A size that has not varied in the `earlier` calls is a constant. Those that have varied alike are one symbol."""
    found = list[Any]()
    known: dict[Shape, Any] = {}
    for index, values in enumerate(zip(given.example, *earlier, strict=True)):
        symbol = scope.symbol(operator.getitem, given, index)
        if values in known or len(set(values)) == 1:
            scope.guard(operator.eq, symbol, known.setdefault(values, values[0]))
        else:
            known[values] = size_of(scope, symbol, lowest=1)
        found.append(known[values])
    return found


def is_on_a_shape(guard: Guard) -> bool:
    """Whether it only says which of the arguments' sizes are constant, or equal."""
    return any(frame.name == _symbolic_sizes.__name__ for frame in guard.frames)


def _known_values(data: Sequence[Any], index: int) -> NDArray[Any] | None:
    value = data[index]
    return value if isinstance(value, np.ndarray) else mirror.origin_of(value._array).plain_values()


def _flat_values(data: Sequence[Any], index: int, dtype: DType) -> NDArray[Any]:
    """A copy, for which it may wait for the device."""
    with recording.recorded_by(None):
        return on_host(data[index]).astype(dtype, order="C").reshape(-1)


class Input(NamedTuple):
    """One of a call's data. Unless it stays in place, each replay has a buffer of its own for `storage`."""

    original: Any
    edge: Any  # where the gradient of what the function sees arrives, if it has one
    storage: Storage | None
    is_transposed: bool = False


class Inputs:
    """`items` are in the order of the call's data, after which come the attributes that are carried."""

    def __init__(self, recorder: CommandRecorder, call: Call, earlier: Sequence[Shape]) -> None:
        self._recorder, self._call, scope = recorder, call, recorder.scope
        self._earlier = earlier
        self._values = list[Any]()
        self._data, self._hosts = scope.input(DATA, self._values), scope.input(HOSTS, call.hosts)
        self.symbols = scope.input(SIZES, call.sizes), self._hosts, self._data
        self._data.example = None  # which would keep this call's tensors alive
        self.items: list[Input] = []
        self.views: list[Tensor] = []  # of the data that stay in place
        self.elements: Any = 0

    def of_arguments(self, arguments: Sequence[Any], like: Tensor | None) -> Any:
        hosts, sizes = itertools.count(), iter(_symbolic_sizes(self._recorder.scope, self.symbols[0], self._earlier))

        def seen(leaf: Any) -> Any:
            if not isinstance(leaf, HostInput):
                return self._copied(leaf, like, sizes)
            symbol = self._recorder.scope.symbol(operator.getitem, self._hosts, next(hosts))
            return leaf._as_symbol(symbol, tuple(next(sizes) for _ in leaf._described()[1]))

        return trees.mapped(arguments, lambda part: isinstance(part, HostInput) or self._call.rules.is_data(part), seen)

    def of_attribute(self, value: Any) -> Any:
        """Its sizes are constants."""
        return trees.mapped(value, self._call.rules.is_data, lambda leaf: self._copied(leaf, None, iter(leaf.shape)))

    def _copied(self, data: Any, like: Tensor | None, sizes: Iterator[Any]) -> Tensor:
        rules, is_transposed = self._call.rules, False
        self._values.append(data)
        with recording.unrecorded():
            if isinstance(data, Tensor) and rules.stays_in_place(data._array):
                self.views.append(view := record(data._array, [data], lambda g: [g]))
                self.items.append(Input(data, view._origin, None))
                return view
            shape = tuple(next(sizes) for _ in data.shape)
            if isinstance(data, Tensor):
                is_transposed = rules.is_transposed(data._array)
                dense = data.device.copy(data._array.mT if is_transposed else data._array)
            else:
                dense = as_tensor(data, like)._array
            storage, lies = Storage(dense.device, dense.storage.data, math.prod(shape)), shape[:: 1 - 2 * is_transposed]
            array = Array(storage, dense.dtype, lies, dense_strides(lies))
            sources = [data] if isinstance(data, Tensor) else []
            copy = record(array.mT if is_transposed else array, sources, lambda g: [g])
        self._recorder.add_argument(storage, array.dtype)
        if array.dtype.kind != "f" and not is_transposed:
            mirror.keep(array, self._recorder.scope.symbol(_known_values, self._data, len(self.items)))
        self.items.append(Input(data, copy._origin, storage, is_transposed))
        self.elements += storage.size
        return copy

    def values_in(self, storage: Storage, dtype: DType) -> Symbol | None:
        """All the elements of a copy, if the storage is one."""
        for index, item in enumerate(self.items):
            if item.storage is storage and not item.is_transposed:
                return self._recorder.scope.symbol(_flat_values, self._data, index, dtype)
        return None

    def tensors(self) -> list[int]:
        """The indices of the caller's tensors that have a copy, as opposed to its NumPy arrays."""
        return [index for index, item in enumerate(self.items) if item.storage and isinstance(item.original, Tensor)]

    def overwritten(self) -> list[int]:
        """Those of `tensors` that the function wrote to in place."""
        return [index for index in self.tensors() if self.items[index].storage in self._recorder.written]

    def pass_on_write(self, storage: Storage) -> None:
        """Keeps the caller's tensors and their copies equal, since one may also be reached in another way."""
        pairs = []
        for original, _, own, is_transposed in map(self.items.__getitem__, self.tensors()):
            assert own is not None
            shape = original._array.shape[:: 1 - 2 * is_transposed]
            array = plain(Array(own, original.dtype, shape, dense_strides(shape)))
            pairs.append((original, own, array.mT if is_transposed else array))
        with recording.unrecorded():
            for original, own, array in pairs:
                if own is storage:
                    storage = original.copy_(Tensor._wrap(array))._array.storage
            for original, own, array in pairs:
                if original._array.storage is storage:
                    storage.device.assign(array, original._array)
                    own.cache = None

    def release(self) -> None:
        """Drops the call's tensors, so that only those that the function itself has kept stay alive."""
        self.items, self.views = [], []
        self._values.clear()

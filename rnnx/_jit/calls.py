"""Takes a call's arguments apart: into what a recording is looked up by, and what each replay is given."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rnnx._core import Tensor
from rnnx._jit.attributes import Watched
from rnnx._jit.trees import Opaque, is_sequence
from rnnx.backends.array import Array, Shape
from rnnx.backends.symbolic import HostArray, Symbol, derive_object

_CONSTANTS = (type(None), int, str, bytes)


class HostInput:
    """An argument that only the host reads, and whose value may differ in each replay."""

    def _described(self) -> tuple[tuple[Any, ...], Shape]:
        """What must stay the same, and its sizes."""
        raise NotImplementedError

    def _as_symbol(self, symbol: Symbol, sizes: Shape) -> Any:
        """What a recording sees in its place."""
        raise NotImplementedError


class Varying(HostInput):
    """An array or an object, to which nothing writes. In a recording, `value` is a `HostArray` or a `Symbol`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _described(self) -> tuple[tuple[Any, ...], Shape]:
        value = self.value
        return ((value.dtype, value.ndim), value.shape) if isinstance(value, np.ndarray) else ((type(value),), ())

    def _as_symbol(self, symbol: Symbol, sizes: Shape) -> Varying:
        value = derive_object(getattr, symbol, "value")
        return Varying(HostArray(value, sizes) if isinstance(self.value, np.ndarray) else value)


class Rules(NamedTuple):
    """Which tensors are data, of which only the values matter. Any other is an object, known by its identity."""

    grad_enabled: bool
    keeps_graph: bool = False  # then all are data, since a replay passes gradients on

    def is_data(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return isinstance(value, np.ndarray)
        is_learnt_leaf = self.grad_enabled and value._requires_grad and value._origin is None
        return self.keeps_graph or (type(value) is Tensor and not is_learnt_leaf)

    def stays_in_place(self, array: Array) -> bool:
        """A view of a parameter does, so that it keeps its packed weights."""
        return self.keeps_graph and array.storage.cache is not None and array.dtype.kind == "f"

    def is_transposed(self, array: Array) -> bool:
        """Such as another library's weight, which a replay takes as it lies."""
        return self.keeps_graph and len(array.strides) == 2 and array.strides[0] == 1 < array.strides[1]

    def form_of(self, leaf: Any) -> tuple[Any, ...]:
        """Its part of a call's description."""
        kind = type(leaf)
        if isinstance(leaf, np.ndarray):
            return kind, leaf.dtype, leaf.ndim
        if self.is_data(leaf):
            array, learns = leaf._array, self.grad_enabled and leaf._requires_grad
            if self.stays_in_place(array):
                return array.view_key, learns
            return array.storage.device, array.dtype, len(array.shape), self.is_transposed(array), learns
        if isinstance(leaf, HostInput):
            return leaf._described()[0]
        if isinstance(leaf, (float, np.generic)):
            return kind, repr(leaf)  # which tells -0.0 from 0.0, and finds a NaN equal to itself
        return kind, leaf if isinstance(leaf, _CONSTANTS) else Opaque(leaf)

    def sizes_of(self, leaf: Any) -> Shape:
        if isinstance(leaf, HostInput):
            return leaf._described()[1]
        if isinstance(leaf, Tensor):
            return leaf._array.shape if self.is_data(leaf) and not self.stays_in_place(leaf._array) else ()
        return tuple(leaf.shape) if isinstance(leaf, np.ndarray) else ()


class Call:
    """description  all that must equal a recording's: the settings, the structure, the constants, and each array's kind
    sizes        the shapes of the data and of the host's inputs, end to end
    hosts        the `HostInput`s
    data         the tensors and the NumPy arrays
    """

    __slots__ = ("data", "description", "hosts", "rules", "sizes")

    def __init__(self, arguments: Iterable[Any], rules: Rules, settings: object = None) -> None:
        self.description: list[Any] = [settings]
        self.rules = rules
        self.sizes: Shape = ()
        self.hosts: list[HostInput] = []
        self.data: list[Any] = []
        self._add(arguments)

    def _add(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) is dict:
                self.description += (dict, len(value), *value)
                self._add(value.values())
            elif is_sequence(value):
                self.description += (type(value), len(value))
                self._add(value)
            else:
                self.description += self.rules.form_of(value)
                if self.rules.is_data(value):
                    self.data.append(value)
                elif isinstance(value, HostInput):
                    self.hosts.append(value)
                self.sizes += self.rules.sizes_of(value)


def data_in(value: Any) -> list[Any]:
    return Call([value], Rules(False)).data


def objects_in(value: Any) -> list[object]:
    """What it holds beside tensors, arrays, constants and modules."""
    found = [part.value for part in Call([value], Rules(False)).description if isinstance(part, Opaque)]
    return [part for part in found if not isinstance(part, (Tensor, Watched))]

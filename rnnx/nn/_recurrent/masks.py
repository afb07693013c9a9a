"""A call's `lengths`, `mask`, `reset` and `mask_zero`, checked and turned into flags."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._core import Tensor
from rnnx._core.context import watcher
from rnnx._core.convert import booleans, host_operand, integers
from rnnx._engine.layout import Flags, Layout, Masks, no_masks
from rnnx.backends.symbolic import derive_array, derive_object


def axes_in_words(batch_first: bool) -> str:
    return "batch, steps" if batch_first else "steps, batch"


class Grid(NamedTuple):
    """The steps and rows of a module's input."""

    module: str
    batch_first: bool
    length: int
    batch: int

    def _flags(self, name: str, value: Any) -> Flags:
        flags = booleans(value, name)
        expected = (self.batch, self.length) if self.batch_first else (self.length, self.batch)
        if flags.shape != expected:
            cure = "It needs one entry for each step of each row."
            if flags.shape == expected[::-1]:
                cure = f"Transpose it, or if the input is laid out like it, pass batch_first={not self.batch_first}."
            axes = axes_in_words(self.batch_first)
            raise ValueError(f"{self.module} expects {name} of shape ({axes}) = {expected}, got {flags.shape}. {cure}")
        return flags.T if self.batch_first else flags

    def _within(self, value: Any) -> Flags:
        lengths = integers(value, "lengths")
        cure = f"The input is read as ({axes_in_words(self.batch_first)}, ...); check batch_first."
        if lengths.shape != (self.batch,):
            raise ValueError(
                f"{self.module} expects lengths of shape (batch,) = ({self.batch},), got {lengths.shape}. {cure}"
            )
        wrong = lengths[lengths.view(np.uint64) > self.length]  # as a negative one then is
        if wrong.size:
            raise ValueError(f"A length must be from 0 to the input's {self.length} steps; got {wrong[0]}. {cure}")
        return np.arange(self.length)[:, None] < lengths

    def masks(self, lengths: Any, mask: Any, reset: Any) -> Masks:
        given = [None if value is None else host_operand(value) for value in (lengths, mask, reset)]
        return Masks.of(derive_object(Grid._masks, self, *given), self.length, self.batch)

    def _masks(self, lengths: Any, mask: Any, reset: Any) -> Masks:
        live, cuts, fresh = no_masks(self.length, self.batch)
        if lengths is not None:
            live &= self._within(lengths)
        if mask is not None:
            live &= self._flags("mask", mask)
        if reset is not None:
            cuts[:-1] = self._flags("reset", reset)
            fresh, cuts[0] = cuts[0].copy(), False
        return Masks(live, cuts, fresh)

    def layout(self, lengths: Any, mask: Any, reset: Any) -> Layout:
        if lengths is None and mask is None and reset is None:
            return Layout.plain(self.length, self.batch)
        return Layout(self.masks(lengths, mask, reset))


def step_flags(value: Any, name: str) -> Any:
    """A step's flags as booleans. A tensor of them stays on its device, and so does any tensor in a recording."""
    if isinstance(value, Tensor) and (value.dtype == bool or watcher() is not None):
        return value if value.dtype == bool else value != 0
    return None if value is None else booleans(value, name)


def is_zero(x: Any, leading: int) -> Flags:
    """Which entries of the leading axes are all zeros."""
    if isinstance(x, dict):
        raise ValueError(f"mask_zero needs one array as the input; got a dict of {list(x)}. Pass a mask or a reset.")
    if isinstance(x, Tensor) and x.dtype.kind == "f":
        x = (x.detach() != 0).reshape(*x.shape[:leading], math.prod(x.shape[leading:])).amax(-1)
    zero: Flags = derive_array(x.shape[:leading], _all_zeros, host_operand(x), leading)
    return zero


def _all_zeros(values: NDArray[Any], leading: int) -> Flags:
    return np.asarray(~np.any(values != 0, axis=tuple(range(leading, values.ndim))))

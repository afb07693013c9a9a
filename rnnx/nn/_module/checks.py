"""Checks of the arguments with which modules are made and called."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.convert import host_array


def as_input(x: Any) -> Any:
    """A tensor, an array of numbers, or a dict of those."""
    if isinstance(x, Tensor) or (type(x) is np.ndarray and x.dtype.kind in "biuf"):
        return x
    if isinstance(x, Mapping):
        if not x:
            raise ValueError("A dict of inputs needs at least one array; got an empty one.")
        return {name: part if isinstance(part, Tensor) else host_array(part) for name, part in x.items()}
    return host_array(x)


def as_context(given: Any, name: str) -> Any:
    """`as_input`, which would stack a tuple's arrays along a new first axis, and take that for the batch."""
    parts = given if isinstance(given, Mapping) and given else {None: given}
    for key, part in parts.items():
        if part is None or isinstance(part, (Mapping, Real, tuple)):
            raise ValueError(
                f"{name} expects a context that is an array with the batch first, or a dict of such arrays; got "
                f"{part!r:.60}{'' if key is None else f' for {key!r}'}. Set anything else on the cell, as an attribute."
            )
    return as_input(given)


def check_sizes(owner: object, minimum: int = 1, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or int(size) < minimum:
            raise ValueError(f"{type(owner).__name__}'s {name} must be an integer of at least {minimum}; got {size!r}.")


def check_chances(owner: object, **chances: object) -> None:
    for name, chance in chances.items():
        if not isinstance(chance, Real) or not 0 <= float(chance) <= 1:
            raise ValueError(f"{type(owner).__name__}'s {name} must be a probability, from 0 to 1; got {chance!r}.")

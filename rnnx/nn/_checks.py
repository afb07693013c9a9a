"""Checks of the arguments with which modules are made."""

from __future__ import annotations

from numbers import Integral, Real


def check_sizes(owner: object, least: int = 1, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or int(size) < least:
            raise ValueError(f"{type(owner).__name__}'s {name} must be an integer of at least {least}; got {size!r}.")


def check_chances(owner: object, **chances: object) -> None:
    for name, chance in chances.items():
        if not isinstance(chance, Real) or not 0 <= float(chance) <= 1:
            raise ValueError(f"{type(owner).__name__}'s {name} must be a probability, from 0 to 1; got {chance!r}.")

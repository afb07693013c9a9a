"""What the user's code sees of a shape that has symbolic sizes: plain ints, each pinned as it is looked at."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from rnnx._core.frames import is_our_code
from rnnx.backends.symbolic import Size, pinned


class GuardedShape(tuple[Any, ...]):
    """So `x.shape[-1]` leaves the batch free. Compiled code that reads its items gets sizes, and pins those."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        item = tuple.__getitem__(self, key)
        return GuardedShape(item) if isinstance(key, slice) else pinned(item)

    def __iter__(self) -> Iterator[int]:
        return map(int, tuple.__iter__(self))

    def __add__(self, other: Any) -> Any:
        return tuple(iter(self)) + other

    def __radd__(self, other: Any) -> Any:
        return other + tuple(iter(self))

    def __mul__(self, count: Any) -> Any:
        return (*self,) * count

    __rmul__ = __mul__

    def __hash__(self) -> int:
        return hash((*self,))

    def __reduce__(self) -> Any:
        return tuple, ((*self,),)

    @property
    def sizes(self) -> tuple[Any, ...]:
        return tuple(tuple.__iter__(self))


def for_caller(sizes: Any) -> Any:
    """A size or a shape, as it may be returned by the function that calls this. Only rnnx's code gets symbols."""
    if is_our_code(sys._getframe(2).f_code):
        return sizes
    return GuardedShape(sizes) if isinstance(sizes, tuple) and Size in map(type, sizes) else pinned(sizes)

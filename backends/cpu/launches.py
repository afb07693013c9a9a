"""A launch as plain data: 64-bit words, laid out as the `Launch` of pool.c."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnx.backends.codegen.launch import beyond_32_bits
from rnnx.backends.cpu.compiler import Library

HEADER_WORDS = 3  # the function's address, the number of arguments and the number of groups; the arguments follow

Types = Sequence[type[Any] | None]  # each scalar's, and None for a buffer
Run = Callable[[Any, int], None]  # pool.c's `run`: launches one after another in a block of memory, and their number

# A kernel reads an int from the low half of its word. So one that does not fit is refused here, and never wraps.
_FORMATS: dict[type[Any] | None, str] = {np.float32: "d", np.float64: "d", np.int32: "i4x", np.uint32: "I4x"}


def _field(kind: type[Any] | None) -> str:
    """The field of the dialect's `Word` that holds an argument of this type."""
    return "pointer" if kind is None else "number" if issubclass(kind, np.floating) else "integer"


def with_entry(name: str, text: str, types: Types) -> str:
    """The program, and a function `entry` that runs one group of its kernel `name` on a launch's arguments."""
    arguments = ", ".join(f"words[{i}].{_field(kind)}" for i, kind in enumerate(types))
    return (
        f"#define {name}(...) kernel(const int ITEM, const int ITEMS, __VA_ARGS__)\n{text}\n"
        f"void entry(const Word *words, int group, int groups) {{ kernel(group, groups, {arguments}); }}\n"
    )


def layout(types: Types) -> struct.Struct:
    """Of a whole launch. A buffer packs as its address."""
    return struct.Struct("q" * HEADER_WORDS + "".join(_FORMATS.get(kind, "q") for kind in types))


class NativeKernel:
    """`encode(groups, *arguments)` gives the bytes of a launch. They keep no buffer alive."""

    __slots__ = ("_run", "encode", "library")

    def __init__(self, library: Library, types: Types, run: Run) -> None:
        self.library = library
        self.encode = functools.partial(layout(types).pack, library.address_of("entry"), len(types))
        self._run = run

    def __call__(self, groups: int, *arguments: object) -> None:
        try:
            launch = self.encode(groups, *arguments)
        except struct.error as error:
            raise beyond_32_bits(f"{max(abs(x) for x in arguments if isinstance(x, int)):,}") from error
        self._run(launch, 1)

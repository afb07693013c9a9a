"""C's names for a file's stem and a dict's keys. Nothing else of either reaches the code, or its comments."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from rnnx.interop._exporting import Value


class Port(NamedTuple):
    """An input or an output."""

    value: Value
    parameter: str  # in the header
    macro: str  # of its size, after the stem


def _word(text: object) -> str:
    """Letters, digits and single underscores between them, since C++ reserves any others."""
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", str(text)) if not unicodedata.combining(c))
    return "_".join(re.findall("[A-Za-z0-9]+", unaccented))


def prefix(stem: str) -> str:
    word = _word(stem)
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def ports(values: Mapping[Any, Value], parameter: str, macro: str) -> list[Port]:
    """In the order of their keys."""
    if list(values) == [None]:
        return [Port(values[None], parameter, macro)]
    try:
        keys = sorted(values)
    except TypeError:
        keys = sorted(values, key=str)
    found: list[Port] = []
    for key in keys:
        word = _word(key) or "key"
        while any(port.macro == f"{macro}_{word.upper()}" for port in found):
            word += f"_{len(found)}"
        found.append(Port(values[key], f"{parameter}_{word}", f"{macro}_{word.upper()}"))
    return found

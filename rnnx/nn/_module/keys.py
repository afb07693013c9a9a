"""Why the names in a `state_dict` are not a module's own."""

from __future__ import annotations

import re
from collections.abc import Sequence

_WRAPPERS = re.compile(r"(?<![^.])(?:module\.|_orig_mod\.)+")  # PyTorch's DataParallel and compile add these anywhere


def _common_prefix(longer: Sequence[str], shorter: Sequence[str]) -> str | None:
    """The prefix under which all the `shorter` names are among the `longer`."""
    prefixes = [name.removesuffix(shorter[0]) for name in longer if name.endswith("." + shorter[0])]
    return next((prefix for prefix in prefixes if {prefix + name for name in shorter} <= set(longer)), None)


def prefix_advice(missing: Sequence[str], unexpected: Sequence[object]) -> str | None:
    """The cure, if the names differ by a prefix."""
    theirs = [str(name) for name in unexpected]
    if not (missing and theirs):
        return None
    for name in theirs:
        if (found := _WRAPPERS.search(name)) and _WRAPPERS.sub("", name) in missing:
            return (
                f"The names have the prefix {found[0]!r}, which a PyTorch wrapper adds. Remove it, as in "
                f"{{name.replace({found[0]!r}, ''): value for name, value in state.items()}}."
            )
    if prefix := _common_prefix(theirs, missing):
        return f"The names have the prefix {prefix!r}, which this module's lack. Remove it from them."
    if prefix := _common_prefix(missing, theirs):
        return f"This module's names have the prefix {prefix!r}, which these lack. Load them into that member."
    return None

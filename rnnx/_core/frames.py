"""Tells the user's code from rnnx's."""

from __future__ import annotations

import os
import traceback
import types
from collections.abc import Sequence

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_our_code(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def is_ours(function: object) -> bool:
    """Whether a function is rnnx's own, and so hides nothing that a user wrote."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_PACKAGE)


def users_level(*libraries: str) -> int:
    """The `stacklevel` at which a warning from the calling function names the line that called into rnnx, or into one
    of the libraries in these folders."""
    inside = [frame.filename.startswith((_PACKAGE, *libraries)) for frame in reversed(traceback.extract_stack()[:-1])]
    return 1 + [*inside, False].index(False)


def with_users_line(reason: str, frames: Sequence[traceback.FrameSummary]) -> str:
    """`reason`, with the innermost of the frames that is not rnnx's."""
    own = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    if not own:
        return reason
    return f"{reason}, at {own[-1].filename}:{own[-1].lineno}" + (f": {own[-1].line}" if own[-1].line else "")

"""Checks of ids inside a loop, which cannot raise.

Each check keeps the last bad id that it saw in a column of a hidden state, which starts at zero, an id that every table
has. After the loop the device checks that state as it does any ids. Only live steps run, so only they count.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from rnnx._compiler.ir import build
from rnnx.backends.ir.expr import Expr, Program, call, where
from rnnx.backends.runtime.ids import Bounds

_FAR = 2.0**62  # stands for NaN and for anything larger, so that a bad id can become an integer again


class Checked(NamedTuple):
    outputs: Program  # with the hidden state last, if there is one
    bounds: tuple[Bounds, ...]  # for each of its columns


def bad_id(ids: Expr, low: Expr, size: Expr) -> Expr:
    """One of a row's ids that is not from `low` to `size - 1`, or else zero."""
    named = where(call("eq", ids, ids), call("clip", ids, -_FAR, _FAR), -_FAR)
    bad = where(call("and", ids >= low, ids < size), 0, named)
    if bad.width == 1:
        return bad
    highest = build.reduce("max", bad)
    return where(highest > 0, highest, -build.reduce("max", -bad))


def attached(output: Expr, checks: Mapping[Expr, Bounds]) -> Expr:
    """The first output with these `bad_id`s, which so are a part of every key that is made of the graph."""
    return Expr("checked", (output, *checks), tuple(checks.values()), output.width)


@functools.lru_cache(maxsize=512)
def as_state(outputs: Program) -> Checked:
    first, *others = outputs
    if first.op != "checked":
        return Checked(outputs, ())
    output, *bad_ids = first.args
    found = call("detach", build.concat(bad_ids))
    earlier = call("detach", Expr("state", attr=len(outputs), width=found.width))
    return Checked((output, *others, where(call("eq", found, 0), earlier, found)), first.attr)

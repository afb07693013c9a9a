"""Keeps a cell flat if its only axes are a few long lines, as from `stack` and a sum over that.

A flat loop has the tail of a product in the same stage, and on a GPU its weights stay on the chip.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rnnx._compiler.ir import build
from rnnx._compiler.ir.views import View
from rnnx._compiler.schedule.segments import is_shredded
from rnnx.backends.ir.expr import Expr, call, rewritten, walk
from rnnx.backends.ir.functions import REDUCTIONS

_FEW_LINES = 8


def _lines(view: View) -> list[int]:
    """Where each begins."""
    starts: list[int] = view.narrowed(len(view.sizes) - 1, 0, 1).places().tolist()
    return starts


def _has_few_lines(node: Expr) -> bool:
    if node.op in ("view", "reduce"):
        view = node.attr if node.op == "view" else node.attr.into
        return view.strides[-1] in (0, 1) and view.size <= _FEW_LINES * view.sizes[-1]
    return node.attr <= _FEW_LINES if node.op == "concat" else node.op not in ("gather", "embed")


def _reduced(x: Expr, kind: str, into: View) -> Expr:
    length, together = into.sizes[-1], dict[int, list[Expr]]()
    for number, start in enumerate(_lines(into)):
        line = build.columns(x, number * length, length)
        together.setdefault(start, []).append(line if into.strides[-1] else build.reduce(kind, line))
    combine = functools.partial(call, REDUCTIONS[kind][0])
    return build.concat([functools.reduce(combine, together[start]) for start in sorted(together)])


def _line_by_line(node: Expr) -> Expr:
    match node.op:
        case "view":
            length, stride = node.attr.sizes[-1], node.attr.strides[-1]
            lines = [build.columns(node.args[0], start, length if stride else 1) for start in _lines(node.attr)]
            return build.concat([build.broadcast(line, length) for line in lines])
        case "reduce":
            return _reduced(node.args[0], *node.attr)
        case "concat" if node.attr > 1:
            parts = [(part, part.width // node.attr) for part in node.args]
            return build.concat([build.columns(x, line * n, n) for line in range(node.attr) for x, n in parts])
    return node


def _seeks_a_maximum(node: Expr) -> bool:
    """Only a nest is sure to compute the candidates once, so that one of them equals it."""
    repeated = [a.args[0] for a in node.args if a.op == "view"] if node.op == "eq" else []
    return any(x.op == "reduce" and x.attr.kind == "max" and x.width > 1 for x in repeated)


def unrolled(roots: Sequence[Expr]) -> dict[Expr, Expr]:
    """The nodes under these as flat ones, if that pays. Otherwise nothing."""
    order = walk(roots)
    if not any(node.op == "product" for node in order) or any(map(_seeks_a_maximum, order)):
        return {}
    flat = rewritten(roots, _line_by_line) if all(map(_has_few_lines, order)) else {}
    return {} if is_shredded(walk(flat[root] for root in roots if flat)) else flat

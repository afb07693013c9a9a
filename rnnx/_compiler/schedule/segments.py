"""Removes slices and joins from a lowered graph, by cutting its nodes into pieces that are computed unit by unit.

An LSTM's one node of 4H gates becomes four pieces of H. Beside the pointwise functions, a piece is one of:

    load  Columns  of a leaf, which is in memory, or of a nest, which must be there first
    gate  Columns  of a product; its left factor must be in memory first
    fold  Fold     its argument reduced to one number
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnx._compiler.passes.differentiate import ZERO
from rnnx.backends.ir.expr import Expr, call, walk
from rnnx.backends.ir.functions import FUNCTIONS, REDUCTIONS

_FEW_PIECES, _PIECES_TO_A_NODE = 200, 3


class Columns(NamedTuple):
    node: Expr
    start: int


class Fold(NamedTuple):
    kind: str
    units: int


def _overlaps(node: Expr) -> Iterator[tuple[Expr, int]]:
    """The arguments whose columns line up with the node's, each with the node's column at which it starts."""
    if node.op == "slice":
        yield node.args[0], -node.attr
    elif node.op == "concat" and node.attr == 1:
        yield from zip(node.args, itertools.accumulate((a.width for a in node.args), initial=0), strict=False)
    elif node.op in FUNCTIONS:
        yield from ((a, 0) for a in node.args if a.width == node.width)


def _cuts(roots: Sequence[Expr]) -> dict[Expr, set[int]]:
    """Where to cut each node, its two ends included.

    Only the last sweep is needed for right results. The others make all the readers of a product agree on its
    pieces, so that it is computed once. They stop short of a fixed point, which for a shifted slice is every column.
    """
    order = walk(roots)
    cuts = {node: {0, node.width} for node in order}

    def spread(source: Expr, target: Expr, shift: int) -> None:
        cuts[target].update(cut + shift for cut in cuts[source] if 0 < cut + shift < target.width)

    for sweep in range(4):
        for node in order if sweep % 2 else reversed(order):
            for argument, start in _overlaps(node):
                if sweep % 2:
                    spread(argument, node, start)
                else:
                    spread(node, argument, -start)
    return cuts


def is_shredded(nodes: Sequence[Expr]) -> bool:
    pieces = sum(len(cuts) - 1 for cuts in _cuts(nodes).values())
    return pieces > _FEW_PIECES + _PIECES_TO_A_NODE * len(nodes)


class Pieces:
    def __init__(self, roots: Sequence[Expr]) -> None:
        self._cuts = _cuts(roots)
        self._piece = functools.cache(self._make)
        self.all_of(self._cuts)  # arguments first, which keeps the recursion shallow

    def of(self, node: Expr) -> list[tuple[Expr, int, int]]:
        """(piece, column, width) for each piece of a node. A piece of width 1 may stand for a wider run."""
        runs = itertools.pairwise(sorted(self._cuts[node]))
        return [(self._piece(node, start, end - start), start, end - start) for start, end in runs]

    def all_of(self, nodes: Iterable[Expr]) -> list[Expr]:
        return [piece for node in nodes for piece, _, _ in self.of(node)]

    def reach(self, nodes: Iterable[Expr], stop: Callable[[Expr], bool] = lambda piece: False) -> list[Expr]:
        """Every piece that these nodes need, through what products and nests read too, but not through `stop`."""
        found: dict[Expr, None] = {}
        while pieces := self.all_of(nodes):
            new = [p for p in walk(pieces, lambda p: p in found or stop(p)) if p not in found]
            found.update(dict.fromkeys(new))
            entered = [piece.attr.node for piece in new if piece.op in ("gate", "load") and not stop(piece)]
            nodes = dict.fromkeys(operand for node in entered for operand in node.args)
        return list(found)

    def _make(self, node: Expr, start: int, width: int) -> Expr:
        """The run lies between two neighbouring cuts of the node, and so of every argument that it lines up with."""
        match node.op:
            case "const":
                return node
            case "product":
                return Expr("gate", attr=Columns(node, start), width=width)
            case "slice" | "concat":
                argument, shift = next((a, s) for a, s in _overlaps(node) if s <= start < s + a.width)
                return self._piece(argument, start - shift, width)
            case "view":  # of one number
                return self._piece(node.args[0], 0, 1)
            case "reduce":
                kind = node.attr.kind
                folds = [Expr("fold", (p,), Fold(kind, n)) if n > 1 else p for p, _, n in self.of(node.args[0])]
                return functools.reduce(functools.partial(call, REDUCTIONS[kind][0]), folds)
        if node.op == "nest" or not node.args:
            return Expr("load", attr=Columns(node, start), width=width)
        args = [self._piece(a, start, width) if a.width > 1 else self._piece(a, 0, 1) for a in node.args]
        if node.op == "add" and ZERO in args:  # from the gradients of slices
            return args[args[0] is ZERO]
        return call(node.op, *args)

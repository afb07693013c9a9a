"""Decides what the forward loop saves for the backward one, and what that computes again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rnnx._compiler.schedule.buffers import Place
from rnnx._compiler.schedule.segments import Pieces
from rnnx.backends.ir.expr import Expr, walk
from rnnx.backends.ir.functions import FUNCTIONS


class Tape(NamedTuple):
    kept: dict[Expr, Place]  # pieces and nests that outlast their step anyway
    saved: list[Expr]  # those that need a place of their own


def _is_nest(piece: Expr) -> bool:
    return piece.op == "load" and piece.attr.node.op == "nest"


def choose(
    pieces: Pieces,
    outputs: Sequence[Expr],
    lasting: Mapping[Expr, Place],
    roots: Sequence[Expr],
    is_bulky: Callable[[Expr], bool],
) -> Tape:
    """The forward values from which `roots` can be computed, given that the nodes `lasting` are there.

    A value is computed again if it is a pointwise function of others that are kept anyway, or if it is bulky.
    """
    kept = {node: place for node, place in lasting.items() if node.op == "nest"}
    for node, place in lasting.items():
        for piece, column, width in pieces.of(node):
            if piece.width == width and piece.op not in ("load", "const"):
                kept[piece] = place.part(column, width)
    nodes, computed = set(walk(outputs)), set(pieces.reach(outputs))

    def can_be_saved(piece: Expr) -> bool:
        if _is_nest(piece):
            nest = piece.attr.node
            # A maximum is not, since it has to equal one of the candidates as they are computed again.
            return nest in kept or (nest in nodes and nest.attr[0].reduction != "max" and not is_bulky(nest))
        if piece.op in FUNCTIONS:  # one of width 1 would need a stage of its own
            return piece in kept or (piece in computed and piece.width > 1 and not is_bulky(piece))
        # Shifted slices can make the backward step ask for columns of a product that the forward one cut otherwise.
        return piece in computed or (piece.op == "gate" and piece.attr.node in nodes)

    needed = pieces.reach(roots, can_be_saved)
    wanted = dict.fromkeys(filter(can_be_saved, needed))
    # Computed again, the largest of them might differ from the maximum in its last bit.
    compared = {a for piece in needed if piece.op == "eq" for a in piece.args}
    candidates = compared & {piece.args[0] for piece in computed if piece.op == "fold" and piece.attr.kind == "max"}
    free: set[Expr] = set()
    saved: dict[Expr, None] = {}
    for piece in walk(wanted):
        if _is_nest(piece):
            available = piece.attr.node in kept
        elif piece.op == "load":
            available = piece.attr.node.op != "sequence" or piece in wanted
        else:
            is_exact = piece.op in ("gate", "fold") or piece in candidates
            available = piece in kept or (not is_exact and free.issuperset(piece.args))
        if not available and piece in wanted:
            saved[piece.attr.node if _is_nest(piece) else piece] = None
        if available or piece in wanted:
            free.add(piece)
    return Tape(kept, list(saved))

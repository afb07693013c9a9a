"""Turns the parts of a graph that have axes into nests of loops, and leaves the flat parts as they are.

A `nest` is a node that is computed into memory as a whole. Its arguments are what it reads from there, and its
attribute is its `Part`s. All the pointwise work and the views that lead to it become one term, whose leaves are:

    read  Read  elements of a node. With a table, its argument is the place in that
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rnnx._compiler.ir import build
from rnnx._compiler.ir.views import Split, View
from rnnx._compiler.passes.unroll import unrolled
from rnnx._compiler.schedule.segments import is_shredded
from rnnx.backends.ir.expr import Expr, walk
from rnnx.backends.ir.functions import FUNCTIONS
from rnnx.backends.ir.loop import Table


class Read(NamedTuple):
    node: Expr
    view: View
    table: Table | None = None


class Part(NamedTuple):
    term: Expr
    into: View  # its sizes are the loops
    reduction: str | None = None


def _as_gather(embed: Expr) -> Expr:
    (ids,), (tensor, entries, *_) = embed.args, embed.attr
    sizes = (ids.width, embed.width // ids.width)
    table = Expr("vector", attr=tensor, width=entries * sizes[1])
    how = build.Gather(View.repeating(sizes, [0]).simplest(), Table(entries, sizes[1]))
    return Expr("gather", (table, build.view(ids, View.repeating(sizes, [1]))), how, embed.width)


def _unviewed(node: Expr) -> Expr:
    return _unviewed(node.args[0]) if node.op in ("view", "slice") else node


class Lowering:
    """Called with a node under `roots`, it gives the same values as a graph of flat operations and nests."""

    def __init__(self, roots: Sequence[Expr]) -> None:
        plain = build.for_values(roots)
        flat = unrolled([plain[root] for root in roots])
        self._plain = {node: flat.get(value, value) for node, value in plain.items()}
        order = walk(self._plain[root] for root in roots)
        # Slices that are shifted against each other, as by `roll`, would cut everything into many small pieces.
        self._cuts_nothing = is_shredded(order)
        self._strided: set[Expr] = set()  # views, gathers, and pointwise work on those
        self._by_pieces: set[Expr] = set()  # products, joins, and pointwise work on those alone
        for node in order:
            alike = [a for a in node.args if a.width == node.width or node.op == "slice"]
            is_view = node.op == "view" or (node.op == "slice" and self._cuts_nothing and node.width > 1)
            if node.op in ("gather", "embed") or (is_view and node.args[0].width > 1):
                self._strided.add(node)
            if node.op in ("product", "concat"):
                self._by_pieces.add(node)
            if node.op in FUNCTIONS and not self._strided.isdisjoint(alike):
                self._strided.add(node)
            if node.op in (*FUNCTIONS, "slice") and node not in self._strided and not self._by_pieces.isdisjoint(alike):
                self._by_pieces.add(node)
        # A maximum is compared with its candidates, so all must see the same bits: those are computed only once.
        maxima = [node for node in order if node.op == "reduce" and node.attr.kind == "max"]
        self._once = {_unviewed(node.args[0]) for node in maxima}
        self._lowered, self._terms = functools.cache(self._lower), functools.cache(self._term)
        for node in order:  # in this order, which keeps the recursion shallow
            if node not in self._strided:
                self._lowered(node)

    def __call__(self, node: Expr) -> Expr:
        return self._lowered(self._plain[node])

    def _lower(self, node: Expr) -> Expr:
        if node.op == "view" and node.width == node.args[0].width == node.attr.distinct and min(node.attr.strides) > 0:
            # A transposition keeps the loops of its argument, with whose other readers it may then share them.
            order = sorted(range(len(node.attr.sizes)), key=node.attr.strides.__getitem__, reverse=True)
            parts = [self._part(node.args[0], node.attr.permuted(order), View.dense(node.attr.sizes).permuted(order))]
        elif node in self._strided:
            whole = View.dense([node.width])
            parts = [self._part(node, whole, whole, inline=True)]
        elif node.op == "reduce" and (node.width > 1 or node.args[0] in self._strided):
            kind, into = node.attr
            parts = [self._part(node.args[0], View.dense(into.sizes), into)._replace(reduction=kind)]
        elif node.op == "concat" and (node.attr > 1 or self._cuts_nothing):
            places = [into.simplest() for into in build.parts_of(node)]
            parts = [self._part(x, View.dense(into.sizes), into) for x, into in zip(node.args, places, strict=True)]
        else:
            return Expr(node.op, tuple(map(self._lowered, node.args)), node.attr, node.width)
        reads = [leaf.attr.node for leaf in walk(part.term for part in parts) if leaf.op == "read"]
        return Expr("nest", tuple(dict.fromkeys(reads)), tuple(parts), node.width)

    def _part(self, node: Expr, view: View, into: View, inline: bool = False) -> Part:
        while True:  # which ends, since sizes only get smaller
            try:
                return Part(self._terms(node, view, inline), into)
            except Split as split:
                view, into = view.split(split.axis, split.size), into.split(split.axis, split.size)

    def _term(self, node: Expr, view: View, inline: bool = False) -> Expr:
        """A node's elements `view`. What would be computed more than once is read from memory instead."""
        inline = inline or not (view.repeated or node in self._once or node in self._by_pieces)
        if node.op == "const":
            return node
        if node.op in ("view", "slice") and (inner := view.through(build.view_of(node))):
            return self._terms(node.args[0], inner)
        if node.op in ("gather", "embed") and inline:
            gather = node if node.op == "gather" else _as_gather(node)
            if firsts := view.through(gather.attr.firsts):
                source, places = gather.args
                read = Read(self._lowered(source), firsts, gather.attr.table)
                return Expr("read", (self._terms(places, view),), read, view.size)
        if node.op in FUNCTIONS and inline:
            single = View(view.sizes, (0,) * len(view.sizes))
            terms = [self._terms(a, view if a.width == node.width else single) for a in node.args]
            return Expr(node.op, tuple(terms), width=view.size)
        return Expr("read", attr=Read(self._lowered(node), view), width=view.size)

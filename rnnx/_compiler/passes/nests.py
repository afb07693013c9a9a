"""Fuses the parts of a graph that have axes into nests of loops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.lowered_ops import Matmul, Nest, Read, Statement, StridedContract
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import Split, View
from rnnx._compiler.passes.cuts import has_too_many_blocks
from rnnx.backends.array import collapse
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.loop import Table


def _as_gather(node: Node) -> tuple[ops.Gather, Node, Node] | None:
    """With its source and its indices. An embedding is a gather from its table."""
    op = node.op
    if isinstance(op, ops.Gather):
        return op, node.operands[0], node.operands[1]
    if not isinstance(op, ops.Embed):
        return None
    (ids,) = node.operands
    length = node.width // ids.width
    sizes = (ids.width, length)
    table = Node(ops.Shared(op.tensor), (), (op.entries * length,), node.dtype)
    gather = ops.Gather(View.repeating(sizes, [0]).simplest(), Table(op.entries, length))
    return gather, table, build.view(ids, View.repeating(sizes, [1]))


def _without_views(node: Node) -> Node:
    while build.view_of(node) is not None:
        node = node.operands[0]
    return node


class _NestBuilder:
    def __init__(self, roots: Sequence[Node]) -> None:
        order = walk(roots)
        self._slices_are_nests = has_too_many_blocks(order)  # and concatenations too
        self._strided: set[Node] = set()  # views, gathers, and pointwise work on those
        self._in_blocks: set[Node] = set()  # matmuls, concatenations, and pointwise work on those alone
        for node in order:
            self._classify(node)

        # A maximum is compared with its candidates, so all must see the same bits: those are computed only once.
        maxima = [node for node in order if isinstance(node.op, ops.Reduce) and node.op.kind == "max"]
        self._computed_once = {_without_views(node.operands[0]) for node in maxima}

        self.lowered, self._term = functools.cache(self._lower), functools.cache(self._make_term)
        for node in order:  # operands first, which keeps the recursion shallow
            if node not in self._strided:
                self.lowered(node)

    def _classify(self, node: Node) -> None:
        op = node.op
        is_slice = isinstance(op, ops.Slice)
        is_view = isinstance(op, ops.Strided) or (is_slice and self._slices_are_nests and node.width > 1)
        aligned = [operand for operand in node.operands if operand.width == node.width or is_slice]
        is_pointwise = isinstance(op, ops.Pointwise)
        reads_with_strides = isinstance(op, (ops.Gather, ops.Embed)) or (is_view and node.operands[0].width > 1)
        follows_blocks = (is_pointwise or is_slice) and not self._in_blocks.isdisjoint(aligned)
        if reads_with_strides or (is_pointwise and not self._strided.isdisjoint(aligned)):
            self._strided.add(node)
        elif isinstance(op, (Matmul, ops.Concat)) or follows_blocks:
            self._in_blocks.add(node)

    def _statements(self, node: Node) -> list[Statement]:
        """There are none if the node stays as it is."""
        op = node.op
        if isinstance(op, ops.Strided) and op.view.is_transposition_of(node.operands[0].width):
            # It keeps the loops of its operand, and so may share them with that one's other readers.
            order = op.view.axes_by_stride()
            into = View.dense(op.view.sizes).permuted(order)
            return [self._statement(node.operands[0], op.view.permuted(order), into)]
        if isinstance(op, StridedContract):
            return [self._contraction(node, op)]
        if isinstance(op, ops.Solve):
            reads = map(self._read_in_place, node.operands, map(View.dense, op.solver.operand_shapes))
            return [Statement(node.with_operands(reads), View.dense([node.width]))]
        if node in self._strided:
            whole = View.dense([node.width])
            return [self._statement(node, whole, whole, inline=True)]
        if isinstance(op, ops.Reduce) and (node.width > 1 or node.operands[0] in self._strided):
            statement = self._statement(node.operands[0], View.dense(op.into.sizes), op.into)
            return [statement._replace(reduction=op.kind)]
        if isinstance(op, ops.Concat) and (op.lines > 1 or self._slices_are_nests):
            targets = [view.simplest() for view in build.concatenated_views(node, op.lines)]
            pairs = zip(node.operands, targets, strict=True)
            return [self._statement(operand, View.dense(into.sizes), into) for operand, into in pairs]
        return []

    def _read_in_place(self, node: Node, view: View) -> Node:
        """The elements `view` of a node, from memory, and through as many of its views as these axes allow."""
        with contextlib.suppress(Split):
            while (own := build.view_of(node)) and (composed := view.through(own)):
                node, view = node.operands[0], composed
        return Node(Read(self.lowered(node), view), (), (view.size,), node.dtype)

    def _lower(self, node: Node) -> Node:
        statements = self._statements(node)
        if not statements:
            return node.with_operands(map(self.lowered, node.operands))
        sources = dict.fromkeys(read.source for statement in statements for read in statement.reads)
        return Node(Nest(tuple(statements)), tuple(sources), node.shape, node.dtype)

    def _statement(self, node: Node, view: View, into: View, inline: bool = False) -> Statement:
        while True:  # which ends, since sizes only get smaller
            try:
                return Statement(self._term(node, view, inline), into)
            except Split as split:
                view, into = view.split(split.axis, split.size), into.split(split.axis, split.size)

    def _contraction(self, node: Node, op: StridedContract) -> Statement:
        """Its operands are in memory, since each element is read many times."""
        sizes, strides = collapse(op.into.sizes, [view.strides for view in (op.left, op.right, op.into)])
        pairs = zip(strides, (op.left, op.right, op.into), strict=True)
        left, right, into = (View(tuple(sizes or [1]), tuple(own or [1]), view.start) for own, view in pairs)
        while True:
            try:
                reads = self._read(node.operands[0], left), self._read(node.operands[1], right)
                break
            except Split as split:
                left, right, into = (view.split(split.axis, split.size) for view in (left, right, into))
        return Statement(Node(ops.Pointwise("mul"), reads, (into.size,), node.dtype), into, "sum", op.is_tiled)

    def _read(self, node: Node, view: View) -> Node:
        while (own := build.view_of(node)) and (composed := view.through(own)):
            node, view = node.operands[0], composed
        return Node(Read(self.lowered(node), view), (), (view.size,), node.dtype)

    def _make_term(self, node: Node, view: View, inline: bool = False) -> Node:
        """The elements `view` of a node. What would be computed more than once is read from memory instead."""
        inline = inline or not (view.repeated or node in self._computed_once or node in self._in_blocks)
        shape = (view.size,)
        if isinstance(node.op, ops.Constant):
            return node
        if (own := build.view_of(node)) and (composed := view.through(own)):
            return self._term(node.operands[0], composed)
        if inline and (found := _as_gather(node)):
            gather, source, indices = found
            if firsts := view.through(gather.firsts):
                read = Read(self.lowered(source), firsts, gather.table)
                return Node(read, (self._term(indices, view),), shape, node.dtype)
        if inline and isinstance(node.op, ops.Pointwise):
            single = View(view.sizes, (0,) * len(view.sizes))
            terms = [self._term(x, view if x.width == node.width else single) for x in node.operands]
            return Node(node.op, tuple(terms), shape, node.dtype)
        return Node(Read(self.lowered(node), view), (), shape, node.dtype)


def form_nests(graph: Graph) -> Graph:
    """Folds each chain of views and pointwise work into one nest. Work on whole vectors is left as it is.

    Before:  a:f32[32] = strided[view=(4:0,8:1)] per_step0
             b:f32[32] = mul state1 a
             c:f32[4] = reduce[kind=sum into=(4:1,8:0)] b
    After:   a:f32[4] = nest state1 per_step0
                 (4:1,8:0) sum= mul(state1(4:8,8:1), per_step0(4:0,8:1))
    """
    return graph.with_roots(_NestBuilder(graph.roots).lowered)

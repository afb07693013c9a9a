"""The graph of a traced cell. A node is `width` numbers for each row of the batch, and rows never mix.

Beside the pointwise functions, which broadcast a node of width 1, its operations and their attributes are:

    input     name       the step's input, or the one of that name in a dict
    state     k          the k-th state tensor
    vector    i          captured tensor i, the same for all rows
    rows      i          captured tensor i, with a row for each row of the batch
    scalar    i          the i-th Python number, which is passed at run time
    count                0, 1, 2 and so on
    noise     i          uniform noise under the i-th key, of which dropout and the random functions are made
    product   Weight     its argument times a captured matrix
    embed     Embedding  the rows of a captured table that its argument names
    slice     start      a run of its argument
    view      View       any other strided elements of its argument: transposed, broadcast, reversed
    reduce    Reduction  the opposite of a broadcast
    concat    lines      its arguments side by side, each as a matrix of so many lines
    gather    Gather     elements of its first argument, at places that its second gives
    custom    seed       its first argument. Then come its inputs, and then their gradients, in terms of that seed
    checked   Bounds     its first argument, the output. Each of the others is a bad id, or zero: see checks.py
    seed      i          the gradient of a custom node
    integer   Integer    a pointwise function in exact integers, of arguments that can be hoisted

Hoisting replaces whatever is computed before the loop by `sequence j`, or by `memory j` if all steps share it. The
backward graph adds `output_gradient` and `carry k`, the gradient of the k-th new state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rnnx._compiler.ir.views import View
from rnnx.backends.array import DType
from rnnx.backends.ir.expr import Expr, rewritten
from rnnx.backends.ir.loop import Table


class Weight(NamedTuple):
    tensor: int  # a captured (inputs, outputs) matrix
    transposed: bool = False  # as the backward pass uses it


class Embedding(NamedTuple):
    tensor: int
    entries: int
    frozen: int | None  # the one that gets no gradient
    is_index: bool = False  # as in `table[ids]`, where a negative id counts from the end


class Reduction(NamedTuple):
    kind: str  # a key of REDUCTIONS
    into: View  # the place in the result of each element of the argument


class Gather(NamedTuple):
    firsts: View  # for each element of the result, where it would come from if its place were 0
    table: Table


class Integer(NamedTuple):
    function: str
    dtype: DType


def columns(x: Expr, start: int, width: int) -> Expr:
    if width == x.width:
        return x
    if x.op == "slice":
        return columns(x.args[0], x.attr + start, width)
    if x.op == "concat" and x.attr == 1:
        before = 0
        for part in x.args:
            if before <= start and start + width <= before + part.width:
                return columns(part, start - before, width)
            before += part.width
    return Expr("slice", (x,), start, width)


def view(x: Expr, elements: View) -> Expr:
    elements = elements.simplest()
    if elements.strides == (1,):
        return columns(x, elements.start, elements.size)
    return Expr("view", (x,), elements, elements.size)


def view_of(node: Expr) -> View:
    """Of a slice or a view."""
    return View((node.width,), (1,), node.attr) if node.op == "slice" else node.attr


def broadcast(x: Expr, width: int) -> Expr:
    return x if x.width == width else view(x, View((width,), (0,)))


def concat(parts: Sequence[Expr], lines: int = 1) -> Expr:
    flat = tuple(
        inner for part in parts for inner in (part.args if part.op == "concat" and part.attr == lines else (part,))
    )
    return flat[0] if len(flat) == 1 else Expr("concat", flat, lines, sum(part.width for part in flat))


def parts_of(node: Expr) -> list[View]:
    """Where each argument of a concat lies in it."""
    lines, start, views = node.attr, 0, []
    for part in node.args:
        views.append(View((lines, part.width // lines), (node.width // lines, 1), start))
        start += part.width // lines
    return views


def reduce(kind: str, x: Expr, into: View | None = None) -> Expr:
    """By default, into one number."""
    into = into.simplest() if into else View((x.width,), (0,))
    return Expr("reduce", (x,), Reduction(kind, into), into.distinct) if into.repeated else x


def product(left: Expr, weight: Weight, width: int) -> Expr:
    return Expr("product", (left,), weight, width)


def for_values(roots: Sequence[Expr]) -> dict[Expr, Expr]:
    """Each node under these, without what only matters to gradients."""
    return rewritten(roots, lambda node: node.args[0] if node.op in ("detach", "custom") else node)

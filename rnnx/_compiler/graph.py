"""The graph of a traced cell. Every node is a row of `width` features, and rows never mix.

Beside the pointwise functions, which broadcast a node of width 1, its operations are:

    input     name         the step's input, or the one of that name in a dict
    state     k            the k-th state tensor
    vector    i            captured tensor i, the same for all rows
    rows      i            captured tensor i, with a row for each row of the batch
    scalar    i            the i-th Python number, which is passed at run time
    noise     i            the i-th uniform noise, of which dropout and the random functions are made
    embed     (i, frozen)  the rows of captured tensor i that its argument, the input, names
    product   Weight       its argument times a captured matrix
    slice     start        some of its argument's features
    concat                 its arguments, side by side
    reduce    name         its argument's features reduced to one, by a key of REDUCTIONS
    broadcast              its argument's one feature, repeated
    pick      range        those features of its argument, which needs no state
    integer   Integer      a pointwise function in exact integers, of arguments that need no state

Hoisting replaces whatever is computed before the loop by `sequence j`. The backward graph adds
`output_gradient` and `carry k`, the gradient of the k-th new state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rnnx.backends.array import DType
from rnnx.backends.expr import Expr


class Weight(NamedTuple):
    tensor: int  # a captured (inputs, outputs) matrix
    transposed: bool = False  # as the backward pass uses it


class Integer(NamedTuple):
    function: str
    dtype: DType


def columns(x: Expr, start: int, width: int) -> Expr:
    if width == x.width:
        return x
    if x.op == "slice":
        return columns(x.args[0], x.attr + start, width)
    if x.op == "concat":
        before = 0
        for part in x.args:
            if before <= start and start + width <= before + part.width:
                return columns(part, start - before, width)
            before += part.width
    return Expr("slice", (x,), start, width)


def concat(parts: Sequence[Expr]) -> Expr:
    flat = tuple(inner for part in parts for inner in (part.args if part.op == "concat" else (part,)))
    return flat[0] if len(flat) == 1 else Expr("concat", flat, width=sum(part.width for part in flat))


def broadcast(x: Expr, width: int) -> Expr:
    return x if x.width == width else Expr("broadcast", (x,), width=width)


def reduce(reduction: str, x: Expr) -> Expr:
    return x if x.width == 1 else Expr("reduce", (x,), reduction)


def product(left: Expr, weight: Weight, width: int) -> Expr:
    return Expr("product", (left,), weight, width)

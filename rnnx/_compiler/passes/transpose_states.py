"""Transposes a state of many short lines, such as (channels, 8), for a loop whose vectors those would not fill.

The captured tensors of that shape are transposed with it. Both happen outside the loop, under eager autograd.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rnnx._compiler.ir import build
from rnnx._compiler.ir.views import View
from rnnx._compiler.passes.nests import Lowering
from rnnx._core import Tensor
from rnnx.backends.array import Shape
from rnnx.backends.ir.expr import Expr, Program, rewritten, walk


def _transposed(x: Tensor, lines: int, length: int) -> Tensor:
    return x.reshape(-1, lines, length).transpose(1, 2).reshape(x.shape)


def _view(node: Expr, lines: int, length: int) -> Expr:
    return build.view(node, View.dense([lines, length]).permuted([1, 0]))


class Turned(NamedTuple):
    outputs: Program
    shapes: dict[int, Shape]  # of the states that are transposed, as the cell has them
    vectors: dict[int, Shape]  # likewise of captured tensors, whose transposes are captured after all the others

    def captured(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors + [_transposed(tensors[i], *shape) for i, shape in self.vectors.items()]

    def states(self, states: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [
            x if x is None or k not in self.shapes else _transposed(x, *self.shapes[k]) for k, x in enumerate(states)
        ]

    def finals(self, states: Sequence[Tensor]) -> list[Tensor]:
        return [_transposed(x, *self.shapes[k][::-1]) if k in self.shapes else x for k, x in enumerate(states)]


def _short_lines(new: Expr, lanes: int) -> Shape | None:
    """The shape of a lowered state, if it is one pointwise nest over many short lines."""
    if new.op != "nest" or len(new.attr) > 1 or new.attr[0].reduction or len(sizes := new.attr[0].into.sizes) != 2:
        return None
    from_steps = [node for node in new.args if node.width == new.width and node.op not in ("state", "vector")]
    return sizes if sizes[1] <= lanes and sizes[0] >= 2 * sizes[1] and not from_steps else None


@functools.lru_cache(maxsize=512)
def turned(outputs: Program, lanes: int, captured: int) -> Turned:
    """For vectors of so many lanes, and a trace that has captured so many tensors."""
    has_axes = lanes and len(outputs) > 1 and any(node.op == "view" for node in walk(outputs))
    try:
        lowered = list(map(Lowering(outputs), outputs)) if has_axes else []
    except RecursionError:  # of which the planner will say more
        lowered = []
    shapes = {k: shape for k, new in enumerate(lowered) if k and (shape := _short_lines(new, lanes))}
    by_width: dict[int, Shape] = {lines * length: (lines, length) for lines, length in shapes.values()}
    vectors = {
        node.attr: by_width[node.width] for node in walk(outputs) if node.op == "vector" and node.width in by_width
    }

    def turn(node: Expr) -> Expr:
        if node.op == "state" and node.attr in shapes:
            return _view(node, *shapes[node.attr][::-1])
        if node.op == "vector" and node.attr in vectors:
            copy = Expr("vector", attr=captured + list(vectors).index(node.attr), width=node.width)
            return _view(copy, *vectors[node.attr][::-1])
        return node

    new = rewritten(outputs, turn)
    return Turned(
        tuple(_view(new[x], *shapes[k]) if k in shapes else new[x] for k, x in enumerate(outputs)), shapes, vectors
    )

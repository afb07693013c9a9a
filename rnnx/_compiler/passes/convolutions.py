"""A convolution and its two gradients, each as one contraction over the overlapping windows of a padded operand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.lowered_ops import StridedContract
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx._ops.windows import Window

# The axes of all three contractions. After these come the taps along each axis of an image, and then the positions.
_IMAGE, _GROUP, _OUTPUT, _CHANNEL = range(4)


class _Placement(NamedTuple):
    """Along one axis: where the `size` elements of an image lie in a padded one, and how windows move over that."""

    size: int
    start: int
    spacing: int
    length: int
    first_tap: int
    dilation: int
    stride: int


class _Axes:
    def __init__(self, op: ops.Convolution, positions: Sequence[int]) -> None:
        rank = len(op.windows)
        self.sizes = (op.images, op.groups, op.outputs, op.channels, *(w.taps for w in op.windows), *positions)
        self.taps, self.positions = range(4, 4 + rank), range(4 + rank, 4 + 2 * rank)

    def of_weight(self) -> View:
        return View.over(self.sizes, [_GROUP, _OUTPUT, _CHANNEL, *self.taps])

    def of_images(self, features: int) -> View:
        """`features` is the axis that counts their channels."""
        return View.over(self.sizes, [_IMAGE, _GROUP, features, *self.positions])

    def windows(self, x: Node, features: int, placements: Sequence[_Placement]) -> tuple[Node, View]:
        """The images x with zeros around and between their elements, and the view of their windows."""
        leading = [_IMAGE, _GROUP, features]
        whole = inside = View.dense([*(self.sizes[axis] for axis in leading), *(each.length for each in placements)])
        strides, start = dict(zip(leading, whole.strides, strict=False)), 0
        for number, each in enumerate(placements):
            inside, step = inside.narrowed(3 + number, each.start, each.size, each.spacing), whole.strides[3 + number]
            strides[self.taps[number]], strides[self.positions[number]] = each.dilation * step, each.stride * step
            start += each.first_tap * step
        view = View(self.sizes, tuple(strides.get(axis, 0) for axis in range(len(self.sizes))), start)
        return build.scattered(x, inside, whole.size), view


def _forward_placement(window: Window) -> _Placement:
    length = window.before + window.size + window.after
    return _Placement(window.size, window.before, 1, length, 0, window.dilation, window.stride)


def _backward_placement(window: Window) -> _Placement:
    """Of the result's gradient, spaced by the stride, so that each input meets all the outputs that it went into."""
    start = max(0, window.span - 1 - window.before)
    length = start + max((window.positions - 1) * window.stride + 1, window.before + window.size)
    first_tap = start + window.before - (window.span - 1)
    return _Placement(window.positions, start, window.stride, length, first_tap, window.dilation, 1)


def as_contraction(node: Node, op: ops.Convolution) -> Node:
    x, weight = node.operands
    axes = _Axes(op, [window.positions for window in op.windows])
    padded, windows = axes.windows(x, _CHANNEL, list(map(_forward_placement, op.windows)))
    return StridedContract.node((weight, axes.of_weight()), (padded, windows), axes.of_images(_OUTPUT), node.dtype)


def input_gradient(g: Node, node: Node, op: ops.Convolution) -> Node:
    """A convolution of g, with the taps reversed."""
    axes = _Axes(op, [window.size for window in op.windows])
    flipped = axes.of_weight()
    for axis in axes.taps:
        flipped = flipped.narrowed(axis, axes.sizes[axis] - 1, axes.sizes[axis], -1)
    windows = axes.windows(g, _OUTPUT, list(map(_backward_placement, op.windows)))
    return StridedContract.node((node.operands[1], flipped), windows, axes.of_images(_CHANNEL), g.dtype)

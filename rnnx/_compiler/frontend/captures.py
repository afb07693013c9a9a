"""What a trace takes in from outside its graph: tensors, numbers and noise.

Whatever depends on neither the input nor the state is not symbolic, so it is simply computed, and captured.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from rnnx._compiler.frontend.symbolic import Symbolic, Untraceable
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx._core import Tensor, random
from rnnx._core.context import context
from rnnx._core.convert import NUMBERS
from rnnx.backends.array import DType, Shape
from rnnx.backends.device import Device
from rnnx.backends.symbolic import counting, pinned

MIXES_ROWS = "it reduces, indexes or splits the batch axis"
_ANY_KEY = random.Key()  # for a trace that is only looked at


def refuse_mixing_rows() -> NoReturn:
    raise Untraceable(MIXES_ROWS)


class Captures:
    """A symbolic tensor's batch is the outermost part of one of its axes. In a batch of one, any axis will do."""

    def __init__(
        self, batch: int, dtype: DType, device: Device, site_key: Callable[[int], random.Key] = _ANY_KEY.under
    ) -> None:
        self.batch, self.dtype, self.device = batch, dtype, device
        self.tensors: list[Tensor] = []
        self.scalars: list[float] = []
        self.noises: list[random.Key] = []
        self.failure: Untraceable | None = None  # which the cell's own code may have caught
        self.records_gradients = context.grad_enabled
        self.in_backward = False  # of a Function
        # Under another framework's tracer, the symbolic tensor that one of its values stands for, or None.
        self.foreign: Callable[[Any], Tensor | None] | None = None
        self._site_key, self._sites = site_key, itertools.count()

    def check_open(self) -> None:
        running: object = context.cell
        if running is not self:
            raise RuntimeError(
                "This tensor was kept from inside a fused cell, where it stood for every step at once and had no "
                "values. Make it a part of the cell's state, or keep it by setting an attribute of the cell."
            )

    def symbolic(self, node: Node, shape: Shape, dtype: DType, axis: int = 0) -> Symbolic:
        """The tensor that the cell's code gets for a node. `shape` includes the batch, which is on `axis`."""
        self.check_open()
        if dtype.kind == "f" and dtype != self.dtype:
            raise Untraceable(f"it mixes {dtype} with {self.dtype}")
        if not node.width:
            raise Untraceable(f"a tensor of shape {shape} is empty")
        if self.records_gradients and not context.grad_enabled and dtype.kind == "f":  # the cell has its own no_grad
            node = build.pointwise("detach", node)
        return Symbolic(self, node, shape, dtype, axis)

    def input(self, name: Hashable, shape: Shape, dtype: DType) -> Symbolic:
        """One step of the input, or of the one with that name in a dict."""
        return self.symbolic(Node(ops.Input(name), (), shape[1:], dtype), shape, dtype)

    def states(self, widths: Sequence[int]) -> list[Tensor]:
        leaves = [Node(ops.State(index), (), (width,), self.dtype) for index, width in enumerate(widths)]
        return [self.symbolic(leaf, (self.batch, leaf.width), self.dtype) for leaf in leaves]

    def sizes(self, shape: Shape, axis: int) -> Shape:
        """The shape of one row's part, if the batch is on that axis."""
        if self.batch == 1:
            return shape
        return (*shape[:axis], shape[axis] // self.batch if self.batch else 1, *shape[axis + 1 :])

    def batch_axis(self, rank: int, *operands: Any) -> int:
        """Of tensors that are aligned at their last axes."""
        if self.batch == 1:
            return 0
        axes = {x._axis + rank - x.ndim for x in operands if isinstance(x, Symbolic)}
        return axes.pop() if len(axes) == 1 else refuse_mixing_rows()

    def check_not_batch_axis(self, axis: int, batch_axis: int) -> None:
        if axis == batch_axis and self.batch != 1:
            refuse_mixing_rows()

    def capture(self, tensor: Tensor) -> int:
        for number, known in enumerate(self.tensors):
            if known is tensor:
                return number
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def scalar(self, number: Any) -> Node:
        self.scalars.append(number.item() if isinstance(number, np.generic) else pinned(number))
        return Node(ops.Scalar(len(self.scalars) - 1), (), (), self.dtype)

    def shared(self, tensor: Tensor) -> Node:
        """The leaf of a tensor that is the same for every row."""
        return Node(ops.Shared(self.capture(tensor)), (), tensor.shape, tensor.dtype)

    def unbroadcast(self, value: Tensor, rank: int, axis: int) -> tuple[Node, Shape]:
        """The node of a tensor that is taken to have this many axes, with the batch on `axis`, and a row's sizes."""
        shape = (*(1,) * (rank - value.ndim), *value.shape)
        if isinstance(value, Symbolic):
            return value._node, self.sizes(shape, axis)
        if self.batch == 1 or shape[axis] == 1:
            return self.shared(value), shape
        sizes, before = self.sizes(shape, axis), math.prod(shape[:axis])
        if before > 1:
            value = value.reshape(before, self.batch, math.prod(sizes[axis:])).transpose(0, 1)
        return Node(ops.PerRow(self.capture(value)), (), sizes, value.dtype), sizes

    def operand(self, value: Any, shape: Shape, axis: int) -> Node:
        """The node of a tensor or a number, broadcast to `shape` with the batch on `axis`. Its width may stay 1."""
        if isinstance(value, NUMBERS):
            return self.scalar(value)
        node, sizes = self.unbroadcast(value, len(shape), axis)
        wanted = self.sizes(shape, axis)
        if 0 in wanted:
            raise Untraceable(f"a tensor of shape {shape} is empty")
        if node.width == 1 or sizes == wanted:
            return node
        return build.view(node, View.repeating(wanted, [a for a, size in enumerate(sizes) if size == 1]))

    def broadcast(self, value: Any, shape: Shape, axis: int) -> Node:
        """Like `operand`, but one number too is broadcast to the full width."""
        return build.broadcast(self.operand(value, shape, axis), math.prod(self.sizes(shape, axis)))

    def row(self, value: Tensor) -> Node:
        """The node of a tensor that has the batch first, symbolic or not."""
        if value.shape[0] != self.batch or (isinstance(value, Symbolic) and value._axis and self.batch != 1):
            refuse_mixing_rows()
        return value._node if isinstance(value, Symbolic) else self.broadcast(value, value.shape, 0)

    def uniform(self, shape: Shape, dtype: DType, of: Tensor | None = None) -> Tensor:
        if isinstance(of, Symbolic):
            has_rows = not of._axis or self.batch == 1
        else:
            has_rows = of is None or not of._is_in_parameter
        if not (has_rows and random.has_rows(shape, self.batch)):
            raise Untraceable(
                "it draws a mask at every step for a weight, or for another tensor whose first axis is not the batch "
                "(nn.LockedDropout draws one for the whole call, and fuses)"
            )
        self.noises.append(self._site_key(next(self._sites)))
        node = Node(ops.Noise(len(self.noises) - 1), (), self.sizes(shape, 0), dtype)
        return self.symbolic(node, shape, dtype)

    def locked_uniform(self, of: Tensor, owner: object) -> Tensor:
        rows = counting(self.batch) if of.shape[:1] == (self.batch,) else None
        return random.noise(of.device, self._site_key(next(self._sites)), of.shape, of.dtype, rows)

    def live_rows(self) -> None:
        """All are."""

    def side_effect(self, what: str) -> None:
        raise Untraceable(what)

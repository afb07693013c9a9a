"""The primitive operations of a cell's graph. Every pass knows each of these, so prefer a new one in `composites.py`.

A "tensor" is the number of one that the trace has captured: a parameter, or anything else that no step changes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from rnnx._compiler.ir.node import Node, Operation, require
from rnnx._compiler.ir.views import View
from rnnx._ops.windows import Window
from rnnx.backends.array import DType, Shape
from rnnx.backends.ir.functions import FUNCTIONS, REDUCTIONS
from rnnx.backends.ir.loop import Table
from rnnx.backends.ir.solver import Solver
from rnnx.backends.runtime.ids import Bounds


@dataclass(frozen=True, slots=True)
class Leaf(Operation):
    arity: ClassVar[int | None] = 0


@dataclass(frozen=True, slots=True)
class Input(Leaf):
    """The step's input, or the one of that name in a dict."""

    name: Hashable = None


@dataclass(frozen=True, slots=True)
class State(Leaf):
    """A state before the step."""

    index: int


@dataclass(frozen=True, slots=True)
class Shared(Leaf):
    """A captured tensor that is the same for every row, such as a bias."""

    tensor: int


@dataclass(frozen=True, slots=True)
class Weight(Leaf):
    """A captured (inputs, outputs) matrix that a device may pack. It is only ever a contraction's right operand."""

    tensor: int


@dataclass(frozen=True, slots=True)
class PerRow(Leaf):
    """A captured tensor with a row for each of the batch's, such as a context."""

    tensor: int


@dataclass(frozen=True, slots=True)
class Scalar(Leaf):
    """One of the Python numbers that the cell used. Its value is passed at run time, so a new one builds nothing."""

    index: int

    def verify(self, node: Node) -> None:
        require(node.width == 1, "a scalar has one element")


@dataclass(frozen=True, slots=True)
class Constant(Leaf):
    """A number of the compiler's own, which is written into the kernel."""

    value: float

    def verify(self, node: Node) -> None:
        require(node.width == 1, "a constant has one element")


@dataclass(frozen=True, slots=True)
class Iota(Leaf):
    """0, 1, 2 and so on."""


@dataclass(frozen=True, slots=True)
class Noise(Leaf):
    """Uniform random numbers, new at each step, under one of the trace's keys."""

    key: int


@dataclass(frozen=True, slots=True)
class PerStep(Leaf):
    """A result of the prologue, with a row for each step of each segment."""

    index: int


@dataclass(frozen=True, slots=True)
class PerSegment(Leaf):
    """A result of the prologue that all the steps of a segment share."""

    index: int


@dataclass(frozen=True, slots=True)
class OutputGradient(Leaf):
    """In a backward step: the gradient that the step's output gets from outside the loop."""


@dataclass(frozen=True, slots=True)
class Carry(Leaf):
    """In a backward step: the gradient that a new state gets from the next step."""

    index: int


@dataclass(frozen=True, slots=True)
class Cotangent(Leaf):
    """The gradient that is given to the `backward` of the `CustomGradient` with this number."""

    number: int


@dataclass(frozen=True, slots=True)
class Pointwise(Operation):
    """A row of FUNCTIONS. An operand with one element is broadcast."""

    arity: ClassVar[int | None] = None
    function: str

    def verify(self, node: Node) -> None:
        _verify_pointwise(self.function, node)


@dataclass(frozen=True, slots=True)
class ExactPointwise(Operation):
    """A row of FUNCTIONS that is computed in integers. A loop has only floats, so it goes into the prologue."""

    arity: ClassVar[int | None] = None
    function: str
    computes_in: DType

    def verify(self, node: Node) -> None:
        _verify_pointwise(self.function, node)
        require(self.computes_in.kind == "i", "an exact function computes in integers")


def _verify_pointwise(function: str, node: Node) -> None:
    require(function in FUNCTIONS, "a pointwise function is in the table")
    source, count = FUNCTIONS[function].source, len(node.operands)
    require(f"{{{count - 1}}}" in source and f"{{{count}}}" not in source, "a function has all its arguments, no more")
    widths = {operand.width for operand in node.operands}
    require(node.width in widths and widths <= {1, node.width}, "pointwise operands have the result's size, or size 1")


@dataclass(frozen=True, slots=True)
class Contract(Operation):
    """A sum of products, as in `einsum`: what `@` and `linear` become inside a step.

    The operands and the result each list their axes, as indices into `sizes`. The axes that the result lacks are
    summed. `x @ w` on a vector is sizes=(1, k, n), left=(0, 1), right=(1, 2) and result=(0, 2).
    """

    arity: ClassVar[int | None] = 2
    sizes: Shape
    left: Shape
    right: Shape
    result: Shape

    def size_of(self, axes: Shape) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def verify(self, node: Node) -> None:
        for axes, value in zip((self.left, self.right, self.result), (*node.operands, node), strict=True):
            require(self.size_of(axes) == value.width, "a contraction's axes cover its operands and its result")
        require(node.dtype.kind == "f", "a contraction gives floats")


@dataclass(frozen=True, slots=True)
class Convolution(Operation):
    """(images, groups, channels, ...) and (groups, outputs, channels, taps...) -> (images, groups, outputs, ...)."""

    arity: ClassVar[int | None] = 2
    images: int
    groups: int
    channels: int
    outputs: int
    windows: tuple[Window, ...]

    def verify(self, node: Node) -> None:
        images, (x, weight) = self.images * self.groups, node.operands
        size, taps, positions = map(math.prod, zip(*((w.size, w.taps, w.positions) for w in self.windows), strict=True))
        require(x.width == images * self.channels * size, "a convolution's windows cover its input")
        require(weight.width == self.groups * self.outputs * self.channels * taps, "a convolution has all its weights")
        require(node.width == images * self.outputs * positions, "a convolution has an output for each window")


@dataclass(frozen=True, slots=True)
class Embed(Operation):
    """The rows of a captured table that its operand names."""

    tensor: int
    entries: int
    frozen: int | None  # the entry that gets no gradient
    is_index: bool = False  # as in `table[ids]`, where a negative id counts from the end

    def verify(self, node: Node) -> None:
        require(node.width % node.operands[0].width == 0, "an embedding gives a whole row for each id")


@dataclass(frozen=True, slots=True)
class Slice(Operation):
    """Consecutive elements of its operand."""

    start: int

    def verify(self, node: Node) -> None:
        require(0 <= self.start <= node.operands[0].width - node.width, "a slice lies inside its operand")


@dataclass(frozen=True, slots=True)
class Strided(Operation):
    """Any other view of its operand: transposed, broadcast, reversed, or with gaps."""

    view: View

    def verify(self, node: Node) -> None:
        require(self.view.size == node.width, "a view has its result's size")
        require(self.view.lies_within(node.operands[0].width), "a view lies inside its operand")


@dataclass(frozen=True, slots=True)
class Reduce(Operation):
    """The opposite of a broadcast."""

    kind: str  # a key of REDUCTIONS
    into: View  # for each element of the operand, its index in the result

    def verify(self, node: Node) -> None:
        require(self.kind in REDUCTIONS, "a reduction is a sum or a maximum")
        sizes = self.into.size, self.into.distinct
        require(sizes == (node.operands[0].width, node.width), "a reduction maps its whole operand onto its result")


@dataclass(frozen=True, slots=True)
class Concat(Operation):
    """Its operands side by side, each taken as a matrix with so many lines."""

    arity: ClassVar[int | None] = None
    lines: int

    def verify(self, node: Node) -> None:
        widths = [operand.width for operand in node.operands]
        require(sum(widths) == node.width, "a concatenation is as large as its operands together")
        require(all(width % self.lines == 0 for width in widths), "concatenated operands have whole lines")


@dataclass(frozen=True, slots=True)
class Gather(Operation):
    """Elements of its first operand, chosen along one axis by the indices in its second."""

    arity: ClassVar[int | None] = 2
    firsts: View  # for each element of the result, where it would come from if its index were 0
    table: Table

    def verify(self, node: Node) -> None:
        source, indices = node.operands
        require(indices.width == self.firsts.size == node.width, "a gather has an index for each element")
        require(self.reachable.lies_within(source.width), "a gather's table lies inside its operand")

    @property
    def reachable(self) -> View:
        """The elements that any index could choose, with the table's axis last."""
        sizes, strides, start = self.firsts
        return View((*sizes, self.table.size), (*strides, self.table.stride), start)


@dataclass(frozen=True, slots=True)
class Solve(Operation):
    """A solver's results for the small matrices of a row. It has no gradient but what a `CustomGradient` gives it."""

    arity: ClassVar[int | None] = None
    solver: Solver

    def verify(self, node: Node) -> None:
        widths = [math.prod(shape) for shape in self.solver.operand_shapes]
        require([operand.width for operand in node.operands] == widths, "a solver's operands are whole matrices")
        require(node.width == self.solver.width, "a solver has room for its results")


@dataclass(frozen=True, slots=True)
class CustomGradient(Operation):
    """A `Function`. Its operands are its value, then its inputs, then their gradients in terms of its `Cotangent`."""

    arity: ClassVar[int | None] = None
    number: int

    @staticmethod
    def gradients(node: Node) -> tuple[Node, ...]:
        return node.operands[1 + len(node.operands) // 2 :]

    def verify(self, node: Node) -> None:
        require(len(node.operands) % 2 == 1, "a custom function has a gradient for each input")
        pairs = zip(node.operands[1:], self.gradients(node), strict=False)
        require(all(x.width == gradient.width for x, gradient in pairs), "a gradient has its input's size")


@dataclass(frozen=True, slots=True)
class Checked(Operation):
    """Its first operand, the step's output. Each of the others is a bad id, or zero if its check holds."""

    arity: ClassVar[int | None] = None
    bounds: tuple[Bounds, ...]

    def verify(self, node: Node) -> None:
        require([bad.width for bad in node.operands[1:]] == [1] * len(self.bounds), "a check gives one number")


def is_call(node: Node, *functions: str) -> bool:
    """Whether it is one of these pointwise functions."""
    return isinstance(node.op, Pointwise) and node.op.function in functions


def weight_of(node: Node) -> Weight | None:
    """Of a contraction with a weight."""
    op = node.operands[1].op if isinstance(node.op, Contract) else None
    return op if isinstance(op, Weight) else None

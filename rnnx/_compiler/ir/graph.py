"""A cell's graph, with all that the passes find out about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.node import Node, Outputs, rewritten
from rnnx.backends.array import DType, Shape
from rnnx.backends.runtime.ids import Bounds

# What a loop takes from outside, and may give a gradient to. `Shared` stands for any captured tensor.
Source = ops.Shared | ops.PerStep | ops.PerSegment


def source_of(node: Node) -> Source | None:
    """What outside the loop gets a gradient through this node."""
    holder = ops.weight_of(node) or node.op
    if isinstance(holder, (ops.Weight, ops.Embed)):
        return ops.Shared(holder.tensor)
    return holder if isinstance(holder, Source) else None


class Gradient(NamedTuple):
    """One step's part in the gradient of a source."""

    of: Node  # as it was before differentiation: a leaf, an embedding, or a contraction with a weight
    value: Node
    terms: tuple[Node, ...] = ()  # of a shared tensor's: what `value` is the sum of
    operand: Node | None = None  # of the last two. With `value`, it gives the tensor's gradient after the loop


@dataclass(frozen=True)
class Graph:
    outputs: Outputs
    dtype: DType  # in which the loop computes

    # What the passes are told.
    captured: int = 0  # how many tensors the trace has captured
    vector_lanes: int = 0  # of the device's explicit vectors, or 0 if it has none
    wanted: frozenset[Source] | None = None  # those that need a gradient, or None for no backward pass at all

    # What they find.
    checks: tuple[Bounds, ...] = ()  # for each column of the last state
    prologue: Mapping[ops.PerStep | ops.PerSegment, Node] = field(default_factory=dict)  # computed before the loop
    transposed_states: Mapping[int, Shape] = field(default_factory=dict)  # each with the shape that the cell gives it
    transposed_tensors: Mapping[int, Shape] = field(default_factory=dict)  # whose transposes are captured last
    state_gradients: tuple[Node, ...] = ()
    gradients: tuple[Gradient, ...] = ()

    @property
    def roots(self) -> list[Node]:
        """All that the loops compute."""
        values = [gradient.value for gradient in self.gradients]
        terms = [term for gradient in self.gradients for term in gradient.terms]
        operands = [gradient.operand for gradient in self.gradients if gradient.operand is not None]
        return [*self.outputs, *self.state_gradients, *values, *terms, *operands]

    def with_roots(self, new: Callable[[Node], Node]) -> Graph:
        """With each root replaced."""
        gradients = tuple(
            Gradient(of, new(value), tuple(map(new, terms)), operand and new(operand))
            for of, value, terms, operand in self.gradients
        )
        return replace(
            self,
            outputs=tuple(map(new, self.outputs)),
            state_gradients=tuple(map(new, self.state_gradients)),
            gradients=gradients,
        )

    def rewritten(self, rule: Callable[[Node], Node]) -> Graph:
        """With `rule` applied to every node of the loops, from the leaves up.

        It returns the node, or another with the same elements. That one's shape may differ, and so may its dtype if
        no value is rounded, since whatever reads a node reshapes and converts it.
        """
        return self.with_roots(rewritten(self.roots, rule).__getitem__)

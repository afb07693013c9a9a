"""A plan: a cell's forward loop, its backward loop, and the work that follows the second."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from rnnx._compiler.ir.node import Node, Operation
from rnnx._compiler.ir.views import View
from rnnx._compiler.schedule.buffers import BufferRef
from rnnx._compiler.schedule.stage_builder import Scheduled
from rnnx.backends.ir.loop import At


class WeightGradient(NamedTuple):
    """A part of a weight's or a table's gradient, which is made after the loop from two sequences."""

    of: Node  # a contraction with the weight, or an embedding
    operand: BufferRef  # of that
    gradient: BufferRef  # of its result


class OuterGradient(NamedTuple):
    """A part of a shared tensor's gradient that is a sum of products of two factors, which is taken after the loop."""

    of: Node
    factors: tuple[BufferRef, ...]  # with a stride for each axis of `into`
    into: View


@dataclass
class Plan:
    """Gradients go by the nodes of the graph that was planned, before it was lowered."""

    forward: Scheduled
    states: list[At]  # where the forward loop writes each
    bundled: dict[Operation, BufferRef]  # the leaves that have no slot of their own
    backward: Scheduled | None = None
    recompute: Scheduled | None = None  # computes again the states that are kept only at checkpoints
    step_gradients: dict[Node, BufferRef] = field(default_factory=dict)  # of the prologue's results for each step
    summed_gradients: dict[Node, BufferRef] = field(default_factory=dict)  # of the other leaves, for each segment
    weight_gradients: list[WeightGradient] = field(default_factory=list)
    outer_gradients: list[OuterGradient] = field(default_factory=list)

    @property
    def loops(self) -> list[Scheduled]:
        """In the order in which they were planned."""
        return [loop for loop in (self.forward, self.backward, self.recompute) if loop]

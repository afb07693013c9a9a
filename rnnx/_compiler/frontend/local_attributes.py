"""Attributes that a step sets before it reads them, as in `self.spikes = fire(v)`.

No step sees what the one before has left there, so they are local variables. The loop keeps their tensors as further
states, and the last step's are stored after it. Items and a closure's variables count as attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rnnx._compiler.frontend.captures import Captures
from rnnx._compiler.frontend.symbolic import Symbolic, Untraceable
from rnnx._compiler.ir import ops
from rnnx._compiler.ir.node import Node, Outputs
from rnnx._core import Tensor, trees
from rnnx._core.context import changes
from rnnx._observe.libraries import is_tensor
from rnnx._observe.locations import ABSENT, Location
from rnnx._observe.observer import ATOMS
from rnnx._observe.tracer import note_write
from rnnx._ops.shapes import reshaped
from rnnx.backends.array import DType, Shape


class Computed(NamedTuple):
    """A tensor that each step computes anew."""

    node: Node
    shape: Shape
    dtype: DType

    def from_state(self, final: Tensor) -> Tensor:
        """The tensor, given the flat floats that a loop has for it."""
        return reshaped(final if final.dtype == self.dtype else final.to(dtype=self.dtype), self.shape)


class Local(NamedTuple):
    location: Location
    structure: trees.Structure
    leaves: list[Any]  # each is `Computed`, or the same at every step


def is_data(value: Any) -> bool:
    """Only in tensors, numbers and their containers can all that a step has computed be found."""
    try:
        return all(is_tensor(leaf) or isinstance(leaf, ATOMS) or leaf is ABSENT for leaf in trees.flatten(value)[1])
    except (RecursionError, AttributeError):  # it holds itself, or is a dataclass that lacks a field
        return False


def collected(trace: Captures, locations: Sequence[Location]) -> list[Local]:
    """What the step that has just been traced has left at these locations."""

    def traced(leaf: Any) -> Any:
        ours = leaf if trace.foreign is None else trace.foreign(leaf)
        return Computed(trace.row(ours), ours.shape, ours.dtype) if isinstance(ours, Symbolic) else leaf

    found = []
    for location in locations:
        if not is_data(value := location.get()):
            raise Untraceable(f"it sets {location.name} to an object that is neither a tensor nor a number")
        structure, leaves = trees.flatten(value)
        found.append(Local(location, structure, [traced(leaf) for leaf in leaves]))
    return found


def computed(attributes: Sequence[Local]) -> list[Computed]:
    return [leaf for local in attributes for leaf in local.leaves if isinstance(leaf, Computed)]


def with_states(graph: Outputs, attributes: Sequence[Local], first: int = 0) -> tuple[Outputs, list[int]]:
    """The graph with a state for each computed tensor, and their indices. Its own states from `first` on may serve."""
    output = graph[0].operands[0] if isinstance(graph[0].op, ops.Checked) else graph[0]
    states, indices = [output, *graph[1:]], []
    for leaf in computed(attributes):
        if leaf.node not in states[first:]:
            states.append(leaf.node)
        indices.append(states.index(leaf.node, first))
    return (graph[0], *states[1:]), indices


def store(attributes: Sequence[Local], next_tensor: Callable[[], Any]) -> None:
    """Leaves the last step's values, which `next_tensor` gives in the order of `computed`."""
    for location, structure, leaves in attributes:
        value = structure.filled([next_tensor() if isinstance(leaf, Computed) else leaf for leaf in leaves])
        note_write(location, value)
        location.put(value)
        changes.note()

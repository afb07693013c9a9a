"""A whole recurrent layer as a library such as cuDNN takes it: one direction, over the rows of `Steps`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from rnnx.backends.array import Array, Shape

Kind = Literal["lstm", "gru", "tanh", "relu"]
GATES: dict[Kind, int] = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


class StandardCell(NamedTuple):
    """A cell with PyTorch's equations and order of gates."""

    kind: Kind
    inputs: int
    hidden: int
    projection: int = 0

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the states."""
        return (self.projection or self.hidden, self.hidden) if self.kind == "lstm" else (self.hidden,)

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of the weights, by role. A matrix is (inputs, outputs). Either bias may be absent."""
        rows = GATES[self.kind] * self.hidden
        shapes = {"ih": (self.inputs, rows), "bias_ih": (rows,), "hh": (self.widths[0], rows), "bias_hh": (rows,)}
        return {**shapes, "hr": (self.hidden, self.projection)} if self.projection else shapes


Weights = dict[str, Array]
States = Sequence[Array | None]  # each (live rows, width) and whole; None is zeros


class Gradients(NamedTuple):
    x: Array
    states: list[Array]
    weights: Weights


class Result(NamedTuple):
    output: Array
    finals: list[Array]
    # (the output's gradient, the finals', whether the weights' are wanted). It may be called more than once.
    backward: Callable[[Array, States, bool], Gradients]


class Layer(Protocol):
    path: str  # what `explain` calls it
    cell: StandardCell
    identity: str  # the device, the library and its settings
    tolerance: float  # of its results

    def forward(self, x: Array, states: States, weights: Weights, training: bool) -> Result:
        """x is (live positions, inputs) and whole. Rows that are live at no step are left out of the states."""

"""A stack of recurrent layers as a library such as cuDNN takes it, over the rows of `Steps`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from rnnx.backends.array import Array, Shape
from rnnx.backends.ir.loop import Steps

Kind = Literal["lstm", "gru", "tanh", "relu"]
ACTIVATIONS_OF: dict[Kind, tuple[str, ...]] = {
    "lstm": ("sigmoid", "sigmoid", "tanh", "sigmoid"),  # i, f, g, o
    "gru": ("sigmoid", "sigmoid", "tanh"),  # r, z, n
    "tanh": ("tanh",),
    "relu": ("relu",),
}
GATES = {kind: len(activations) for kind, activations in ACTIVATIONS_OF.items()}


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


class Stack(NamedTuple):
    """Layers of one kind and size, each of which reads the one before: both its directions side by side, if two."""

    first: StandardCell
    layers: int = 1
    directions: int = 1

    @property
    def outputs(self) -> int:
        return self.directions * self.first.widths[0]

    @property
    def cells(self) -> list[StandardCell]:
        """Layer after layer, the forward direction first."""
        later = self.first._replace(inputs=self.outputs)
        return [self.first] * self.directions + [later] * (self.directions * (self.layers - 1))


Weights = Sequence[dict[str, Array]]  # for each cell, by role
States = Sequence[Array | None]  # each (cells * live rows, width) and whole; None is zeros


class Gradients(NamedTuple):
    x: Array
    states: list[Array]
    weights: Weights


class Result(NamedTuple):
    output: Array
    finals: list[Array]
    reserve: Array | None  # in training, the library's own residuals. A backward pass overwrites them


class Residuals(NamedTuple):
    """What a backward pass needs of its forward pass."""

    x: Array
    states: States
    weights: Weights
    output: Array
    reserve: Array
    revision: int  # the layer's, from before that pass


class Layer(Protocol):
    path: str  # what `explain` calls it
    stack: Stack
    identity: str  # the device, the library and its settings
    tolerance: float  # of its results

    def with_steps(self, steps: Steps) -> Layer | str:
        """The same stack with the same settings on other steps, or why the library cannot run those."""

    def reserve_size(self) -> int:
        """The elements of the reserve that training needs."""

    def revision(self) -> int:
        """It grows when the library changes how it fills a reserve. A recording in progress is valid until then."""

    def forward(self, x: Array, states: States, weights: Weights, reserve_size: int | None) -> Result:
        """x is (live positions, inputs) and whole. Rows that are live at no step are left out of the states.

        Inference has no `reserve_size`.
        """

    def backward(
        self, residuals: Residuals, seed: Array, of_finals: States, wants_weights: bool, keeps_reserve: bool
    ) -> Gradients:
        """From the gradients of the output and the final states. With `keeps_reserve`, it works on a copy of that."""

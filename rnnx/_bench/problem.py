"""What every contender computes in the family of layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._bench.cases import TIMED_RATE, Sizes, Work

VOCABULARY = 65
MAX_NORM = {"recipe": 5.0, "update": 1.0}  # of the cases that clip their gradients and take Adam


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Problem:
    """The data and the weights, which go by PyTorch's names. The custom cell is an LSTM with one gate for input and
    forgetting, a peephole on that gate, and softsign for its candidate."""

    def __init__(self, case: str, sizes: Sizes) -> None:
        shape = Shape(*sizes)
        self.case, self.shape, self._rng = case, shape, np.random.default_rng(1)
        self.directions, self.gates = 1 + (case == "ragged"), 3 if case in ("gru", "custom") else 4
        self.lengths = self._rng.integers(1, shape.steps + 1, shape.batch) if case == "ragged" else None
        self.streams = case in ("step", "captured")
        self.trains = not self.streams and case != "infer"
        # Of a linear output after the layers, or 0 for none.
        self.outputs = shape.inputs if self.streams or case == "update" else 0
        if case == "recipe":
            self.outputs = VOCABULARY

    def tiny(self) -> Problem:
        """Of the same kind, so that it loads the same libraries and builds the same kernels."""
        return Problem(self.case, (2, 2, 3, 5, self.shape.layers))

    def _random(self, *shape: int, scale: float = 1) -> NDArray[np.float32]:
        values = self._rng.random(shape, np.float32)
        values -= 0.5
        values *= 2 * scale
        return values

    def _widths(self) -> list[int]:
        return [self.shape.inputs, *[self.directions * self.shape.hidden] * (self.shape.layers - 1)]

    def weights(self) -> dict[str, NDArray[np.float32]]:
        """With an output, the model is a list of modules, and a name begins with its module's index."""
        hidden, rows, layers = self.shape.hidden, self.gates * self.shape.hidden, dict[str, tuple[int, ...]]()
        for layer, width in enumerate(self._widths()):
            for suffix in (f"_l{layer}", f"_l{layer}_reverse")[: self.directions]:
                own = {"weight_ih": (rows, width), "weight_hh": (rows, hidden), "bias_ih": (rows,)}
                own |= {"peephole": (hidden,)} if self.case == "custom" else {"bias_hh": (rows,)}
                layers |= {name + suffix: shape for name, shape in own.items()}
        shapes = layers
        if self.outputs:
            modules = [layers, {"weight": (self.outputs, hidden), "bias": (self.outputs,)}]
            if self.case == "recipe":
                modules.insert(0, {"weight": (VOCABULARY, self.shape.inputs)})
            shapes = {f"{index}.{name}": shape for index, own in enumerate(modules) for name, shape in own.items()}
        return {name: self._random(*shape, scale=hidden**-0.5) for name, shape in shapes.items()}

    def data(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The input, and the targets of a model with an output or else the gradient of the layers' outputs."""
        steps, batch, inputs, hidden, _ = self.shape
        if self.case == "recipe":
            tokens = self._rng.integers(0, VOCABULARY, (steps + 1, batch))
            return tokens[:-1], tokens[1:]
        return self._random(steps, batch, inputs), self._random(steps, batch, self.outputs or self.directions * hidden)

    def checked(self, work: Work) -> Sequence[Any]:
        """The results to compare. They follow an update that moves the weights by some percent, and so depend on it."""
        steps, batch, _, hidden, _ = self.shape
        work((0.05 if self.case in MAX_NORM else 1 / math.sqrt(steps * batch)) / math.sqrt(hidden))
        return work(TIMED_RATE)

    def operations(self) -> int:
        """Floating-point operations in the matmuls of one repetition, at live positions."""
        steps, batch, _, hidden, _ = self.shape
        positions = steps * batch if self.lengths is None else int(self.lengths.sum())
        weights = self.directions * self.gates * hidden * sum(width + hidden for width in self._widths())
        return 2 * positions * (weights + self.outputs * hidden) * (3 if self.trains else 1)


def custom_step(of_input: Any, of_state: Any, c: Any, peephole: Any, sigmoid: Any, tanh: Any) -> tuple[Any, Any]:
    """The custom cell after its two matmuls, each already in three parts, for any library."""
    f, g, o = (a + b for a, b in zip(of_input, of_state, strict=True))
    keep = sigmoid(f + peephole * c)
    c = keep * c + (1 - keep) * g / (1 + abs(g))
    return sigmoid(o) * tanh(c), c

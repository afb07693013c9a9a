"""What every contender computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CASES = {
    "lstm": "a training step: forward, the gradients of the input and the weights, and SGD",
    "gru": "the same, for a GRU",
    "custom": "the same, for a cell that no library has built in",
    "ragged": "the same, for a bidirectional LSTM on rows of unequal length",
    "infer": "an LSTM, forward only",
    "recipe": "an update of the character model: embedding, LSTM, output, loss, clipping and Adam",
}
VOCABULARY = 65
RATE = 1e-6  # every update writes the weights, and leaves them much as they were

# One repetition, which has finished when it returns. Its results are compared once.
Work = Callable[[], Sequence[Any]]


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

    def __init__(self, case: str, shape: Shape) -> None:
        self.case, self.shape, self._rng = case, shape, np.random.default_rng(1)
        self.sides, self.gates = 1 + (case == "ragged"), 3 if case in ("gru", "custom") else 4
        self.lengths = self._rng.integers(1, shape.steps + 1, shape.batch) if case == "ragged" else None

    def _random(self, *shape: int, scale: float = 1) -> NDArray[np.float32]:
        values = self._rng.random(shape, np.float32)
        values -= 0.5
        values *= 2 * scale
        return values

    def _widths(self) -> list[int]:
        return [self.shape.inputs, *[self.sides * self.shape.hidden] * (self.shape.layers - 1)]

    def weights(self) -> dict[str, NDArray[np.float32]]:
        hidden, rows, shapes = self.shape.hidden, self.gates * self.shape.hidden, dict[str, tuple[int, ...]]()
        for layer, width in enumerate(self._widths()):
            for suffix in (f"_l{layer}", f"_l{layer}_reverse")[: self.sides]:
                own = {"weight_ih": (rows, width), "weight_hh": (rows, hidden), "bias_ih": (rows,)}
                own |= {"peephole": (hidden,)} if self.case == "custom" else {"bias_hh": (rows,)}
                shapes |= {name + suffix: shape for name, shape in own.items()}
        if self.case == "recipe":
            shapes = {f"1.{name}": shape for name, shape in shapes.items()}
            shapes |= {"0.weight": (VOCABULARY, self.shape.inputs), "2.weight": (VOCABULARY, hidden)}
            shapes["2.bias"] = (VOCABULARY,)
        return {name: self._random(*shape, scale=hidden**-0.5) for name, shape in shapes.items()}

    def data(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The input and the output's gradient; for the recipe, the tokens and their targets."""
        steps, batch, inputs, hidden, _ = self.shape
        if self.case == "recipe":
            tokens = self._rng.integers(0, VOCABULARY, (steps + 1, batch))
            return tokens[:-1], tokens[1:]
        return self._random(steps, batch, inputs), self._random(steps, batch, self.sides * hidden)

    def operations(self) -> int:
        """Floating-point operations in the products of one repetition, at live positions."""
        steps, batch, _, hidden, _ = self.shape
        positions = steps * batch if self.lengths is None else int(self.lengths.sum())
        weights = self.sides * self.gates * hidden * sum(width + hidden for width in self._widths())
        weights += VOCABULARY * hidden * (self.case == "recipe")
        return 2 * positions * weights * (1 if self.case == "infer" else 3)


def custom_step(of_input: Any, of_state: Any, c: Any, peephole: Any, sigmoid: Any, tanh: Any) -> tuple[Any, Any]:
    """The custom cell after its two products, each already in three parts, for any library."""
    f, g, o = (a + b for a, b in zip(of_input, of_state, strict=True))
    keep = sigmoid(f + peephole * c)
    c = keep * c + (1 - keep) * g / (1 + abs(g))
    return sigmoid(o) * tanh(c), c

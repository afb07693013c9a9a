"""The state of a character model's training, and the steps that advance it."""

from __future__ import annotations

import copy
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rnnx
from rnnx import nn, optim
from rnnx._cli.char_model import Architecture
from rnnx._cli.text import Text
from rnnx._core import Tensor, random
from rnnx.nn._state import map_state

_VALIDATION_SHARE = 0.05
_CLIP_NORM = 5.0


@dataclass(frozen=True)
class Recipe:
    batch: int = 50
    steps: int = 50
    lr: float = 2e-3


@dataclass
class Position:
    """With the weights, the optimiser and the random state, all that decides the next update."""

    updates: int = 0
    state: Any = None  # carried from the last window
    training_losses: list[tuple[int, float]] = field(default_factory=list)  # (updates, loss)
    validation_losses: list[tuple[int, float]] = field(default_factory=list)


class Streams:
    """A text cut into contiguous rows, and read in windows."""

    def __init__(self, ids: NDArray[np.uint16], batch: int, steps: int) -> None:
        self._rows, self._steps = ids[: len(ids) // batch * batch].reshape(batch, -1), steps

    def __len__(self) -> int:
        return math.ceil((self._rows.shape[1] - 1) / self._steps)

    def window(self, number: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Inputs and targets, (steps, batch). The last window may be shorter."""
        ids = self._rows[:, number * self._steps : (number + 1) * self._steps + 1].T.astype(np.int64, order="C")
        return ids[:-1], ids[1:]


class Training:
    def __init__(self, text: Text, architecture: Architecture, recipe: Recipe) -> None:
        held_out = max(2, math.ceil(len(text.ids) * _VALIDATION_SHARE))
        least = recipe.batch * (recipe.steps + 1)
        if len(text.ids) - held_out < least:
            raise ValueError(
                f"The text is too short: {recipe.batch} streams of {recipe.steps} steps need at least "
                f"{max(least + 2, math.ceil(least / (1 - _VALIDATION_SHARE)) + 1):,} characters, with 5% held out, "
                f"and it has {len(text.ids):,}. Give more text, or lower --batch or --steps."
            )
        self.streams = Streams(text.ids[:-held_out], recipe.batch, recipe.steps)
        self._held_out = Streams(text.ids[-held_out:], min(recipe.batch, held_out // 2), recipe.steps)
        self.architecture, self.recipe, self.fingerprint = architecture, recipe, text.fingerprint()
        self.model = architecture.build()
        self.optimizer = optim.Adam(self.model.parameters(), lr=recipe.lr)
        self.position = Position()

    @property
    def window(self) -> int:
        return self.position.updates % len(self.streams)

    def loss(self) -> tuple[Tensor, Any, int]:
        """Of the next window: the loss, the state after it, and its number of characters. Nothing moves on."""
        inputs, targets = self.streams.window(self.window)
        logits, state = self.model(inputs, self.position.state if self.window else None)
        return nn.cross_entropy(logits, targets), state, targets.size

    def update(self, loss: Tensor, state: Any) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        optim.clip_grad_norm_(self.model.parameters(), _CLIP_NORM)
        self.optimizer.step()
        self.position.updates += 1
        self.position.state = nn.detach_state(state)

    def validate(self) -> float:
        """Nats per character of the held-out text."""
        self.model.eval()
        sums, count, state = [], 0, None
        with rnnx.no_grad():
            for number in range(len(self._held_out)):
                inputs, targets = self._held_out.window(number)
                logits, state = self.model(inputs, state)
                sums.append(nn.cross_entropy(logits, targets, reduction="sum"))
                count += targets.size
        self.model.train()
        return float(rnnx.stack(sums).sum().item() / count)

    def extra(self) -> dict[str, Any]:
        """What a file needs beside the model and the optimiser."""
        position = {name: copy.copy(value) for name, value in vars(self.position).items()}
        run = {"recipe": asdict(self.recipe), "text": self.fingerprint, "random": asdict(random.state), **position}
        return {**self.architecture.to_extra(), "training": run}

    def restore(self, weights: Any, optimizer_state: Any, extra: dict[str, Any]) -> None:
        run = extra["training"]
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(optimizer_state)
        self.optimizer.lr = self.recipe.lr
        vars(random.state).update(run["random"])
        self.position = Position(**{name: run[name] for name in vars(self.position)})
        self.position.state = map_state(lambda part: part, self.position.state)

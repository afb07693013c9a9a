"""Surrounds one step of a cell that is not fused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnx._core import Tensor, random
from rnnx._core.autograd import record
from rnnx._core.context import context, setting
from rnnx._engine.inputs import Inputs, each
from rnnx._engine.layout import Index
from rnnx.backends.array import DType, Shape
from rnnx.backends.protocol import Device

Step = Callable[[Any, Sequence[Tensor]], Sequence[Tensor]]
SiteKey = Callable[[int], random.Key]


class Draw(NamedTuple):
    key: random.Key
    device: Device
    shape: Shape
    dtype: DType
    per_step: bool
    varies: bool  # with the input or the state, unlike a weight

    def at(self, positions: Index) -> Tensor:
        """The noise that the fused path has for the step whose rows lie at these positions."""
        key, ids = self.key, None
        if self.varies and self.shape[:1] == positions.shape:
            ids = positions if self.per_step else np.arange(len(positions))
        elif self.varies and self.per_step:
            key = key.under(int(positions[0]))
        return random.noise(self.device, key, self.shape, self.dtype, ids)


class StepScope:
    def __init__(self, site_key: SiteKey, positions: Index, state: Tensor) -> None:
        self.site_key, self.positions, self._sites = site_key, positions, 0
        self.batch, self.dtype, self.device = len(positions), state.dtype, state.device

    def run(self, step: Step, x: Inputs, states: Sequence[Tensor]) -> Sequence[Tensor]:
        with setting(context, "cell", self):
            return step(each(self.enter, x), [self.enter(state) for state in states])

    def enter(self, tensor: Tensor) -> Tensor:
        inside = record(tensor._array, [tensor], lambda g: [g])
        inside._varies_in = self
        return inside

    def uniform(self, shape: Shape, dtype: DType, per_step: bool = True, of: Tensor | None = None) -> Tensor:
        varies, device = of is None or of._varies_in is self, self.device if of is None else of.device
        noise = self.noise(lambda: Draw(self.site_key(self._sites), device, shape, dtype, per_step, varies))
        self._sites += 1
        return self.enter(noise) if varies else noise

    def noise(self, draw: Callable[[], Draw]) -> Tensor:
        return draw().at(self.positions)

    def side_effect(self, what: str) -> None:
        """Here it does happen at every step."""

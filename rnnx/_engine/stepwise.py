"""The fallback: a plain loop over whole rows, under eager autograd. It runs any cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from rnnx._core import Tensor, random
from rnnx._core.autograd import record
from rnnx._core.context import context, setting
from rnnx._core.indexing import take
from rnnx._core.pointwise import where
from rnnx._core.shapes import cat
from rnnx._engine.inputs import Inputs, each
from rnnx._engine.layout import Flags, Index, Layout
from rnnx.backends.array import DType, Shape

Step = Callable[[Any, Sequence[Tensor]], Sequence[Tensor]]


class _Scope:
    """Gives each draw of a step the noise that the fused path gives it."""

    def __init__(self, site_key: Callable[[int], random.Key], positions: Index, state: Tensor) -> None:
        self._site_key, self._positions, self._sites = site_key, positions, 0
        self.batch, self.dtype, self.device = len(positions), state.dtype, state.device

    def enter(self, tensor: Tensor) -> Tensor:
        inside = record(tensor._array, [tensor], lambda g: [g])
        inside._varies_in = self
        return inside

    def uniform(self, shape: Shape, dtype: DType, per_step: bool = True, of: Tensor | None = None) -> Tensor:
        key, ids = self._site_key(self._sites), None
        self._sites += 1
        if of is not None and of._varies_in is not self:
            return random.noise(of.device, key, shape, dtype)
        if shape[:1] == (self.batch,):
            ids = self._positions if per_step else np.arange(self.batch)
        elif per_step:
            key = key.under(int(self._positions[0]))
        return self.enter(random.noise(self.device if of is None else of.device, key, shape, dtype, ids))

    def side_effect(self, what: str) -> None:
        """Here it does happen at every step."""


def _zeroed(states: Sequence[Tensor], rows: Flags) -> Sequence[Tensor]:
    return [where(rows[:, None], 0, state) for state in states] if rows.any() else states


def run(
    step: Step, site_key: Callable[[int], random.Key], x: Inputs, layout: Layout, states: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    # A dead row is computed and discarded. It borrows a live input, since a cell may have no finite gradient at 0.
    index = np.maximum(layout.places[layout.grid], 0)
    if layout.steps.total:
        x = each(lambda part: take(part, index), x)
    outputs = []
    for t, live in enumerate(layout.live):
        states = _zeroed(states, layout.cuts[t])
        if live.any():
            scope = _Scope(site_key, layout.grid[t], states[0])
            with setting(context, "cell", scope):
                new = step(each(scope.enter, each(itemgetter(t), x)), [scope.enter(state) for state in states])
            states = new if live.all() else [where(live[:, None], a, b) for a, b in zip(new, states, strict=True)]
        outputs.append(states[0])
    output = cat(outputs[::-1] if layout.reverse else outputs) if outputs else states[0][:0]
    return layout.adopt(output, Layout.plain(layout.length, layout.batch)), _zeroed(states, layout.cuts[-1])

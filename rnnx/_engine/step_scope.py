"""The context of one step of a cell that is not fused: its noise, and which of its rows are live."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rnnx._core import Tensor, batch_rows, random
from rnnx._core.autograd import record
from rnnx._core.context import context, setting
from rnnx._engine import mixing
from rnnx._engine.inputs import Inputs, each
from rnnx._engine.layout import Flags, Index
from rnnx._ops.creation import tensor
from rnnx.backends.array import Array, DType, Shape
from rnnx.backends.device import Device

Step = Callable[[Any, Sequence[Tensor]], Sequence[Tensor]]
SiteKey = Callable[[int], random.Key]


class CallScope:
    """What the steps of one call share. In a call with padding it is the `batch_rows.PaddedCall`.

    live            in a call with padding, which of the rows that the current step is given are live
    tracks_rows     whether steps are given masked rows too, and so mark their tensors
    mixes_rows      a step has let one row see another
    may_mix_rows    a step may have, unseen: it read all its rows to the host, or summed them and asked for a size
    """

    def __init__(self, site_key: SiteKey, batch: int) -> None:
        self.site_key, self.batch = site_key, batch
        self.live: Flags | None = None
        self.tracks_rows = self.mixes_rows = self.may_mix_rows = False
        self._locked: dict[tuple[int, int], random.Key] = {}

    def note_mixing(self) -> None:
        self.mixes_rows = True

    def note_read(self) -> None:
        self.may_mix_rows = True

    def note_sum(self) -> None:
        if not context.in_hook and mixing.caller_reads_sizes(StepScope.run.__code__):
            self.may_mix_rows = True

    def locked_key(self, owner: object, use: int, site: int) -> random.Key:
        """The key that `owner` first had for its n-th use in a step, since a branch may move it to another site."""
        if (id(owner), use) not in self._locked:
            key = self.site_key(site)
            while key in self._locked.values():
                key = key.under(0)
            self._locked[id(owner), use] = key
        return self._locked[id(owner), use]


class Draw(Protocol):
    """A tensor that a step takes from its scope, which a replay of that step must make again."""

    def at(self, positions: Index) -> Tensor: ...


class _Noise(NamedTuple):
    """New at each step. With a row for each of the batch's, it is the noise that the fused path has."""

    key: random.Key
    device: Device
    shape: Shape
    dtype: DType
    batch: int

    def at(self, positions: Index) -> Tensor:
        if not random.has_rows(self.shape, len(positions)):
            return random.noise(self.device, self.key.under(int(positions[0]) // self.batch), self.shape, self.dtype)
        by_row = (len(positions), math.prod(self.shape) // len(positions))
        return random.noise(self.device, self.key, by_row, self.dtype, positions).reshape(self.shape)


class _LockedNoise(NamedTuple):
    key: random.Key
    device: Device
    shape: Shape
    dtype: DType
    rows: Index | None

    def at(self, positions: Index) -> Tensor:
        return random.noise(self.device, self.key, self.shape, self.dtype, self.rows)


class _LiveRows(NamedTuple):
    call: CallScope
    device: Device

    def at(self, positions: Index) -> Tensor:
        return tensor(self.call.live, device=self.device)


class StepScope:
    """The `context.CellScope` of one step. `positions` has one for each row that the step is given."""

    def __init__(self, call: CallScope, positions: Index, state: Tensor) -> None:
        self.call, self.positions, self._sites = call, positions, 0
        self.batch, self.dtype, self.device = len(positions), state.dtype, state.device
        self._live: Tensor | None = None
        self._uses = collections.Counter[int]()  # by the id of a locked mask's owner

    def run(self, step: Step, x: Inputs, states: Sequence[Tensor]) -> Sequence[Tensor]:
        with setting(context, "cell", self):
            results = step(each(self.enter, x), [self.enter(state) for state in states])
            if self.call.tracks_rows:
                for result in results:
                    batch_rows.note_result(result)
        return results

    def enter(self, outside: Tensor) -> Tensor:
        inside = record(outside._array, [outside], lambda g: [g])
        if self.call.tracks_rows and inside.ndim:
            batch_rows.mark_batch_first(inside, self.call)
        return inside

    def _next_site(self) -> int:
        self._sites += 1
        return self._sites - 1

    def uniform(self, shape: Shape, dtype: DType, of: Tensor | None = None) -> Tensor:
        site, device = self._next_site(), self.device if of is None else of.device
        noise = self.drawn(lambda: _Noise(self.call.site_key(site), device, shape, dtype, self.call.batch))
        # Dropout's noise gets its rows from the tensor that it multiplies, on whichever axis those are.
        return self.enter(noise) if of is None and shape[:1] == (self.batch,) else noise

    def locked_uniform(self, of: Tensor, owner: object) -> Tensor:
        site, use = self._next_site(), self._uses[id(owner)]
        self._uses[id(owner)] += 1
        rows: Index | None = np.arange(self.call.batch) if of.shape[:1] == (self.call.batch,) else None
        if of.shape[:1] == (self.batch,) and not of._is_in_parameter:  # the step may have only the live rows
            rows = self.positions % self.call.batch

        def draw() -> Draw:
            return _LockedNoise(self.call.locked_key(owner, use, site), of.device, of.shape, of.dtype, rows)

        return self.drawn(draw)

    def drawn(self, draw: Callable[[], Draw]) -> Tensor:
        return draw().at(self.positions)

    def live_rows(self) -> Tensor | None:
        if self._live is None and self.call.live is not None:
            self._live = self.drawn(lambda: _LiveRows(self.call, self.device))
        return self._live

    def note_function(self, function: Any, ctx: Any, outputs: Sequence[Array]) -> None:
        """Here each step has a node of its own."""

    def side_effect(self, what: str) -> None:
        """Here it does happen at every step."""

"""The context of one step of a cell that is not fused: its noise, and which of its rows are live."""

from __future__ import annotations

import collections
import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor, batch_rows, random
from rnnx._core.autograd import record
from rnnx._core.context import context, setting
from rnnx._core.convert import upload
from rnnx._engine import mixing
from rnnx._engine.inputs import Inputs, each
from rnnx._engine.layout import Flags, Index
from rnnx.backends.array import Array, DType, Shape
from rnnx.backends.runtime import recording
from rnnx.backends.symbolic import derive_array, derive_object

Step = Callable[[Any, Sequence[Tensor]], Sequence[Tensor]]
SiteKey = Callable[[int], random.Key]


class CallScope:
    """What the steps of one call share. In a call with padding it is the `batch_rows.PaddedCall`.

    live            in a call with padding, which of the rows that the current step is given are live
    tracks_rows     whether steps are given masked rows too, and so mark their tensors
    mixes_rows      a step has let one row see another
    may_mix_rows    a step may have, unseen: it read all its rows to the host, or summed them and asked for a size
    is_replayed     its steps may be recorded, each on its own
    has_function    a step has applied a `Function`
    """

    def __init__(self, site_key: SiteKey, batch: int) -> None:
        self.site_key, self.batch = site_key, batch
        self.live: Flags | None = None
        self.tracks_rows = self.mixes_rows = self.may_mix_rows = False
        self.has_function = self.is_replayed = False
        self._locked: dict[tuple[int, int], random.Key] = {}

    def note_mixing(self) -> None:
        self.mixes_rows = True

    def note_read(self) -> None:
        self.may_mix_rows = True

    def note_sum(self) -> None:
        if not context.in_hook and mixing.caller_reads_sizes(StepScope.run.__code__):
            self.may_mix_rows = True

    def key_of(self, site: int) -> random.Key:
        """The call draws it once, so a replay of one of its steps must not."""
        with recording.unrecorded() if self.is_replayed else contextlib.nullcontext():
            return self.site_key(site)

    def locked_key(self, owner: int, use: int, key: random.Key) -> random.Key:
        """The key that a module, by its id, first had for its n-th use in a step: a branch may move that use."""
        if (owner, use) not in self._locked:
            while key in self._locked.values():
                key = key.under(0)
            self._locked[owner, use] = key
        return self._locked[owner, use]


def _key_of_step(key: random.Key, positions: Index, batch: int) -> random.Key:
    return key.under(int(positions[0]) // batch)


class StepScope:
    """The `context.CellScope` of one step. `positions` has one for each row that the step is given, and so has
    `live` in a call with padding. In a step that is recorded for the others, both are symbolic, and `each_call`
    stands for the call of each replay."""

    def __init__(
        self, call: CallScope, positions: Index, state: Tensor, live: Flags | None, each_call: Any = None
    ) -> None:
        self.call, self.positions, self._sites = call, positions, 0
        self.batch, self.dtype, self.device = len(positions), state.dtype, state.device
        self._flags, self._each_call = live, each_call or call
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

    def _key(self, site: int) -> Any:
        return derive_object(CallScope.key_of, self._each_call, site)

    def uniform(self, shape: Shape, dtype: DType, of: Tensor | None = None) -> Tensor:
        """New at each step. With a row for each of the batch's, it is the noise that the fused path has."""
        key, device = self._key(self._next_site()), self.device if of is None else of.device
        if random.has_rows(shape, self.batch):
            by_row = (self.batch, math.prod(shape) // self.batch)
            noise = random.noise(device, key, by_row, dtype, self.positions).reshape(shape)
        else:
            noise = random.noise(
                device, derive_object(_key_of_step, key, self.positions, self.call.batch), shape, dtype
            )
        # Dropout's noise gets its rows from the tensor that it multiplies, on whichever axis those are.
        return self.enter(noise) if of is None and shape[:1] == (self.batch,) else noise

    def locked_uniform(self, of: Tensor, owner: object) -> Tensor:
        site, use = self._next_site(), self._uses[id(owner)]
        self._uses[id(owner)] += 1
        rows: Index | None = np.arange(self.call.batch) if of.shape[:1] == (self.call.batch,) else None
        if of.shape[:1] == (self.batch,) and not of._is_in_parameter:  # the step may have only the live rows
            rows = derive_array((self.batch,), operator.mod, self.positions, self.call.batch)
        key = derive_object(CallScope.locked_key, self._each_call, id(owner), use, self._key(site))
        return random.noise(of.device, key, of.shape, of.dtype, rows)

    def live_rows(self) -> Tensor | None:
        if self._live is None and self._flags is not None:
            self._live = Tensor._wrap(upload(self._flags, self.device))
        return self._live

    def note_function(self, function: Any, ctx: Any, outputs: Sequence[Array]) -> None:
        """Here each step has a node of its own."""
        self.call.has_function = True

    def side_effect(self, what: str) -> None:
        """Here it does happen at every step."""

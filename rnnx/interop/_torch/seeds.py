"""PyTorch's random state decides what rnnx draws."""

from __future__ import annotations

import hashlib

import torch

from rnnx._core import random

_holders: dict[int, Seed] = {}  # the calls that are running, by their seeds


def _of_pytorchs_state() -> int:
    return int.from_bytes(hashlib.blake2b(torch.get_rng_state().numpy().tobytes(), digest_size=8).digest(), "little")


def _move_on() -> None:
    torch.rand((), device="cpu")


class Seed:
    """One call's seed. PyTorch's state moves on only when the call succeeds, so a fallback finds it unchanged."""

    _state: random.RandomState | None = None

    def claimed(self) -> random.RandomState:
        if self._state is None:
            while _holders.setdefault(seed := _of_pytorchs_state(), self) is not self:  # another thread's call has it
                _move_on()
            self._state = random.RandomState(seed)
        return self._state

    def spend(self) -> None:
        if self._state is not None and self._state.draws:
            _move_on()

    def close(self) -> None:
        if self._state is not None:
            del _holders[self._state.seed]

"""The random state: a seed and a count of draws, so that every backend sees the same numbers."""

from __future__ import annotations

import functools
import math
import operator
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from rnnx._core import compute
from rnnx._core.context import context, setting, side_effect, traced_as
from rnnx._core.tensor import Tensor
from rnnx.backends.array import DType, Shape
from rnnx.backends.device import Device
from rnnx.backends.ir.expr import program, where
from rnnx.backends.runtime import recording
from rnnx.backends.symbolic import Symbolic, counting, derive_array

if TYPE_CHECKING:
    from numpy.typing import NDArray


_MASK = 2**64 - 1
_KEPT = program(lambda uniform, cutoff, scale: where(uniform >= cutoff, scale, 0))


@dataclass
class RandomState:
    seed: int
    draws: int = 0


class _Thread(threading.local):
    state: RandomState | None = None  # in place of the process's, as while another framework's seed decides


state, thread = RandomState(secrets.randbits(64)), _Thread()
_rank = 0  # in a distributed job. It changes dropout, and not initial weights.


def keeping_the_state() -> setting:
    """Inside it this thread draws from a copy of the random state, so that its draws do not count."""
    return setting(thread, "state", replace(thread.state or state))


def set_rank(rank: int) -> None:
    global _rank
    _rank = rank


def manual_seed(seed: int) -> None:
    """Make initial weights, random tensors and dropout repeatable. They are the same on every backend.

    They are not PyTorch's numbers.

    Args:
        seed: An integer.

    Example:
        ```python
        import rnnx

        rnnx.manual_seed(7)
        first = rnnx.randn(3)
        rnnx.manual_seed(7)
        assert rnnx.randn(3).tolist() == first.tolist()
        ```
    """
    set_rng_state({"seed": operator.index(seed) & _MASK, "draws": 0})


def get_rng_state() -> dict[str, int]:
    """All that decides the next random numbers. It fits in the `extra` of `rnnx.save`.

    Example:
        ```python
        import rnnx

        state = rnnx.get_rng_state()
        first = rnnx.rand(3)
        rnnx.set_rng_state(state)
        assert rnnx.rand(3).tolist() == first.tolist()
        ```
    """
    recording.refuse("it reads the random state")
    return asdict(thread.state or state)


def set_rng_state(new_state: Mapping[str, int]) -> None:
    """Go on from a state that `get_rng_state` returned, on any backend.

    Example:
        ```python
        import rnnx

        state = rnnx.get_rng_state()
        first = rnnx.rand(3)
        rnnx.set_rng_state(state)
        assert rnnx.rand(3).tolist() == first.tolist()
        ```
    """
    side_effect("it sets the random state")
    numbers = [new_state.get(name) for name in ("seed", "draws")] if isinstance(new_state, Mapping) else [None]
    if not all(isinstance(number, Integral) and 0 <= int(number) <= _MASK for number in numbers):
        raise ValueError(f"set_rng_state takes what rnnx.get_rng_state() returned; got {new_state!r:.80}.")
    fields = {"seed": int(new_state["seed"]), "draws": int(new_state["draws"])}
    recording.run_each_replay(lambda: vars(thread.state or state).update(fields))


def derive(key: int, number: int) -> int:
    """The `number`th key under `key`, by the SplitMix64 generator."""
    z = (key + (number + 1) * 0x9E3779B97F4A7C15) & _MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
    return z ^ z >> 31


def next_key() -> int:
    current = thread.state or state
    current.draws += 1
    return derive(derive(current.seed, 0), current.draws)


@dataclass(frozen=True)
class Key:
    """The key of noise that a device makes. Calling it gives its value, which is new in each replay of a recording."""

    drawn: Sequence[int] = (0,)  # one number
    path: tuple[int, ...] = ()

    def under(self, number: int) -> Key:
        return Key(self.drawn, (*self.path, number))

    def __call__(self) -> int:
        return functools.reduce(derive, self.path, self.drawn[0])


def noise_key(by_rank: bool = True) -> Key:
    """The ranks of a distributed job get the same one unless it is `by_rank`."""
    drawn = [0]

    def draw() -> None:
        key = next_key()
        drawn[0] = derive(~key & _MASK, _rank) if _rank and by_rank else key

    recording.run_each_replay(draw)
    return Key(drawn)


class CallKey:
    """The key of one call of a cell. It is drawn when first needed, so only a cell that draws advances the state."""

    _key: Key | None = None

    def of_site(self, site: int) -> Key:
        if self._key is None:
            self._key = noise_key()
        return self._key.under(site)


def generator() -> np.random.Generator:
    """A generator for numbers that are made on the host, such as initial weights."""
    recording.refuse("it draws initial weights")
    return np.random.default_rng(next_key())


def _halves(key: Callable[[], int]) -> NDArray[np.int32]:
    return np.array([key()], "<u8").view("<i4")


def noise(device: Device, key: Key, shape: Shape, dtype: DType, ids: NDArray[np.integer] | None = None) -> Tensor:
    """Uniform in [0, 1). `ids` tell the rows of the first axis apart; by default the last axis's rows count up."""
    if ids is None:
        ids, width = counting(math.prod(shape[:-1])), math.prod(shape[-1:])
    else:
        width = math.prod(shape[1:])
    if isinstance(key, Symbolic):  # it was drawn before the call that is being recorded
        halves = device.upload(derive_array((2,), _halves, key))
    else:
        halves = recording.upload_each_replay(device, functools.partial(_halves, key))
    uniform = device.uniform(halves, device.upload(ids.astype(np.int32, copy=False)), width, dtype)
    return Tensor._wrap(compute.reshape(uniform, shape))


def _kept_in_a_cell(uniform: Tensor, cutoff: float, scale: float) -> Tensor:
    return (uniform >= cutoff).to(dtype=uniform.dtype) * scale


@traced_as(_kept_in_a_cell)
def _kept(uniform: Tensor, cutoff: float, scale: float) -> Tensor:
    (mask,) = compute.run(_KEPT, [uniform._array, cutoff, scale], uniform.shape, uniform.dtype)
    return Tensor._wrap(mask)


def has_rows(shape: Shape, batch: int) -> bool:
    """Whether a tensor of this shape has a row for each of the batch's, or several, as for heads."""
    return shape[:1] == (batch,) or (len(shape) > 1 and batch > 0 and shape[0] % batch == 0)


def dropout_mask(x: Tensor, p: float, locked_by: object = None) -> Tensor:
    """Shaped like x: 0 with chance p, else 1 / (1 - p).

    In a cell it is new at each step, unless a module has it `locked_by` itself for the whole call.
    """
    if context.cell is None:
        uniform = noise(x.device, noise_key(), x.shape, x.dtype)
    elif locked_by is None:
        uniform = context.cell.uniform(x.shape, x.dtype, of=x)
    else:
        uniform = context.cell.locked_uniform(x, locked_by)
    cutoff = round(p * 2**24) / 2**24  # exact in either precision
    return _kept(uniform, cutoff, 1 / (1 - p) if p < 1 else 0.0)

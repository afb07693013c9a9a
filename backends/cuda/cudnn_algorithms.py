"""Which of cuDNN's algorithms runs a stack. The persistent ones keep the weights on the chip, and may refuse any call.

PERSIST_DYNAMIC is left out, since it compiles a kernel for every batch size.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from rnnx.backends.array import FLOAT32, Array
from rnnx.backends.cuda.cudnn_network import STANDARD
from rnnx.backends.cuda.cudnn_passes import Passes
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.layer import GATES, Stack
from rnnx.backends.runtime import recording, tuner

if TYPE_CHECKING:
    from rnnx.backends.cuda.cudnn import Cudnn

SMALL, STATIC = "PERSIST_STATIC_SMALL_H", "PERSIST_STATIC"
_TIMED_LENGTHS = (1, 8, 64)  # a sequence is timed as the longest of these that it reaches
_TRIAL_LENGTH = 3


def _by_rule(stack: Stack, training: bool) -> str:
    """PyTorch's rule. In training its limit for the backward pass holds, since both passes share one algorithm here."""
    gated = GATES[stack.first.kind] > 1
    most_units = (128 if gated else 256) if training else (192 if gated else 384)
    return SMALL if stack.first.hidden <= most_units else STANDARD


class _Problem:
    """Made-up data for a stack on equal rows."""

    def __init__(self, cudnn: Cudnn, stack: Stack, length: int, rows: int, training: bool) -> None:
        self._standard, self._training = Passes(cudnn, stack, FLOAT32, np.full(rows, length), STANDARD), training
        rng = np.random.default_rng(0)

        def random(*shape: int, scale: float = 1) -> Array:
            return cudnn.device.upload((2 * rng.random(shape, np.float32) - 1) * FLOAT32.type(scale))

        self._x, self._of_y = random(length * rows, stack.first.inputs), random(length * rows, stack.outputs)
        self._states = [random(len(stack.cells) * rows, width) for width in stack.first.widths]
        self._space = random(self._standard.network.size_bytes // FLOAT32.itemsize, scale=stack.first.hidden**-0.5)

    def _run(self, passes: Passes) -> list[Array]:
        saved = passes.forward(self._x, self._states, self._space, self._training)
        if not self._training:
            return [saved.y, *saved.finals]
        found = passes.backward(saved, self._of_y, self._states, learns=True)
        return [saved.y, *saved.finals, found.x, *found.states, *(w for own in found.weights for w in own.values())]

    def work(self, algorithm: str) -> Callable[[], list[Array]]:
        """It has run once, since only a call shows whether the card takes it."""
        try:
            work = functools.partial(self._run, self._standard.by(algorithm))
            work()
        except DeviceError as error:
            raise tuner.UnsuitedError(str(error)) from error
        return work

    def results(self, algorithm: str) -> tuner.Values:
        return [array.device.download(array) for array in self.work(algorithm)()]


class Algorithms:
    """The choices made on one card."""

    def __init__(self, cudnn: Cudnn) -> None:
        self._cudnn = cudnn
        self._for_class = functools.lru_cache(maxsize=256)(self._choose)

    def choose(self, standard: Passes, training: bool) -> str:
        stack, lengths = standard.network.stack, standard.lengths
        if standard.ragged or standard.network.dtype != FLOAT32 or stack.first.projection:
            return STANDARD
        length = max(timed for timed in _TIMED_LENGTHS if timed <= lengths[0])
        return self._for_class(stack, length, 1 << (len(lengths) - 1).bit_length(), training)

    def _choose(self, stack: Stack, length: int, rows: int, training: bool) -> str:
        cudnn, (kind, inputs, hidden, _) = self._cudnn, stack.first
        problem = functools.cache(lambda steps: _Problem(cudnn, stack, steps, rows, training))
        both = " in both directions" * (stack.directions == 2)
        sizes = "x".join(map(str, (length, rows, inputs, hidden, stack.layers)))
        contest = tuner.Problem(
            title=f"cuDNN's {kind}{both} at {sizes}, {'training' if training else 'forward'}",
            key=cudnn.identity,
            candidates={name: name for name in (_by_rule(stack, training), STANDARD, SMALL, STATIC)},
            simplest=STANDARD,
            trial=lambda algorithm: problem(_TRIAL_LENGTH).results(algorithm),
            workload=lambda algorithm: problem(length).work(algorithm),
            tolerance=max(tuner.TOLERANCE, cudnn.tolerance),
        )
        chosen = tuner.choose(cudnn.device, contest)
        return chosen if chosen == STANDARD or tuner.is_on() or self._passes_trial(chosen, contest) else STANDARD

    def _passes_trial(self, algorithm: str, contest: tuner.Problem[str]) -> bool:
        """The tuner tries nothing when it is off, but a persistent algorithm is never used untried."""
        try:
            with recording.unrecorded():
                pairs = list(zip(contest.trial(algorithm), contest.trial(STANDARD), strict=True))
        except tuner.UnsuitedError:
            return False
        if all(np.linalg.norm(got - want) <= self._cudnn.tolerance * np.linalg.norm(want) for got, want in pairs):
            return True
        problem = f"its results differ from those of '{STANDARD}'."
        warnings.warn(f"{self._cudnn.device} will not use '{algorithm}' for {contest.title}: {problem}", stacklevel=2)
        return False

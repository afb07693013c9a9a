"""Which of cuDNN's algorithms runs a stack. The persistent ones keep the weights on the chip, and may refuse any call.

PERSIST_DYNAMIC is left out, since it compiles a kernel for every batch size.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

import numpy as np

from rnnx.backends.array import FLOAT32, Array
from rnnx.backends.cuda.cudnn.handle import Handle
from rnnx.backends.cuda.cudnn.network import STANDARD
from rnnx.backends.cuda.cudnn.passes import Passes
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.layer import GATES, Stack
from rnnx.backends.runtime import recording, tuner
from rnnx.backends.thresholds import gpu as thresholds

SMALL, STATIC = "PERSIST_STATIC_SMALL_H", "PERSIST_STATIC"
_TRIAL_LENGTH = 3


def _heuristic_choice(stack: Stack, training: bool) -> str:
    gated = GATES[stack.first.kind] > 1
    return SMALL if stack.first.hidden <= thresholds.CUDNN_MAX_SMALL_UNITS[gated, training] else STANDARD


class _RandomData:
    """Random data for a stack, on rows of equal length."""

    def __init__(self, handle: Handle, stack: Stack, length: int, rows: int, training: bool) -> None:
        self._standard = Passes(handle, stack, FLOAT32, np.full(rows, length), STANDARD)
        self._training = training
        rng = np.random.default_rng(0)

        def random(*shape: int, scale: float = 1) -> Array:
            return handle.device.upload((2 * rng.random(shape, np.float32) - 1) * FLOAT32.type(scale))

        self._x, self._dy = random(length * rows, stack.first.inputs), random(length * rows, stack.outputs)
        self._states = [random(len(stack.cells) * rows, width) for width in stack.first.widths]
        self._space = random(self._standard.network.size_bytes // FLOAT32.itemsize, scale=stack.first.hidden**-0.5)

    def _run(self, passes: Passes) -> list[Array]:
        saved = passes.forward(self._x, self._states, self._space, self._training)
        if not self._training:
            return [saved.y, *saved.finals]
        found = passes.backward(saved, self._dy, self._states, wants_weights=True)
        return [saved.y, *saved.finals, found.x, *found.states, *(w for own in found.weights for w in own.values())]

    def work(self, algorithm: str) -> Callable[[], list[Array]]:
        """A function that runs the stack. It is called once here, since only that shows whether cuDNN refuses."""
        try:
            work = functools.partial(self._run, self._standard.with_algorithm(algorithm))
            work()
        except DeviceError as error:
            raise tuner.UnsuitedError(str(error)) from error
        return work

    def results(self, algorithm: str) -> tuner.Values:
        return [array.device.download(array) for array in self.work(algorithm)()]


class Algorithms:
    """The choices made on one card."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._for_class = functools.lru_cache(maxsize=256)(self._choose)

    def choose(self, standard: Passes, training: bool) -> str:
        stack, lengths = standard.network.stack, standard.lengths
        if standard.ragged or standard.network.dtype != FLOAT32 or stack.first.projection:
            return STANDARD
        length = max(timed for timed in thresholds.CUDNN_TIMED_LENGTHS if timed <= lengths[0])
        rows = 1 << (len(lengths) - 1).bit_length()  # rounded up to a power of two
        return self._for_class(stack, length, rows, training)

    def _choose(self, stack: Stack, length: int, rows: int, training: bool) -> str:
        handle = self._handle
        kind, inputs, hidden, _ = stack.first
        data = functools.cache(lambda steps: _RandomData(handle, stack, steps, rows, training))
        both = " in both directions" * (stack.directions == 2)
        sizes = "x".join(map(str, (length, rows, inputs, hidden, stack.layers)))
        problem = tuner.Problem(
            title=f"cuDNN's {kind}{both} at {sizes}, {'training' if training else 'forward'}",
            key=handle.identity,
            candidates={name: name for name in (_heuristic_choice(stack, training), STANDARD, SMALL, STATIC)},
            simplest=STANDARD,
            trial=lambda algorithm: data(_TRIAL_LENGTH).results(algorithm),
            workload=lambda algorithm: data(length).work(algorithm),
            tolerance=max(tuner.TOLERANCE, handle.tolerance),
        )
        chosen = tuner.choose(handle.device, problem)
        already_checked = chosen == STANDARD or tuner.is_on()
        return chosen if already_checked or self._passes_trial(chosen, problem) else STANDARD

    def _passes_trial(self, algorithm: str, problem: tuner.Problem[str]) -> bool:
        """The tuner tries nothing when it is off, but a persistent algorithm is never used untried."""
        try:
            with recording.unrecorded():
                pairs = list(zip(problem.trial(algorithm), problem.trial(STANDARD), strict=True))
        except tuner.UnsuitedError:
            return False
        if all(np.linalg.norm(got - want) <= self._handle.tolerance * np.linalg.norm(want) for got, want in pairs):
            return True
        fault = f"its results differ from those of '{STANDARD}'."
        warnings.warn(f"{self._handle.device} will not use '{algorithm}' for {problem.title}: {fault}", stacklevel=2)
        return False

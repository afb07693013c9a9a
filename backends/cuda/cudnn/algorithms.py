"""Which of cuDNN's algorithms runs a stack. The persistent ones keep the weights on the chip, and may refuse any call.

PERSIST_DYNAMIC is left out, since it compiles a kernel for every batch size.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rnnx.backends.array import FLOAT32, Array
from rnnx.backends.cuda.cudnn.handle import Handle
from rnnx.backends.cuda.cudnn.network import STANDARD
from rnnx.backends.cuda.cudnn.passes import Passes, h_and_c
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
        values = passes.new_values(self._x, self._states, self._space, passes.reserve_size if self._training else None)
        finals = passes.new_states()
        passes.forward(values, *h_and_c(finals))
        if not self._training:
            return [values.y, *finals]
        found, weights = passes.new_derivatives(self._x, self._dy, self._states, wants_weights=True)
        passes.backward(values, found)
        of_data = [array for array in (found.dx, found.dhx, found.dcx) if array is not None]
        return [values.y, *finals, *of_data, *(weight for own in weights for weight in own.values())]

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


class SizeClass(NamedTuple):
    """Calls that get the same algorithm."""

    stack: Stack
    length: int
    rows: int
    training: bool

    @staticmethod
    def of(standard: Passes, training: bool) -> SizeClass | None:
        """None for a call that only the standard algorithm takes."""
        stack, lengths = standard.network.stack, standard.lengths
        if standard.ragged or standard.network.dtype != FLOAT32 or stack.first.projection:
            return None
        length = max(timed for timed in thresholds.CUDNN_TIMED_LENGTHS if timed <= lengths[0])
        rows = 1 << (len(lengths) - 1).bit_length()  # rounded up to a power of two
        return SizeClass(stack, length, rows, training)


class Algorithms:
    """The choices made on one card. A choice never changes, but is given up once it has refused a call."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._chosen: dict[SizeClass, str] = {}
        self.given_up: list[SizeClass | None] = []  # in the order of their refusals

    def choose(self, size_class: SizeClass) -> str:
        if size_class not in self._chosen:
            with recording.unrecorded():
                self._chosen.setdefault(size_class, self._choose(*size_class))
        return self._chosen[size_class]

    def give_up(self, size_class: SizeClass | None) -> None:
        if size_class not in self.given_up:
            self.given_up.append(size_class)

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
            pairs = list(zip(problem.trial(algorithm), problem.trial(STANDARD), strict=True))
        except tuner.UnsuitedError:
            return False
        if all(np.linalg.norm(got - want) <= self._handle.tolerance * np.linalg.norm(want) for got, want in pairs):
            return True
        fault = f"its results differ from those of '{STANDARD}'."
        warnings.warn(f"{self._handle.device} will not use '{algorithm}' for {problem.title}: {fault}", stacklevel=2)
        return False

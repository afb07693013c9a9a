"""The autotuner: chooses among candidates by timing them on the device. It knows nothing of what they do."""

from __future__ import annotations

import json
import math
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from rnnx.backends import debug
from rnnx.backends.errors import DeviceError, SettingError
from rnnx.backends.runtime import cache, recording
from rnnx.backends.runtime.scopes import setting
from rnnx.backends.thresholds import host as thresholds

_REPEATS = 3
TOLERANCE = 1e-3  # far above what another order of summing does, and far below what a fault does

Candidate = TypeVar("Candidate")
Values = Sequence[NDArray[Any]]


class Timeable(Protocol):
    identity: str

    def synchronize(self) -> None: ...


class UnsuitedError(DeviceError):
    """A candidate does not apply to this problem or device. That is no fault, so it is dropped in silence."""


@dataclass(frozen=True)
class Problem(Generic[Candidate]):
    """A choice to autotune.

    `trial` and `workload` use arrays of their own. Either raises DeviceError for a candidate that cannot run.
    """

    title: str  # what is done, and at which class of sizes
    key: str  # whatever else the outcome depends on, such as the candidates' sources
    candidates: Mapping[str, Candidate]  # the likeliest first: it is taken when autotuning is off
    simplest: str  # whose results the others must give
    trial: Callable[[Candidate], Values]  # the results on a small input, the same at every call
    workload: Callable[[Candidate], Callable[[], object]]  # sets up an input of the class, and gives what to time
    tolerance: float = TOLERANCE  # of the trial


class Outcome(NamedTuple):
    title: str
    chosen: str
    seconds: dict[str, float]
    dropped: dict[str, str]  # why each other candidate has no time


outcomes: list[Outcome] = []  # of this process's problems, measured or read from the cache
_reported: set[tuple[str, str, str]] = set()  # faults, which another class of sizes would meet again


def is_on() -> bool:
    value = os.environ.get("RNNX_TUNE", "").strip()
    if value not in ("", "0", "1"):
        raise SettingError(f"RNNX_TUNE must be 0 or 1, or unset; got {value!r}.")
    return value != "0"


def choose(device: Timeable, problem: Problem[Candidate]) -> Candidate:
    """The fastest candidate that is right. This reads the disk, so the caller keeps the answer."""
    names = list(problem.candidates)
    if not is_on() or len(names) == 1:
        return problem.candidates[names[0]]
    key = "\n".join([device.identity, problem.title, problem.key, *names])
    if entry := cache.read("tuning", key):
        outcome = Outcome(*json.loads(entry))
    else:
        with recording.unrecorded(), setting(debug.timing, "is_paused", True):
            outcome = _measure(device, problem)
        if outcome.seconds:  # otherwise the device itself is in trouble, which may pass
            cache.write("tuning", key, json.dumps(outcome).encode())
    outcomes.append(outcome)
    if "cache" in debug.topics:
        how = "as the cache records" if entry else "by timing the candidates"
        debug.report("cache", f"chose '{outcome.chosen}' for {outcome.title}, {how}")
    return problem.candidates[outcome.chosen]


def _measure(device: Timeable, problem: Problem[Candidate]) -> Outcome:
    """Checks each candidate's results against the simplest one's, and times those that agree."""
    deadline = time.perf_counter() + thresholds.AUTOTUNE_MAX_SECONDS
    seconds: dict[str, float] = {}
    dropped: dict[str, str] = {}
    right: list[str] = []
    expected: Values | None = None
    always_tried = [problem.simplest, next(iter(problem.candidates))]
    for name in dict.fromkeys([*always_tried, *problem.candidates]):
        if name not in always_tried and seconds and time.perf_counter() > deadline:
            dropped[name] = "there was no time left to try it"
            continue
        try:
            results = problem.trial(problem.candidates[name])
            if expected is None:
                expected = results
            elif not all(_agree(got, want, problem.tolerance) for got, want in zip(results, expected, strict=True)):
                raise DeviceError(f"its results differ from those of '{right[0]}'.")
            right.append(name)
            seconds[name] = _time(device, problem.workload(problem.candidates[name]), deadline)
        except DeviceError as error:
            dropped[name] = str(error)
            fault = (device.identity, problem.key, name)
            if not isinstance(error, UnsuitedError) and fault not in _reported:
                _reported.add(fault)
                warnings.warn(f"{device} will not use '{name}' for {problem.title}: {error}", stacklevel=2)
    chosen = min(seconds, key=seconds.__getitem__, default=right[0] if right else problem.simplest)
    return Outcome(problem.title, chosen, seconds, dropped)


def _agree(got: NDArray[Any], want: NDArray[Any], tolerance: float) -> bool:
    """Only where `want` is finite, since made-up inputs may lie outside what a cell's functions take."""
    finite = np.isfinite(want)
    got, want = got[finite].astype(float), want[finite].astype(float)
    return bool(np.linalg.norm(got - want) <= tolerance * (np.linalg.norm(want) + 0.1))


def _time(device: Timeable, work: Callable[[], object], deadline: float) -> float:
    """The best of a few runs, of which the first may include setting up."""
    best = math.inf
    device.synchronize()
    for repeat in range(1 + _REPEATS):
        start = time.perf_counter()
        if repeat > 1 and start > deadline:
            break
        work()
        device.synchronize()
        best = min(best, time.perf_counter() - start)
    return best

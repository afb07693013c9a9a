"""Chooses among several ways to do one thing, by trying them on the device. It knows nothing of what they do."""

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

from rnnx.backends.errors import DeviceError, SettingError
from rnnx.backends.runtime import cache, recording

PATIENCE = 3.0  # seconds, builds included, after which a contest starts no further candidate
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
    """`trial` and `workload` use arrays of their own. Either raises DeviceError for a candidate that cannot run."""

    title: str  # what is done, and at which class of sizes
    key: str  # whatever else the outcome depends on, such as the candidates' sources
    candidates: Mapping[str, Candidate]  # the likeliest first: that one is the rule's choice
    simplest: str  # whose results the others must give
    trial: Callable[[Candidate], Values]  # the results on a small problem, the same at every call
    workload: Callable[[Candidate], Callable[[], object]]  # sets up a problem of the class, and gives what to time
    tolerance: float = TOLERANCE  # of the trial


class Outcome(NamedTuple):
    title: str
    chosen: str
    seconds: dict[str, float]
    dropped: dict[str, str]  # why each other candidate has no time


outcomes: list[Outcome] = []  # of this process's contests, measured or read from the cache
_reported: set[tuple[str, str, str]] = set()  # faults, which another class of sizes would meet again


def is_on() -> bool:
    setting = os.environ.get("RNNX_TUNE", "").strip()
    if setting not in ("", "0", "1"):
        raise SettingError(f"RNNX_TUNE must be 0 or 1, or unset; got {setting!r}.")
    return setting != "0"


def choose(device: Timeable, contest: Problem[Candidate]) -> Candidate:
    """The fastest candidate that is right. This reads the disk, so the caller keeps the answer."""
    names = list(contest.candidates)
    if not is_on() or len(names) == 1:
        return contest.candidates[names[0]]
    key = "\n".join([device.identity, contest.title, contest.key, *names])
    if entry := cache.read("tuning", key):
        outcome = Outcome(*json.loads(entry))
    else:
        with recording.unrecorded():
            outcome = _measure(device, contest)
        if outcome.seconds:  # otherwise the device itself is in trouble, which may pass
            cache.write("tuning", key, json.dumps(outcome).encode())
    outcomes.append(outcome)
    return contest.candidates[outcome.chosen]


def _measure(device: Timeable, contest: Problem[Candidate]) -> Outcome:
    """All the work that a contest asks of the device."""
    deadline = time.perf_counter() + PATIENCE
    seconds: dict[str, float] = {}
    dropped: dict[str, str] = {}
    right: list[str] = []
    expected: Values | None = None
    always_tried = [contest.simplest, next(iter(contest.candidates))]
    for name in dict.fromkeys([*always_tried, *contest.candidates]):
        if name not in always_tried and seconds and time.perf_counter() > deadline:
            dropped[name] = "there was no time left to try it"
            continue
        try:
            results = contest.trial(contest.candidates[name])
            if expected is None:
                expected = results
            elif not all(_agree(got, want, contest.tolerance) for got, want in zip(results, expected, strict=True)):
                raise DeviceError(f"its results differ from those of '{right[0]}'.")
            right.append(name)
            seconds[name] = _time(device, contest.workload(contest.candidates[name]), deadline)
        except DeviceError as error:
            dropped[name] = str(error)
            fault = (device.identity, contest.key, name)
            if not isinstance(error, UnsuitedError) and fault not in _reported:
                _reported.add(fault)
                warnings.warn(f"{device} will not use '{name}' for {contest.title}: {error}", stacklevel=2)
    chosen = min(seconds, key=seconds.__getitem__, default=right[0] if right else contest.simplest)
    return Outcome(contest.title, chosen, seconds, dropped)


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

"""Whether a CPU gains by factors in bfloat16. To have the instructions is not enough: some run them at half rate."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen import source
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import recording, tuner

if TYPE_CHECKING:
    from rnnx.backends.codegen.cpu.schedule import CpuSchedule

_TIMED_ROWS, _TIMED_DEPTH, _TIMED_COLUMNS = 384, 512, 256  # a fraction of a millisecond, inside a core's cache


def _trial(schedule: CpuSchedule, terms: int) -> tuner.Values:
    """Small integers, which bfloat16 holds exactly."""
    device, rng = schedule.device, np.random.default_rng(0)
    a, b = (device.upload(rng.integers(-9, 10, (1, 45, 45)).astype(FLOAT32)) for _ in range(2))
    return [device.download(schedule.multiply(*factors, None, terms)) for factors in ((a, b.mT), (a.mT, b))]


def _workload(schedule: CpuSchedule, terms: int) -> Callable[[], object]:
    """On one core, since a busy machine may keep a second one waiting for longer than the whole product takes."""
    shapes = (1, _TIMED_ROWS, _TIMED_DEPTH), (1, _TIMED_DEPTH, _TIMED_COLUMNS)
    a, b = (schedule.device.full(shape, 1, FLOAT32) for shape in shapes)
    b.storage.cache = {}  # as a parameter's, which is packed once
    return lambda: schedule.multiply(a, b, None, terms, most_cores=1)


def are_quicker(schedule: CpuSchedule) -> bool:
    if not schedule.device.limits.bfloat16_pairs:
        return False
    trial = functools.partial(_trial, schedule)
    try:
        with recording.unrecorded():
            trial(2)
    except DeviceError:  # a driver need not take the instructions
        return False
    contest = tuner.Problem(
        title="products at medium precision",
        key=source.read("cpu/pairs") + source.read("cpu/tile"),
        candidates={"bfloat16": 2, "float32": 1},
        simplest="float32",
        trial=trial,
        workload=functools.partial(_workload, schedule),
    )
    return tuner.choose(schedule.device, contest) == 2

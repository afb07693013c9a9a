"""Whether matmuls are faster in bfloat16. Having the instructions is not enough: some CPUs run them at half rate."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen import source
from rnnx.backends.codegen.cpu.matmul import CpuMatmul
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import recording, tuner

_TIMED_ROWS, _TIMED_DEPTH, _TIMED_COLUMNS = 384, 512, 256  # a fraction of a millisecond, inside a core's cache


def _trial(matmuls: CpuMatmul, packing: int) -> tuner.Values:
    """Small integers, which bfloat16 holds exactly."""
    device, rng = matmuls.device, np.random.default_rng(0)
    a, b = (device.upload(rng.integers(-9, 10, (1, 45, 45)).astype(FLOAT32)) for _ in range(2))
    return [device.download(matmuls.run(*operands, None, packing)) for operands in ((a, b.mT), (a.mT, b))]


def _workload(matmuls: CpuMatmul, packing: int) -> Callable[[], object]:
    """On one core, since a busy machine may keep a second one waiting for longer than the whole matmul takes."""
    shapes = (1, _TIMED_ROWS, _TIMED_DEPTH), (1, _TIMED_DEPTH, _TIMED_COLUMNS)
    a, b = (matmuls.device.full(shape, 1, FLOAT32) for shape in shapes)
    b.storage.cache = {}  # as a parameter's, which is packed once
    return lambda: matmuls.run(a, b, None, packing, max_cores=1)


def is_faster(matmuls: CpuMatmul) -> bool:
    if not matmuls.device.limits.bfloat16_pairs:
        return False
    trial = functools.partial(_trial, matmuls)
    try:
        with recording.unrecorded():
            trial(2)
    except DeviceError:  # a driver need not take the instructions
        return False
    problem = tuner.Problem(
        title="matmuls at medium precision",
        key=source.read("cpu/pairs") + source.read("cpu/tile"),
        candidates={"bfloat16": 2, "float32": 1},
        simplest="float32",
        trial=trial,
        workload=functools.partial(_workload, matmuls),
    )
    return tuner.choose(matmuls.device, problem) == 2

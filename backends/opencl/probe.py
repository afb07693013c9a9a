"""Finds what a driver lacks by building and running small kernels, never from its name."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import FLOAT32, FLOAT64, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.launch import LOOP_CAP
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import cache

# Every function that math/common.cl asks a driver for, each of which it can also compute itself.
FUNCTIONS: dict[str, Any] = {
    "tanh": np.tanh,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "pow": np.power,
}
_TOLERANCES = {FLOAT32: 2e-6, FLOAT64: 1e-13}


class Findings(NamedTuple):
    lacking: list[str]  # absent, or present but wrong
    loops_are_capped: bool
    float64: bool


def _arguments(dtype: DType) -> tuple[NDArray[Any], NDArray[Any]]:
    """Ordinary, tiny, huge, infinite and NaN arguments. The second is pow's exponent."""
    sizes = np.array([0, 1e-30, 1e-6, 1e-3, 0.1, 0.3, 0.62, 0.999, 1, 1.4, 2, 7.5, 20, 50, 80, 1e4, 1e30, np.inf])
    xs = np.array([*sizes, *-sizes[1:], np.nan], dtype)
    exponents = np.array([0, 3, -2, 0.37, 19.5], dtype)
    return np.tile(xs, len(exponents)), np.repeat(exponents, len(xs))


def _is_right(name: str, got: NDArray[Any]) -> bool:
    xs, ys = (values.astype(np.float64) for values in _arguments(got.dtype))
    with np.errstate(all="ignore"):
        want = (np.power(xs, ys) if name == "pow" else FUNCTIONS[name](xs)).astype(got.dtype)
    return np.allclose(got, want, _TOLERANCES[got.dtype], np.finfo(got.dtype).tiny, equal_nan=True)


def _run(device: KernelDevice, names: Sequence[str], dtype: DType, iterations: int = 0) -> tuple[list[str], int]:
    """The functions that were wrong, and the iterations made. Raises DeviceError if it cannot be built or run."""
    calls = [f"results[{i} * count + i] = {name}({'x, y' if name == 'pow' else 'x'});" for i, name in enumerate(names)]
    body = source.fill("dialects/opencl_probe", functions=calls)
    text = source.assemble(device.backend, body, dtype, {"LANES": 1, "GROUP": 1, "FUNCTIONS": len(names)}, libraries=())
    xs, ys = map(device.upload, _arguments(dtype))
    output = device.upload(np.full(len(names) * xs.size + 1, -1, dtype))
    kernel = device.build("probe", text, source.parameter_types(body, dtype), 1)
    kernel(xs.size, xs.storage.data, ys.storage.data, xs.size, iterations, output.storage.data)
    results = device.download(output)
    rows = results[:-1].reshape(len(names), xs.size)
    return [name for name, row in zip(names, rows, strict=True) if not _is_right(name, row)], int(results[-1])


def _lacking(device: KernelDevice, names: list[str], dtype: DType) -> list[str]:
    """The functions that are missing or wrong. If they fail to build together, it bisects to find which."""
    try:
        return _run(device, names, dtype)[0]
    except DeviceError:
        if len(names) == 1:
            return names
    half = len(names) // 2
    return _lacking(device, names[:half], dtype) + _lacking(device, names[half:], dtype)


def _probe(device: KernelDevice, claims_float64: bool) -> Findings:
    asked = LOOP_CAP + 100
    made = _run(device, [], FLOAT32, asked)[1]  # a device that fails this has no use at all
    if not LOOP_CAP - 100 < made <= asked:
        raise DeviceError(f"a test kernel counted to {made} instead of {asked}.")
    try:
        # Nothing is emulated in float64, so there the driver must have it all.
        float64 = claims_float64 and not _run(device, list(FUNCTIONS), FLOAT64)[0]
    except DeviceError:
        float64 = False
    return Findings(_lacking(device, list(FUNCTIONS), FLOAT32), made < asked, float64)


def findings(device: KernelDevice, claims_float64: bool) -> Findings:
    """Cached for each version of the driver and of the probe."""
    key = "\n".join([device.identity, source.read("dialects/opencl_probe"), *FUNCTIONS, *Findings._fields])
    if cached := cache.read("probes", key):
        return Findings(*json.loads(cached))
    found = _probe(device, claims_float64)
    cache.write("probes", key, json.dumps(found).encode())
    return found

"""Proves on the device that shuffles work as the kernels need them to, whatever extensions its driver lists."""

from __future__ import annotations

import json
from typing import NamedTuple

import numpy as np

from rnnx.backends.array import FLOAT32, INT32
from rnnx.backends.codegen import source
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.codegen.gpu import lanes
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import cache

_BITS = 1 << np.arange(5)
_BLOCK_SIZES = (32, 64, 128, 256)


class Shuffles(NamedTuple):
    """These fields of `Limits`."""

    has_shuffles: bool = False
    shuffle_lanes: int = 1


def _run(device: KernelDevice, body: str, block_size: int) -> Shuffles:
    text = source.assemble(device.backend, body, FLOAT32, {"LANES": 1, "GROUP": block_size}, libraries=())
    items = np.arange(2 * block_size)
    values = np.square(items, dtype=FLOAT32)
    arrays = device.upload(values), device.upload(np.zeros((5, len(items)), FLOAT32)), device.upload(np.zeros(2, INT32))
    kernel = device.build("probe_shuffles", text, source.parameter_types(body, FLOAT32), block_size)
    kernel(2, *(array.storage.data for array in arrays))
    sums, (reach, is_constant) = map(device.download, arrays[1:])
    if reach < 2 or not np.array_equal(sums, values + values[items ^ _BITS[:, None]]):
        return Shuffles()
    return Shuffles(True, int(reach) if is_constant else 1)


def _prove(device: KernelDevice, body: str) -> Shuffles:
    found = Shuffles()
    for block_size in _BLOCK_SIZES:
        if block_size <= device.limits.group_size:
            try:
                found = _run(device, body, block_size)
            except DeviceError:
                return Shuffles()
            if not found.has_shuffles:
                break
    return found


def proven(device: KernelDevice) -> Shuffles:
    """Cached for each version of the driver and of the probe."""
    body = source.fill("dialects/opencl_shuffles", lanes=lanes.text(device.limits._replace(has_shuffles=True)))
    key = "\n".join([device.identity, body])
    if cached := cache.read("probes", key):
        return Shuffles(*json.loads(cached))
    found = _prove(device, body)
    cache.write("probes", key, json.dumps(found).encode())
    return found

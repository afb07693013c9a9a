"""Says which software and which device the report is about."""

import json
import os
import platform
import sys
import timeit
from importlib import metadata

import rnnx
from tests.report.child import open_device, tell

PACKAGES = ("cupy", "numpy", "nvidia-cudnn", "pyopencl", "pytest", "torch")
PROBE_ELEMENTS, OPERATIONS_PER_ELEMENT = 1 << 20, 10  # which a time loop does while a pointwise kernel does one element


def guessed_speed():
    """In operations a second. It only has to tell a card from a device that is a thousand times slower."""
    x = rnnx.ones(PROBE_ELEMENTS)
    seconds = min(timeit.repeat(lambda: (x + x, rnnx.synchronize()), number=1, repeat=3))
    return OPERATIONS_PER_ELEMENT * PROBE_ELEMENTS / seconds


if __name__ == "__main__":
    tell("line", f"rnnx {rnnx.__version__}, Python {platform.python_version()}, {platform.platform()}")
    found = {f"{d.name} {d.version}" for d in metadata.distributions() if (d.name or "").lower().startswith(PACKAGES)}
    tell("line", ", ".join(sorted(found)))
    device = open_device()
    tell("line", "\n    ".join([f"device: {device}", *device.describe()]))
    if getattr(getattr(device, "schedule", None), "name", None) != "gpu":
        sys.exit(f"{device} is no GPU. `python -m rnnx devices` lists what there is, and RNNX_BACKEND chooses one.")
    if os.environ.get("RNNX_TEST_DOUBLE"):
        tell("line", "This is the test double of a card. Its times mean nothing.")
    variants = list(map(dict, device._variants.values()))
    tell("device", json.dumps({"spec": device._spec, "variants": variants, "speed": guessed_speed()}))

"""The devices on which the tests run, each under a name that says which driver it is."""

import functools
from typing import NamedTuple

import rnnx

GPU_SCHEDULE = "opencl:pocl+gpu"  # PoCL as RNNX_CL_SCHEDULE=gpu would have it
SOFTWARE_GPUS = ("opencl:clover", "opencl:rusticl")
KNOWN = ("numpy", "opencl:pocl", GPU_SCHEDULE, "opencl:intel", *SOFTWARE_GPUS)


class Target(NamedTuple):
    device: object
    variables: dict  # the environment in which another process gets the same device
    core_only: bool = False
    gpu: bool = False


def reopened(device, **settings):
    """A second instance of an OpenCL device, with its own memory and settings."""
    return type(device)(device._handle, device._spec, **settings)


def _name(device):
    for name in KNOWN:
        try:
            if rnnx.device(name) is device:
                return name
        except rnnx.DeviceError:
            continue
    return device._spec


@functools.cache
def found():
    targets = {}
    for device in reversed(rnnx.devices()):
        name, variables = _name(device), {"RNNX_BACKEND": device._spec}
        software = "llvmpipe" in device.name
        gpu = device.backend != "numpy" and device.schedule.name == "gpu" and not software
        targets[name] = Target(device, variables, core_only=software, gpu=gpu)
        if name == "opencl:pocl":
            targets[GPU_SCHEDULE] = Target(reopened(device, schedule="gpu"), variables | {"RNNX_CL_SCHEDULE": "gpu"})
    return targets

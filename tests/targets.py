"""The devices on which the tests run, each under a name that says which driver it is."""

import functools
import os
import shutil
from typing import NamedTuple

import rnnx
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.cpu.compiler import Compiler

DOUBLE = bool(os.environ.get("RNNX_TEST_DOUBLE"))
EXHAUSTIVE = bool(os.environ.get("RNNX_TEST_ALL"))
GPU_SCHEDULE = "opencl:pocl+gpu"  # PoCL as RNNX_CL_SCHEDULE=gpu would have it
CLANG = "cpu+clang"  # as CC=clang would have it, where the default compiler is another
CUDA_ALONE = "cuda-alone"  # as RNNX_CUDNN=0 would have it
SOFTWARE_GPUS = ("opencl:clover", "opencl:rusticl")
KNOWN = ("numpy", "cpu", CLANG, "opencl:pocl", GPU_SCHEDULE, "opencl:intel", *SOFTWARE_GPUS, "cuda")


class Target(NamedTuple):
    device: object
    core_only: bool = False
    gpu: bool = False


def reopened(device, **settings):
    """A second instance of a device, with its own settings."""
    if device.backend == "cuda":
        return type(device)(int(device._spec.partition(":")[2]), **settings)
    if device.backend == "cpu":
        return type(device)(settings.get("compiler", device.compiler))
    return type(device)(device._handle, device._spec, **settings)


def with_limits(device, **limits):
    """A second instance that has built nothing yet, as if the device had these limits."""
    settings = {"cuda": {"cudnn": False}, "opencl": {"schedule": device.schedule.name}}
    other = reopened(device, **settings.get(device.backend, {}))
    KernelDevice.__init__(other)
    other.limits = other.limits._replace(**limits)
    other.schedule = type(device.schedule)(other)
    return other


def _name(device):
    for name in KNOWN:
        try:
            if rnnx.device(name) is device:
                return name
        except rnnx.DeviceError:
            continue
    return device._spec


def _clang():
    return shutil.which("clang") or shutil.which("clang-15")


@functools.cache
def found():
    targets, names = {}, list(map(_name, rnnx.devices()))
    # cpu runs the whole suite. It builds the same kernels as PoCL, in a third of the time.
    pocl_core_only = "cpu" in names and not EXHAUSTIVE
    for device in reversed(rnnx.devices()):
        name, software = _name(device), "llvmpipe" in device.name
        gpu = device.backend != "numpy" and device.schedule.name == "gpu" and not software
        # Intel's driver builds the very kernels that PoCL does, so beside PoCL it needs only the core.
        second = name == "opencl:intel" and "opencl:pocl" in names
        targets[name] = Target(device, core_only=software or second, gpu=gpu)
        if name == "opencl:pocl":
            targets[name] = Target(device, core_only=pocl_core_only)
            targets[GPU_SCHEDULE] = Target(reopened(device, schedule="gpu"), core_only=pocl_core_only)
        if name == "cpu" and "__clang__" not in device.compiler.macros and (clang := _clang()):
            targets[CLANG] = Target(reopened(device, compiler=Compiler([clang])), core_only=True)
        if name == "cuda":
            targets[CUDA_ALONE] = Target(reopened(device, cudnn=False), core_only=DOUBLE, gpu=True)
    return targets | _forced(targets)


def _forced(targets):
    """Nearly every cell that is small enough for a test is block-persistent. These targets force the others."""
    forced = {}
    for name, (device, _, gpu) in targets.items():
        if (gpu and name != "cuda") or (EXHAUSTIVE and name == GPU_SCHEDULE):
            for strategy in ["per-step", *["grid-persistent"] * device.limits.has_grid_barrier]:
                other = with_limits(device)
                other.schedule.preferred = strategy
                forced[f"{name}+{strategy}"] = Target(other, core_only=not (EXHAUSTIVE and gpu), gpu=gpu)
    return forced

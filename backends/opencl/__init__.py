"""The OpenCL backend: finding a device that works."""

from __future__ import annotations

import functools
from typing import Any

from rnnx.backends.device import Device, Listing, first_working
from rnnx.backends.errors import DeviceError
from rnnx.backends.opencl import drivers, hardware, settings
from rnnx.backends.opencl.device import OpenCLDevice
from rnnx.backends.runtime import placement

_GPU, _CPU, _ACCELERATOR, _SOFTWARE_GPU = range(4)


def _rank(handle: Any) -> int:
    """GPUs first, then CPUs. Mesa's llvmpipe is a software GPU, slower than NumPy, so `auto` never takes it."""
    if "llvmpipe" in handle.name.lower():
        return _SOFTWARE_GPU
    kinds = drivers.pyopencl().device_type
    if handle.type & kinds.GPU:
        return _GPU
    return _CPU if handle.type & kinds.CPU else _ACCELERATOR


def _handles() -> list[Any]:
    """Every listed device, best first. `opencl:N` is the Nth."""
    listed = _listed()
    drivers.fork_guard.check()
    return listed


@functools.cache
def _listed() -> list[Any]:
    found = (handle for platform in drivers.platforms() for handle in drivers.devices_of(platform))
    # Among equals, a driver that the user installed goes before the one that came with the `intel` extra.
    return sorted(found, key=lambda handle: (_rank(handle), handle.platform.name == "Intel(R) OpenCL"))


@functools.cache
def _open(number: int) -> OpenCLDevice | str:
    """The device once it has run a kernel, or why it could not."""
    handle = _handles()[number]
    forced = settings.schedule(), settings.emulated()
    try:
        with drivers.starting():
            return OpenCLDevice(handle, f"opencl:{number}", *forced)
    except (DeviceError, drivers.pyopencl().Error) as error:
        cause = drivers.pocl_cache_advice(handle.platform) or error
        return f"opencl:{number} ({handle.name.strip()}) is listed but does not work: {cause}"


def _empty_platforms() -> list[Any]:
    return [platform for platform in drivers.platforms() if not drivers.devices_of(platform)]


def _inventory() -> str:
    return ", ".join(f"opencl:{i} ({h.name.strip()}, {h.platform.name})" for i, h in enumerate(_handles())) or "none"


def _first_working(numbers: list[int], absent: str) -> Device:
    """The first of these devices that works. MPI ranks start at different ones among those of the best kind."""
    kinds = [(_rank(handle), handle.platform.name) for handle in _handles()]
    alike = [number for number in numbers if kinds[number] == kinds[numbers[0]]]
    numbers = list(dict.fromkeys([*placement.in_turn(alike), *numbers]))
    causes = [absent, *map(drivers.why_empty, _empty_platforms())]
    return first_working(map(_open, numbers), causes, [drivers.INSTALL_ADVICE])


def select(choice: str) -> Device:
    handles = list(enumerate(_handles()))
    if choice.isdecimal():
        numbers = [i for i, _ in handles if i == int(choice)]
    else:
        # A platform goes first: "intel" is Intel's driver, not PoCL on an Intel processor.
        numbers = [i for i, h in handles if choice in f"{h.platform.name}\n{h.platform.version}".lower()]
        numbers = numbers or [i for i, h in handles if choice in h.name.lower()]
    absent = f"No OpenCL device matches {choice!r}. Found: {_inventory()}." if choice else "No OpenCL device was found."
    return _first_working(numbers, absent)


def _of_rank(rank: int) -> list[int]:
    return [number for number, handle in enumerate(_handles()) if _rank(handle) == rank]


def best_gpu() -> Device:
    absent = "No OpenCL GPU was found."
    if not hardware.may_have_gpu():
        raise DeviceError(absent)
    return _first_working(_of_rank(_GPU), absent)


def best_cpu() -> Device:
    return _first_working(_of_rank(_CPU), "No OpenCL driver for a CPU was found.")


def listings() -> list[Listing]:
    try:
        handles = _handles()
    except DeviceError as error:
        return [Listing("opencl", "unavailable", None, [str(error)])]
    entries = [Listing.of(f"opencl:{i}", handle.name.strip(), _open(i)) for i, handle in enumerate(handles)]
    entries += [Listing("opencl", p.name, None, [p.version.strip(), drivers.why_empty(p)]) for p in _empty_platforms()]
    return entries or [Listing("opencl", "no driver", None, [drivers.why_none(), drivers.INSTALL_ADVICE])]

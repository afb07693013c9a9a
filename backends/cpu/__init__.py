"""The native backend, which needs only a C compiler: finding one that works."""

from __future__ import annotations

import functools
import os

from rnnx.backends.cpu import compiler
from rnnx.backends.cpu.device import CpuDevice
from rnnx.backends.device import Device, Listing, first_working
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import placement


def _with_compiler(command: list[str]) -> CpuDevice | str:
    try:
        return CpuDevice(compiler.Compiler(command))
    except DeviceError as error:
        return f"The cpu backend's C compiler does not work: {error}"


@functools.cache
def _open() -> Device | str:
    """The device once it has run a kernel, or why it could not."""
    if os.name != "posix":
        return "The cpu backend runs on Linux and macOS. Here, use an OpenCL driver."
    try:
        opened = map(_with_compiler, compiler.candidates())
        return first_working(opened, ["The cpu backend found no C compiler."], [compiler.INSTALL_ADVICE])
    except DeviceError as error:
        return str(error)


def select(choice: str) -> Device:
    if choice != "0" and choice not in placement.processor_name().lower():
        raise DeviceError(f"The cpu backend has one device, but 'cpu:{choice}' was asked for. Use 'cpu'.")
    return automatic()


def automatic() -> Device:
    return first_working([_open()], [])


def listings() -> list[Listing]:
    return [Listing.of("cpu", placement.processor_name(), _open())]

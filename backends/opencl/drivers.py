"""Loads PyOpenCL and the drivers: the system's, and the one that the `cpu` extra installs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from rnnx.backends.errors import DeviceError

INSTALL_ADVICE = (
    "Install your GPU's OpenCL driver, or one for the CPU: `apt install pocl-opencl-icd`, or without root "
    "`pip install intel-opencl-rt intel-cmplr-lib-rt` (rnnx's `cpu` extra)."
)


@contextlib.contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@functools.cache
def pyopencl() -> Any:
    try:
        # rnnx has its own cache. PyOpenCL's takes lock files that a killed process leaves behind.
        with _environment("PYOPENCL_NO_CACHE", "1"):
            import pyopencl
    except ImportError as error:
        raise DeviceError(f"The opencl backend needs PyOpenCL ({error}). Run `pip install pyopencl`.") from error
    return pyopencl


def _pip_drivers() -> list[str]:
    """Intel's wheel registers its library under a path that does not exist, so look in its list of files."""
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return []
    return [os.path.abspath(str(file.locate())) for file in files if file.name in ("libintelocl.so", "intelocl64.dll")]


@functools.cache
def platforms() -> list[Any]:
    cl = pyopencl()
    # Our kernels state their work-group size, so PoCL would gain nothing by compiling each a second time for it.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    # Unlike OCL_ICD_VENDORS, this variable adds to the system's drivers. The loader reads it once.
    libraries = [*filter(None, [os.environ.get("OCL_ICD_FILENAMES")]), *_pip_drivers()]
    with _environment("OCL_ICD_FILENAMES", os.pathsep.join(libraries)) if libraries else contextlib.nullcontext():
        try:
            return list(cl.get_platforms())
        except cl.Error:  # how the loader says that it found none
            return []


def devices_of(platform: Any) -> list[Any]:
    try:
        return list(platform.get_devices())
    except pyopencl().Error:  # how a platform says that it has none
        return []


def why_none() -> str:
    folder = os.environ.get("OCL_ICD_VENDORS")
    where = f"OCL_ICD_VENDORS={folder}, which replaces the system's list" if folder else "the system's list"
    return f"No driver (ICD) could be loaded from {where}."


def why_empty(platform: Any) -> str:
    """The cause and the cure for a platform without devices."""
    name = platform.name.lower()
    if "rusticl" in name:
        enabled = os.environ.get("RUSTICL_ENABLE")
        cause = f"RUSTICL_ENABLE={enabled} names no driver that is here" if enabled else "RUSTICL_ENABLE is unset"
        return f"Rusticl shows no device: {cause}. Set it to radeonsi or r600 for a Radeon, or iris for Intel."
    cure = " LP_CL=1 gives it a slow software device." if "clover" in name else ""
    return (
        f"{platform.name} shows no device: it drives none of this machine's GPUs, or you may not open them "
        f"(on Linux, join the group that owns /dev/dri/render*).{cure}"
    )

"""Loads PyOpenCL and the drivers: the system's, and the one that the `intel` extra installs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import cache, placement, process_state
from rnnx.backends.runtime.process import ForkGuard

INSTALL_ADVICE = (
    "Install your GPU's OpenCL driver, or one for the CPU: `apt install pocl-opencl-icd`, or without root "
    "`pip install intel-opencl-rt intel-cmplr-lib-rt` (rnnx's `intel` extra)."
)
_POCL_THREADS = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")  # before and since PoCL 4

fork_guard = ForkGuard("OpenCL")


@contextlib.contextmanager
def process_state_kept() -> Iterator[None]:
    """Surrounds a call in which a driver may start its threads or its compiler, which change the process's state."""
    with process_state.signal_handlers_kept(), process_state.float_mode_kept(), placement.unpinned():
        yield


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Surrounds the loading of drivers and the opening of a device, which is when they read their variables."""
    fork_guard.check()
    with process_state_kept(), process_state.environment(_variables()):
        yield


@functools.cache
def pyopencl() -> Any:
    try:
        # rnnx has its own cache. PyOpenCL's takes lock files that a killed process leaves behind.
        with process_state.environment({"PYOPENCL_NO_CACHE": "1"}):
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


def _pocl_cache() -> Path:
    """The folder in which PoCL builds. It shows no device unless it can make it."""
    if chosen := os.environ.get("POCL_CACHE_DIR"):
        return Path(chosen)
    home = Path(os.environ["HOME"] + "/.cache") if "HOME" in os.environ else Path("/tmp")
    return Path(os.environ.get("XDG_CACHE_HOME") or home, "pocl", "kcache")


def pocl_cache_advice(platform: Any) -> str | None:
    """The cause and the cure, if this is PoCL and it has nowhere to build."""
    if platform.name != "Portable Computing Language" or cache.can_write(_pocl_cache()):
        return None
    return f"PoCL cannot write to {_pocl_cache()}. Set POCL_CACHE_DIR to a folder that you can write."


def _pocl_variables() -> dict[str, str]:
    # Our kernels state their work-group size, so PoCL would gain nothing by compiling each a second time for it.
    defaults, cores = {"POCL_WORK_GROUP_SPECIALIZATION": "0"}, placement.core_count()
    if cores != os.cpu_count():
        defaults |= dict.fromkeys(_POCL_THREADS, str(cores))
    elif not any(name in os.environ for name in _POCL_THREADS):
        defaults["POCL_AFFINITY"] = "1"  # left to move, two of its threads often wake on one core
    settings = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if len(placement.usable_cores()) != os.cpu_count():
        settings["POCL_AFFINITY"] = "0"  # it can pin its threads only to the host's first cores
    return settings | cache.fallback_folder("POCL_CACHE_DIR", _pocl_cache())


@functools.cache
def _variables() -> dict[str, str | None]:
    # Unlike OCL_ICD_VENDORS, this variable adds to the system's drivers.
    libraries = [*filter(None, [os.environ.get("OCL_ICD_FILENAMES")]), *_pip_drivers()]
    set_by_others = dict.fromkeys(["PYOPENCL_HOME", "HWLOC_PLUGINS_PATH"])  # by PyOpenCL's import, and by PoCL
    return {"OCL_ICD_FILENAMES": os.pathsep.join(libraries) or None, **_pocl_variables(), **set_by_others}


@functools.cache
def platforms() -> list[Any]:
    with starting():
        cl = pyopencl()
        try:
            found = list(cl.get_platforms())
        except cl.Error:  # how the loader says that it found none
            return []
        for platform in found:
            devices_of(platform)
        return found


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
    if advice := pocl_cache_advice(platform):
        return advice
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

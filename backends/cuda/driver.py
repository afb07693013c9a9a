"""Loads CuPy, and turns each way in which that fails into its cause and its cure."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import cache

_NO_DRIVER = "No NVIDIA driver was found. If this machine has an NVIDIA card, install its driver."


@functools.cache
def version() -> int:
    """The newest CUDA that the driver runs, as 12040 for 12.4. 0 without a driver."""
    found = ctypes.c_int(0)
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(found))
    except (OSError, AttributeError):
        return 0
    return found.value


def dotted(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def require_driver() -> None:
    if not version():
        raise DeviceError(_NO_DRIVER)


def install_advice() -> str:
    extra = "cuda12" if 0 < version() < 13000 else "cuda13"
    return f'install rnnx\'s {extra} extra, as in `pip install ".[{extra}]"`'


@functools.cache
def cupy() -> Any:
    os.environ.update(cache.fallback_folder("CUPY_CACHE_DIR", Path(os.path.expanduser("~/.cupy/kernel_cache"))))
    try:
        return importlib.import_module("cupy")
    except OSError as error:  # it makes its cache's folder as it is imported
        raise DeviceError(
            f"CuPy could not start ({error}). Set CUPY_CACHE_DIR to a folder that you can write."
        ) from error
    except ImportError as error:
        cause = str(error).strip().strip("=").strip()
        absent = "" if version() else f" {_NO_DRIVER}"
        raise DeviceError(f"The cuda backend needs CuPy ({cause}): {install_advice()}.{absent}") from error


@functools.cache
def cards() -> list[str]:
    """The cards' names. Raises DeviceError, with the cause, if there is none."""
    runtime = cupy().cuda.runtime
    try:
        names = [runtime.getDeviceProperties(i)["name"].decode() for i in range(runtime.getDeviceCount())]
        cause = "it counts 0"
    except RuntimeError as error:
        names, cause = [], str(error)
    if names:
        return names
    require_driver()
    if "InsufficientDriver" in cause:
        raise DeviceError(
            f"The NVIDIA driver is too old for this CuPy: it runs up to CUDA {dotted(version())} ({cause}). Update the "
            "driver, or replace CuPy with the build for its CUDA; the cuda12 extra needs CUDA 12."
        )
    if "InitializationError" in cause:
        raise DeviceError(
            f"CUDA could not start ({cause}). It does not survive a fork of a process in which any library has used "
            "it: start processes with multiprocessing.get_context('spawn')."
        )
    raise DeviceError(f"The NVIDIA driver shows no card ({cause}). Check nvidia-smi and CUDA_VISIBLE_DEVICES.")

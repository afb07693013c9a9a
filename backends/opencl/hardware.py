"""Rules out an OpenCL GPU without loading a driver, since drivers start threads and do not survive a fork."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

_DEVICES, _VENDORS = Path("/dev"), Path("/etc/OpenCL/vendors")
_KNOWN_DRIVERS = ("amd", "intel", "mesa", "nvidia", "pocl", "rusticl")
_GPU_NODES = ("dri/*", "dxg", "kfd", "ati", "nvidia*")  # through which those reach a GPU; dxg is WSL's
_OTHER_DRIVERS = ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_VENDOR_PATH", "POCL_DEVICES")


def _is_loaded() -> bool:
    return "pyopencl" in sys.modules or hasattr(ctypes.CDLL(None), "clGetDeviceInfo")


def may_have_gpu() -> bool:
    """False only if that is certain. Otherwise the drivers have to be asked."""
    if sys.platform != "linux" or _is_loaded() or any(map(os.environ.get, _OTHER_DRIVERS)):
        return True
    has_node = any(any(_DEVICES.glob(pattern)) for pattern in _GPU_NODES)
    return has_node or any(not file.name.lower().startswith(_KNOWN_DRIVERS) for file in _VENDORS.glob("*.icd"))

"""cuDNN 9's RNN calls, through ctypes. CuPy 14 has no `cupy.cudnn`, and CuPy 13's binds cuDNN 8."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
import weakref
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from importlib import metadata
from typing import Any

from rnnx.backends.array import FLOAT32, DType
from rnnx.backends.cuda import driver
from rnnx.backends.errors import DeviceError

CONSTANTS = {
    "DATA_FLOAT": 0,
    "DATA_DOUBLE": 1,
    "DEFAULT_MATH": 0,
    "FMA_MATH": 3,
    "RNN_ALGO_STANDARD": 0,
    "RNN_ALGO_PERSIST_STATIC": 1,
    "RNN_ALGO_PERSIST_STATIC_SMALL_H": 3,
    "RNN_RELU": 0,
    "RNN_TANH": 1,
    "LSTM": 2,
    "GRU": 3,
    "RNN_DOUBLE_BIAS": 2,
    "UNIDIRECTIONAL": 0,
    "BIDIRECTIONAL": 1,
    "LINEAR_INPUT": 0,
    "RNN_PADDED_IO_DISABLED": 0,
    "RNN_PADDED_IO_ENABLED": 1,
    "RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED": 0,
    "RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED": 1,
    "FWD_MODE_INFERENCE": 0,
    "FWD_MODE_TRAINING": 1,
    "WGRAD_MODE_ADD": 0,
}

_P, _INTS, _SIZE_OUT = c_void_p, POINTER(c_int), POINTER(c_size_t)
_SPACES = (c_size_t, _P) * 3  # the weights, the workspace and the reserve
_KINDS = ("", "RNNDescriptor", "RNNDataDescriptor", "TensorDescriptor", "DropoutDescriptor")  # "" is the handle

# Name -> (result, parameters). A result of c_int is a status.
PROTOTYPES: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "GetVersion": (c_size_t, ()),
    "GetErrorString": (c_char_p, (c_int,)),
    "GetLastErrorString": (None, (c_char_p, c_size_t)),
    **{f"Create{kind}": (c_int, (POINTER(_P),)) for kind in _KINDS},
    **{f"Destroy{kind}": (c_int, (_P,)) for kind in _KINDS[1:]},
    "SetStream": (c_int, (_P, _P)),
    "SetDropoutDescriptor": (c_int, (_P, _P, c_float, _P, c_size_t, c_ulonglong)),
    "SetTensorNdDescriptor": (c_int, (_P, c_int, c_int, _INTS, _INTS)),
    "SetRNNDescriptor_v8": (c_int, (_P, *[c_int] * 12, _P, c_uint)),
    "SetRNNDataDescriptor": (c_int, (_P, *[c_int] * 5, _INTS, _P)),
    "GetRNNWeightSpaceSize": (c_int, (_P, _P, _SIZE_OUT)),
    "GetRNNWeightParams": (c_int, (_P, _P, c_int, c_size_t, _P, c_int, _P, POINTER(_P), _P, POINTER(_P))),
    "GetRNNTempSpaceSizes": (c_int, (_P, _P, c_int, _P, _SIZE_OUT, _SIZE_OUT)),
    "RNNForward": (c_int, (_P, _P, c_int, *[_P] * 11, *_SPACES)),
    "RNNBackwardData_v8": (c_int, (*[_P] * 16, *_SPACES)),
    "RNNBackwardWeights_v8": (c_int, (_P, _P, c_int, *[_P] * 7, *_SPACES)),
}


def _library_paths() -> list[str]:
    """CUDA's own finder first, then the wheels, then the system's path."""
    name, paths = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9", []
    try:
        paths.append(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudnn").abs_path)
    except (ImportError, RuntimeError, ValueError, LookupError):  # before version 1.7 it does not know cuDNN
        for wheel in ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"):
            files = [file for found in metadata.distributions(name=wheel) for file in found.files or []]
            paths += [str(file.locate()) for file in files if file.name == name]
    return [*filter(None, paths), name]


@functools.cache
def library() -> Any:
    problems = []
    for path in _library_paths():
        try:
            found = ctypes.CDLL(path)
            for name, (result, parameters) in PROTOTYPES.items():
                function = getattr(found, f"cudnn{name}")
                function.restype, function.argtypes = result, parameters
        except (OSError, AttributeError) as error:
            problems.append(str(error))
        else:
            return found
    raise DeviceError(f"cuDNN 9 was not found ({problems[0]}); to get it, {driver.install_advice()}")


def call(name: str, *arguments: Any) -> None:
    """An argument may be the name of a constant. A bad status becomes an error with cuDNN's own message."""
    cudnn = library()
    status = getattr(cudnn, f"cudnn{name}")(*(CONSTANTS[x] if isinstance(x, str) else x for x in arguments))
    if status:
        detail = ctypes.create_string_buffer(1024)
        cudnn.cudnnGetLastErrorString(detail, len(detail))
        words = (cudnn.cudnnGetErrorString(status), detail.value)
        raise DeviceError(f"cudnn{name} failed: " + ": ".join(w.decode(errors="replace").strip() for w in words if w))


def data_type(dtype: DType) -> str:
    return "DATA_FLOAT" if dtype == FLOAT32 else "DATA_DOUBLE"


def ints(values: Any) -> Any:
    return (c_int * len(values))(*values)


class Descriptor:
    """ctypes passes it as its pointer. It is destroyed with its last reference."""

    def __init__(self, kind: str, setter: str = "", *settings: Any) -> None:
        self._as_parameter_ = pointer = c_void_p()
        self._settings = settings  # another descriptor among them must outlive this one
        call(f"Create{kind}Descriptor", ctypes.byref(pointer))
        weakref.finalize(self, call, f"Destroy{kind}Descriptor", pointer).atexit = False
        if setter:
            call(setter, pointer, *settings)

"""Arrays from and for other libraries.

DLPack shares floats. A parameter, an integer or a boolean is copied instead: rnnx keeps packed weights and the host's
mirrors beside those, which a write by the other library would leave stale. Autograd notices such a write
to floats: see sharing.py.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._core import sharing
from rnnx._core.convert import DTYPES, upload
from rnnx._core.tensor import Tensor
from rnnx.backends import registry
from rnnx.backends.array import FLOAT32, FLOAT64, Array, plain
from rnnx.backends.device import Device
from rnnx.backends.errors import DTypeError
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.foreign import CUDA_MEMORY, HOST_MEMORY, MANAGED_MEMORY, PINNED_MEMORY

_HOST = (HOST_MEMORY, 0)


def from_numpy(ndarray: NDArray[Any]) -> Tensor:
    """A copy on the default device. Unlike `tensor`, it keeps float64.

    As `torch.from_numpy`. PyTorch's shares the array's memory, and this does not.

    Example:
        ```python
        import numpy as np
        import rnnx

        assert rnnx.from_numpy(np.ones(3)).dtype == rnnx.float64
        ```
    """
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy takes a NumPy array; got {type(ndarray).__name__}. Use rnnx.tensor for that.")
    return Tensor._wrap(upload(ndarray, registry.device(), floats=FLOAT64 if ndarray.dtype == FLOAT64 else FLOAT32))


def _shared(array: Array) -> Array:
    sharing.note(array)
    return array


def _from_host(host: NDArray[Any], device: Device) -> Tensor:
    if device._dlpack_device == _HOST and host.dtype in (FLOAT32, FLOAT64) and host.flags.behaved:
        return Tensor._wrap(_shared(device.borrow(host)))
    return from_numpy(host)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """Any library's array. One on an NVIDIA card stays there, and one on the host goes to the default device.

    It shares the memory of floats wherever that device can.

    As `torch.from_dlpack`.

    Example:
        ```python
        import numpy as np
        import rnnx

        assert rnnx.from_dlpack(np.ones((2, 3))).shape == (2, 3)
        ```
    """
    if not hasattr(ext_tensor, "__dlpack_device__"):
        raise TypeError(
            f"from_dlpack takes an array that has __dlpack__, not a capsule; got {type(ext_tensor).__name__}."
        )
    kind, number = ext_tensor.__dlpack_device__()
    if kind in (HOST_MEMORY, *PINNED_MEMORY):
        return _from_host(np.from_dlpack(ext_tensor), registry.device())
    if kind not in (CUDA_MEMORY, MANAGED_MEMORY):
        raise BufferError("from_dlpack takes arrays on the host or on an NVIDIA card. Move this one, as by .cpu().")
    array = registry.device(f"cuda:{number}").borrow(ext_tensor)
    if array.dtype not in DTYPES:
        raise DTypeError(f"On a card, from_dlpack takes {', '.join(map(str, DTYPES))}; got {array.dtype}. Convert it.")
    return Tensor._wrap(_shared(array) if array.dtype.kind == "f" else array.device.copy(array))


def dlpack_device(x: Tensor) -> tuple[int, int]:
    if x.device._dlpack_device is None and x.device._torch_name != "cpu":
        raise BufferError(f"__dlpack__ serves CPUs and CUDA; this tensor is on {x.device}. Use .cpu() first.")
    return x.device._dlpack_device or _HOST


def lent(array: Array) -> Any:
    """The array, ready for another library's `from_dlpack`. PyTorch has no negative strides."""
    return array.device.lend(array.device.copy(array) if min(array.strides, default=0) < 0 else array)


def dlpack(x: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    dlpack_device(x)
    if x.requires_grad:
        raise BufferError("__dlpack__ cannot pass on a gradient. Use .detach() first.")
    array, device = x._array, x.device
    shares = device._dlpack_device and array.dtype.kind == "f" and array.storage.cache is None
    if copy is False and not (shares and min(array.strides, default=0) >= 0):
        raise BufferError(
            "__dlpack__ shares only floats that are neither a parameter's nor flipped, on NumPy, cpu or CUDA; got "
            "copy=False. Allow a copy."
        )
    if device._dlpack_device is None:
        return x.numpy().__dlpack__(**options)
    recording.refuse("it hands a tensor to another library")
    device.raise_fault()
    return lent(plain(_shared(array) if shares and not copy else device.copy(array))).__dlpack__(**options)

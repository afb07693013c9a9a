"""Moving a tensor's values: to another device or dtype, over another tensor, and into a pickle."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rnnx._core import batch_rows, compute
from rnnx._core.autograd import record, wants_gradient
from rnnx._core.context import context, side_effect, watcher
from rnnx._core.convert import DTYPES, broadcast_shapes, detached, to_dtype, upload
from rnnx._core.tensor import Own, Tensor
from rnnx.backends import registry
from rnnx.backends.array import Array, DType
from rnnx.backends.device import Device
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.expr import COPY
from rnnx.backends.registry import DeviceSpec

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


def _moved(array: Array, device: Device, dtype: DType) -> Array:
    if array.device is device:
        return compute.cast(array, dtype)
    return upload(array.device.read(array), device, dtype)


def destination(device: Any, dtype: DTypeLike | None) -> tuple[Device | None, DType | None]:
    """The arguments of `.to`, of which the first may be the dtype, as in PyTorch."""
    if dtype is None and (isinstance(device, (type, np.dtype)) or device in map(str, DTYPES)):
        device, dtype = None, device
    return None if device is None else registry.device(device), None if dtype is None else to_dtype(dtype)


def to(x: Tensor, device: DeviceSpec | DTypeLike = None, dtype: DTypeLike | None = None) -> Tensor:
    """On another device or in another dtype. Gradients flow back through it."""
    target, kind = destination(device, dtype)
    source, before = x.device, x.dtype
    array = _moved(x._array, target or source, before if kind is None else kind)
    return x if array is x._array else record(array, [x], lambda g: [_moved(g, source, before)])


def cpu(x: Tensor) -> Tensor:
    """On the `cpu` backend, or on NumPy where there is no C compiler."""
    try:
        target = registry.device("cpu")
    except DeviceError:
        target = registry.device("numpy")
    return x.to(target)


def refuse_losing_gradient(x: Tensor, value: object) -> None:
    """Raises if writing `value` to x would drop its gradient. Setting one parameter from another is allowed."""
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], (Tensor, list, tuple)):
        for item in value:
            refuse_losing_gradient(x, item)
    if not (isinstance(value, Tensor) and wants_gradient(value) and x.dtype.kind == "f"):
        return
    if not (x._is_in_parameter and value._is_in_parameter):
        raise RuntimeError(
            f"No gradient flows through a write in place, but this value of shape {value.shape} requires one, so "
            "whatever computed it would not learn. Collect such values in a list and join them with rnnx.stack, or "
            "choose with rnnx.where. If no gradient is meant, write under rnnx.no_grad(), or write value.detach()."
        )


def refuse_expanded(array: Array, what: str) -> None:
    if array.size and any(not stride and n > 1 for n, stride in zip(array.shape, array.strides, strict=True)):
        raise ValueError(f"{what} cannot write to an expanded tensor, whose elements share their memory.")


def copy_(x: Own, value: TensorLike) -> Own:
    """Write `value`, broadcast, over this tensor's memory. One that has a graph is refused, but under `no_grad`."""
    side_effect("it writes a tensor with copy_")
    refuse_losing_gradient(x, value)
    array = x._array
    if watching := watcher():
        watching.note_operation([t for t in (x, value) if isinstance(t, Tensor)], [])
    refuse_expanded(array, "copy_")
    if isinstance(value, Tensor):
        source = _moved(value._array, x.device, x.dtype)
    else:
        source = upload(detached(value), x.device, x.dtype)
    if broadcast_shapes([x.shape, source.shape], "copy_") != x.shape:
        raise ValueError(f"copy_ needs a value that broadcasts to {x.shape}; got {source.shape}.")
    if context.cell is not None and isinstance(value, Tensor):
        batch_rows.note_write(x, value)
    compute.update(COPY, [x.device.copy(source) if source.storage is array.storage else source], [array])
    if watching:
        watching.pass_on_write(array.storage)
    return x


def deep_copy(x: Own, memo: dict[int, Any]) -> Own:
    twin = memo[id(x)] = type(x)._wrap(x.device.copy(x._array))
    twin.grad = x._grad
    getattr(twin, "__dict__", {}).update(copy.deepcopy(getattr(x, "__dict__", {}), memo))
    return twin.requires_grad_(x._requires_grad)


def pickled(x: Any) -> tuple[Any, ...]:
    """Like a deep copy, it is a leaf. The pickle names only its class, which has `_from_pickle`."""
    arguments = (x.numpy(), (x.device._spec, x.device.name), x._requires_grad, x._grad)
    return type(x)._from_pickle, arguments, getattr(x, "__dict__", None)


def _from_pickle(
    kind: type[Own], values: NDArray[Any], device: tuple[str, str], requires_grad: bool, grad: Tensor | None
) -> Own:
    """Stored pickles call this by its name, with these arguments."""
    tensor = kind._wrap(upload(values, registry._unpickled(*device), values.dtype))
    tensor.grad = grad
    return tensor.requires_grad_(requires_grad)

"""Turning what users pass into tensors, dtypes, axes and values on the host."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from rnnx._core import mirror
from rnnx._core.context import context, watcher
from rnnx._core.frames import users_level
from rnnx._core.guarded_shape import GuardedShape
from rnnx._core.tensor import Tensor
from rnnx.backends import registry
from rnnx.backends.array import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType, Shape
from rnnx.backends.device import Device
from rnnx.backends.errors import DTypeError, RangeError
from rnnx.backends.symbolic import HostArray, Size, are_same, open_scopes, pinned

if TYPE_CHECKING:
    TensorLike = Tensor | ArrayLike

DTYPES = (BOOL, INT32, INT64, FLOAT32, FLOAT64)  # each holds the ones before it, as far as promotion goes
NUMBERS = (int, float, np.integer, np.floating, np.bool_, Size)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, NUMBERS)


def to_dtype(dtype: DTypeLike | None, default: DType = FLOAT32) -> DType:
    if dtype is None:
        return default
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found not in DTYPES:
        raise DTypeError(f"A dtype must be one of {', '.join(map(str, DTYPES))}; got {dtype!r}.")
    return found


def detached(data: Any) -> Any:
    """Another framework's tensor without its graph. For a copy that the user asked for, which needs no gradient."""
    return data.detach() if hasattr(data, "detach") and not isinstance(data, Tensor) else data


def _readable(foreign: Any) -> Any:
    """PyTorch's tensors refuse NumPy while they have a graph, are on a GPU or hold a kind of float that it lacks."""
    if getattr(foreign, "requires_grad", False) and context.grad_enabled:
        warnings.warn(
            "This PyTorch tensor requires a gradient, but rnnx takes only its values, so whatever computed it will not "
            "learn. To run a cell inside a PyTorch model, use rnnx.interop.fuse. Pass tensor.detach() if no gradient "
            "is meant.",
            stacklevel=users_level(),
        )
    values = foreign.detach().cpu()
    return values.float() if values.is_floating_point() and values.element_size() < 4 else values


def host_array(data: Any) -> NDArray[Any]:
    """Any array-like as a NumPy array of real numbers or booleans."""
    if hasattr(data, "detach") and not isinstance(data, Tensor):
        data = _readable(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"A tensor's rows must be of one length ({error}). Pad them, and pass a mask.") from error
    if array.dtype.kind == "V" and np.can_cast(array.dtype, FLOAT32):  # bfloat16, as JAX and Keras have it
        return array.astype(FLOAT32)
    if array.dtype.kind not in "biuf":
        raise DTypeError(
            f"A tensor holds real numbers or booleans; got {type(data).__name__} of dtype {array.dtype}. "
            "Convert the values to numbers first."
        )
    return array


def upload(data: Any, device: Device, dtype: DType | None = None, floats: DType = FLOAT32) -> Array:
    """Without a `dtype`, floats become `floats`, and integers other than int32 become int64."""
    host: Any = data if isinstance(data, HostArray) else host_array(data)
    if dtype is None:
        dtype = floats if host.dtype.kind == "f" else host.dtype if host.dtype in DTYPES else INT64
    array = device.empty(host.shape, dtype)  # first, so that an impossible size is refused before it is converted
    if host.dtype != dtype:
        with np.errstate(over="ignore", invalid="ignore"):
            host = host.astype(dtype)
    device.fill(array, host)
    if dtype.kind != "f":  # likely to be token ids or a mask, which the host will want to see again
        mirror.keep(array, host)
    return array


def on_host(value: Any) -> NDArray[Any]:
    """Indices or a mask, to read only. This waits for a device at most once, and only if they were computed there."""
    if not isinstance(value, Tensor):
        return host_array(value)
    array = value._array
    if watching := watcher():
        values: NDArray[Any] = pinned(watching.note_structure(value, stays_symbolic=False))
        return values
    if array.dtype.kind == "f" or not array.size:
        return value.numpy()
    return mirror.read(array)


def host_operand(value: Any) -> Any:
    """`on_host`, for an operand of `derive`. In a recording it may be symbolic, so that its values stay data."""
    watching = watcher()
    return watching.note_structure(value, True) if watching and isinstance(value, Tensor) else on_host(value)


def not_integers(value: Any, dtype: DType, what: str) -> DTypeError:
    cure = ".to(dtype='int64')" if isinstance(value, Tensor) else "np.asarray(values).astype('int64')"
    return DTypeError(f"{what} must be integers; got dtype {dtype}. Convert them with {cure}.")


def integers(value: Any, what: str) -> NDArray[np.int64]:
    array = on_host(value)
    if array.dtype.kind not in "iu" and array.size:
        raise not_integers(value, array.dtype, what)
    return array.astype(np.int64, copy=False)


def booleans(value: Any, what: str) -> NDArray[np.bool_]:
    array = on_host(value)
    if array.dtype != BOOL:
        odd = array[(array != 0) & (array != 1)]
        if odd.size:
            raise ValueError(f"{what} must hold booleans, or zeros and ones; got {odd[0]}. Compare it, as in x != 0.")
    return array.astype(bool, copy=False)


def as_tensor(value: TensorLike, like: Tensor | None = None) -> Tensor:
    """A tensor as it is. Anything else goes to the device of `like`, and takes its precision."""
    if isinstance(value, Tensor):
        return value
    if like is None:
        return Tensor._wrap(upload(value, registry.device()))
    return Tensor._wrap(upload(value, like.device, floats=FLOAT64 if like.dtype == FLOAT64 else FLOAT32))


def as_floats(value: TensorLike) -> Tensor:
    x = as_tensor(value)
    return x if x.dtype.kind == "f" else x.to(dtype=FLOAT32)


def as_tensors(values: Sequence[Any], what: str, keep_numbers: bool = False) -> list[Any]:
    """The operands of one operation, on one device."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        tensors = [as_tensor(next((v for v in values if not isinstance(v, NUMBERS)), values[0]))]
    like = tensors[0]
    device = like.device
    for tensor in tensors[1:]:
        if tensor.device is not device:
            raise ValueError(
                f"{what} needs its tensors on one device; got {like.device} and {tensor.device}. "
                "Move one with .to(device)."
            )
        if tensor.dtype == FLOAT64:
            like = tensor
    if len(tensors) == len(values) and tensors[0] is values[0]:
        return tensors
    return [value if keep_numbers and isinstance(value, NUMBERS) else as_tensor(value, like) for value in values]


def promote(dtypes: Sequence[DType]) -> DType:
    return max(dtypes, key=DTYPES.index)


def axis_of(dim: int, rank: int) -> int:
    """As in PyTorch, a tensor without axes accepts the axis 0 or -1."""
    count = max(rank, 1)
    if not -count <= operator.index(dim) < count:
        raise RangeError(f"dim must be from {-count} to {count - 1} for a tensor of {rank} axes; got {dim}.")
    return int(dim) % count


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """Ascending. None is all of them."""
    if dims is None:
        return list(range(rank))
    axes = sorted(axis_of(dim, rank) for dim in (dims if isinstance(dims, Sequence) else [dims]))
    if len(set(axes)) < len(axes):
        raise ValueError(f"An axis may be named once; got {dims}.")
    return axes if rank else []


def sizes_of(arguments: Sequence[Any]) -> Shape:
    """Accepts both f(2, 3) and f((2, 3))."""
    if len(arguments) == 1 and isinstance(arguments[0], Sequence):
        arguments = arguments[0]
    try:
        if open_scopes:
            sizes: Any = arguments.sizes if isinstance(arguments, GuardedShape) else arguments
            kept: list[Any] = [size if type(size) is Size else operator.index(size) for size in sizes]
            return tuple(kept)
        return tuple(map(operator.index, arguments))
    except TypeError as error:
        raise DTypeError(f"Sizes and axes must be integers; got {tuple(arguments)}.") from error


_broadcast = functools.lru_cache(maxsize=1024)(np.broadcast_shapes)


def _broadcast_symbolically(a: Shape, b: Shape) -> Shape:
    sizes = []
    for first, second in itertools.zip_longest(reversed(a), reversed(b), fillvalue=1):
        if are_same(first, 1) or are_same(second, 1):
            sizes.append(first * second)
        elif first == second or second == 1:
            sizes.append(first)
        elif first == 1:
            sizes.append(second)
        else:
            raise ValueError
    return tuple(reversed(sizes))


def broadcast_shapes(shapes: Sequence[Shape], what: str) -> Shape:
    try:
        if open_scopes:
            return functools.reduce(_broadcast_symbolically, shapes)
        if shapes.count(shapes[0]) == len(shapes):
            return shapes[0]
        return _broadcast(*shapes)
    except ValueError:
        raise ValueError(
            f"{what} cannot broadcast the shapes {' and '.join(map(str, shapes))}. Counting from the last axis, sizes "
            "must be equal or 1; add an axis with unsqueeze where one is missing."
        ) from None

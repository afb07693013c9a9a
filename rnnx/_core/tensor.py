"""The tensor: an array on a device, and its position in the autograd graph.

The operations import this class, so it imports none of them. `rnnx/_ops/methods.py` attaches them to it.
"""

from __future__ import annotations

import math
import operator
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rnnx._core.guarded_shape import for_caller
from rnnx.backends.array import Array, DType, Shape
from rnnx.backends.device import Device
from rnnx.backends.symbolic.scope import current, open_scopes

if TYPE_CHECKING:
    from rnnx._core import declarations

    Methods = declarations.Methods["Tensor"]
else:
    Methods = object

Own = TypeVar("Own", bound="Tensor")

_NUMPY_CALLS_METHODS = (np.shape, np.ndim, np.squeeze, np.flip)  # these call our methods rightly, and so need no copy


class Tensor(Methods):
    """An array on a device that can record how it was computed. Make one with `rnnx.tensor`.

    It has broadcasting arithmetic, `@` and comparisons, and is indexed by slices, `None`, `...`, integer arrays and
    booleans. The functions of `rnnx` are its methods wherever PyTorch's are. Gradients accumulate in `grad`, and there
    are no gradients of gradients.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, 2.0], requires_grad=True)
        (x * x).sum().backward()
        assert x.grad.tolist() == [2.0, 4.0]
        ```
    """

    __slots__ = ("__weakref__", "_array", "_grad", "_lookup", "_origin", "_requires_grad", "_rows_of")
    __array_ufunc__ = None  # so that `ndarray * tensor` comes here, and keeps the graph
    _is_parameter = False
    _trace: Any = None  # set on the symbolic tensors that trace a cell

    _array: Array
    _grad: Tensor | None
    _lookup: Any  # the `Lookup` in an embedding table that gave it, or None
    _origin: tuple[Any, int] | None  # the autograd `Node` that made it, and which output it is. None for a leaf
    _requires_grad: bool
    _rows_of: Any  # a `batch_rows.RowMark` inside a step that has padding, and otherwise None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make a tensor with rnnx.tensor(data), rnnx.zeros, rnnx.ones or rnnx.randn.")

    def _become(self, array: Array) -> None:
        self._array = array
        self._grad = self._lookup = self._origin = self._rows_of = None
        self._requires_grad = False
        if open_scopes and current.scope is not None:
            current.scope.tensors.append(weakref.ref(self))

    @classmethod
    def _wrap(cls: type[Own], array: Array) -> Own:
        tensor = object.__new__(cls)
        tensor._become(array)
        return tensor

    @property
    def shape(self) -> Shape:
        """The size of each axis, as a tuple."""
        return for_caller(self._array.shape) if open_scopes else self._array.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def dim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def numel(self) -> int:
        """The number of elements."""
        count: int = for_caller(math.prod(self.shape))
        return count

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        return self._array.dtype

    @property
    def device(self) -> Device:
        """The device that holds the values."""
        device: Device = self._array.storage.device
        return device

    @property
    def _is_in_parameter(self) -> bool:
        """Whether it is a parameter or a view of one, since only those floats keep packed weights."""
        return self.dtype.kind == "f" and self._array.storage.cache is not None

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to it. A leaf's may be set."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. It waits for the device. No gradient passes through it, and it needs no `detach`."""
        if self._rows_of is not None:
            self._rows_of.note_read()
        return self.device.read(self._array)

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self._array.size != 1:
            raise ValueError(
                f"Only a tensor of one element is a number or a truth value; got shape {self.shape}. "
                "Reduce it first, or use .numpy()."
            )
        return self.numpy().item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A tensor reaches NumPy only as a copy.")
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions take a copy of the values. Left alone, some would call our methods with its keywords."""
        if function not in _NUMPY_CALLS_METHODS:
            args = [value.numpy() if isinstance(value, Tensor) else value for value in args]
            kwargs = {name: value.numpy() if isinstance(value, Tensor) else value for name, value in kwargs.items()}
        return function._implementation(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A tensor without axes has no length. Use .item() for its value.")
        return self.shape[0]

    def __repr__(self) -> str:
        values = np.array2string(self.numpy(), separator=", ", prefix="tensor(")
        gradient = ", requires_grad=True" if self._requires_grad else ""
        return f"tensor({values}, dtype={self.dtype}, device={self.device._spec}{gradient})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __copy__(self: Own) -> Own:
        twin = object.__new__(type(self))
        for name in Tensor.__slots__[1:]:
            setattr(twin, name, getattr(self, name))
        getattr(twin, "__dict__", {}).update(getattr(self, "__dict__", {}))
        return twin

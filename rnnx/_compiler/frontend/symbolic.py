"""The tensors on which a cell is traced. They have a shape and no values."""

from __future__ import annotations

import difflib
from typing import Any, NoReturn

from numpy.typing import DTypeLike

from rnnx._compiler.ir.node import Node
from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._core.guarded_shape import for_caller
from rnnx._core.transfer import destination
from rnnx.backends.array import BOOL, DType, Shape
from rnnx.backends.device import Device
from rnnx.backends.registry import DeviceSpec
from rnnx.backends.symbolic import open_scopes

_OUR_NAMES = {"double": "to", "int": "to", "type": "to"}


class Untraceable(Exception):  # noqa: N818 (not an error: the cell runs step by step)
    """The message completes "The cell cannot be fused because ..."."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        trace: Any = context.cell
        if getattr(trace, "failure", self) is None:
            trace.failure = self


class Symbolic(Tensor):
    """`shape` is what the cell's code sees, with the batch. `_sizes` is one row's part of it, which `_node` computes.

    `_axis` is the axis that has the batch. That may be merged with an inner axis, as after `view(batch * heads, -1)`.
    """

    __slots__ = ("_axis", "_dtype", "_node", "_shape", "_trace")
    _trace: Any

    def __init__(self, trace: Any, node: Node, shape: Shape, dtype: DType, axis: int = 0) -> None:
        self._trace, self._node, self._shape, self._dtype, self._axis = trace, node, shape, dtype, axis
        self._grad = self._lookup = self._origin = self._rows_of = None
        self._requires_grad = False

    def _like(self, node: Node, dtype: DType | None = None) -> Symbolic:
        result: Symbolic = self._trace.symbolic(node, self._shape, self._dtype if dtype is None else dtype, self._axis)
        return result

    @property
    def _array(self) -> NoReturn:  # type: ignore[override]
        self._trace.check_open()
        raise Untraceable("it reads a tensor's values, or uses an operation that has no fused form")

    def numpy(self) -> NoReturn:
        self._trace.check_open()
        cut = ", and no gradient passes through those numbers" if self.dtype.kind == "f" else ""
        raise Untraceable(f"it reads a tensor's values{cut}")

    item = numpy

    @property
    def shape(self) -> Shape:
        return for_caller(self._shape) if open_scopes else self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def device(self) -> Device:
        device: Device = self._trace.device
        return device

    @property
    def _sizes(self) -> Shape:
        """The shape of one row's part."""
        sizes: Shape = self._trace.sizes(self._shape, self._axis)
        return sizes

    def detach(self) -> Tensor:
        result: Tensor = self._trace.pointwise("detach", self)
        return result

    def to(self, device: DeviceSpec | DTypeLike = None, dtype: DTypeLike | None = None) -> Tensor:
        target, kind = destination(device, dtype)
        kind = self.dtype if kind is None else kind
        if target in (None, self.device) and kind == self.dtype:
            return self
        if target not in (None, self.device):
            raise Untraceable("it moves a tensor to another device")
        if kind == BOOL:
            return self != 0
        if kind.kind == "i" and self.dtype.kind == "f":
            whole: Any = self.detach().abs().floor() * self.detach().sign()
            return self._like(whole._node, kind)
        return self._like(self._node, kind)

    @property
    def requires_grad(self) -> bool:
        self._trace.check_open()
        raise Untraceable("it asks whether a tensor requires a gradient")

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> NoReturn:
        raise Untraceable("it makes a leaf of its own")

    def __getattr__(self, name: str) -> NoReturn:
        known = [public for public in dir(Tensor) if not public.startswith("_")]
        nearest = [_OUR_NAMES[name]] if name in _OUR_NAMES else difflib.get_close_matches(name, known, 1, 0.4)
        advice = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise AttributeError(f"'Tensor' object has no attribute {name!r}.{advice}")

    def __repr__(self) -> str:
        return f"symbolic tensor(shape={self.shape}, dtype={self.dtype})"


Symbolic.__name__ = "Tensor"  # as Python's own errors show it

"""The one place where operations become methods of `Tensor`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnx._core import autograd, transfer
from rnnx._core.context import watcher
from rnnx._core.convert import as_tensor
from rnnx._core.guarded_shape import for_caller
from rnnx._core.tensor import Tensor
from rnnx._ops import (
    arithmetic,
    arranging,
    assignment,
    exchange,
    indexing,
    ordering,
    pointwise,
    reductions,
    sampling,
    scans,
    scatter,
    shapes,
    spellings,
    statistics,
    writes,
)
from rnnx._ops.matmul import bmm, matmul, outer
from rnnx.backends.array import BOOL, FLOAT32, INT64
from rnnx.backends.errors import DTypeError

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


def _operator(op: str, swap: bool = False, doc: str | None = None) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        if op in ("and", "or") and {self.dtype, as_tensor(other, self).dtype} != {BOOL}:
            raise DTypeError("& and | need boolean tensors. Compare first, as in (x > 0) & (y > 0).")
        return pointwise.apply(op, other, self) if swap else pointwise.apply(op, self, other)

    method.__doc__ = doc
    return method


class Methods:
    """`attach` copies these to `Tensor`. Declare a new one in rnnx/_core/declarations.py too, for type checkers."""

    @property
    def T(self: Any) -> Tensor:  # noqa: N802 (NumPy's name)
        """The axes in reverse order."""
        return shapes.permuted(self, tuple(reversed(range(self.ndim))))

    @property
    def grad(self: Any) -> Tensor | None:
        """A leaf's gradient, summed over the backward passes since it was last None."""
        watching = watcher()
        found: Tensor | None = self._grad if watching is None else watching.gradient(self)
        return found

    @grad.setter
    def grad(self: Any, value: TensorLike | None) -> None:
        self._keep_grad(None if value is None else self.device.copy(autograd.gradient_like(self, value)))

    @property
    def data(self: Any) -> Tensor:
        """The same memory, cut off from the graph. Assigning to it writes, as `copy_` does."""
        detached: Tensor = self.detach()
        return detached

    @data.setter
    def data(self: Any, value: TensorLike) -> None:
        if np.shape(value) != self.shape:
            raise ValueError(
                f"A tensor's data keeps its shape, {self.shape}; got {np.shape(value)}. Make a new parameter instead."
            )
        self.copy_(value)

    def size(self: Any, dim: int | None = None) -> Any:
        """The shape, or its entry `dim`."""
        return for_caller(self.shape if dim is None else self.shape[shapes.existing_axis(self, dim, "size")])

    def split(self: Any, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """`rnnx.split`, whose second parameter PyTorch names otherwise here."""
        return arranging.split(self, split_size, dim)

    def float(self: Any) -> Tensor:
        """The values as float32."""
        return as_tensor(self).to(dtype=FLOAT32)

    def long(self: Any) -> Tensor:
        """The values as int64."""
        return as_tensor(self).to(dtype=INT64)

    def bool(self: Any) -> Tensor:
        """Where the values are not zero."""
        return as_tensor(self if self.dtype == BOOL else self != 0)

    def __iter__(self: Any) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __neg__(self: Any) -> Tensor:
        """`-x`."""
        return pointwise.apply("neg", self)

    def __pos__(self: Any) -> Tensor:
        return as_tensor(self)

    def __invert__(self: Any) -> Tensor:
        if self.dtype != BOOL:
            raise DTypeError(f"~ needs a boolean tensor; got {self.dtype}. Compare instead, as in x == 0.")
        return pointwise.apply("eq", self, False)

    def __rpow__(self: Any, base: TensorLike) -> Tensor:
        return pointwise.power(base, self)

    def __floordiv__(self: Any, other: TensorLike) -> Tensor:
        return pointwise.divided("floor_divide", self, other)

    def __mod__(self: Any, other: TensorLike) -> Tensor:
        return pointwise.divided("remainder", self, other)

    def __rmatmul__(self: Any, left: TensorLike) -> Tensor:
        return matmul(left, self)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __rfloordiv__, __rmod__ = _operator("floor_divide", swap=True), _operator("remainder", swap=True)
    __lt__, __gt__ = _operator("lt", doc="`self < other`."), _operator("lt", swap=True, doc="`self > other`.")
    __le__, __ge__ = _operator("le", doc="`self <= other`."), _operator("le", swap=True, doc="`self >= other`.")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __hash__ = object.__hash__
    __pow__ = pointwise.power
    __matmul__ = matmul
    __iadd__, __isub__ = writes.augmented(__add__, "+"), writes.augmented(__sub__, "-")
    __imul__, __itruediv__ = writes.augmented(__mul__, "*"), writes.augmented(__truediv__, "/")
    __ifloordiv__, __imod__ = writes.augmented(__floordiv__, "//"), writes.augmented(__mod__, "%")
    __iand__, __ior__ = writes.augmented(__and__, "&"), writes.augmented(__or__, "|")
    __ipow__ = writes.augmented(__pow__, "**")
    __getitem__ = indexing.getitem
    __setitem__ = assignment.setitem
    __deepcopy__ = transfer.deep_copy
    __reduce__ = transfer.pickled
    _from_pickle: Any = classmethod(transfer._from_pickle)
    __dlpack__ = exchange.dlpack
    __dlpack_device__ = exchange.dlpack_device

    backward = autograd.backward
    detach = autograd.detach
    retain_grad = autograd.retain_grad
    requires_grad_ = autograd.requires_grad_
    _keep_grad = autograd.keep_grad

    copy_ = transfer.copy_
    cpu = transfer.cpu
    to = transfer.to
    add_ = writes.add_
    fill_ = writes.fill_
    mul_ = writes.mul_
    normal_ = writes.normal_
    uniform_ = writes.uniform_
    zero_ = writes.zero_

    __abs__ = pointwise.absolute
    pow = pointwise.power
    clamp = clip = pointwise.clip

    allclose = arithmetic.allclose
    ceil = arithmetic.ceil
    floor = arithmetic.floor
    fmod = arithmetic.fmod
    isfinite = arithmetic.isfinite
    isnan = arithmetic.isnan
    lerp = arithmetic.lerp
    logaddexp = arithmetic.logaddexp
    masked_fill = arithmetic.masked_fill
    nan_to_num = arithmetic.nan_to_num
    reciprocal = arithmetic.reciprocal
    round = arithmetic.rounded
    rsqrt = arithmetic.rsqrt
    square = arithmetic.square

    amax = reductions.amax
    argmax = reductions.argmax
    log_softmax = reductions.log_softmax
    mean = reductions.mean
    softmax = reductions.softmax
    sum = reductions.total
    topk = reductions.topk
    cumsum = scans.cumsum
    logcumsumexp = scans.logcumsumexp

    amin = ordering.amin
    argmin = ordering.argmin
    argsort = ordering.argsort
    max = ordering.largest
    min = ordering.smallest
    sort = ordering.sort

    all = statistics.all_true
    any = statistics.any_true
    logsumexp = statistics.logsumexp
    norm = statistics.norm
    std = statistics.std
    var = statistics.var

    bmm = bmm
    matmul = matmul
    outer = outer

    chunk = shapes.chunk
    clone = shapes.clone
    contiguous = shapes.contiguous
    expand = shapes.expand
    flip = shapes.flip
    permute = shapes.permute
    reshape = view = shapes.reshape
    squeeze = shapes.squeeze
    transpose = shapes.transpose
    unsqueeze = shapes.unsqueeze
    gather = indexing.gather
    index_add = scatter.index_add

    diag = arranging.diag
    diagonal = arranging.diagonal
    flatten = arranging.flatten
    repeat = arranging.repeat
    repeat_interleave = arranging.repeat_interleave
    roll = arranging.roll
    t = arranging.t
    tril = arranging.tril
    triu = arranging.triu
    unbind = arranging.unbind

    lt, le, gt, ge = __lt__, __le__, __gt__, __ge__
    eq, ne = _operator("eq", doc="`self == other`."), _operator("ne", doc="`self != other`.")
    neg = __neg__
    add, sub, mul, div, mm = spellings.add, spellings.sub, spellings.mul, spellings.div, spellings.mm
    clamp_min, clamp_max = spellings.clamp_min, spellings.clamp_max
    logical_not = spellings.logical_not
    index_select = spellings.index_select
    mT = property(spellings.matrices_transposed)  # noqa: N815 (PyTorch's name)
    unflatten = spellings.unflatten
    reshape_as = view_as = spellings.reshape_as
    expand_as, type_as = spellings.expand_as, spellings.type_as
    new_full, new_ones, new_zeros = spellings.new_full, spellings.new_ones, spellings.new_zeros

    bernoulli = sampling.bernoulli
    multinomial = sampling.multinomial


def attach() -> None:
    for name, member in {**pointwise.PUBLIC, **vars(Methods)}.items():
        if callable(member) or isinstance(member, (property, classmethod)):
            setattr(Tensor, name, member)

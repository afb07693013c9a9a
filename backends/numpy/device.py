"""The device protocol on host memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from rnnx.backends import debug
from rnnx.backends.array import INT64, Array, DType, Storage, dense_strides
from rnnx.backends.device import Device, Operand
from rnnx.backends.errors import OutOfMemoryError
from rnnx.backends.ir.ctc import Transcripts
from rnnx.backends.ir.expr import Program
from rnnx.backends.ir.functions import FUNCTIONS, REDUCTIONS
from rnnx.backends.ir.loop import Loop, Steps
from rnnx.backends.numpy import ctc, interpreter
from rnnx.backends.runtime.foreign import HOST_MEMORY, borrowed, bytes_at
from rnnx.backends.runtime.ids import Bounds, Groups

P = ParamSpec("P")
R = TypeVar("R")

_MAX_FLOAT32_TERMS = 256  # a bound on rounding error: a longer sum is taken in float64


def _like_a_device(operation: Callable[P, R]) -> Callable[P, R]:
    """As on any device, an overflow gives inf and no warning, and a lack of memory is a DeviceError."""

    @functools.wraps(operation)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with np.errstate(all="ignore"):
                return operation(*args, **kwargs)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"NumPy is out of memory ({error}). Use a smaller batch or shorter sequences."
            ) from error

    return run


def _kernel(operation: Callable[P, R]) -> Callable[P, R]:
    """An operation that other devices have a kernel for, and that RNNX_DEBUG times under its name."""
    return debug.timed(operation.__name__, _like_a_device(operation), synchronize=lambda: None)


def _view(array: Array) -> NDArray[Any]:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    item = array.dtype.itemsize
    strides = tuple(stride * item for stride in array.strides)
    return np.ndarray(array.shape, array.dtype, array.storage.data, array.offset * item, strides)


def _on_host(transcripts: Transcripts) -> ctc.Transcripts:
    labels, steps, lengths, blank = transcripts
    return ctc.Transcripts(
        np.maximum(_view(labels), 0), np.maximum(_view(steps), 0), np.maximum(_view(lengths), 0), blank
    )


def _mix(x: Any) -> Any:
    """The same as `mix_bits` in kernels_cl/ops/uniform_noise.cl."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    x ^= x >> 16
    return x


class NumpyDevice(Device):
    backend = _spec = "numpy"
    name = "NumPy on the CPU"
    _index_dtype = INT64
    _dlpack_device = (HOST_MEMORY, 0)

    def _adopt(self, result: NDArray[Any]) -> Array:
        storage = Storage(self, np.ascontiguousarray(result).reshape(-1), result.size)
        return Array(storage, result.dtype, result.shape, dense_strides(result.shape))

    def borrow(self, foreign: Any) -> Array:
        address = foreign.ctypes.data
        return borrowed(self, foreign, address, foreign.itemsize, functools.partial(bytes_at, owner=foreign))

    def lend(self, array: Array) -> NDArray[Any]:
        return _view(array)

    def describe(self) -> list[str]:
        return [f"NumPy {np.__version__}"]

    @_like_a_device
    def allocate(self, size: int, dtype: DType) -> NDArray[Any]:
        return np.empty(size, dtype)

    def write(self, target: Array, data: NDArray[Any]) -> None:
        _view(target)[...] = data

    def download(self, array: Array) -> NDArray[Any]:
        return _view(array).copy()

    def synchronize(self) -> None:
        """Every operation has finished by the time it returns."""

    @_kernel
    def map(self, program: Program, inputs: Sequence[Operand], outputs: Sequence[Array], dtype: DType) -> None:
        values = [_view(x).astype(dtype, copy=False) if isinstance(x, Array) else dtype.type(x) for x in inputs]
        for target, result in zip(outputs, interpreter.evaluate(program, values, dtype), strict=True):
            np.copyto(_view(target), result, casting="unsafe")

    @_kernel
    def reduce(self, reduction: str, x: Array) -> Array:
        combine: Any = FUNCTIONS[REDUCTIONS[reduction][0]].numpy
        # NumPy sums pairwise only along the last axis. Along others, a long float32 sum needs more digits.
        sum_dtype = np.float64 if reduction == "sum" and x.dtype.kind == "f" and x.shape[2] > 1 else x.dtype
        return self._adopt(combine.reduce(_view(x), axis=1, dtype=sum_dtype).astype(x.dtype, copy=False))

    @_kernel
    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        result = _view(a) @ _view(b)
        if bias is not None:
            result += _view(bias)
        return self._adopt(result)

    @_kernel
    def sum_products(self, a: Array, b: Array, summed: int, bias: Array | None = None) -> Array:
        axes = list(range(len(a.shape)))
        # As in `reduce`, a long float32 sum needs more digits.
        sum_dtype = np.float64 if math.prod(a.shape[:summed]) > _MAX_FLOAT32_TERMS else a.dtype
        result = np.einsum(_view(a), axes, _view(b), axes, axes[summed:], dtype=sum_dtype).astype(a.dtype, copy=False)
        if bias is not None:
            result += _view(bias)
        return self._adopt(result)

    @_kernel
    def locate(self, ids: Array, bounds: Bounds, live: Array | None) -> Array:
        values, record = _view(ids).astype(INT64), _view(self.faults.record)
        is_live = np.full(ids.shape, True) if live is None else _view(live)
        wrong = bounds.outside(values) & is_live
        if wrong.any() and not record[0]:
            record[:] = self.faults.number(bounds.rule), bounds.size, bounds.low, values[wrong][0]
        found = is_live & ~wrong & (values != bounds.ignored if bounds.ignored is not None else True)
        return self._adopt(np.where(found, values + bounds.size * (values < 0), -1))

    @_kernel
    def take(self, x: Array, index: Array | NDArray[np.integer]) -> Array:
        rows = _view(index) if isinstance(index, Array) else index
        if not x.size:
            return self.full((len(rows), x.shape[-1]), 0, x.dtype)
        result = _view(x)[rows] if len(x.shape) == 2 else _view(x)[np.arange(len(rows)), rows]
        result[rows < 0] = 0
        return self._adopt(result)

    @_kernel
    def put(self, x: Array, index: Array, y: Array) -> None:
        rows = _view(index)
        if x.size and y.size:
            _view(x)[rows[rows >= 0]] = _view(y)[rows >= 0]

    @_kernel
    def group(self, index: Array, count: int) -> Groups:
        keys = _view(index)
        # NumPy sorts 16-bit integers by radix, several times faster than wider ones.
        order = np.argsort(keys.astype(np.int16) if count < 2**15 else keys, kind="stable")
        return Groups(index, self._adopt(np.cumsum(np.bincount(keys + 1, minlength=count + 1))), self._adopt(order))

    @_kernel
    def sum_groups(self, x: Array, groups: Groups) -> Array:
        starts = _view(groups.starts)
        filled = np.diff(starts) > 0
        result = np.zeros((len(filled), x.shape[1]), x.dtype)
        result[filled] = np.add.reduceat(_view(x)[_view(groups.order)], starts[:-1][filled], axis=0)
        return self._adopt(result)

    @_kernel
    def top(self, x: Array, k: int, largest: bool = True) -> Array:
        values = _view(x)
        if not largest:
            return self._adopt(np.argsort(values, axis=1, kind="stable")[:, :k].astype(INT64))
        if k == 1:
            return self._adopt(values.argmax(axis=1)[:, None].astype(INT64))
        # A stable ascending sort of the mirrored row, read backwards, puts NaN first and ties in order.
        order = np.argsort(values[:, ::-1], axis=1, kind="stable")[:, ::-1][:, :k]
        return self._adopt((x.shape[1] - 1 - order).astype(INT64))

    @_kernel
    def uniform(self, key: Array, ids: Array, width: int, dtype: DType) -> Array:
        rows, (low, high) = _view(ids).astype(np.uint32)[:, None], _view(key).astype(np.uint32)
        first, second = _mix(rows + low), _mix(rows ^ high)
        bits = _mix(_mix(first + np.arange(width, dtype=np.uint32)) ^ second)
        return self._adopt((bits >> 8).astype(dtype) * dtype.type(2**-24))

    @_kernel
    def ctc_paths(self, x: Array, transcripts: Transcripts, directions: int) -> tuple[Array, Array]:
        losses, lattice = ctc.paths(_view(x), _on_host(transcripts), directions)
        return self._adopt(losses.astype(x.dtype)), self._adopt(lattice)

    @_kernel
    def ctc_gradient(self, x: Array, transcripts: Transcripts, lattice: Array, scales: Array) -> Array:
        return self._adopt(ctc.gradient(_view(x), _on_host(transcripts), _view(lattice), _view(scales)))

    @_kernel
    def run_loop(self, loop: Loop, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        interpreter.run_loop(loop, steps, [_view(s) for s in slots], [_view(w) for w in weights])

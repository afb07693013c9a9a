"""The few CuPy calls that the backend makes, on host memory. test_libraries.py holds them to the real CuPy's."""

import ctypes
import sys
import types
import weakref

import numpy as np

from rnnx.backends.runtime.foreign import bytes_at
from tests.backends.cuda import card_double as card
from tests.backends.cuda import shim
from tests.backends.cuda.card_double import MEMORY, check_active, counts
from tests.backends.cuda.raw_kernel_double import RawKernel
from tests.helpers import as_bfloat16, as_tf32

allocations = weakref.WeakValueDictionary()  # by address


class MemoryPointer:
    _record = None  # stands for the contents of a reserve of cuDNN's

    def __init__(self, mem, offset):
        self.mem, self.ptr, self._left = mem, mem.ctypes.data + offset, mem.size - offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.mem.size - self._left + offset) if offset else self

    def _copy(self, target, source, size):
        card.refuse_capture("a copy")
        assert size <= self._left
        card.queue(lambda: ctypes.memmove(target, source, size))

    def copy_from_device_async(self, src, size, stream=None):
        assert size <= src._left
        self._copy(self.ptr, src.ptr, size)
        self._record = src._record

    def copy_from_host_async(self, mem, size, stream=None):
        self._copy(self.ptr, mem, size)

    def copy_to_host(self, mem, size):
        self._copy(mem, self.ptr, size)
        card.wait()


def alloc(size):
    check_active()
    if size > MEMORY // 2:
        raise MemoryError(f"Out of memory allocating {size:,} bytes")
    pointer = MemoryPointer(np.empty(size, np.uint8), 0)
    if card.machine.computes:
        pointer.mem.fill(0xFF)  # NaN, wherever something unwritten is read
    allocations[pointer.ptr] = pointer
    return pointer


class MemoryPool:
    def total_bytes(self):
        return sum(pointer.mem.size for pointer in allocations.values())


def get_default_memory_pool():
    return MemoryPool()


class _Pinned(bytearray):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


def alloc_pinned_memory(size):
    return _Pinned(size)


class _Array(np.ndarray):
    def __dlpack__(self, *, stream=None, **options):
        """As in CuPy, the consumer's stream waits for the current one. To DLPack the default stream is 1, or None."""
        current, consumer = card.get_current_stream().ptr, 0 if stream in (None, 1) else stream
        if consumer not in (current, -1):
            card.machine.waits_between.append((consumer, current))
        return super().__dlpack__(**options)


def ndarray(shape, dtype=float, memptr=None, strides=None):
    array = _Array(shape, dtype, memptr.mem, memptr.ptr - memptr.mem.ctypes.data, strides)
    array.block = allocations.get(memptr.mem.ctypes.data)  # which stays out of the pool
    return array


def from_dlpack(array):
    """Any array on the host passes for one on the card. Like one of CUDA's, its allocation starts at 256 bytes."""
    check_active()
    host = np.from_dlpack(array)
    low, high = np.lib.array_utils.byte_bounds(host)
    low -= low % 256
    pointer = MemoryPointer(bytes_at(low, high - low, host), host.ctypes.data - low)
    return types.SimpleNamespace(data=pointer, shape=host.shape, strides=host.strides, dtype=host.dtype, size=host.size)


def gemm(transa, transb, a, b, out=None, alpha=1.0, beta=0.0):
    def work():
        left, right = ({"N": x, "T": x.T}[kind] for kind, x in ((transa, a), (transb, b)))
        out[...] = alpha * (left @ right) + (beta * out if beta else 0)

    card.refuse_capture("calling cuBLAS")
    counts["matmuls"] += 1
    card.queue(work)


def get_cublas_handle():
    return 1


def gemmEx(  # noqa: N802 (CuPy's names)
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc, computeType, algo  # noqa: N803
):  # fmt: skip
    """Column-major, as cuBLAS is. It rounds as far as the mode allows."""

    def matrix(address, rows, columns, leading, transposed=False):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert leading >= rows
        memory = np.ctypeslib.as_array((ctypes.c_float * (leading * columns)).from_address(address))
        stored = memory.reshape(columns, leading).T[:rows]
        return stored.T if transposed else stored

    def work():
        out = matrix(C, m, n, ldc)
        result = rounded(matrix(A, m, k, lda, transa)) @ rounded(matrix(B, k, n, ldb, transb))
        out[...] = scale * result + (kept * out if kept else 0)

    card.refuse_capture("calling cuBLAS")
    assert (handle, Atype, Btype, Ctype, algo) == (get_cublas_handle(), 0, 0, 0, -1)
    rounded = {75: as_bfloat16, 77: as_tf32}[computeType]
    scale, kept = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
    counts["matmuls"] += 1
    card.queue(work)


MODULES = {
    "cupy": [RawKernel, ndarray, from_dlpack, get_default_memory_pool],
    "cupy.cublas": [gemm],
    "cupy.cuda": [
        card.Event,
        card.Graph,
        card.Stream,
        card.get_current_stream,
        MemoryPointer,
        MemoryPool,
        alloc,
        alloc_pinned_memory,
        get_cublas_handle,
    ],
    "cupy.cuda.cublas": [gemmEx],
    "cupy.cuda.compiler": [],
    "cupy.cuda.driver": [card.ctxGetCurrent],
    "cupy.cuda.runtime": [
        card.eventQuery,
        card.getDevice,
        card.getDeviceCount,
        card.getDeviceProperties,
        card.setDevice,
    ],
}


def install():
    for name, members in MODULES.items():
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update({member.__name__: member for member in members})
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], own, module)
    sys.modules["cupy"].__version__ = "double"
    sys.modules["cupy.cuda.compiler"].CompileException = shim.CompileError

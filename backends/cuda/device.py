"""One NVIDIA card, on CuPy's memory pool, stream, compiler and cuBLAS."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import FLOAT32, Array, DType
from rnnx.backends.codegen.device import Blas, KernelDevice
from rnnx.backends.codegen.gpu.schedule import GpuSchedule
from rnnx.backends.codegen.launch import Kernel, Limits
from rnnx.backends.cuda import driver, kernels
from rnnx.backends.cuda.card import Card, pointer
from rnnx.backends.cuda.cublas import Cublas
from rnnx.backends.cuda.cudnn.layer import Cudnn
from rnnx.backends.cuda.replay import GraphLaunches
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.layer import Layer, Stack
from rnnx.backends.ir.loop import Steps
from rnnx.backends.runtime import precision, recording
from rnnx.backends.runtime.foreign import CUDA_MEMORY, ForeignContext, borrowed
from rnnx.backends.runtime.launches import Launch, RunLaunches
from rnnx.backends.thresholds import gpu as thresholds

_ALIGNMENT = 256  # of every allocation that CUDA makes


class _ExportedArray(NamedTuple):
    """A DLPack producer. CuPy makes the consumer wait for the current stream, so this makes the card's current."""

    card: Card
    ndarray: Any

    def __dlpack__(self, **options: Any) -> Any:
        with self.card.active("share an array"):
            return self.ndarray.__dlpack__(**options)


class CudaDevice(KernelDevice):
    """A storage's data is a CuPy MemoryPointer."""

    backend = "cuda"
    _needs_fixed_addresses = True  # in a graph
    _workspace_bytes = thresholds.CUDA_WORKSPACE_KEPT_BYTES

    def __init__(self, number: int, cudnn: bool = True, tf32: bool = False) -> None:
        """Raises DeviceError unless the card builds and runs a kernel."""
        super().__init__()
        self.cupy = cupy = driver.cupy()
        self._spec, self.name = f"cuda:{number}", driver.cards()[number]
        self._torch_name = self._spec
        self._variants = {"fused": {"RNNX_CUDNN": "0"}} if cudnn else {}
        self._cudnn_wanted, self._tf32 = cudnn, tf32
        self._dlpack_device = (CUDA_MEMORY, number)
        self.card = Card(number, repr(self))
        properties, capability = self.card.properties, self.card.capability
        self.identity = f"{self.name}|{capability}|{driver.version()}|{cupy.__version__}"
        self.limits = Limits(
            cores=properties["multiProcessorCount"],
            vector_bytes=4,
            group_size=properties["maxThreadsPerBlock"],
            local_bytes=max(properties["sharedMemPerBlock"], properties["sharedMemPerBlockOptin"]),
            allocation_bytes=properties["totalGlobalMem"],
            parameter_bytes=4096,
            loops_are_capped=False,
            item_registers=255,
            has_grid_barrier=bool(properties.get("cooperativeLaunch")),
            has_shuffles=True,
            shuffle_lanes=32,
            has_tensor_cores=capability >= (8, 0),
        )
        self.schedule = GpuSchedule(self)
        self.prove()

    def describe(self) -> list[str]:
        limits, cudnn = self.limits, self.cudnn
        major, minor = self.card.capability
        return [
            f"driver: CUDA {driver.dotted(driver.version())}, CuPy {self.cupy.__version__}, "
            f"compute capability {major}.{minor}",
            f"multiprocessors: {limits.cores}, memory: {limits.allocation_bytes >> 20} MiB",
            f"cuBLAS: {'yes' if self.blas() else 'missing; ' + driver.install_advice()}",
            f"cuDNN: {cudnn if isinstance(cudnn, str) else cudnn.handle.version}",
        ]

    def allocate(self, size: int, dtype: DType) -> Any:
        return self.card.allocate(self.checked_bytes(size, dtype))

    def held_bytes(self) -> int:
        with self.card.active("report its memory"):
            return int(self.cupy.get_default_memory_pool().total_bytes())

    def write(self, target: Array, data: NDArray[Any]) -> None:
        self.card.copy_in([(target.storage.data, data)])

    def write_buffers(self, writes: Sequence[tuple[Any, NDArray[Any]]]) -> None:
        self.card.copy_in(writes)

    def copy_buffers(self, copies: Sequence[tuple[Any, Any, int]]) -> None:
        with self.card.active("copy a replay's arguments and results"):
            for source, target, size_bytes in copies:
                target.copy_from_device_async(source, size_bytes)

    def download(self, array: Array) -> NDArray[Any]:
        result = np.empty(array.shape, array.dtype)
        if result.size:
            self.card.copy_out(pointer(self.dense(array)), result)
        return result

    def borrow(self, foreign: Any) -> Array:
        self.card.wait_for_callers_stream()
        with self.card.active("take another library's array"):
            ndarray = self.cupy.from_dlpack(foreign)
        first = ndarray.data
        return borrowed(self, ndarray, first.ptr, _ALIGNMENT, lambda start, size: first + (start - first.ptr))

    def lend(self, array: Array) -> Any:
        strides = tuple(stride * array.dtype.itemsize for stride in array.strides)
        with self.card.active("share an array"):
            return _ExportedArray(self.card, self.cupy.ndarray(array.shape, array.dtype, pointer(array), strides))

    def beside(self, neighbour: ForeignContext) -> contextlib.AbstractContextManager[None]:
        return self.card.on_stream(neighbour.stream)

    def synchronize(self) -> None:
        self.card.finish()

    def build(self, name: str, text: str, types: Sequence[type[Any] | None], group: int) -> Kernel:
        return kernels.build(self.card, name, text, types, group)

    def prepare(self, launches: Sequence[Launch], kept: dict[Any, Any]) -> RunLaunches:
        return GraphLaunches(self.card, launches)

    def blas(self) -> Blas | None:
        library = Cublas(self, self.card)
        try:
            with recording.unrecorded():
                one = self.full((1, 1), 1, FLOAT32)
                library(one, one, self.empty((1, 1), FLOAT32), False)
        except (DeviceError, ImportError):
            return None
        return library

    @functools.cached_property
    def cudnn(self) -> Cudnn | str:
        """The library, or why it is not used."""
        if not self._cudnn_wanted:
            return "RNNX_CUDNN=0 turns cuDNN off"
        try:
            return Cudnn(self, self.card, self._tf32)
        except DeviceError as error:
            return str(error)

    def take_layer(self, stack: Stack | None, steps: Steps, dtype: DType) -> Layer | str:
        if stack is None:
            return "cuDNN has only the standard LSTM, GRU and RNN, and this cell computes something else"
        if isinstance(self.cudnn, str):
            return self.cudnn
        # cuDNN takes bfloat16 only for a layer's data as a whole, which would round its states. So TF32 is its lowest.
        exact = self.schedule.precision(precision.allowed(dtype)) == precision.HIGHEST
        return (self.cudnn if exact else self.cudnn.with_tf32).take_layer(stack, steps, dtype)

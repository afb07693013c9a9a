"""What a backend implements.

Arguments are checked above this layer, so that errors read the same on every backend: shapes
agree, arrays live on this device, indices are in range. Results are new dense arrays.

An index is a dense vector of row numbers at the start of its storage, in which -1 stands for no row. It comes from
`index` or from `locate`.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import INT32, Array, DType, Shape, Storage, dense_strides, plain
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.contraction import COLUMNS, GROUPS, ROWS, Axis
from rnnx.backends.ir.ctc import Transcripts
from rnnx.backends.ir.expr import COPY, Program
from rnnx.backends.ir.layer import Layer, Stack
from rnnx.backends.ir.loop import Loop, Steps
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.foreign import ForeignContext
from rnnx.backends.runtime.ids import Bounds, Faults, Groups
from rnnx.backends.runtime.launches import Launch, RunLaunches, one_by_one
from rnnx.backends.symbolic import are_same
from rnnx.backends.thresholds import cpu as thresholds
from rnnx.backends.thresholds import host as host_thresholds

Operand = Array | float  # a number is an argument of the kernel, not a part of its source
Job = tuple[Sequence[Operand], Sequence[Array]]  # the inputs and the outputs of a pointwise program


class Device(abc.ABC):
    """Holds tensors' memory, and runs operations on it."""

    backend: str
    name: str
    emulated: tuple[str, ...] = ()  # the math functions that the driver lacks
    _spec: str  # the RNNX_BACKEND that chooses it
    _has_float64 = True
    _can_replay = False  # whether all its work passes through `recording`
    _needs_fixed_addresses = False  # for a replay to be fast, so that its arguments and results are copied
    _workspace_bytes = host_thresholds.WORKSPACE_KEPT_BYTES  # up to which a replay keeps its memory for the next
    _index_dtype: DType = INT32
    _torch_name: str | None = "cpu"  # the same hardware as PyTorch names it, if it has a name for it
    _dlpack_device: tuple[int, int] | None = None  # DLPack's name for its memory, if other libraries can share that
    _variants: Mapping[str, Mapping[str, str]] = {}  # other paths worth timing, and the variables that choose them
    _unpickle: ClassVar[Callable[[str, str], Device]]  # finds a device by its spec and name; the registry sets it

    def __repr__(self) -> str:
        return f"{self._spec} ({self.name})"

    def __deepcopy__(self, memo: object) -> Device:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Device._unpickle, (self._spec, self.name)

    @abc.abstractmethod
    def describe(self) -> list[str]:
        """Its versions and limits, as lines of a bug report."""

    @abc.abstractmethod
    def allocate(self, size: int, dtype: DType) -> Any:
        """Memory for `size` elements, released when the last reference to it goes."""

    def allocator(self, size: int, dtype: DType) -> Callable[[], Any]:
        """`allocate`, for a size that comes again and again."""
        return functools.partial(self.allocate, size, dtype)

    @abc.abstractmethod
    def write(self, target: Array, data: NDArray[Any]) -> None:
        """Fill a new array with host data of its shape and dtype. The caller may change `data` afterwards."""

    @abc.abstractmethod
    def download(self, array: Array) -> NDArray[Any]:
        """A copy on the host."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for all the work that has been queued."""

    @abc.abstractmethod
    def map(self, program: Program, inputs: Sequence[Operand], outputs: Sequence[Array], dtype: DType) -> None:
        """Run a pointwise program in `dtype`. All the arrays have one shape, and any strides and dtypes.

        An output may be the very view that an input is, but may not overlap one in another way.
        """

    def map_many(self, program: Program, jobs: Sequence[Job], dtype: DType) -> None:
        """`map` for jobs that are independent of each other, which a device may run in fewer launches.

        An input without axes is a number in memory, which many jobs may share.
        """
        for inputs, outputs in jobs:
            shape = outputs[0].shape
            self.map(program, [x.broadcast(shape) if isinstance(x, Array) else x for x in inputs], outputs, dtype)

    @abc.abstractmethod
    def reduce(self, reduction: str, x: Array) -> Array:
        """(outer, n, inner), dense -> (outer, inner), by a key of REDUCTIONS."""

    @abc.abstractmethod
    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        """(batch, m, k) @ (batch, k, n) + (n,) -> (batch, m, n). The operands have any strides, the bias is dense."""

    @abc.abstractmethod
    def sum_products(self, a: Array, b: Array, summed: int, bias: Array | None = None) -> Array:
        """The sums of a * b over the first `summed` axes, plus a dense vector along the last.

        The two have one shape, of up to three summed axes and four others. They may have any strides but on the last,
        which is dense.
        """

    def contract(self, a: Array, b: Array, summed: int) -> Array:
        """The sums of a * b over the first `summed` axes, as matmuls. The result's axes may lie in any order.

        The two have one shape and any strides: 0 along the axes that only the other has, and windows may overlap.
        This version copies an operand unless its axes merge into those of a stack of matrices.
        """
        kept = range(summed, len(a.shape))
        groups, rows, columns = (
            [axis for axis in kept if Axis(0, a.strides[axis], b.strides[axis], 1).dimension == dimension]
            for dimension in (GROUPS, ROWS, COLUMNS)
        )

        def matrices(x: Array, *dimensions: Sequence[int]) -> Array:
            ordered = x.permute([axis for axes in dimensions for axis in axes])
            shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in dimensions)
            return ordered.reshaped(shape) or self.copy(ordered).view(shape, dense_strides(shape))

        result = self.matmul(matrices(a, groups, rows, range(summed)), matrices(b, groups, range(summed), columns))
        order = [*groups, *rows, *columns]
        shape = tuple(a.shape[axis] for axis in order)
        return result.view(shape, dense_strides(shape)).permute([order.index(axis) for axis in kept])

    @abc.abstractmethod
    def locate(self, ids: Array, bounds: Bounds, live: Array | None) -> Array:
        """An index from a vector of any integers. It has -1 where an id is ignored, or where the booleans `live` are
        false. It has -1 too for any other id that is out of range, of which `faults.record` gets one if it is empty."""

    @abc.abstractmethod
    def take(self, x: Array, index: Array | NDArray[np.integer]) -> Array:
        """The rows `index` of a matrix, or of a stack of them with a matrix for each. -1 gives a row of zeros."""

    @abc.abstractmethod
    def put(self, x: Array, index: Array, y: Array) -> None:
        """Write the dense y (index.size, m, n) over the rows `index` of x (rows, m, n), which has any strides.

        -1 writes nothing. Of the rows of y that have one index, the last is written.
        """

    @abc.abstractmethod
    def group(self, index: Array, count: int) -> Groups:
        """Sort an index into `count` rows."""

    @abc.abstractmethod
    def sum_groups(self, x: Array, groups: Groups) -> Array:
        """One row for each group: the sum of its rows of the dense matrix x, in a fixed order."""

    @abc.abstractmethod
    def top(self, x: Array, k: int, largest: bool = True) -> Array:
        """The columns of each dense row's k largest or smallest values, as int64. NaN is largest; ties go by column."""

    @abc.abstractmethod
    def uniform(self, key: Array, ids: Array, width: int, dtype: DType) -> Array:
        """(ids.size, width): multiples of 2^-24 that are uniform in [0, 1). The key's two halves and the ids are int32.

        An element is a function of the key, its row's id and its column: see kernels_cl/ops/uniform_noise.cl.
        """

    @abc.abstractmethod
    def ctc_paths(self, x: Array, transcripts: Transcripts, directions: int) -> tuple[Array, Array]:
        """Log-probabilities (steps, rows, classes) -> each row's negative log-likelihood, and a lattice in the device's
        own form. x has any strides. A gradient needs 2 directions, and a loss 1."""

    @abc.abstractmethod
    def ctc_gradient(self, x: Array, transcripts: Transcripts, lattice: Array, scales: Array) -> Array:
        """exp(x) minus the share of the paths that take each class, times the row's entry of the vector `scales`.
        It is zero after a row's last step."""

    @abc.abstractmethod
    def run_loop(self, loop: Loop, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        """Run a time loop. Slots are dense and start at offset 0; weights are matrices of any strides."""

    def declines(self, loop: Loop, dtype: DType) -> str | None:
        """Why `run_loop` cannot take this loop, if it cannot. It is asked first, and may build the loop."""
        return None

    def take_layer(self, stack: Stack | None, steps: Steps, dtype: DType) -> Layer | str:
        """A library's kernels for whole layers, or why it has none. `stack` is None unless the cells are standard."""
        return "no faster path on this device"

    def prepare(self, launches: Sequence[Launch], kept: dict[Any, Any]) -> RunLaunches:
        """What runs launches again. `kept` is shared by those of the same operations at other sizes."""
        return one_by_one(launches)

    def write_buffers(self, writes: Sequence[tuple[Any, NDArray[Any]]]) -> None:
        """`write`, to the start of each (buffer, data)."""
        for buffer, data in writes:
            self.write(Array(Storage(self, buffer, data.size), data.dtype, data.shape, dense_strides(data.shape)), data)

    def copy_buffers(self, copies: Sequence[tuple[Any, Any, int]]) -> None:
        """Copies each (source, target, bytes), on a device that `_needs_fixed_addresses`."""
        raise NotImplementedError

    @property
    def vector_bytes(self) -> int:
        """How much of a row one instruction takes, where a loop works along vectors; or 0."""
        return 0

    @property
    def window_bytes(self) -> int:
        """How much of a long sequence's intermediate values to hold at once."""
        return thresholds.WINDOW_BYTES

    def borrow(self, foreign: Any) -> Array:
        """A view of an array at `_dlpack_device`, which it keeps alive: NumPy's on the host, and any on a card."""
        raise NotImplementedError

    def lend(self, array: Array) -> Any:
        """A view of an array's memory that has `__dlpack__`, on a device that has a `_dlpack_device`."""
        raise NotImplementedError

    def beside(self, other: ForeignContext) -> contextlib.AbstractContextManager[None]:
        """Inside the block, this thread's work takes turns with another library's, and does not compete with it."""
        return contextlib.nullcontext()

    def held_bytes(self) -> int | None:
        """The peak size of its memory pool, for a device with memory of its own."""
        return None

    @functools.cached_property
    def faults(self) -> Faults:
        with recording.unrecorded():
            return Faults(self.upload(Faults.blank()))

    def read(self, array: Array) -> NDArray[Any]:
        """A download for the user. It first raises the error for any id that was out of range."""
        self.raise_fault()
        recorder = recording.active.recorder
        if recorder is None:
            return self.download(array)
        with recording.recorded_by(None):
            values = self.download(plain(array))
        recorder.note_read(array, values)
        return values

    def note_write(self, storage: Storage) -> None:
        """Tell whatever is being recorded of a write in place."""
        if recording.active.recorder is not None:
            recording.active.recorder.note_write(storage)

    def raise_fault(self) -> None:
        if "faults" in self.__dict__:
            self.faults.raise_any()

    def index(self, rows: NDArray[np.integer]) -> Array:
        return self.upload(rows.astype(self._index_dtype, copy=False))

    def empty(self, shape: Shape, dtype: DType) -> Array:
        if not self._has_float64 and dtype == np.float64:
            raise DeviceError(f"{self} has no float64. Use float32, or a device that has it, such as 'numpy'.")
        if recording.active.recorder is not None:
            return recording.active.recorder.empty(self, shape, dtype)
        size = math.prod(shape)
        return Array(Storage(self, self.allocate(size, dtype), size), dtype, shape, dense_strides(shape))

    def upload(self, data: NDArray[Any]) -> Array:
        array = self.empty(data.shape, data.dtype)
        self.fill(array, data)
        return array

    def fill(self, array: Array, data: NDArray[Any]) -> None:
        """`write`, as a part of whatever is being recorded. The array is new."""
        if recording.active.recorder is None:
            self.write(array, data)
        else:
            recording.active.recorder.fill(array, data)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        self.map(COPY, [value], [array], dtype)
        return array

    def copy(self, source: Array, dtype: DType | None = None) -> Array:
        target = self.empty(source.shape, source.dtype if dtype is None else dtype)
        self.assign(target, source)
        return target

    def assign(self, target: Array, source: Array) -> None:
        self.map(COPY, [source], [target], source.dtype)

    def assign_many(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """Copies each (source, target). The two of a pair have one dtype."""
        for dtype in {source.dtype for source, _ in pairs}:
            self.map_many(COPY, [([source], [target]) for source, target in pairs if source.dtype == dtype], dtype)

    def dense(self, array: Array) -> Array:
        return array if array.is_surely_dense else self.copy(array)

    def whole(self, array: Array) -> Array:
        """The array if it is dense and starts its storage, where it is aligned. Otherwise such a copy."""
        return array if array.is_surely_dense and are_same(array.offset, 0) else self.copy(array)


class Listing(NamedTuple):
    """A device, or a driver without one, as a bug report needs it."""

    spec: str
    name: str
    device: Device | None
    notes: list[str]  # its versions and limits, or the cause and the cure

    @staticmethod
    def of(spec: str, name: str, opened: Device | str) -> Listing:
        """`opened` is the device, or why it does not work."""
        if isinstance(opened, str):
            return Listing(spec, name, None, [opened])
        return Listing(spec, name, opened, opened.describe())


def first_working(opened: Iterable[Device | str], absent: Sequence[str], advice: Sequence[str] = ()) -> Device:
    """Each of `opened` is a device, or why it does not work. `absent` is what to say if there are none at all."""
    problems = []
    for entry in opened:
        if not isinstance(entry, str):
            return entry
        problems.append(entry)
    raise DeviceError("\n".join([*(problems or absent), *advice]))

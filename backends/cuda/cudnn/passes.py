"""cuDNN's forward and backward passes, by one algorithm, on one set of lengths."""

from __future__ import annotations

from ctypes import byref, c_size_t
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends import debug
from rnnx.backends.array import Array, DType
from rnnx.backends.cuda.card import pointer
from rnnx.backends.cuda.cudnn.api import Descriptor, call, data_type, ints
from rnnx.backends.cuda.cudnn.handle import Handle
from rnnx.backends.cuda.cudnn.network import cached_network
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.layer import Stack, States, Weights
from rnnx.backends.runtime import recording

_MODES = {False: "FWD_MODE_INFERENCE", True: "FWD_MODE_TRAINING"}
_RESERVE_DTYPE = np.dtype("V256")  # opaque and wide, since a reserve may have more bytes than an array has elements


def h_and_c(states: States) -> tuple[Array | None, Array | None]:
    """Only an LSTM has c."""
    return states[0], states[1] if len(states) > 1 else None


class Values(NamedTuple):
    """The arrays that both passes take, by cuDNN's names. A state of None is zeros."""

    x: Array
    hx: Array | None
    cx: Array | None
    space: Array
    y: Array
    reserve: Array | None  # None in inference


class Derivatives(NamedTuple):
    """The further arrays of a backward pass. It reads the first three, writes the next three, and adds to the last."""

    dy: Array
    dhy: Array | None
    dcy: Array | None
    dx: Array
    dhx: Array | None
    dcx: Array | None
    dspace: Array | None  # None if no weight learns


class Passes:
    def __init__(
        self, handle: Handle, stack: Stack, dtype: DType, lengths: NDArray[np.integer], algorithm: str
    ) -> None:
        """`lengths` are positive, and sorted longest first."""
        self.lengths, self.handle, self.device = lengths, handle, handle.device
        # For rows of equal length both layouts are the same. They are declared unpacked, as PyTorch declares them.
        self.ragged = bool(lengths[0] != lengths[-1])
        layout = f"RNN_DATA_LAYOUT_SEQ_MAJOR_{'PACKED' if self.ragged else 'UNPACKED'}"
        kind, on_host = data_type(dtype), ints(lengths.tolist())
        cells, rows = len(stack.cells), len(lengths)
        self._output_shape = (int(lengths.sum()), stack.outputs)
        self._state_shapes = [(cells * rows, width) for width in stack.first.widths]
        with recording.unrecorded():
            self._lengths_buffer = self.device.ints(lengths)
        self._on_device = self._lengths_buffer.ptr
        with handle.card.active("describe a layer to cuDNN"):
            self.network = cached_network(handle, stack, dtype, algorithm, self.ragged)
            self._x, self._y = (
                Descriptor("RNNData", "SetRNNDataDescriptor", kind, layout, int(lengths[0]), rows, width, on_host, None)
                for width in (stack.first.inputs, stack.outputs)
            )
            self._h, self._c = (
                Descriptor("Tensor", "SetTensorNdDescriptor", kind, 3, ints([cells, rows, n]), ints([rows * n, n, 1]))
                for n in (stack.first.widths[0], stack.first.hidden)
            )
            self._sizes = {training: self._temporary_sizes(mode) for training, mode in _MODES.items()}

    def _temporary_sizes(self, mode: str) -> tuple[int, int]:
        """The bytes of the workspace and of the reserve."""
        network, work, reserve = self.network, c_size_t(), c_size_t()
        call("GetRNNTempSpaceSizes", self.handle, network.descriptor, mode, self._x, byref(work), byref(reserve))
        return work.value, reserve.value

    def with_algorithm(self, algorithm: str) -> Passes:
        """The same passes with another algorithm. Raises DeviceError unless it takes the same weight space."""
        network = self.network
        if algorithm == network.algorithm:
            return self
        other = Passes(self.handle, network.stack, network.dtype, self.lengths, algorithm)
        if (other.network.size_bytes, other.network.starts) != (network.size_bytes, network.starts):
            raise DeviceError(f"cuDNN's {algorithm} wants its weights at other offsets than {network.algorithm}")
        return other

    @property
    def reserve_size(self) -> int:
        """In elements."""
        return self._sizes[True][1] // _RESERVE_DTYPE.itemsize + 1

    def new_states(self) -> list[Array]:
        return [self.device.empty(shape, self.network.dtype) for shape in self._state_shapes]

    def new_values(self, x: Array, states: States, space: Array, reserve_size: int | None) -> Values:
        reserve = None if reserve_size is None else self.device.empty((reserve_size,), _RESERVE_DTYPE)
        return Values(x, *h_and_c(states), space, self.device.empty(self._output_shape, x.dtype), reserve)

    def new_derivatives(
        self, x: Array, dy: Array, d_finals: States, wants_weights: bool
    ) -> tuple[Derivatives, Weights]:
        """With a view of each weight's gradient."""
        dspace, parts = self.network.zeros() if wants_weights else (None, [{} for _ in self.network.starts])
        dx = self.device.empty(x.shape, x.dtype)
        return Derivatives(dy, *h_and_c(d_finals), dx, *h_and_c(self.new_states()), dspace), parts

    def _call(self, name: str, space: Array, reserve: Array | None, *arguments: Any) -> None:
        """Runs one of cuDNN's three computing calls, which all end with the weights, the workspace and the reserve."""
        handle, network = self.handle, self.network
        work_bytes, reserve_bytes = self._sizes[reserve is not None]
        with handle.card.active("run cuDNN"):
            spaces = (
                network.size_bytes,
                space,
                *handle.workspace(work_bytes),
                reserve_bytes if reserve else 0,
                reserve,
            )
            converted = [pointer(x).ptr if type(x) is Array else x for x in (*arguments, *spaces)]
            debug.timed(f"cuDNN {name}", call, self.device.synchronize)(name, handle, network.descriptor, *converted)

    def forward(self, values: Values, hy: Array | None, cy: Array | None) -> None:
        x, hx, cx, space, y, reserve = values
        sequences, states = (self._on_device, self._x, x, self._y, y), (self._h, hx, hy, self._c, cx, cy)
        self._call("RNNForward", space, reserve, _MODES[reserve is not None], *sequences, *states)

    def backward(self, values: Values, derivatives: Derivatives) -> None:
        x, hx, cx, space, y, reserve = values
        dy, dhy, dcy, dx, dhx, dcx, dspace = derivatives
        sequences, states = (self._y, y, dy, self._x, dx), (self._h, hx, dhy, dhx, self._c, cx, dcy, dcx)
        self._call("RNNBackwardData_v8", space, reserve, self._on_device, *sequences, *states)
        if dspace is not None:
            inputs = (self._on_device, self._x, x, self._h, hx, self._y, y)
            self._call("RNNBackwardWeights_v8", dspace, reserve, "WGRAD_MODE_ADD", *inputs)

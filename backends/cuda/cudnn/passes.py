"""cuDNN's forward and backward passes, by one algorithm, on one set of lengths."""

from __future__ import annotations

from ctypes import byref, c_size_t
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends import debug
from rnnx.backends.array import Array, DType
from rnnx.backends.cuda.card import pointer
from rnnx.backends.cuda.cudnn.api import Descriptor, call, data_type, ints
from rnnx.backends.cuda.cudnn.handle import Handle
from rnnx.backends.cuda.cudnn.network import cached_network
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.layer import Gradients, Stack, States
from rnnx.backends.runtime import recording

_MODES = {False: "FWD_MODE_INFERENCE", True: "FWD_MODE_TRAINING"}


@dataclass
class Saved:
    """The inputs and outputs of a forward pass, which its backward pass needs."""

    x: Array
    states: States
    space: Array
    y: Array
    finals: list[Array]
    reserve: Any  # memory for one backward pass, which changes it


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

    def _call(self, name: str, space: Array, reserve: Any, *arguments: Any) -> None:
        """Runs one of cuDNN's three computing calls, which all end with the weights, the workspace and the reserve."""
        handle, network = self.handle, self.network
        work_bytes, reserve_bytes = self._sizes[reserve is not None]
        given = (handle, network.descriptor, *arguments, network.size_bytes, space)

        def run(*arrays: Array) -> None:
            """It holds `self`, and so the memory of the lengths, for as long as a recording may repeat it."""
            pointers = (pointer(array).ptr for array in arrays)
            converted = [next(pointers) if slot is Array else slot for slot in slots]
            reserve_arguments = (0, None) if reserve is None else (reserve_bytes, reserve.ptr)
            with self.handle.card.active("run cuDNN"):
                call(name, *converted, *handle.workspace(work_bytes), *reserve_arguments)

        slots = [Array if isinstance(x, Array) else x for x in given]
        timed = debug.timed(f"cuDNN {name}", run, self.device.synchronize)
        recording.run_library(timed, *(x for x in given if isinstance(x, Array)))

    def _new_reserve(self) -> Any:
        """Plain memory, since it may be larger than any array."""
        return self.handle.card.allocate(max(1, self._sizes[True][1]))

    def _new_states(self) -> list[Array]:
        return [self.device.empty(shape, self.network.dtype) for shape in self._state_shapes]

    def _states(self, *sets: States) -> list[Any]:
        """The descriptor of h and its array in each set, then likewise for c, which only an LSTM has."""
        h, c = zip(*([*states, None][:2] for states in sets), strict=True)
        return [self._h, *h, self._c, *c]

    def forward(self, x: Array, states: States, space: Array, training: bool) -> Saved:
        y, finals = self.device.empty(self._output_shape, x.dtype), self._new_states()
        reserve = self._new_reserve() if training else None
        sequences = (self._on_device, self._x, x, self._y, y)
        self._call("RNNForward", space, reserve, _MODES[training], *sequences, *self._states(states, finals))
        return Saved(x, states, space, y, finals, reserve)

    def backward(self, saved: Saved, dy: Array, d_finals: States, wants_weights: bool) -> Gradients:
        x, states, space, y = saved.x, saved.states, saved.space, saved.y
        reserve = self.forward(x, states, space, True).reserve if saved.reserve is None else saved.reserve
        saved.reserve = None
        dx, d_states = self.device.empty(x.shape, x.dtype), self._new_states()
        outputs = (self._on_device, self._y, y, dy, self._x, dx)
        self._call("RNNBackwardData_v8", space, reserve, *outputs, *self._states(states, d_finals, d_states))
        if not wants_weights:
            return Gradients(dx, d_states, [{} for _ in self.network.starts])
        sums, parts = self.network.zeros()
        inputs = (self._on_device, self._x, x, self._h, states[0], self._y, y)
        self._call("RNNBackwardWeights_v8", sums, reserve, "WGRAD_MODE_ADD", *inputs)
        return Gradients(dx, d_states, parts)

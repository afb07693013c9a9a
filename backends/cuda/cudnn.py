"""Standard layers on cuDNN: one layer in one direction to a call, on packed sequences."""

from __future__ import annotations

import functools
from ctypes import byref, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnx.backends.array import FLOAT32, Array, DType
from rnnx.backends.cuda import cudnn_api as api
from rnnx.backends.cuda.cudnn_api import Descriptor, call, ints
from rnnx.backends.errors import DeviceError
from rnnx.backends.layer import GATES, Gradients, Result, StandardCell, States, Weights
from rnnx.backends.loop import Steps

if TYPE_CHECKING:
    from rnnx.backends.cuda.device import CudaDevice

MOST_STEPS = 65_535
_MODES = {"lstm": "LSTM", "gru": "GRU", "tanh": "RNN_TANH", "relu": "RNN_RELU"}
_ANY_ADDRESS = 1 << 20  # cuDNN only adds offsets to the weight space that it is asked about


def _address(array: Array | None) -> int | None:
    return None if array is None else int(array.storage.data.ptr + array.offset * array.dtype.itemsize)


def _data_type(dtype: DType) -> str:
    return "DATA_FLOAT" if dtype == FLOAT32 else "DATA_DOUBLE"


class Cudnn:
    """The library on one card: its handle and its workspace."""

    def __init__(self, device: CudaDevice, tf32: bool) -> None:
        self.device, self.tf32, self.handle = device, tf32, c_void_p()
        number = api.library().cudnnGetVersion()
        self.version = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
        if number >= 91100 and device.capability < (7, 5):
            raise DeviceError(f"cuDNN {self.version} does not run on cards older than Turing; 9.10 was the last to")
        with device.active("start cuDNN"):
            call("Create", byref(self.handle))
            call("SetStream", self.handle, device.stream.ptr)
            self.no_dropout = Descriptor("Dropout", "SetDropoutDescriptor", self.handle, 0.0, None, 0, 0)
        self._workspace: tuple[int, Any] = (0, None)
        self._network = functools.lru_cache(maxsize=256)(functools.partial(_Network, self))

    def workspace(self, size_bytes: int) -> tuple[int, int]:
        """One serves every call, since they share a stream."""
        if size_bytes >= self._workspace[0]:
            self._workspace = (0, None)
            self._workspace = size_bytes + 1, self.device.memory(size_bytes + 1)
        return size_bytes, self._workspace[1].ptr

    def take_layer(self, cell: StandardCell, steps: Steps, dtype: DType) -> CudnnLayer | str:
        if not steps.total:
            return "no step is live"
        if len(steps) > MOST_STEPS:
            return f"cuDNN takes at most {MOST_STEPS:,} steps, and a sequence has {len(steps):,}"
        if cell.projection >= cell.hidden:  # it would read an equal size as no projection at all
            return "cuDNN projects only to fewer units than the cell has"
        key = (self, cell, dtype)
        if key not in steps.built:
            try:
                with self.device.active("describe a layer to cuDNN"):
                    steps.built[key] = CudnnLayer(self._network(cell, dtype), steps)
            except DeviceError as error:
                return str(error)
        layer: CudnnLayer = steps.built[key]
        return layer


class _Network:
    """A cell's descriptor, and where cuDNN wants its weights."""

    def __init__(self, cudnn: Cudnn, cell: StandardCell, dtype: DType) -> None:
        self.cudnn, self.cell, self.dtype = cudnn, cell, dtype
        math = "FMA_MATH" if dtype == FLOAT32 and not cudnn.tf32 else "DEFAULT_MATH"
        self.descriptor = Descriptor(
            *("RNN", "SetRNNDescriptor_v8", "RNN_ALGO_STANDARD", _MODES[cell.kind], "RNN_DOUBLE_BIAS"),
            *("UNIDIRECTIONAL", "LINEAR_INPUT", _data_type(dtype), _data_type(dtype), math),
            *(cell.inputs, cell.hidden, cell.widths[0], 1, cudnn.no_dropout, "RNN_PADDED_IO_DISABLED"),
        )
        size = c_size_t()
        call("GetRNNWeightSpaceSize", cudnn.handle, self.descriptor, byref(size))
        self.size_bytes = size.value

        gates = GATES[cell.kind]
        offsets: dict[str, list[int]] = {role: [] for role in cell.shapes}
        for number, role in enumerate(["ih"] * gates + ["hh"] * gates + ["hr"] * bool(cell.projection)):
            matrix, bias = c_void_p(), c_void_p()
            asked = (cudnn.handle, self.descriptor, 0, self.size_bytes, _ANY_ADDRESS, number)
            call("GetRNNWeightParams", *asked, Descriptor("Tensor"), byref(matrix), Descriptor("Tensor"), byref(bias))
            for name, found in ((role, matrix), (f"bias_{role}", bias)):
                if name in offsets:
                    offsets[name].append(((found.value or 0) - _ANY_ADDRESS) // dtype.itemsize)
        for role, starts in offsets.items():
            if starts[0] < 0 or (np.diff(starts) != np.prod(cell.shapes[role]) // gates).any():
                raise DeviceError(f"cuDNN {cudnn.version} does not keep a layer's gates together, as rnnx expects")
        self._starts = {role: starts[0] for role, starts in offsets.items()}

    def zeros(self) -> tuple[Array, Weights]:
        """A weight space, and its parts. cuDNN keeps a matrix as (outputs, inputs)."""
        space = self.cudnn.device.full((self.size_bytes // self.dtype.itemsize,), 0, self.dtype)
        shapes = self.cell.shapes.items()
        return space, {
            role: space.view(shape, (1, shape[0])[: len(shape)], self._starts[role]) for role, shape in shapes
        }

    def packed(self, weights: Weights) -> Array:
        """A parameter keeps the weight space until it, or another of the weights, is written."""
        derived = weights["hh"].storage.derived
        views = tuple((role, w.storage.serial, w.offset, w.strides) for role, w in weights.items())
        seen = [views, *(w.storage.version.writes for w in weights.values())]
        if derived and self in derived and derived[self][0] == seen:
            kept: Array = derived[self][1]
            return kept
        space, parts = self.zeros()
        for role, weight in weights.items():
            order = range(len(weight.shape))[::-1]  # so that neighbouring work-items write neighbouring elements
            space.device.assign(parts[role].permute(order), weight.permute(order))
        if derived is not None:
            derived[self] = seen, space
        return space


class CudnnLayer:
    """A network on one set of lengths."""

    path = "cudnn"

    def __init__(self, network: _Network, steps: Steps) -> None:
        self._network, self.cell = network, network.cell
        cudnn, kind = network.cudnn, _data_type(network.dtype)
        self.identity = f"{cudnn.device.identity}|cuDNN {cudnn.version}|{cudnn.tf32}"
        self.tolerance = 1e-2 if cudnn.tf32 else 1e-4
        self._positions, self._rows = steps.total, int(steps.counts[0])
        lengths = steps.lengths()[: self._rows]
        self._lengths = cudnn.device.ints(lengths)
        sizes, on_host = ("RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED", len(steps), self._rows), ints(lengths.tolist())
        self._x, self._y = (
            Descriptor("RNNData", "SetRNNDataDescriptor", kind, *sizes, width, on_host, None)
            for width in (self.cell.inputs, self.cell.widths[0])
        )
        self._h, self._c = (
            Descriptor(
                "Tensor", "SetTensorNdDescriptor", kind, 3, ints([1, self._rows, n]), ints([self._rows * n, n, 1])
            )
            for n in (self.cell.widths[0], self.cell.hidden)
        )
        self._spaces = {}  # the sizes of the workspace and the reserve
        for mode in ("FWD_MODE_INFERENCE", "FWD_MODE_TRAINING"):
            work, reserve = c_size_t(), c_size_t()
            call("GetRNNTempSpaceSizes", cudnn.handle, network.descriptor, mode, self._x, byref(work), byref(reserve))
            self._spaces[mode] = work.value, reserve.value

    def _call(self, name: str, mode: str, weights: Array, reserve: Any, *arguments: Any) -> None:
        network, (work_bytes, reserve_bytes) = self._network, self._spaces[mode]
        with network.cudnn.device.active("run cuDNN"):
            spaces = (network.size_bytes, _address(weights), *network.cudnn.workspace(work_bytes))
            kept = (0, None) if reserve is None else (reserve_bytes, reserve.ptr)
            call(name, network.cudnn.handle, network.descriptor, *arguments, *spaces, *kept)

    def _new_states(self) -> list[Array]:
        return [self._network.cudnn.device.empty((self._rows, n), self._network.dtype) for n in self.cell.widths]

    def _states(self, *sets: States) -> list[Any]:
        """The descriptor of h and its pointer in each set, then likewise for c, which only an LSTM has."""
        h, c = zip(*([*map(_address, states), None][:2] for states in sets), strict=True)
        return [self._h, *h, self._c, *c]

    def _forward(self, x: Array, states: States, space: Array, training: bool) -> tuple[Array, list[Array], Any]:
        device, mode = self._network.cudnn.device, "FWD_MODE_TRAINING" if training else "FWD_MODE_INFERENCE"
        y, finals = device.empty((self._positions, self.cell.widths[0]), x.dtype), self._new_states()
        reserve = device.memory(max(1, self._spaces[mode][1])) if training else None
        sequences = (self._lengths.ptr, self._x, _address(x), self._y, _address(y))
        self._call("RNNForward", mode, space, reserve, mode, *sequences, *self._states(states, finals))
        return y, finals, reserve

    def forward(self, x: Array, states: States, weights: Weights, training: bool) -> Result:
        space, mode = self._network.packed(weights), "FWD_MODE_TRAINING"
        y, finals, *unspent = self._forward(x, states, space, training)

        def backward(of_y: Array, of_finals: States, learns: bool) -> Gradients:
            # A backward pass changes the reserve, so a second one needs the forward pass again.
            reserve = unspent.pop() if unspent else self._forward(x, states, space, True)[2]
            of_x, of_states = x.device.empty(x.shape, x.dtype), self._new_states()
            outputs = (self._lengths.ptr, self._y, _address(y), _address(of_y), self._x, _address(of_x))
            self._call(
                "RNNBackwardData_v8", mode, space, reserve, *outputs, *self._states(states, of_finals, of_states)
            )
            if not learns:
                return Gradients(of_x, of_states, {})
            sums, parts = self._network.zeros()
            inputs = (self._lengths.ptr, self._x, _address(x), self._h, _address(states[0]), self._y, _address(y))
            self._call("RNNBackwardWeights_v8", mode, sums, reserve, "WGRAD_MODE_ADD", *inputs)
            return Gradients(of_x, of_states, parts)

        return Result(y, finals, backward)

"""A stack as it is described to cuDNN, and where cuDNN wants its weights."""

from __future__ import annotations

import functools
import math
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from rnnx.backends.array import FLOAT32, Array, DType
from rnnx.backends.cuda.cudnn.api import Descriptor, call, data_type
from rnnx.backends.cuda.cudnn.handle import Handle
from rnnx.backends.device import Job
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.expr import COPY
from rnnx.backends.ir.layer import GATES, Stack, StandardCell, Weights
from rnnx.backends.runtime.packed_weights import pack_cached

STANDARD = "STANDARD"  # the algorithm that takes everything
_MODES = {"lstm": "LSTM", "gru": "GRU", "tanh": "RNN_TANH", "relu": "RNN_RELU"}
_ANY_ADDRESS = 1 << 20  # cuDNN only adds offsets to the weight space that it is asked about


class Network:
    """An RNN descriptor. cuDNN wants all of its weights in one buffer, which it calls the weight space."""

    def __init__(self, handle: Handle, stack: Stack, dtype: DType, algorithm: str, ragged: bool) -> None:
        self.handle, self.stack, self.dtype, self.algorithm = handle, stack, dtype, algorithm
        self.descriptor = Descriptor(
            "RNN",
            "SetRNNDescriptor_v8",
            f"RNN_ALGO_{algorithm}",
            _MODES[stack.first.kind],
            "RNN_DOUBLE_BIAS",
            "BIDIRECTIONAL" if stack.directions == 2 else "UNIDIRECTIONAL",
            "LINEAR_INPUT",
            data_type(dtype),
            data_type(dtype),  # of the arithmetic
            "FMA_MATH" if dtype == FLOAT32 and not handle.tf32 else "DEFAULT_MATH",
            stack.first.inputs,
            stack.first.hidden,
            stack.first.widths[0],
            stack.layers,
            handle.no_dropout,
            "RNN_PADDED_IO_DISABLED" if ragged else "RNN_PADDED_IO_ENABLED",
        )
        size = c_size_t()
        call("GetRNNWeightSpaceSize", handle, self.descriptor, byref(size))
        self.size_bytes = size.value
        self.starts = [self._starts(number, cell) for number, cell in enumerate(stack.cells)]

    def _starts(self, number: int, cell: StandardCell) -> dict[str, int]:
        """Where each weight of a cell starts in a weight space."""
        gates = GATES[cell.kind]
        offsets: dict[str, list[int]] = {role: [] for role in cell.shapes}
        for gate, role in enumerate(["ih"] * gates + ["hh"] * gates + ["hr"] * bool(cell.projection)):
            matrix, bias = c_void_p(), c_void_p()
            query = (self.handle, self.descriptor, number, self.size_bytes, _ANY_ADDRESS, gate)
            call("GetRNNWeightParams", *query, Descriptor("Tensor"), byref(matrix), Descriptor("Tensor"), byref(bias))
            for name, found in ((role, matrix), (f"bias_{role}", bias)):
                if name in offsets:
                    offsets[name].append(((found.value or 0) - _ANY_ADDRESS) // self.dtype.itemsize)
        for role, starts in offsets.items():
            if starts[0] < 0 or (np.diff(starts) != math.prod(cell.shapes[role]) // gates).any():
                raise DeviceError(f"cuDNN {self.handle.version} does not keep a layer's gates together, as rnnx needs")
        return {role: starts[0] for role, starts in offsets.items()}

    def zeros(self) -> tuple[Array, Weights]:
        """A zeroed weight space, and a view of each weight in it. cuDNN keeps a matrix as (outputs, inputs)."""
        space = self.handle.device.full((self.size_bytes // self.dtype.itemsize,), 0, self.dtype)
        weights = []
        for cell, starts in zip(self.stack.cells, self.starts, strict=True):
            views = {}
            for role, shape in cell.shapes.items():
                strides = (1, shape[0]) if len(shape) == 2 else (1,)
                views[role] = space.view(shape, strides, starts[role])
            weights.append(views)
        return space, weights

    def pack(self, weights: Weights) -> Array:
        space, parts = self.zeros()
        jobs: list[Job] = []
        for sources, targets in zip(weights, parts, strict=True):
            for role, source in sources.items():
                order = range(len(source.shape))[::-1]  # in which a parameter is dense, so that copies share a launch
                jobs.append(([source.permute(order)], [targets[role].permute(order)]))
        space.device.map_many(COPY, jobs, self.dtype)
        return space

    def packed(self, weights: Weights) -> Array:
        """The weight space for `weights`, cached until one of them is written."""
        views = [weight for own in weights for weight in own.values()]
        offsets = tuple(starts[role] for starts, own in zip(self.starts, weights, strict=True) for role in own)
        return pack_cached(views, ("cuDNN", self.size_bytes, offsets), lambda: self.pack(weights))


cached_network = functools.lru_cache(maxsize=256)(Network)

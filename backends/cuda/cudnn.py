"""Stacks of standard layers on cuDNN."""

from __future__ import annotations

import contextlib
import functools
from ctypes import byref, c_void_p
from typing import TYPE_CHECKING, Any

from rnnx.backends.array import Array, DType
from rnnx.backends.cuda import cudnn_api as api
from rnnx.backends.cuda.cudnn_algorithms import Algorithms
from rnnx.backends.cuda.cudnn_api import Descriptor, call
from rnnx.backends.cuda.cudnn_network import STANDARD, Network
from rnnx.backends.cuda.cudnn_passes import Passes, Saved
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.layer import Gradients, Result, Stack, States, Weights
from rnnx.backends.ir.loop import Steps

if TYPE_CHECKING:
    from rnnx.backends.cuda.device import CudaDevice

MOST_STEPS = 65_535


class Cudnn:
    """The library on one card: its handle and its workspace."""

    def __init__(self, device: CudaDevice, tf32: bool) -> None:
        self.device, self.tf32, self.handle = device, tf32, c_void_p()
        number = api.library().cudnnGetVersion()
        self.version = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
        if number >= 91100 and device.capability < (7, 5):
            raise DeviceError(f"cuDNN {self.version} does not run on cards older than Turing; 9.10 was the last to")
        self.identity = f"{device.identity}|cuDNN {self.version}|{tf32}"
        self.tolerance = 1e-2 if tf32 else 1e-4
        with device.active("start cuDNN"):
            call("Create", byref(self.handle))
            device.card.tell_of_streams(functools.partial(call, "SetStream", self.handle))
            self.no_dropout = Descriptor("Dropout", "SetDropoutDescriptor", self.handle, 0.0, None, 0, 0)
        self._workspace: tuple[int, Any] = (0, None)
        self.network = functools.lru_cache(maxsize=256)(functools.partial(Network, self))
        self.algorithms = Algorithms(self)

    @functools.cached_property
    def with_tf32(self) -> Cudnn:
        """It has its own descriptors, choices and verdicts."""
        return self if self.tf32 else Cudnn(self.device, tf32=True)

    def workspace(self, size_bytes: int) -> tuple[int, int]:
        """One serves every call, since they share a stream."""
        if size_bytes >= self._workspace[0]:
            self._workspace = (0, None)
            self._workspace = size_bytes + 1, self.device.memory(size_bytes + 1)
        return size_bytes, self._workspace[1].ptr

    def take_layer(self, stack: Stack, steps: Steps, dtype: DType) -> CudnnLayer | str:
        if not steps.total:
            return "no step is live"
        if len(steps) > MOST_STEPS:
            return f"cuDNN takes at most {MOST_STEPS:,} steps, and a sequence has {len(steps):,}"
        if stack.first.projection >= stack.first.hidden:  # it would read an equal size as no projection at all
            return "cuDNN projects only to fewer units than the cell has"
        key = (self, stack, dtype)
        if key not in steps.built:
            try:
                steps.built[key] = CudnnLayer(self, stack, dtype, steps)
            except DeviceError as error:
                return str(error)
        layer: CudnnLayer = steps.built[key]
        return layer


class CudnnLayer:
    """A stack on one set of lengths. Whatever a persistent algorithm refuses, the standard one does instead."""

    path = "cudnn"

    def __init__(self, cudnn: Cudnn, stack: Stack, dtype: DType, steps: Steps) -> None:
        self.stack, self.identity, self.tolerance = stack, cudnn.identity, cudnn.tolerance
        self._standard = Passes(cudnn, stack, dtype, steps.lengths()[: steps.counts[0]], STANDARD)
        self._algorithms = cudnn.algorithms
        self._chosen: dict[bool, Passes] = {}  # for inference and for training

    def _forward(self, x: Array, states: States, space: Array, training: bool) -> tuple[Passes, Saved]:
        if self._chosen.get(training) is not self._standard:
            algorithm = self._algorithms.choose(self._standard, training)
            with contextlib.suppress(DeviceError):
                passes = self._chosen[training] = self._chosen.get(training) or self._standard.by(algorithm)
                return passes, passes.forward(x, states, space, training)
            self._chosen[training] = self._standard
        return self._standard, self._standard.forward(x, states, space, training)

    def forward(self, x: Array, states: States, weights: Weights, training: bool) -> Result:
        passes, saved = self._forward(x, states, self._standard.network.packed(weights), training)

        def backward(of_y: Array, of_finals: States, learns: bool) -> Gradients:
            if passes is self._standard:
                return passes.backward(saved, of_y, of_finals, learns)
            with contextlib.suppress(DeviceError):
                return passes.backward(saved, of_y, of_finals, learns)
            self._chosen[training] = self._standard
            again = self._standard.forward(x, states, saved.space, training)
            return self._standard.backward(again, of_y, of_finals, learns)

        return Result(saved.y, saved.finals, backward)

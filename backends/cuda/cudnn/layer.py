"""Which stacks cuDNN takes, and running one with a fallback to the standard algorithm."""

from __future__ import annotations

import contextlib
import functools

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.cuda.card import Card
from rnnx.backends.cuda.cudnn.algorithms import Algorithms
from rnnx.backends.cuda.cudnn.handle import Handle
from rnnx.backends.cuda.cudnn.network import STANDARD
from rnnx.backends.cuda.cudnn.passes import Passes, Saved
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.layer import Gradients, Result, Stack, States, Weights
from rnnx.backends.ir.loop import Steps

MAX_STEPS = 65_535  # in one call of cuDNN


class Cudnn:
    """The library on one card, at one precision."""

    def __init__(self, device: KernelDevice, card: Card, tf32: bool) -> None:
        self.handle = Handle(device, card, tf32)
        self.algorithms = Algorithms(self.handle)

    @functools.cached_property
    def with_tf32(self) -> Cudnn:
        """The same with TF32 allowed. That has its own descriptors, choices of algorithm and trials."""
        return self if self.handle.tf32 else Cudnn(self.handle.device, self.handle.card, tf32=True)

    def take_layer(self, stack: Stack, steps: Steps, dtype: DType) -> CudnnLayer | str:
        """The stack as a layer, or why cuDNN cannot run it."""
        if not steps.total:
            return "no step is live"
        if len(steps) > MAX_STEPS:
            return f"cuDNN takes at most {MAX_STEPS:,} steps, and a sequence has {len(steps):,}"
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
        self.stack, self.identity, self.tolerance = stack, cudnn.handle.identity, cudnn.handle.tolerance
        live_lengths = steps.lengths()[: steps.counts[0]]
        self._standard = Passes(cudnn.handle, stack, dtype, live_lengths, STANDARD)
        self._algorithms = cudnn.algorithms
        self._chosen: dict[bool, Passes] = {}  # by whether the call trains

    def _forward(self, x: Array, states: States, space: Array, training: bool) -> tuple[Passes, Saved]:
        if self._chosen.get(training) is not self._standard:
            algorithm = self._algorithms.choose(self._standard, training)
            with contextlib.suppress(DeviceError):
                passes = self._chosen.get(training) or self._standard.with_algorithm(algorithm)
                self._chosen[training] = passes
                return passes, passes.forward(x, states, space, training)
            self._chosen[training] = self._standard
        return self._standard, self._standard.forward(x, states, space, training)

    def forward(self, x: Array, states: States, weights: Weights, training: bool) -> Result:
        passes, saved = self._forward(x, states, self._standard.network.packed(weights), training)

        def backward(dy: Array, d_finals: States, wants_weights: bool) -> Gradients:
            if passes is self._standard:
                return passes.backward(saved, dy, d_finals, wants_weights)
            with contextlib.suppress(DeviceError):
                return passes.backward(saved, dy, d_finals, wants_weights)
            self._chosen[training] = self._standard
            recomputed = self._standard.forward(x, states, saved.space, training)
            return self._standard.backward(recomputed, dy, d_finals, wants_weights)

        return Result(saved.y, saved.finals, backward)

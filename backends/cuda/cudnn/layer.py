"""Which stacks cuDNN takes, and running one with a fallback to the standard algorithm."""

from __future__ import annotations

import functools
from typing import Any

from rnnx.backends.array import Array, DType
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.cuda.card import Card
from rnnx.backends.cuda.cudnn.algorithms import Algorithms, SizeClass
from rnnx.backends.cuda.cudnn.handle import Handle
from rnnx.backends.cuda.cudnn.network import STANDARD
from rnnx.backends.cuda.cudnn.passes import Derivatives, Passes, Values, h_and_c
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.expr import COPY
from rnnx.backends.ir.layer import Gradients, Residuals, Result, Stack, States, Weights
from rnnx.backends.ir.loop import Steps
from rnnx.backends.runtime import recording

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
    """A stack on one set of lengths. Whatever a persistent algorithm refuses, the standard one does instead.

    Each pass is one `run_library` with that fallback inside it, so a replay that has kept the call falls back too.
    """

    path = "cudnn"

    def __init__(self, cudnn: Cudnn, stack: Stack, dtype: DType, steps: Steps) -> None:
        self.stack, self.identity, self.tolerance = stack, cudnn.handle.identity, cudnn.handle.tolerance
        live_lengths = steps.lengths()[: steps.counts[0]]
        self._standard = Passes(cudnn.handle, stack, dtype, live_lengths, STANDARD)
        self._cudnn, self._device, self._algorithms = cudnn, cudnn.handle.device, cudnn.algorithms
        # Both by whether the call trains.
        self._classes = {training: SizeClass.of(self._standard, training) for training in (False, True)}
        self._chosen: dict[bool, Passes] = {}

    def with_steps(self, steps: Steps) -> CudnnLayer | str:
        return self._cudnn.take_layer(self.stack, steps, self._standard.network.dtype)

    def _choice(self, training: bool) -> Passes:
        if training not in self._chosen:
            size_class = self._classes[training]
            algorithm = STANDARD if size_class is None else self._algorithms.choose(size_class)
            try:
                self._chosen[training] = self._standard.with_algorithm(algorithm)
            except DeviceError:
                self._algorithms.give_up(size_class)
                self._chosen[training] = self._standard
        return self._chosen[training]

    def _persistent(self, training: bool) -> Passes | None:
        passes = self._choice(training)
        return None if passes is self._standard or self._classes[training] in self._algorithms.given_up else passes

    def reserve_size(self) -> int:
        return max(self._standard.reserve_size, self._choice(True).reserve_size)

    def revision(self) -> int:
        given_up = self._algorithms.given_up
        count = len(given_up)
        if recording.active.recorder is not None:  # whose backward passes would otherwise recompute for ever
            recording.active.recorder.guards.append(lambda: len(given_up) == count)
        return count

    def forward(self, x: Array, states: States, weights: Weights, reserve_size: int | None) -> Result:
        standard = self._standard
        values = standard.new_values(x, states, standard.network.packed(weights), reserve_size)
        finals = standard.new_states()
        recording.run_library(self._run_forward, *h_and_c(finals), *values)
        return Result(values.y, finals, values.reserve)

    def _run_forward(self, hy: Array | None, cy: Array | None, *arrays: Any) -> None:
        values = Values(*arrays)
        training = values.reserve is not None
        if persistent := self._persistent(training):
            try:
                return persistent.forward(values, hy, cy)
            except DeviceError:
                self._algorithms.give_up(self._classes[training])
        return self._standard.forward(values, hy, cy)

    def backward(
        self, residuals: Residuals, seed: Array, of_finals: States, wants_weights: bool, keeps_reserve: bool
    ) -> Gradients:
        x, states, weights, output, reserve, revision = residuals
        values = Values(x, *h_and_c(states), self._standard.network.packed(weights), output, reserve)
        found, of_weights = self._standard.new_derivatives(x, seed, of_finals, wants_weights)
        recording.run_library(functools.partial(self._run_backward, revision, keeps_reserve), *values, *found)
        return Gradients(found.dx, [state for state in (found.dhx, found.dcx) if state is not None], of_weights)

    def _copied(self, reserve: Array) -> Array:
        copy = self._device.empty(reserve.shape, reserve.dtype)
        self._device.copy_buffers([(reserve.storage.data, copy.storage.data, reserve.size * reserve.dtype.itemsize)])
        return copy

    def _run_backward(self, revision: int, keeps_reserve: bool, *arrays: Any) -> None:
        count, standard = len(Values._fields), self._standard
        values, found = Values(*arrays[:count]), Derivatives(*arrays[count:])
        if keeps_reserve and values.reserve is not None:
            values = values._replace(reserve=self._copied(values.reserve))
        if persistent := self._persistent(True):
            try:
                return persistent.backward(values, found)
            except DeviceError:
                self._algorithms.give_up(self._classes[True])
                if found.dspace is not None:
                    self._device.map(COPY, [0], [found.dspace], found.dspace.dtype)
        if (
            self._classes[True] in self._algorithms.given_up[revision:]
        ):  # so either algorithm may have filled the reserve
            again = values._replace(y=self._device.empty(values.y.shape, values.y.dtype))
            standard.forward(again, *h_and_c(standard.new_states()))
        return standard.backward(values, found)

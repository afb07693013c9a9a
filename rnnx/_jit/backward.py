"""The backward pass of a replayed call.

The recorded call's graph is kept as a template, without its memory. What that graph held are the residuals, which each
replay returns. With those in place, the template gives any replay's gradients, and that pass is recorded in its turn.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from rnnx._core import Tensor
from rnnx._core.autograd import edge_of, gradients_between
from rnnx._jit.replay_node import ReplayNode, reaches
from rnnx._jit.watcher import CallWatcher, EffectsOnly
from rnnx._observe.tracer import observed
from rnnx.backends.array import Array, Shape, Storage, dense_strides, plain
from rnnx.backends.runtime import precision, recording
from rnnx.backends.runtime.command_buffer import CommandBuffer
from rnnx.backends.runtime.commands import CommandRecorder
from rnnx.backends.symbolic import Scope
from rnnx.backends.symbolic.scope import HOSTS, SIZES, Guard
from rnnx.backends.thresholds import host as thresholds

Gradients = list[Array | None]


class Saved(NamedTuple):
    """What one replay leaves for its backward pass."""

    sizes: Shape
    hosts: Sequence[Any]
    values: Sequence[Any]  # of the symbols that the forward pass knows
    residuals: Sequence[Any]


class _Recorded(NamedTuple):
    buffer: CommandBuffer
    is_present: Sequence[bool]  # for each gradient


class Backward:
    """Once the call's own tensors are gone, `take_residuals` finishes it."""

    def __init__(self, watcher: CallWatcher, outputs: Sequence[Tensor]) -> None:
        watcher.note_differentiated(outputs)
        self._family, self._since, self._follows = watcher.recorder.scope.family, watcher.since, watcher.follows_python
        self._outputs = [index for index, output in enumerate(outputs) if output._requires_grad]
        self._others = [index for index, output in enumerate(outputs) if not output._requires_grad]
        self._roots = [edge_of(outputs[index]) for index in self._outputs]
        self._shapes = [outputs[index].shape for index in self._outputs]

        items = watcher.inputs.items
        self._given = [index for index, item in enumerate(items) if isinstance(item.original, Tensor)]
        self._older = [*watcher.learning.values(), *map(Tensor._wrap, watcher.in_graph.values())]
        self._leaves = [items[index].edge for index in self._given]
        self._leaves += map(edge_of, self._older)
        self._leaves += [None] * len(self._others)  # as inputs, since the backward pass may read them
        storages = [outputs[index]._array.storage for index in self._outputs]
        storages += [items[index].storage or items[index].original._array.storage for index in self._given]
        storages += [tensor._array.storage for tensor in self._older]
        storages += [outputs[index]._array.storage for index in self._others]
        self._reaches = reaches(self._roots, [storage.version for storage in storages], self._since)
        for item in items:
            if item.edge is not None:  # through which the template would keep the caller's graph alive
                item.edge[0].edges = []

        self._residuals: list[tuple[Storage, Any]] = []  # each with its dtype
        self._inherited: Sequence[str] = ()
        self._recorded: dict[Hashable, list[_Recorded]] = {}
        self._attempts = 0
        self._lock = threading.RLock()

    @staticmethod
    def residuals_of(recorder: CommandRecorder) -> list[Storage]:
        return [storage for storage in recorder.allocated if storage not in recorder.uploaded]

    def take_residuals(
        self, recorder: CommandRecorder, residuals: Sequence[Storage], known: Sequence[str]
    ) -> list[Any]:
        """Returns their buffers. `known` names the symbols whose values each forward pass saves."""
        self._residuals = [(storage, recorder.buffers[recorder.allocated[storage]].dtype) for storage in residuals]
        self._inherited, buffers = known, [storage.data for storage in residuals]
        for storage in residuals:
            storage.data = storage.cache = None
        return buffers

    def release_workspaces(self) -> None:
        for recorded in list(self._recorded.values()):
            for buffer, _ in recorded:
                buffer.release_workspaces()

    def attach(self, tensors: list[Tensor], data: Sequence[Any], saved: Saved) -> None:
        """Makes a replay's outputs the results of one node of the caller's graph."""
        arrays = [tensors[index]._array for index in self._outputs]
        for array in arrays:
            array.storage.version.is_saved = id(array.storage.data) in map(id, saved.residuals)
        sources = [*map(data.__getitem__, self._given), *self._older, *map(tensors.__getitem__, self._others)]
        node = ReplayNode(sources, arrays, functools.partial(self._run, saved), self._reaches)
        for number, index in enumerate(self._outputs):
            tensors[index]._origin, tensors[index]._requires_grad = (node, number), True

    def _run(self, saved: Saved, *seeds: Array | None) -> Gradients:
        if recording.active.recorder is not None:  # which is refused, for going on into this graph
            with recording.recorded_by(None):
                return self._run(saved, *[seed and plain(seed) for seed in seeds])
        signature = (precision.level, *[seed is None for seed in seeds])
        arguments = [*saved.residuals, *[seed.device.whole(seed).storage.data for seed in seeds if seed is not None]]
        for buffer, is_present in self._recorded.get(signature, ()):
            binding = buffer.bind(saved.sizes, saved.hosts, (), saved.values)
            if not isinstance(binding, Guard):
                arrays = iter(buffer.run(binding, arguments)[0])
                return [next(arrays) if present else None for present in is_present]
        with self._lock:
            try:
                return self._through_template(saved, seeds, arguments, signature)
            finally:
                for storage, _ in self._residuals:
                    storage.data = storage.cache = None

    def _through_template(
        self, saved: Saved, seeds: Sequence[Array | None], arguments: Sequence[Any], signature: Hashable
    ) -> Gradients:
        values = {SIZES: saved.sizes, HOSTS: saved.hosts, **dict(zip(self._inherited, saved.values, strict=True))}
        recorder, buffers = CommandRecorder(scope=Scope(self._family, values)), iter(arguments)
        self._attempts += 1
        if self._attempts > thresholds.MAX_RECORDINGS:
            recorder.refuse("its backward pass has been recorded too often")

        def given(seed: Array, shape: Shape) -> Array:
            recorder.add_argument(storage := Storage(seed.device, next(buffers), math.prod(shape)), seed.dtype)
            return Array(storage, seed.dtype, shape, dense_strides(shape))

        with recorder.recording():
            for storage, dtype in self._residuals:
                storage.data = next(buffers)
                recorder.add_argument(storage, dtype)
            own = [seed and given(seed, shape) for seed, shape in zip(seeds, self._shapes, strict=True)]
            flow = (self._roots, own, self._leaves, self._since)
            observer = EffectsOnly()  # a Function's own backward may have an effect
            follows = self._follows and recorder.refusal is None
            gradients: Gradients = observed(observer, gradients_between, flow) if follows else gradients_between(*flow)
            results = recorder.as_results([gradient for gradient in gradients if gradient is not None])
            is_present = [gradient is not None for gradient in gradients]
            if recorder.refusal is not None or observer.first_effect() is not None:
                self._attempts = thresholds.MAX_RECORDINGS
            else:
                buffer = CommandBuffer(recorder, recorder.results(results), inherited=self._inherited)
                self._recorded.setdefault(signature, []).append(_Recorded(buffer, is_present))
            arrays = iter(recorder.released(results))
        return [next(arrays) if present else None for present in is_present]

"""Replays a recording: each run of kernels as one CUDA graph.

A library's call stays outside, between two graphs: CuPy refuses cuBLAS while a stream is capturing, and cuDNN's
workspace may move. So do the copies of arguments and results, whose addresses differ from call to call.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

from rnnx.backends.array import Array, Storage, dense_strides
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.cuda.card import Card, pointer
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime.recording import Command, Input, Launch


def _run_each(commands: Sequence[Command]) -> None:
    for command in commands:
        command()


def _as_graphs(card: Card, commands: Sequence[Command]) -> list[Command]:
    """The commands with each run of kernels replaced by one graph. The card must be active when they run."""
    grouped: list[Command] = []
    for are_kernels, run in itertools.groupby(commands, lambda command: isinstance(command, Launch)):
        if are_kernels:
            graph = card.capture(functools.partial(_run_each, list(run)))
            grouped.append(graph.launch)
        else:
            grouped += run
    return grouped


def _bytes(array: Array) -> int:
    return array.size * array.dtype.itemsize


class Replay:
    def __init__(
        self,
        device: KernelDevice,
        card: Card,
        commands: Sequence[Command],
        inputs: Sequence[Input],
        outputs: Sequence[Array],
    ) -> None:
        self._device, self._card, self._inputs = device, card, inputs
        self._recorded = commands  # which keep alive the memory whose addresses the graphs hold
        self._outputs = [(output, pointer(output), _bytes(output)) for output in outputs]

    @functools.cached_property
    def _commands(self) -> Sequence[Command]:
        """The graphs are captured at the first replay, since many recordings are never replayed."""
        try:
            return _as_graphs(self._card, self._recorded)
        except DeviceError as error:
            warnings.warn(f"{error}. It replays these kernels one by one, which is slower.", stacklevel=2)
            return self._recorded

    def _copy_in(self, source: Array, target: Array) -> None:
        if source.contiguous:
            target.storage.data.copy_from_device_async(pointer(source), _bytes(target))
        else:
            self._device.assign(target, source)

    def _copy_out(self, output: Array, start: Any, size_bytes: int) -> Array:
        """Each result has its own memory, so that keeping a loss does not keep the gradients alive."""
        memory = self._card.cupy.cuda.alloc(size_bytes or 1)
        memory.copy_from_device_async(start, size_bytes)
        return Array(
            Storage(self._device, memory, output.size), output.dtype, output.shape, dense_strides(output.shape)
        )

    def __call__(self, sources: Sequence[Any]) -> list[Array]:
        commands, uploads, copies = self._commands, [], []
        for (array, from_host), source in zip(self._inputs, sources, strict=True):
            if from_host:
                uploads.append((array.storage.data, source.astype(array.dtype, copy=False)))
            else:
                copies.append((source, array))
        self._card.copy_in(uploads)
        with self._card.active("replay a recording"):
            for source, target in copies:
                self._copy_in(source, target)
            _run_each(commands)
            return [self._copy_out(*output) for output in self._outputs]

"""A recording that owns no working memory: each run is on new arrays, and takes its temporaries from the device's pool.

So, unlike a replay, it copies nothing in or out, and the results of many runs can be alive at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

from rnnx.backends.array import Array, DType, Shape, Storage
from rnnx.backends.runtime.recording import Launch, Recorder
from rnnx.backends.runtime.reuse import reuse_buffers


class _View(NamedTuple):
    buffer: int
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int


def obstacle(recorder: Recorder, results: Sequence[Array]) -> str | None:
    """Why a recording with these results cannot be a command buffer, or None if it can."""
    if recorder.refusal:
        return recorder.refusal.reason
    if recorder.guards or recorder.checks:
        return "the host must check something before each run"
    if recorder.written:
        return "it writes to an array in place"
    if not all(isinstance(command, Launch) for command in recorder.commands):
        return "it calls a library"
    if any(array is not None for array, _ in recorder.feeds):
        return "it uploads new data at each run"
    if not results or any(id(result.storage.data) not in recorder.temporaries for result in results):
        return "it does not compute all its results itself"
    return None


class CommandBuffer:
    """The launches of a recording that has no `obstacle`, as a function from arrays to arrays.

    Each run's arguments must have the recorded shapes, strides and offsets, and share storages in the same way.
    Parameters must be the very same arrays, since the launches read their packed weights.
    """

    def __init__(self, recorder: Recorder, arguments: Sequence[Array], results: Sequence[Array]) -> None:
        self._device = results[0].device
        self._effects = [effect for _, effect in recorder.feeds]
        self._packings = list(recorder.packings)

        # Buffers are numbered: first the arguments', then the temporaries in the order of their allocation.
        temporaries = recorder.temporaries
        numbers = {id(array.storage.data): number for number, array in enumerate(arguments)}
        numbers.update((key, number) for number, key in enumerate(temporaries, len(arguments)))
        self.views = [_View(numbers[id(r.storage.data)], r.dtype, r.shape, r.strides, r.offset) for r in results]
        self._result_sizes = {numbers[id(result.storage.data)]: result.storage.size for result in results}

        scratch_bytes = {
            key: size * dtype.itemsize
            for key, (_, size, dtype) in temporaries.items()
            if numbers[key] not in self._result_sizes
        }
        launches = cast(Sequence[Launch], reuse_buffers(recorder.commands, scratch_bytes)[0])
        unused = scratch_bytes.keys() - {id(argument) for launch in launches for argument in launch.arguments}
        self._allocations = [None if key in unused else (size, dtype) for key, (_, size, dtype) in temporaries.items()]
        self._launch = self._device.relocated(launches, numbers)

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        device, allocate = self._device, self._device.allocate
        buffers = [array.storage.data for array in arguments]
        buffers += [request and allocate(*request) for request in self._allocations]
        for effect in self._effects:
            effect()
        for packing in self._packings:
            packing.refresh()
        self._launch(buffers)
        storages = {number: Storage(device, buffers[number], size) for number, size in self._result_sizes.items()}
        return [Array(storages[n], dtype, shape, strides, offset) for n, dtype, shape, strides, offset in self.views]

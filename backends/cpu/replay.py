"""A recording as one block of launches, which one call of C runs: copies in, the kernels, and copies out."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array, Shape, Storage, dense_strides
from rnnx.backends.cpu.launches import HEADER_WORDS, Run, layout
from rnnx.backends.cpu.memory import Pool
from rnnx.backends.device import Device
from rnnx.backends.runtime.recording import Input, Launch
from rnnx.backends.thresholds import cpu as thresholds

_COPY = layout([None, None, np.int64])  # pool.c's copy_bytes: to, from and how many
_TO, _FROM = HEADER_WORDS, HEADER_WORDS + 1


def _address(array: Array) -> int:
    return int(array.storage.data.address + array.offset * array.dtype.itemsize)


def _in_calls(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Groups launches into calls of C, between which Python sees Ctrl-C."""
    calls: list[list[Launch]] = [[]]
    seconds = 0.0
    for launch in launches:
        if seconds > thresholds.MAX_REPLAY_CALL_SECONDS:
            calls.append([])
            seconds = 0.0
        calls[-1].append(launch)
        seconds += launch.seconds
    return calls


class NativeRelocated:
    """Encoded launches with blanks for some addresses. Python would run between them with cold caches."""

    def __init__(self, run: Run, launches: Sequence[Launch], numbers: Mapping[int, int]) -> None:
        self._run = run
        self._held = [x for launch in launches for x in launch.arguments if id(x) not in numbers]
        self._calls: list[tuple[bytes, list[tuple[int, int]], int]] = []  # a block, its blanks, and its launches
        for together in _in_calls(launches):
            block, blanks = b"", []
            for launch in together:
                first = len(block) // 8 + HEADER_WORDS - 1  # the word of the number of groups, which comes first
                blanks += [(word, numbers[id(x)]) for word, x in enumerate(launch.arguments, first) if id(x) in numbers]
                block += launch.kernel.encode(*launch.arguments)
            self._calls.append((block, blanks, len(together)))

    def __call__(self, buffers: Sequence[Any]) -> None:
        for block, blanks, count in self._calls:
            words = memoryview(bytearray(block)).cast("q")
            for word, number in blanks:
                words[word] = buffers[number].address
            self._run(words.tobytes(), count)


class NativeReplay:
    """Python is most of a small step's time, so `__init__` does all that it can and `__call__` very little."""

    def __init__(
        self,
        device: Device,
        pool: Pool,
        run: Run,
        copy_bytes: int,
        launches: Sequence[Launch],
        inputs: Sequence[Input],
        outputs: Sequence[Array],
    ) -> None:
        self._device, self._take, self._run = device, pool.take, run
        self._copy_bytes = copy_bytes  # the address of pool.c's function
        self._held = launches, inputs, outputs  # the block has only their addresses
        self._block = bytearray()
        self._call_bounds = [[0, 0]]  # for each call, its first byte and its number of launches

        self._from_host: list[tuple[int, NDArray[Any]]] = []  # an input's number, and a view of it
        self._from_device: list[tuple[int, int, Shape]] = []  # its number, the word for its source, and its strides
        for number, (array, from_host) in enumerate(inputs):
            if from_host:
                self._from_host.append((number, np.ndarray(array.shape, array.dtype, array.storage.data.memory)))
            else:
                self._from_device.append((number, self._add_copy(array, _address(array), 0) + _FROM, array.strides))
        for number, together in enumerate(_in_calls(launches)):
            if number:
                self._call_bounds.append([len(self._block), 0])
            for launch in together:
                self._add(launch.kernel.encode(*launch.arguments))
        self._outputs = []
        for array in outputs:
            word, size_bytes = self._add_copy(array, 0, _address(array)) + _TO, array.size * array.dtype.itemsize
            room = pool.rounded(max(size_bytes, 1))
            self._outputs.append((word, room, array.size, array.dtype, array.shape, dense_strides(array.shape)))

        self._words = memoryview(self._block).cast("q")
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._block)) if self._block else 0
        self._calls = [(ctypes.c_void_p(start + first), count) for first, count in self._call_bounds]

    def _add(self, launch: bytes) -> int:
        """Returns the number of its first word."""
        self._block += launch
        self._call_bounds[-1][1] += 1
        return (len(self._block) - len(launch)) // 8

    def _add_copy(self, array: Array, to: int, source: int) -> int:
        return self._add(_COPY.pack(self._copy_bytes, 3, 1, to, source, array.size * array.dtype.itemsize))

    def __call__(self, sources: Sequence[Any]) -> list[Array]:
        device, words, copies, results = self._device, self._words, [], []
        for number, view in self._from_host:
            view[...] = sources[number]
        for number, word, strides in self._from_device:
            source = sources[number]
            if source.strides != strides:
                copies.append(source := device.dense(source))
            words[word] = source.storage.data.address + source.offset * source.dtype.itemsize
        for word, room, size, dtype, shape, strides in self._outputs:
            try:
                buffer = self._take(room)
            except MemoryError:
                buffer = device.allocate(size, dtype)  # for its message
            words[word] = buffer.address
            results.append(Array(Storage(device, buffer, size), dtype, shape, strides, 0))
        for first, count in self._calls:
            self._run(first, count)
        return results

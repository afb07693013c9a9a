"""A recording that owns no working memory: each run is on new arrays, and takes its temporaries from the device's pool.

So, unlike a replay, it copies nothing in or out, and the results of many runs can be alive at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

from rnnx.backends.array import Array, DType, Shape, Storage
from rnnx.backends.runtime.recording import Launch, Recorder
from rnnx.backends.runtime.reuse import sharing_memory


class _View(NamedTuple):
    buffer: int
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int


class Routine:
    """It is right for arguments with the recorded ones' shapes, strides and offsets, that share storages as those did.

    Parameters must be the very same, since their packed forms are a part of it.
    """

    @staticmethod
    def of(recorder: Recorder, arguments: Sequence[Array], results: Sequence[Array]) -> Routine | None:
        """None unless the recorded function only launched kernels, wrote to nothing older, and made all its results."""
        launches = [command for command in recorder.commands if isinstance(command, Launch)]
        if recorder.refusal or recorder.guards or recorder.checks or recorder.written:
            return None
        if len(launches) < len(recorder.commands) or any(array is not None for array, _ in recorder.feeds):
            return None
        if not results or any(id(result.storage.data) not in recorder.temporaries for result in results):
            return None
        return Routine(recorder, launches, arguments, results)

    def __init__(
        self, recorder: Recorder, launches: Sequence[Launch], arguments: Sequence[Array], results: Sequence[Array]
    ) -> None:
        self._device = results[0].device
        self._effects = [effect for _, effect in recorder.feeds]
        self._preparations = list(recorder.preparations)

        # A buffer goes by number: first those of the arguments, then those that were made, in their order.
        made = recorder.temporaries
        numbers = {id(array.storage.data): number for number, array in enumerate(arguments)}
        numbers.update((buffer, number) for number, buffer in enumerate(made, len(arguments)))
        self.views = [_View(numbers[id(r.storage.data)], r.dtype, r.shape, r.strides, r.offset) for r in results]
        self._sizes = {view.buffer: result.storage.size for view, result in zip(self.views, results, strict=True)}

        passing = {
            key: size * dtype.itemsize for key, (_, size, dtype) in made.items() if numbers[key] not in self._sizes
        }
        shared = cast(Sequence[Launch], sharing_memory(launches, passing)[0])
        idle = passing.keys() - {id(argument) for launch in shared for argument in launch.arguments}
        self._made = [None if key in idle else (size, dtype) for key, (_, size, dtype) in made.items()]
        self._launch = self._device.relocated(shared, numbers)

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        device, allocate = self._device, self._device.allocate
        buffers = [array.storage.data for array in arguments] + [form and allocate(*form) for form in self._made]
        for effect in self._effects:
            effect()
        for preparation in self._preparations:
            preparation.refresh()
        self._launch(buffers)
        storages = {number: Storage(device, buffers[number], size) for number, size in self._sizes.items()}
        return [Array(storages[n], dtype, shape, strides, offset) for n, dtype, shape, strides, offset in self.views]

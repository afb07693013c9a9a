"""A recording that owns no working memory: each run is on new arrays, and makes and frees others as a plain call does.

So, unlike a replay, it copies nothing in or out, and the results of many runs can be alive at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnx.backends.array import Array, DType, Shape, Storage
from rnnx.backends.recording import Launch, Recorder


class _Step(NamedTuple):
    """One launch. Buffers go by number: first those of the arguments, then those that the run makes."""

    made: list[tuple[int, int, DType]]  # before it, each with its size
    kernel: Any
    arguments: list[Any]
    places: list[tuple[int, int]]  # among the arguments, and the buffer that goes there
    freed: list[int]  # after it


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
        is_plain = not (recorder.refusal or recorder.guards or recorder.checks or recorder.written)
        is_fed = any(array is not None for array, _ in recorder.feeds)
        launches = [command for command in recorder.commands if isinstance(command, Launch)]
        makes_results = all(id(result.storage.data) in recorder.temporaries for result in results)
        if (
            not (is_plain and makes_results and launches and results)
            or is_fed
            or len(launches) < len(recorder.commands)
        ):
            return None
        return Routine(recorder, launches, arguments, results)

    def __init__(
        self, recorder: Recorder, launches: Sequence[Launch], arguments: Sequence[Array], results: Sequence[Array]
    ) -> None:
        self._device = results[0].device
        self._effects = [effect for _, effect in recorder.feeds]
        self._preparations = list(recorder.preparations)

        numbers = {id(array.storage.data): number for number, array in enumerate(arguments)}
        numbers.update((buffer, number) for number, buffer in enumerate(recorder.temporaries, len(arguments)))
        self._blanks = [None] * len(recorder.temporaries)
        self.views = [_View(numbers[id(r.storage.data)], r.dtype, r.shape, r.strides, r.offset) for r in results]
        self._sizes = {view.buffer: result.storage.size for view, result in zip(self.views, results, strict=True)}

        self._steps = [self._step(launch, numbers) for launch in launches]
        for buffer, (_, size, dtype) in recorder.temporaries.items():
            number = numbers[buffer]
            users = [step for step in self._steps if any(number == used for _, used in step.places)] or self._steps
            users[0].made.append((number, size, dtype))
            if number not in self._sizes:
                users[-1].freed.append(number)

    @staticmethod
    def _step(launch: Launch, numbers: dict[int, int]) -> _Step:
        places = [(place, numbers[id(x)]) for place, x in enumerate(launch.arguments) if id(x) in numbers]
        return _Step([], launch.kernel, [None if id(x) in numbers else x for x in launch.arguments], places, [])

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        device, allocate = self._device, self._device.allocate
        buffers = [array.storage.data for array in arguments] + self._blanks
        for effect in self._effects:
            effect()
        for preparation in self._preparations:
            preparation.refresh()
        for made, kernel, template, places, freed in self._steps:
            for number, size, dtype in made:
                buffers[number] = allocate(size, dtype)
            filled = template.copy()
            for place, number in places:
                filled[place] = buffers[number]
            kernel(*filled)
            filled.clear()
            for number in freed:
                buffers[number] = None
        storages = {number: Storage(device, buffers[number], size) for number, size in self._sizes.items()}
        return [Array(storages[n], dtype, shape, strides, offset) for n, dtype, shape, strides, offset in self.views]

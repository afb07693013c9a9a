"""One step of a cell that is not fused, recorded so that the call's other steps need none of its Python.

A recording lasts for one call, in which nothing but the input and the state changes. So, unlike a captured function's,
it has no conditions but the branches that the step took.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from rnnx._core import Tensor
from rnnx._core.autograd import gradients_of, record, record_many
from rnnx._core.convert import on_host
from rnnx._core.mirror import Origin
from rnnx._engine.inputs import Inputs, each, named
from rnnx._engine.layout import Index
from rnnx._engine.step_scope import CallScope, Draw, Step, StepScope
from rnnx._observe.locations import Location
from rnnx._observe.observer import Observer
from rnnx._observe.tracer import observed
from rnnx.backends.array import Array, Storage, next_serial
from rnnx.backends.runtime.recording import Input, Recorder, Replay, recorded_by, unrecorded

_MOST_BYTES = 256 << 20
_MOST_BYTES_TO_A_LAUNCH = 512 << 10  # with more, computing a step again costs more than its Python

Gradients = Callable[[Sequence[Array], Sequence[Array]], list[Array | None]]  # from a step's sources and its seeds


class _Observer(Recorder):
    """With its watcher, it finds what the step takes from outside, and refuses any effect."""

    def __init__(self, forward: _Observer | None = None) -> None:
        """That of a backward pass is given the step's own."""
        super().__init__(None, _MOST_BYTES)
        self._forward = forward
        self.since = next_serial()
        self.watcher = _Watcher(self)
        self.learning: dict[int, Tensor] = {}  # from outside, by the id of where their gradients go
        self.read: dict[Storage, Array] = {}  # all the memory from outside
        self.branches: list[tuple[Array, Any]] = []  # what the host read, and its value
        self.checks_ids = False

    def is_constant(self, array: Array) -> bool:
        """Whether it is the same at every step."""
        storage = array.storage
        if storage in self.born:
            return storage in self.uploaded
        return self._forward.is_constant(array) if self._forward else storage.serial < self.since

    def note_read(self, array: Array, values: NDArray[Any]) -> None:
        if self.is_constant(array):
            return
        if array.size == 1 and array.dtype.kind != "f":
            self.branches.append((array, values.item()))
        else:
            super().note_read(array, values)

    def is_repeatable(self) -> bool:
        # A step that has taken the wrong branch goes on to its end, and must not report ids that it never looks up.
        strays = self.branches and self.checks_ids
        return not (self.refusal or self.written or strays) and len(self.feeds) == len(self.tallies)


class _Watcher:
    def __init__(self, observer: _Observer) -> None:
        self._observer = observer

    def _note_array(self, array: Array) -> None:
        if array.storage.serial < self._observer.since:
            self._observer.read[array.storage] = array

    def note_use(self, tensor: Tensor) -> None:
        self._note_array(tensor._array)
        if tensor._requires_grad and (tensor._origin is None or tensor._origin[0].serial < self._observer.since):
            self._observer.learning[id(tensor._origin or tensor)] = tensor

    def note_operation(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        for tensor in inputs:
            self.note_use(tensor)

    def note_check(self, check: Callable[..., bool], *origins: Origin | None) -> None:
        for origin in filter(None, origins):
            self._note_array(origin.array)
        self._observer.checks_ids = True

    def note_structure(self, tensor: Tensor) -> NDArray[Any]:
        if not self._observer.is_constant(tensor._array):
            self._observer.refuse("its values decide a shape")
        self.note_use(tensor)
        with unrecorded():
            return on_host(tensor)

    def note_write(self, owner: Any, name: str) -> None:
        is_new_constant = name == "_requires_grad" and owner._array.storage in self._observer.born
        if not is_new_constant or owner._requires_grad:
            self._observer.refuse("it sets an attribute")

    def gradient(self, tensor: Tensor) -> Any:
        self._observer.refuse("it reads a gradient")
        return tensor._grad

    def attribute(self, module: Any, name: str) -> Any:
        return object.__getattribute__(module, name)

    def note_node(self, serial: int) -> None: ...
    def pass_on_write(self, storage: Storage) -> None: ...


class _EffectsOnly(Observer):
    """What a step reads needs no guards for the length of one call."""

    def guard(self, location: Location, value: Any) -> None: ...
    def read_contents(self, holder: Any, as_data: bool = False) -> None: ...


class _RecordedScope(StepScope):
    """Its noise is made outside the recording, of which it is an input."""

    def __init__(self, call: CallScope, positions: Index, state: Tensor) -> None:
        super().__init__(call, positions, state)
        self.draws: list[tuple[Draw, Array]] = []

    def drawn(self, draw: Callable[[], Draw]) -> Tensor:
        with unrecorded():
            drawn = draw()
            noise = drawn.at(self.positions)
        self.draws.append((drawn, noise._array))
        return noise


def _own_copy(tensor: Tensor) -> Tensor:
    return record(tensor.device.copy(tensor._array), [tensor], lambda g: [g])


class StepRecording:
    """Making one runs a step. Unless it `is_repeatable`, `results` are that step's, with an ordinary graph."""

    def __init__(self, step: Step, call: CallScope, positions: Index, x: Inputs, states: Sequence[Tensor]) -> None:
        self._device = states[0].device
        python, scope = _EffectsOnly(), _RecordedScope(call, positions, states[0])
        x, states = each(_own_copy, x), [_own_copy(state) for state in states]
        self._given = [*named(x).values(), *states]
        self._observer = observer = _Observer()
        for tensor in self._given:
            observer.note_birth(tensor._array)
        with recorded_by(observer):
            self.results = [scope.enter(result) for result in observed(python, scope.run, (step, x, states))]
            self._outputs = [self._device.dense(result._array) for result in self.results]
        observer.watcher = None  # which would be a cycle

        for tensor in self._given:
            observer.read.pop(tensor._array.storage, None)
            observer.learning.pop(id(tensor._origin), None)
        self._outside = [*observer.learning.values(), *map(Tensor._wrap, observer.read.values())]
        self._draws = [draw for draw, _ in scope.draws]
        sources = [*(tensor._array for tensor in self._given), *(noise for _, noise in scope.draws)]
        self._inputs = [Input(array, from_host=False) for array in sources]
        self._gradients: dict[tuple[bool, ...], Gradients] = {}  # by which outputs have one

        size_bytes = observer.size_bytes + sum(array.size * array.dtype.itemsize for array in observer.read.values())
        pays = size_bytes <= _MOST_BYTES_TO_A_LAUNCH * len(observer.commands)
        self.is_repeatable = pays and observer.is_repeatable() and python.first_effect() is None
        self.checks_ids = observer.checks_ids

    def _replay_of(self, observers: Sequence[_Observer], inputs: Sequence[Input], outputs: Sequence[Array]) -> Replay:
        run = self._device.replay([command for each in observers for command in each.commands], inputs, outputs)

        def replay(sources: Sequence[Array]) -> list[Array]:
            for observer in observers:
                for count in observer.tallies:
                    count()
            return run(sources)

        return replay

    @functools.cached_property
    def _forward(self) -> Replay:
        branches = [array for array, _ in self._observer.branches]
        return self._replay_of([self._observer], self._inputs, [*self._outputs, *branches])

    def replay(self, positions: Index, given: Sequence[Tensor]) -> list[Tensor] | None:
        """Another step, as one node of the graph; or None if it takes another branch."""
        sources = [*(tensor._array for tensor in given), *(draw.at(positions)._array for draw in self._draws)]
        arrays = self._forward(sources)
        outputs, branches = arrays[: len(self._outputs)], arrays[len(self._outputs) :]
        for array, (_, taken) in zip(branches, self._observer.branches, strict=True):
            if self._device.read(array).item() != taken:
                return None
        results = record_many(outputs, [*given, *self._outside], functools.partial(self._backward, sources))
        return [new if old._requires_grad else new.detach() for new, old in zip(results, self.results, strict=True)]

    def _backward(self, sources: Sequence[Array], *seeds: Array | None) -> list[Array | None]:
        seeded, present = tuple(seed is not None for seed in seeds), [seed for seed in seeds if seed is not None]
        if seeded not in self._gradients:
            found, self._gradients[seeded] = self._record_gradients(seeded, sources, present)
            return found
        return self._gradients[seeded](sources, present)

    def _flow(self, seeded: Sequence[bool], sources: Sequence[Array], seeds: Sequence[Array]) -> tuple[Any, _Observer]:
        """Through the recorded step's own graph, once its memory holds this step's values."""
        self._forward(sources)
        roots = [root for root, has_seed in zip(self.results, seeded, strict=True) if has_seed]
        observer = _Observer(self._observer)
        for seed in seeds:
            observer.note_birth(seed)
        with recorded_by(observer):
            found = gradients_of(roots, seeds, [*self._given, *self._outside], within=self._observer.since)
            found = [array and self._device.dense(array) for array in found]
        observer.watcher = None
        return found, observer

    def _record_gradients(
        self, seeded: Sequence[bool], sources: Sequence[Array], seeds: Sequence[Array]
    ) -> tuple[list[Array | None], Gradients]:
        """This step's, and what gives any other's: it computes the step again, and then goes back through it."""
        python, seeds = _EffectsOnly(), [self._device.copy(seed) for seed in seeds]
        found, observer = observed(python, self._flow, (seeded, sources, seeds))
        if observer.branches or not observer.is_repeatable() or python.first_effect():  # in a Function's own backward
            return found, lambda sources, seeds: self._flow(seeded, sources, seeds)[0]

        inputs = [*self._inputs, *(Input(seed, from_host=False) for seed in seeds)]
        replay = self._replay_of([self._observer, observer], inputs, list(filter(None, found)))

        def gradients(sources: Sequence[Array], seeds: Sequence[Array]) -> list[Array | None]:
            arrays = iter(replay([*sources, *seeds]))
            return [array and next(arrays) for array in found]

        return [array and self._device.copy(array) for array in found], gradients

"""Records the kernels of one step of a cell that is not fused, and replays them for the call's other steps.

A recording lasts for one call, in which only the input and the state change. So, unlike a captured function, it needs
no guards except on the branches that the step took.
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
from rnnx.backends.thresholds import host as thresholds

Gradients = Callable[[Sequence[Array], Sequence[Array]], list[Array | None]]  # from a step's sources and its seeds


class _StepRecorder(Recorder):
    """Records a step, or its backward pass. A read of one integer or boolean is taken for a branch."""

    def __init__(self, forward: _StepRecorder | None = None) -> None:
        """The recorder of a backward pass is given the `forward` one."""
        super().__init__(None, thresholds.RECORDING_MAX_BYTES)
        self._forward = forward
        self.since = next_serial()
        self.watcher = _OutsideReads(self)
        self.needing_gradients: dict[int, Tensor] = {}  # made before the step, by the id of their graph's edge
        self.read: dict[Storage, Array] = {}  # all the older memory that the step read
        self.branches: list[tuple[Array, Any]] = []  # what the host read, and its value
        self.checks_ids = False

    def is_constant(self, array: Array) -> bool:
        """Whether it is the same at every step."""
        storage = array.storage
        if storage in self.allocated:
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
        may_report_wrongly = self.branches and self.checks_ids
        has_host_effects = len(self.feeds) > len(self.bookkeeping)
        return not (self.refusal or self.written or may_report_wrongly or has_host_effects)


class _OutsideReads:
    """A step's `context.Watcher`. It lists the older tensors that the step reads, and refuses any write."""

    def __init__(self, recorder: _StepRecorder) -> None:
        self._recorder = recorder

    def _note_array(self, array: Array) -> None:
        if array.storage.serial < self._recorder.since:
            self._recorder.read[array.storage] = array

    def note_use(self, tensor: Tensor) -> None:
        self._note_array(tensor._array)
        if tensor._requires_grad and (tensor._origin is None or tensor._origin[0].serial < self._recorder.since):
            self._recorder.needing_gradients[id(tensor._origin or tensor)] = tensor

    def note_operation(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        for tensor in inputs:
            self.note_use(tensor)

    def note_check(self, check: Callable[..., bool], *origins: Origin | None) -> None:
        for origin in filter(None, origins):
            self._note_array(origin.array)
        self._recorder.checks_ids = True

    def note_structure(self, tensor: Tensor) -> NDArray[Any]:
        if not self._recorder.is_constant(tensor._array):
            self._recorder.refuse("its values decide a shape")
        self.note_use(tensor)
        with unrecorded():
            return on_host(tensor)

    def note_write(self, owner: Any, name: str) -> None:
        is_new_constant = name == "_requires_grad" and owner._array.storage in self._recorder.allocated
        if not is_new_constant or owner._requires_grad:
            self._recorder.refuse("it sets an attribute")

    def gradient(self, tensor: Tensor) -> Any:
        self._recorder.refuse("it reads a gradient")
        return tensor._grad

    def attribute(self, module: Any, name: str) -> Any:
        return object.__getattribute__(module, name)

    def note_node(self, serial: int) -> None: ...
    def pass_on_write(self, storage: Storage) -> None: ...


class _EffectsOnly(Observer):
    """Follows a step's Python for its effects. What the step reads cannot change during one call, so needs no guard."""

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
    """The constructor runs and records a step. If that is not `is_repeatable`, use its `results` as they are."""

    def __init__(self, step: Step, call: CallScope, positions: Index, x: Inputs, states: Sequence[Tensor]) -> None:
        self._device = states[0].device
        observer, scope = _EffectsOnly(), _RecordedScope(call, positions, states[0])
        x, states = each(_own_copy, x), [_own_copy(state) for state in states]
        self._given = [*named(x).values(), *states]
        self._recorder = recorder = _StepRecorder()
        for tensor in self._given:
            recorder.note_allocation(tensor._array)
        with recorded_by(recorder):
            self.results = [scope.enter(result) for result in observed(observer, scope.run, (step, x, states))]
            self._outputs = [self._device.dense(result._array) for result in self.results]
        recorder.watcher = None  # which would be a cycle

        for tensor in self._given:
            recorder.read.pop(tensor._array.storage, None)
            recorder.needing_gradients.pop(id(tensor._origin), None)
        self._outside = [*recorder.needing_gradients.values(), *map(Tensor._wrap, recorder.read.values())]
        self._draws = [draw for draw, _ in scope.draws]
        sources = [*(tensor._array for tensor in self._given), *(noise for _, noise in scope.draws)]
        self._inputs = [Input(array, from_host=False) for array in sources]
        self._gradients: dict[tuple[bool, ...], Gradients] = {}  # by which outputs have one

        size_bytes = recorder.size_bytes + sum(array.size * array.dtype.itemsize for array in recorder.read.values())
        is_faster = size_bytes <= thresholds.STEP_REPLAY_MAX_BYTES_PER_LAUNCH * len(recorder.commands)
        self.is_repeatable = is_faster and recorder.is_repeatable() and observer.first_effect() is None
        self.checks_ids = recorder.checks_ids

    def _replay_of(
        self, recorders: Sequence[_StepRecorder], inputs: Sequence[Input], outputs: Sequence[Array]
    ) -> Replay:
        run = self._device.replay([command for each in recorders for command in each.commands], inputs, outputs)

        def replay(sources: Sequence[Array]) -> list[Array]:
            for recorder in recorders:
                for count in recorder.bookkeeping:
                    count()
            return run(sources)

        return replay

    @functools.cached_property
    def _forward(self) -> Replay:
        branches = [array for array, _ in self._recorder.branches]
        return self._replay_of([self._recorder], self._inputs, [*self._outputs, *branches])

    def replay(self, positions: Index, given: Sequence[Tensor]) -> list[Tensor] | None:
        """Replays another step as one node of autograd. Returns None if that step takes another branch."""
        sources = [*(tensor._array for tensor in given), *(draw.at(positions)._array for draw in self._draws)]
        arrays = self._forward(sources)
        outputs, branches = arrays[: len(self._outputs)], arrays[len(self._outputs) :]
        for array, (_, taken) in zip(branches, self._recorder.branches, strict=True):
            if self._device.read(array).item() != taken:
                return None
        results = record_many(outputs, [*given, *self._outside], functools.partial(self._backward, sources))
        return [new if old._requires_grad else new.detach() for new, old in zip(results, self.results, strict=True)]

    def _backward(self, sources: Sequence[Array], *seeds: Array | None) -> list[Array | None]:
        seeded = tuple(seed is not None for seed in seeds)
        present = [seed for seed in seeds if seed is not None]
        if seeded not in self._gradients:
            gradients, self._gradients[seeded] = self._record_gradients(seeded, sources, present)
            return gradients
        return self._gradients[seeded](sources, present)

    def _backpropagate(
        self, seeded: Sequence[bool], sources: Sequence[Array], seeds: Sequence[Array]
    ) -> tuple[Any, _StepRecorder]:
        """Puts this step's values in the recorded step's memory, and runs backward through its graph."""
        self._forward(sources)
        roots = [root for root, has_seed in zip(self.results, seeded, strict=True) if has_seed]
        recorder = _StepRecorder(self._recorder)
        for seed in seeds:
            recorder.note_allocation(seed)
        with recorded_by(recorder):
            gradients = gradients_of(roots, seeds, [*self._given, *self._outside], within=self._recorder.since)
            gradients = [array and self._device.dense(array) for array in gradients]
        recorder.watcher = None
        return gradients, recorder

    def _record_gradients(
        self, seeded: Sequence[bool], sources: Sequence[Array], seeds: Sequence[Array]
    ) -> tuple[list[Array | None], Gradients]:
        """This step's gradients, and a function that replays both passes to give any other step's."""
        observer, seeds = _EffectsOnly(), [self._device.copy(seed) for seed in seeds]
        gradients, recorder = observed(observer, self._backpropagate, (seeded, sources, seeds))
        # A Function's own backward may branch, or have an effect.
        if recorder.branches or not recorder.is_repeatable() or observer.first_effect():
            return gradients, lambda sources, seeds: self._backpropagate(seeded, sources, seeds)[0]

        inputs = [*self._inputs, *(Input(seed, from_host=False) for seed in seeds)]
        replay = self._replay_of([self._recorder, recorder], inputs, list(filter(None, gradients)))

        def replay_gradients(sources: Sequence[Array], seeds: Sequence[Array]) -> list[Array | None]:
            arrays = iter(replay([*sources, *seeds]))
            return [array and next(arrays) for array in gradients]

        return [array and self._device.copy(array) for array in gradients], replay_gradients

"""Runs a call that has come before as two routines, forward and backward, without the Python that planned them.

In a small training step that Python takes as long as the kernels. The results are the plain call's, bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._engine.bound import Arrays, Backward, Bound, as_node
from rnnx._engine.layout import Layout
from rnnx._engine.stacked import Results
from rnnx._jit.auto_replay import kept_for
from rnnx.backends.array import Array
from rnnx.backends.device import Device
from rnnx.backends.runtime import precision, recording
from rnnx.backends.runtime.command_buffer import Routine
from rnnx.backends.runtime.recording import Recorder

Piece = Callable[[Layout, list[Tensor], Arrays], Arrays]

_MOST_BYTES = 24 << 20  # of a call's positions; with more, Python is a small part of it
_MOST_MADE_BYTES = 128 << 20  # by a pass, all of which stay until it has been recorded
_MOST_ENTRIES = 16
_MOST_SEEN = 64
_FREE_RECORDINGS = 16
_RUNS_TO_A_RECORDING = 4


class _Sparse(NamedTuple):
    """A routine for a function of which some results are None."""

    routine: Routine
    present: list[bool]

    @staticmethod
    def of(recorder: Recorder, arguments: Arrays, results: Arrays) -> _Sparse | None:
        routine = Routine.of(recorder, _given(arguments), _given(results))
        return None if routine is None else _Sparse(routine, [result is not None for result in results])

    def __call__(self, arguments: Arrays) -> Arrays:
        results = iter(self.routine(_given(arguments)))
        return [next(results) if present else None for present in self.present]


class _Entry(NamedTuple):
    forward: Routine  # its results are the output and the final states, and then what is saved
    backward: dict[Hashable, _Sparse]  # by the forms of the seeds, which follow the other's arguments and results


class _Repertoire:
    """One module's routines. It records only what comes again, and only as often as that has paid."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Any] = {}  # an _Entry or a _Sparse, or None where a call cannot be a routine
        self.runs = 0
        self._seen: set[Hashable] = set()
        self._recordings = 0

    def is_worth_recording(self, key: Hashable) -> bool:
        if key in self.entries or self._recordings >= _FREE_RECORDINGS + self.runs // _RUNS_TO_A_RECORDING:
            return False
        if key not in self._seen:
            self._seen = {key, *self._seen} if len(self._seen) < _MOST_SEEN else {key}
            return False
        self._recordings += 1
        return True

    def add(self, key: Hashable, entry: _Entry | _Sparse | None) -> None:
        self.entries = {**dict(list(self.entries.items())[1 - _MOST_ENTRIES :]), key: entry}


def _movable(array: Array | None) -> Array | None:
    """Data whose launches depend on its shape and strides alone: not on where a slice begins, or on a packed form."""
    if array is None or not (array.offset or array.storage.cache is not None):
        return array
    device: Device = array.device
    return device.copy(array)


def _forms(arrays: Arrays) -> Hashable:
    """All of them that decides what is launched, and which share a storage. A parameter goes by its identity."""
    numbers: dict[Any, int] = {}
    forms: list[Any] = [precision.level]
    for array in arrays:
        if array is None:
            forms.append(None)
            continue
        storage = array.storage
        home = storage.device if storage.cache is None or array.dtype.kind != "f" else storage.serial
        number = numbers.setdefault(id(storage.data), len(numbers))
        forms.append((array.dtype, array.shape, array.strides, array.offset, home, number))
    return tuple(forms)


def _key(cells: Bound, layout: Layout, arrays: Arrays) -> Hashable:
    traces = [(cell.graph, *map(repr, cell.trace.scalars)) for cell in cells.cells]  # as text, since 0.0 == -0.0
    return (*traces, layout.length, layout.batch, layout.reverse, cells.names, *cells.wanted, _forms(arrays))


def _given(arrays: Arrays) -> list[Array]:
    return [array for array in arrays if array is not None]


class _Call:
    """It lives until the backward pass."""

    def __init__(self, cells: Bound, layout: Layout, repertoire: _Repertoire) -> None:
        self.cells, self.layout, self.repertoire = cells, layout, repertoire
        data = len(cells.parts) + len(cells.states)
        self.arrays = [source if source is None else source._array for source in cells.sources]
        self.arrays[:data] = map(_movable, self.arrays[:data])
        self.key = _key(cells, layout, self.arrays)
        self.entry: _Entry | None = repertoire.entries.get(self.key)
        self._kept: list[Array] = []  # the forward routine's results

    def _record(self) -> tuple[Routine | None, list[Array], Backward]:
        """The forward routine, its results, and the graph that it stands for."""
        sources = [array if array is None else Tensor._wrap(array) for array in self.arrays]
        with recording.recorded_by(recorder := Recorder(None, _MOST_MADE_BYTES)):
            results, graph = self.cells.apart(sources, self.cells.wanted, self.layout)
        # Whatever was made and is still alive is held by the graph, for the backward pass.
        results += [made.whole(dtype) for made, dtype in recorder.born.items() if made not in recorder.uploaded]
        return Routine.of(recorder, _given(self.arrays), results), results, graph

    def forward(self) -> Sequence[Array]:
        if self.entry is None:
            routine, self._kept, _ = self._record()
            self.entry = None if routine is None else _Entry(routine, {})
            self.repertoire.add(self.key, self.entry)
        else:
            self.repertoire.runs += 1
            self._kept = self.entry.forward(_given(self.arrays))
        return self._kept[: 1 + len(self.cells.states)]

    def backward(self, seeds: Arrays) -> Arrays:
        seeds = list(map(_movable, seeds))
        forms = _forms([*seeds, *self.arrays])
        known = self.entry and self.entry.backward.get(forms)
        return known([*self.arrays, *self._kept, *seeds]) if known else self._learn_backward(seeds, forms)

    def _learn_backward(self, seeds: Arrays, forms: Hashable) -> Arrays:
        """A routine leaves no graph, so the first backward pass of each kind computes the forward one again."""
        entry, self.entry, self._kept = self.entry, None, []
        forward, results, graph = self._record()
        with recording.recorded_by(recorder := Recorder(None, _MOST_MADE_BYTES)):
            gradients = graph(seeds)
        if entry is not None:
            routine = _Sparse.of(recorder, [*self.arrays, *results, *seeds], gradients)
            if routine and forward and forward.views == entry.forward.views and len(entry.backward) < _MOST_ENTRIES:
                entry.backward[forms] = routine
                self.entry, self._kept = entry, results
            else:
                self.repertoire.add(self.key, None)
        return gradients


def _may_be_routine(cells: Bound, layout: Layout) -> bool:
    """Ids are checked on the host, noise has a key for each call, and masks seldom come again."""
    if recording.active.recorder is not None or not (context.replays and layout.is_dense and layout.steps.total):
        return False
    if layout.steps.total * sum(cells.position_bytes()) > _MOST_BYTES:
        return False
    if any(part._lookup is not None or part.dtype.kind != "f" for part in cells.parts):
        return False
    return all(cell.trace.device._can_replay and not cell.trace.noises for cell in cells.cells)


def run(owner: object, cells: Bound, layout: Layout) -> Results:
    """The call, as a node of the autograd graph."""
    if _may_be_routine(cells, layout):
        call = _Call(cells, layout, kept_for(owner, _Repertoire))
        if call.entry or call.repertoire.is_worth_recording(call.key):
            return as_node(call.forward(), cells.sources, call.backward)
    return cells(cells.parts, layout, cells.states)


def run_window(
    owner: object, cells: Bound, layout: Layout, piece: Piece, parts: list[Tensor], others: Arrays
) -> Arrays:
    """`piece(layout, parts, others)`, a method that runs `cells` on those parts of their input, and leaves no graph."""
    if not _may_be_routine(cells, layout):
        return piece(layout, parts, others)
    repertoire = kept_for(owner, _Repertoire)
    data = [_movable(array) for array in (*(part._array for part in parts), *others)]
    arguments = [*data, *(tensor._array for tensor in cells.captured)]
    key = (piece.__name__, _key(cells, layout, arguments))
    known: _Sparse | None = repertoire.entries.get(key)
    if known:
        repertoire.runs += 1
        return known(arguments)
    parts, others = list(map(Tensor._wrap, _given(data[: len(parts)]))), data[len(parts) :]
    if not repertoire.is_worth_recording(key):
        return piece(layout, parts, others)
    with recording.recorded_by(recorder := Recorder(None, _MOST_MADE_BYTES)):
        results = piece(layout, parts, others)
    repertoire.add(key, _Sparse.of(recorder, arguments, results))
    return results

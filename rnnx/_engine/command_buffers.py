"""Runs a repeated call of cells from two command buffers, forward and backward, without the Python that planned them.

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
from rnnx._jit import cache_log
from rnnx._jit.auto_replay import cache_of
from rnnx.backends import debug
from rnnx.backends.array import Array
from rnnx.backends.device import Device
from rnnx.backends.runtime import precision, recording
from rnnx.backends.runtime.command_buffer import CommandBuffer, obstacle
from rnnx.backends.runtime.recording import Recorder
from rnnx.backends.thresholds import host as thresholds

# Runs one pass over a window, given its part of the input and some further arrays. It leaves no graph.
WindowFunction = Callable[[Layout, list[Tensor], Arrays], Arrays]


def _present(arrays: Arrays) -> list[Array]:
    return [array for array in arrays if array is not None]


class _OptionalResults:
    """A command buffer for a function of which some arguments and results are None."""

    def __init__(self, recorder: Recorder, arguments: Arrays, results: Arrays) -> None:
        self._buffer = CommandBuffer(recorder, _present(arguments), _present(results))
        self._is_present = [result is not None for result in results]

    def __call__(self, arguments: Arrays) -> Arrays:
        results = iter(self._buffer(_present(arguments)))
        return [next(results) if is_present else None for is_present in self._is_present]


class _Passes(NamedTuple):
    forward: CommandBuffer  # returns the output, the final states, and then the residuals
    # By the signature of the seeds. Each takes the forward pass's arguments, its results, and then the seeds.
    backward: dict[Hashable, _OptionalResults]


class _Cache:
    """One module's command buffers. A call is recorded when it comes a second time, within a budget that runs earn."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Any] = {}  # _Passes or _OptionalResults; None for a call that cannot have one
        self.runs = 0
        self.log: _Log | None = None  # under RNNX_DEBUG=cache
        self._seen: set[Hashable] = set()
        self._recordings = 0

    def is_worth_recording(self, key: Hashable) -> bool:
        if key in self.entries:
            return False
        if self._recordings >= thresholds.COMMAND_BUFFER_MAX_ENTRIES + self.runs // thresholds.REPLAYS_PER_RECORDING:
            if self.log:
                self.log.refused(cache_log.OVER_BUDGET)
            return False
        if key not in self._seen:
            self._seen = {key, *self._seen} if len(self._seen) < thresholds.COMMAND_BUFFER_MAX_SEEN else {key}
            return False
        self._recordings += 1
        return True

    def add(self, key: Hashable, entry: _Passes | _OptionalResults | None) -> None:
        """Evicts the oldest. The dict is replaced, not changed, since other threads may be reading it."""
        newest = list(self.entries.items())[1 - thresholds.COMMAND_BUFFER_MAX_ENTRIES :]
        self.entries = {**dict(newest), key: entry}


class _Log(cache_log.CacheLog):
    """What RNNX_DEBUG=cache says of one module's command buffers."""

    def __init__(self, owner: object) -> None:
        super().__init__(f"command buffer of {type(owner).__name__}")
        self._summaries: list[cache_log.Summary] = []

    def attempted(self, cells: Bound, layout: Layout, name: str, reason: str | None) -> None:
        """`name` is that of the pass, and `reason` is why it has no command buffer, if it has none."""
        if reason is not None:
            self.refused(reason)
            return
        call = {"steps": layout.length, "batch": layout.batch, "reverse": layout.reverse, "input": cells.parts}
        summary = {"pass": name, **cache_log.summarise({**call, "state": list(cells.states)})}
        summary["numbers in the cells"] = str([scalar for cell in cells.cells for scalar in cell.trace.scalars])
        summary["graphs"] = " ".join(f"{hash(cell.graph) % 16**6:06x}" for cell in cells.cells)
        summary["weights with a gradient"] = str(sum(cells.wanted[len(cells.parts) + len(cells.states) :]))
        same_pass = [earlier for earlier in self._summaries if earlier["pass"] == name]
        self.recorded(summary, cache_log.difference(same_pass, summary))
        self._summaries = [summary, *self._summaries[: thresholds.COMMAND_BUFFER_MAX_SEEN]]


def _new_recorder() -> Recorder:
    return Recorder(None, thresholds.COMMAND_BUFFER_MAX_BYTES)


def _relocatable(array: Array | None) -> Array | None:
    """The array, or a copy if launches would depend on more than its shape and strides: an offset, or a packing."""
    if array is None or not (array.offset or array.storage.cache is not None):
        return array
    device: Device = array.device
    return device.copy(array)


def _signature(arrays: Arrays) -> Hashable:
    """All about the arrays that decides what is launched, such as which share a storage. Parameters go by identity."""
    numbers: dict[Any, int] = {}
    signature: list[Any] = [precision.level]
    for array in arrays:
        if array is None:
            signature.append(None)
            continue
        storage = array.storage
        is_parameter = storage.cache is not None and array.dtype.kind == "f"
        identity = storage.serial if is_parameter else storage.device
        number = numbers.setdefault(id(storage.data), len(numbers))
        signature.append((array.dtype, array.shape, array.strides, array.offset, identity, number))
    return tuple(signature)


def _key(cells: Bound, layout: Layout, arrays: Arrays) -> Hashable:
    traces = [(cell.graph, *map(repr, cell.trace.scalars)) for cell in cells.cells]  # as text, since 0.0 == -0.0
    return (*traces, layout.length, layout.batch, layout.reverse, cells.names, *cells.wanted, _signature(arrays))


class _BufferedCall:
    """One call that runs from command buffers, or records them. It lives until the backward pass."""

    def __init__(self, cells: Bound, layout: Layout, cache: _Cache) -> None:
        self.cells, self.layout, self.cache = cells, layout, cache
        first_captured = len(cells.parts) + len(cells.states)
        self.arrays = [source if source is None else source._array for source in cells.sources]
        self.arrays[:first_captured] = map(_relocatable, self.arrays[:first_captured])
        self.key = _key(cells, layout, self.arrays)
        self.passes: _Passes | None = cache.entries.get(self.key)
        self._results: list[Array] = []  # of the forward pass, with its residuals

    def _record_forward(self) -> tuple[CommandBuffer | str, list[Array], Backward]:
        """Runs the forward pass. Returns its command buffer or why it has none, its results, and its backward pass."""
        sources = [array if array is None else Tensor._wrap(array) for array in self.arrays]
        with recording.recorded_by(recorder := _new_recorder()):
            results, backward = self.cells.apart(sources, self.cells.wanted, self.layout)
        # Whatever was allocated and is still alive is a residual, which autograd holds for the backward pass.
        results += [
            storage.whole(dtype) for storage, dtype in recorder.allocated.items() if storage not in recorder.uploaded
        ]
        return obstacle(recorder, results) or CommandBuffer(recorder, _present(self.arrays), results), results, backward

    def forward(self) -> Sequence[Array]:
        if self.passes is None:
            buffer, self._results, _ = self._record_forward()
            self.passes = None if isinstance(buffer, str) else _Passes(buffer, {})
            self.cache.add(self.key, self.passes)
            if self.cache.log:
                reason = buffer if isinstance(buffer, str) else None
                self.cache.log.attempted(self.cells, self.layout, "forward", reason)
        else:
            self.cache.runs += 1
            self._results = self.passes.forward(_present(self.arrays))
        return self._results[: 1 + len(self.cells.states)]

    def backward(self, seeds: Arrays) -> Arrays:
        seeds = list(map(_relocatable, seeds))
        signature = _signature([*seeds, *self.arrays])
        if self.passes is not None and (buffer := self.passes.backward.get(signature)):
            return buffer([*self.arrays, *self._results, *seeds])
        return self._record_backward(seeds, signature)

    def _record_backward(self, seeds: Arrays, signature: Hashable) -> Arrays:
        """A command buffer leaves no graph, so the first backward pass of each signature runs the forward one again."""
        passes, self.passes, self._results = self.passes, None, []
        forward, results, backward = self._record_forward()
        with recording.recorded_by(recorder := _new_recorder()):
            gradients = backward(seeds)
        if passes is None:
            return gradients

        reason = obstacle(recorder, _present(gradients))
        if isinstance(forward, str) or forward.views != passes.forward.views:
            reason = "its forward pass took another course when it ran again"
        elif len(passes.backward) >= thresholds.COMMAND_BUFFER_MAX_ENTRIES:
            reason = "its results get their gradients in too many different layouts"
        if reason is None:
            passes.backward[signature] = _OptionalResults(recorder, [*self.arrays, *results, *seeds], gradients)
            self.passes, self._results = passes, results
        else:
            self.cache.add(self.key, None)
        if self.cache.log:
            self.cache.log.attempted(self.cells, self.layout, "backward", reason)
        return gradients


def _why_ineligible(cells: Bound, layout: Layout) -> str | None:
    if not (layout.is_dense and layout.steps.total):
        return "the call has a mask or a reset, or is empty"
    if layout.steps.total * sum(cells.position_bytes()) > thresholds.COMMAND_BUFFER_MAX_CALL_BYTES:
        return "the call is so large that Python is a small part of its time"
    for part in cells.parts:
        if part._lookup is not None or part.dtype.kind != "f":
            return "its input is token ids, or looked up from them, and the host checks those"
    for cell in cells.cells:
        if not cell.trace.device._can_replay:
            return "its device cannot replay"
        if cell.trace.noises:
            return "it draws random numbers, with another key at each call"
    return None


def _cache_for(owner: object, cells: Bound, layout: Layout) -> _Cache | None:
    """The owner's cache, if this call may use a command buffer."""
    if recording.active.recorder is not None or not context.replays:
        return None
    reason = _why_ineligible(cells, layout)
    if "cache" in debug.topics:
        cache = cache_of(owner, _Cache)
        cache.log = cache.log or _Log(owner)
        if reason is not None:
            cache.log.refused(reason)
    return cache_of(owner, _Cache) if reason is None else None


def run(owner: object, cells: Bound, layout: Layout) -> Results:
    """The call, as a node of the autograd graph."""
    if cache := _cache_for(owner, cells, layout):
        call = _BufferedCall(cells, layout, cache)
        if call.passes or cache.is_worth_recording(call.key):
            return as_node(call.forward(), cells.sources, call.backward)
    return cells(cells.parts, layout, cells.states)


def run_window(
    owner: object, cells: Bound, window: Layout, function: WindowFunction, parts: list[Tensor], others: Arrays
) -> Arrays:
    """`function(window, parts, others)`, from a command buffer if an equal window has come before."""
    cache = _cache_for(owner, cells, window)
    if cache is None:
        return function(window, parts, others)
    data = [_relocatable(array) for array in (*(part._array for part in parts), *others)]
    arguments = [*data, *(tensor._array for tensor in cells.captured)]
    key = (function.__name__, _key(cells, window, arguments))
    buffer: _OptionalResults | None = cache.entries.get(key)
    if buffer:
        cache.runs += 1
        return buffer(arguments)
    parts, others = list(map(Tensor._wrap, _present(data[: len(parts)]))), data[len(parts) :]
    if not cache.is_worth_recording(key):
        return function(window, parts, others)
    with recording.recorded_by(recorder := _new_recorder()):
        results = function(window, parts, others)
    reason = obstacle(recorder, _present(results))
    cache.add(key, None if reason else _OptionalResults(recorder, arguments, results))
    if cache.log:
        cache.log.attempted(cells, window, f"a window's {function.__name__.lstrip('_')}", reason)
    return results

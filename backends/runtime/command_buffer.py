"""Runs a recording again: on other arguments, at other sizes, and from several threads at once.

It owns no argument and no result. Its temporaries lie in a workspace, of which each thread takes one for a call.
A small replay is mostly Python, so that is written out for each recording, as straight-line code.
"""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends import debug
from rnnx.backends.array import INT32, Array, DType, Storage, cached_storages
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.binding import Binder, Binding
from rnnx.backends.runtime.buffer_assignment import assigned_slots
from rnnx.backends.runtime.commands import CommandRecorder, View
from rnnx.backends.runtime.launches import LaunchRecorder, Packing, RunLaunches, one_by_one
from rnnx.backends.runtime.segments import Segment, segments_of
from rnnx.backends.symbolic import Symbolic, value_of
from rnnx.backends.symbolic.source import Writer
from rnnx.backends.thresholds import host as thresholds


class _Prepared:
    """A segment's launches at one set of sizes."""

    __slots__ = ("_packed_at", "_packings", "_run", "count")

    def __init__(self, run: RunLaunches, packings: Sequence[Packing], count: int) -> None:
        self._run, self._packings, self.count = run, packings, count
        self._packed_at: object = None

    def run_packed(self, buffers: Sequence[Any]) -> None:
        if (latest := cached_storages.last_write) is not self._packed_at:
            for packing in self._packings:
                packing.refresh()
            self._packed_at = latest
        self._run(buffers)


class _Capacities:
    """The most that each slot has had to hold. Bindings and launches are kept only once it covers them."""

    def __init__(self, slots: int) -> None:
        self.bytes: Sequence[int] = [0] * slots  # it is replaced, never changed
        self._lock = threading.RLock()

    def grow(self, needs: Sequence[int]) -> None:
        if len(needs) > len(self.bytes) or any(map(operator.gt, needs, self.bytes)):
            with self._lock:
                self.bytes = [max(pair) for pair in itertools.zip_longest(needs, self.bytes, fillvalue=0)]


class _Workspace(NamedTuple):
    capacities: Sequence[int]
    buffers: list[Any]  # by their numbers, with None for those that each call brings
    is_kept: bool  # for the next call


def _converted(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype)


def _touch_all(storages: Sequence[Storage]) -> None:
    for storage in storages:
        storage.touch()


class CommandBuffer:
    """`bind` a call, and `run` that binding. It is made inside the recorder's scope.

    views       its results, from the recorder's `results`
    residuals   further storages, whose buffers a run returns
    from_host   the indices of the arguments that are NumPy arrays, of any dtype. The others are dense buffers
    """

    def __init__(
        self,
        recorder: CommandRecorder,
        views: Sequence[View],
        residuals: Sequence[Storage] = (),
        from_host: Collection[int] = (),
        inherited: Sequence[str] = (),
    ) -> None:
        self.device, self._specs = recorder.device, recorder.buffers
        self._argument_count = len(recorder.arguments)
        self._is_staged: bool = self.device._needs_fixed_addresses
        self._residuals = [recorder.allocated[storage] for storage in residuals]
        returned: list[Any] = [view.storage for view in views]
        lasting = dict.fromkeys([*returned, *self._residuals])
        uses = [command.buffers for command in recorder.commands]
        used = {number for numbers in uses for number in numbers}.union(lasting)

        # What comes in: the device's buffers, and the host's arrays from the caller, from symbols and from feeds.
        arguments = [(index, number) for index, number in enumerate(recorder.arguments) if number in used]
        self._given = [(index, number) for index, number in arguments if index not in from_host]
        self._sent = [(index, number) for index, number in arguments if index in from_host]
        uploads = {number: array for number, array in recorder.uploads if number in used}
        self._uploads = list(uploads)
        self._feeds = [(number if number in used else None, feed) for number, feed in recorder.feeds]
        filled = [*(number for _, number in self._sent), *uploads, *(n for n, _ in self._feeds if n is not None)]
        self._overwritten = [(index, number) for index, number in self._given if number in recorder.overwritten]

        # What goes out is allocated for each call. With fixed addresses it is all copied to and from the workspace.
        given = [number for _, number in self._given]
        self._fresh = [number for number in lasting if self._is_staged or number not in given]
        self._results = [(number, view.dtype) for number, view in zip(returned, views, strict=True)]
        external = dict.fromkeys([*given, *lasting])
        apart = dict.fromkeys([*filled, *external] if self._is_staged else [n for n in filled if n not in external])
        internal = [n for n in used if n in apart or n not in external]
        self._slots = assigned_slots(uses, {number: value_of(self._bytes(number)) for number in internal}, apart)

        self._segments = segments_of(recorder.commands, self._specs, external)
        made = [*uploads.values(), *(feed for _, feed in self._feeds if isinstance(feed, Symbolic))]
        self._first_scratch = 1 + max(self._slots.values(), default=-1)  # among the slots
        self._capacities = _Capacities(self._first_scratch)
        slots: list[list[Any]] = [[] for _ in range(self._first_scratch)]
        for number, slot in self._slots.items():
            slots[slot].append(self._bytes(number))
        self.bind = Binder(recorder, self._segments, self._fresh, views, made, inherited, slots, self._capacities.grow)
        for segment in self._segments:
            segment.known = self.bind.known
        self._written = {storage for segment in self._segments for storage in segment.written}
        self._idle: list[_Workspace] = []
        self._lock = threading.RLock()
        self._launches = self._misses = 0
        self._packings = set[Packing]()  # held, so that the launches at all sizes share them

    def _bytes(self, number: int) -> Any:
        size, dtype = self._specs[number]
        return size * dtype.itemsize

    @functools.cached_property
    def _sizes(self) -> Callable[..., Sequence[int]]:
        """From a binding's values, the elements of each buffer that has a slot."""
        writer = Writer("values")
        writer.unpack(self.bind.known, "values")
        writer.add(f"return {writer.text(tuple(self._specs[number].size for number in self._slots))}")
        return writer.function()

    def _slot_bytes(self, binding: Binding) -> dict[int, int]:
        """By the buffers' numbers."""
        pairs = zip(self._slots, self._sizes(binding.values), strict=True)
        return {number: size * self._specs[number].dtype.itemsize for number, size in pairs}

    def _new_workspace(self) -> _Workspace:
        capacities = self._capacities.bytes
        memory = [self.device.allocate(-(-size // INT32.itemsize), INT32) for size in capacities]
        buffers = [None] * len(self._specs) + memory[self._first_scratch :]
        for number, slot in self._slots.items():
            buffers[number] = memory[slot]
        return _Workspace(capacities, buffers, sum(capacities) <= self.device._workspace_bytes)

    def release_workspaces(self) -> None:
        self._idle.clear()

    def _has_room(self, segment: Segment) -> bool:
        """For more launches. Once full, it makes room now and then, so that it follows sizes that drift."""
        if self._launches < thresholds.MAX_KEPT_LAUNCHES or not segment.prepared:
            return True
        self._misses += 1
        if self._misses % thresholds.MISSES_PER_EVICTION:
            return False
        with self._lock:
            oldest = next(iter(segment.prepared), None)
            self._launches -= 0 if oldest is None else segment.prepared.pop(oldest).count
        return True

    def _operate(self, segment: Segment, key: tuple[int, ...] | None, binding: Binding, buffers: list[Any]) -> None:
        if key is None or not self._has_room(segment):
            segment.operate(binding.values, buffers, None)
            return
        with recording.recorded_by(recorder := LaunchRecorder(len(self._specs))):
            segment.operate(binding.values, buffers, recorder)
        if recorder.refusal is not None:
            return
        # Weights that every replay writes must be packed in every replay, so those launches join the others.
        stale = [packing for packing in recorder.packings if not self._written.isdisjoint(packing.sources)]
        launches = [*(launch for packing in stale for launch in packing.launches), *recorder.launches]
        run = one_by_one(launches) if "time" in debug.topics else self.device.prepare(launches, segment.kept)
        self._capacities.grow([0] * self._first_scratch + recorder.scratch_bytes)
        with self._lock:
            self._launches += len(launches) + 1
            self._packings.update(stale)
            segment.prepared[key] = _Prepared(run, [p for p in recorder.packings if p not in stale], len(launches) + 1)

    def _write_workspace(self, writer: Writer) -> None:
        own, capacities = writer.constant(self), writer.constant(self._capacities)
        if self._is_staged:
            writer.add(f"slot_bytes = {own}._slot_bytes(binding)")
        writer.add(f"try: workspace = {writer.constant(self._idle)}.pop()")
        writer.add(f"except IndexError: workspace = {own}._new_workspace()")
        writer.add(f"if workspace.capacities is not {capacities}.bytes: workspace = {own}._new_workspace()")
        writer.add("buffers = workspace.buffers.copy()")

    def _write_fills(self, writer: Writer, arguments: Sequence[str]) -> None:
        arrays = [(number, arguments[index]) for index, number in self._sent]
        arrays += [(number, f"binding.uploads[{index}]") for index, number in enumerate(self._uploads)]
        symbolic = itertools.count(len(self._uploads))
        for number, feed in self._feeds:
            source = f"binding.uploads[{next(symbolic)}]" if isinstance(feed, Symbolic) else writer.constant(feed)
            values = writer.variable(f"{source}()")
            arrays += [] if number is None else [(number, values)]
        writes = []
        for number, values in arrays:
            dtype = writer.constant(self._specs[number].dtype)
            typed = f"{values} if {values}.dtype is {dtype} else {writer.constant(_converted)}({values}, {dtype})"
            writes.append(f"(buffers[{number}], {typed})")
        if writes:
            writer.add(f"{writer.constant(self.device.write_buffers)}([{', '.join(writes)}])")

    def _write_segments(self, writer: Writer, plans: Sequence[str]) -> None:
        for index, (segment, plan) in enumerate(zip(self._segments, plans, strict=True)):
            operate = (
                f"{writer.constant(self._operate)}({writer.constant(segment)}, binding.keys[{index}], binding, buffers)"
            )
            if segment.written:
                writer.add(f"try: {operate} if {plan} is None else {plan}.run_packed(buffers)")
                writer.add(f"finally: {writer.constant(_touch_all)}({writer.constant(list(segment.written))})")
            else:
                writer.add(f"{operate} if {plan} is None else {plan}.run_packed(buffers)")
        writer.add(f"if not binding.ids_are_checked: {writer.constant(self.device)}.faults.expect()")

    def _write_copies(self, writer: Writer, copies: Sequence[tuple[str, str, int]]) -> None:
        """Of each (source, target, number of the buffer)."""
        triples = ", ".join(f"({source}, {target}, slot_bytes[{number}])" for source, target, number in copies)
        writer.add(f"{writer.constant(self.device.copy_buffers)}([{triples}])")

    def write_run(self, writer: Writer, arguments: Sequence[str]) -> tuple[list[str], str]:
        """Adds the lines that run `binding` on these variables. Returns the results' names, and the residuals' list."""
        lookups = [f"{writer.constant(s.prepared)}.get(binding.keys[{i}])" for i, s in enumerate(self._segments)]
        plans = list(map(writer.variable, lookups))
        self._write_workspace(writer)
        fresh = {n: writer.variable(f"binding.allocators[{index}]()") for index, n in enumerate(self._fresh)}
        outside = {number: arguments[index] for index, number in self._given} | fresh
        if self._is_staged:
            self._write_copies(writer, [(arguments[index], f"buffers[{n}]", n) for index, n in self._given])
        else:
            for number, name in outside.items():
                writer.add(f"buffers[{number}] = {name}")
        self._write_fills(writer, arguments)
        self._write_segments(writer, plans)
        if self._is_staged:
            outgoing = [*fresh.items(), *((number, arguments[index]) for index, number in self._overwritten)]
            self._write_copies(writer, [(f"buffers[{number}]", name, number) for number, name in outgoing])
        else:  # an operation that is called brings memory of its own
            outside = {number: f"buffers[{number}]" for number in outside}
        writer.add(f"if workspace.is_kept: {writer.constant(self._idle)}.append(workspace)")

        device, storages, results = writer.constant(self.device), dict[int, str](), []
        for index, (number, dtype) in enumerate(self._results):
            if number not in storages:
                size = f"binding.sizes[{self._fresh.index(number)}]"
                storages[number] = writer.variable(f"{writer.constant(Storage)}({device}, {outside[number]}, {size})")
            writer.add(f"shape, strides, offset = binding.geometries[{index}]")
            fields = f"{storages[number]}, {writer.constant(dtype)}, shape, strides, offset"
            results.append(writer.variable(f"{writer.constant(Array)}({fields})"))
        return results, f"[{', '.join(outside[number] for number in self._residuals)}]"

    @functools.cached_property
    def run(self) -> Callable[[Binding, Sequence[Any]], tuple[list[Array], list[Any]]]:
        """A function of a binding and the arguments, which returns the results and the residuals' buffers."""
        writer = Writer("binding, arguments")
        results, residuals = self.write_run(writer, [f"arguments[{index}]" for index in range(self._argument_count)])
        writer.add(f"return [{', '.join(results)}], {residuals}")
        return writer.function()

"""Runs a recording again: on other arguments, at other sizes, and from several threads at once.

It owns no argument and no result. Its temporaries lie in a workspace, of which each thread takes one for a call.
A small replay is mostly Python, so that is written out for each recording, as straight-line code.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import Array, DType, Storage
from rnnx.backends.runtime.binding import Binder, Binding
from rnnx.backends.runtime.commands import CommandRecorder, View
from rnnx.backends.runtime.kept_launches import KeptLaunches
from rnnx.backends.runtime.memory_plan import MemoryPlan, Workspaces
from rnnx.backends.runtime.segments import segments_of
from rnnx.backends.symbolic import Symbolic
from rnnx.backends.symbolic.source import Writer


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
        self.device, self._argument_count = recorder.device, len(recorder.arguments)
        self._residuals = [recorder.allocated[storage] for storage in residuals]
        self._results: list[tuple[Any, DType]] = [(view.storage, view.dtype) for view in views]
        self._plan = plan = MemoryPlan(recorder, [*(n for n, _ in self._results), *self._residuals], from_host)
        self._workspaces = Workspaces(self.device, plan.slots, len(plan.specs))
        self._segments = segments_of(recorder.commands, plan.specs, plan.external)
        self._kept = KeptLaunches(self.device, self._segments, self._workspaces, len(plan.specs))
        made = [*plan.uploads.values(), *(feed for _, feed in plan.feeds if isinstance(feed, Symbolic))]
        slots, reserve = plan.bytes_by_slot(), self._workspaces.reserve
        self.bind = Binder(recorder, self._segments, plan.fresh, views, made, inherited, slots, reserve)
        for segment in self._segments:
            segment.known = self.bind.known

    def release_workspaces(self) -> None:
        self._workspaces.idle.clear()

    def _write_workspace(self, writer: Writer) -> None:
        workspaces = writer.constant(self._workspaces)
        writer.add(f"try: workspace = {workspaces}.idle.pop()")
        writer.add(f"except IndexError: workspace = {workspaces}.new()")
        writer.add(f"if workspace.capacities is not {workspaces}.capacities: workspace = {workspaces}.new()")
        writer.add("buffers = workspace.buffers.copy()")

    def _write_fills(self, writer: Writer, arguments: Sequence[str]) -> None:
        arrays = [(number, arguments[index]) for index, number in self._plan.sent]
        arrays += [(number, f"binding.uploads[{index}]") for index, number in enumerate(self._plan.uploads)]
        symbolic = itertools.count(len(self._plan.uploads))
        for number, feed in self._plan.feeds:
            source = f"binding.uploads[{next(symbolic)}]" if isinstance(feed, Symbolic) else writer.constant(feed)
            values = writer.variable(f"{source}()")
            arrays += [] if number is None else [(number, values)]
        writes = []
        for number, values in arrays:
            dtype = writer.constant(self._plan.specs[number].dtype)
            typed = f"{values} if {values}.dtype is {dtype} else {writer.constant(_converted)}({values}, {dtype})"
            writes.append(f"(buffers[{number}], {typed})")
        if writes:
            writer.add(f"{writer.constant(self.device.write_buffers)}([{', '.join(writes)}])")

    def _write_segments(self, writer: Writer, prepared: Sequence[str]) -> None:
        for index, (segment, kept) in enumerate(zip(self._segments, prepared, strict=True)):
            given = f"{writer.constant(segment)}, binding.keys[{index}], binding.values, buffers"
            operate = f"{writer.constant(self._kept)}.operate({given})"
            if segment.written:
                writer.add(f"try: {operate} if {kept} is None else {kept}.run_packed(buffers)")
                writer.add(f"finally: {writer.constant(_touch_all)}({writer.constant(list(segment.written))})")
            else:
                writer.add(f"{operate} if {kept} is None else {kept}.run_packed(buffers)")
        writer.add(f"if not binding.ids_are_checked: {writer.constant(self.device)}.faults.expect()")

    def _write_copies(self, writer: Writer, copies: Sequence[tuple[str, str, int]]) -> None:
        """Of each (source, target, number of the buffer)."""
        if not copies:
            return
        sizes, specs = Writer("values"), [self._plan.specs[number] for _, _, number in copies]
        sizes.unpack(self.bind.known, "values")
        products = [f"{sizes.text(size)} * {dtype.itemsize}" for size, dtype in specs]
        sizes.add(f"return [{', '.join(products)}]")
        size_bytes = writer.variable(f"{writer.constant(sizes.function())}(binding.values)")
        triples = [f"({source}, {target}, {size_bytes}[{index}])" for index, (source, target, _) in enumerate(copies)]
        writer.add(f"{writer.constant(self.device.copy_buffers)}([{', '.join(triples)}])")

    def write_run(self, writer: Writer, arguments: Sequence[str]) -> tuple[list[str], str]:
        """Adds the lines that run `binding` on these variables. Returns the results' names, and the residuals' list."""
        lookups = [f"{writer.constant(s.prepared)}.get(binding.keys[{i}])" for i, s in enumerate(self._segments)]
        prepared = list(map(writer.variable, lookups))
        self._write_workspace(writer)
        fresh = {n: writer.variable(f"binding.allocators[{index}]()") for index, n in enumerate(self._plan.fresh)}
        outside = {number: arguments[index] for index, number in self._plan.given} | fresh
        if self._plan.is_staged:
            self._write_copies(writer, [(arguments[index], f"buffers[{n}]", n) for index, n in self._plan.given])
        else:
            for number, name in outside.items():
                writer.add(f"buffers[{number}] = {name}")
        self._write_fills(writer, arguments)
        self._write_segments(writer, prepared)
        if self._plan.is_staged:
            outgoing = [*fresh.items(), *((number, arguments[index]) for index, number in self._plan.overwritten)]
            self._write_copies(writer, [(f"buffers[{number}]", name, number) for number, name in outgoing])
        else:  # an operation that is called brings memory of its own
            outside = {number: f"buffers[{number}]" for number in outside}
        writer.add(f"if workspace.is_kept: {writer.constant(self._workspaces.idle)}.append(workspace)")

        device, storages, results = writer.constant(self.device), dict[int, str](), []
        for index, (number, dtype) in enumerate(self._results):
            if number not in storages:
                size = f"binding.sizes[{self._plan.fresh.index(number)}]"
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

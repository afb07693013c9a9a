"""Where a replay's buffers lie: which come from the caller or the host, which go out, and which share a workspace."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rnnx.backends.array import INT32, AnyDevice
from rnnx.backends.runtime.buffer_assignment import assigned_slots
from rnnx.backends.runtime.commands import CommandRecorder
from rnnx.backends.symbolic import value_of


class MemoryPlan:
    """It is used in the recorder's scope. Buffers go by their numbers, and `lasting` are those that outlive a call.

    is_staged    the device needs fixed addresses, so all that comes in or goes out is copied through the workspace
    given        (index among the arguments, buffer), for the device's buffers that the caller brings
    overwritten  those of them that a replay writes
    sent         the same for the caller's arrays on the host
    uploads      the `HostArray` that fills each buffer
    feeds        the recorder's, with None for a buffer that nothing reads
    fresh        what is allocated for each call
    external     what is given or lasts
    slots        the slot of each buffer that lies in the workspace
    """

    def __init__(self, recorder: CommandRecorder, lasting: Sequence[int], from_host: Collection[int]) -> None:
        self.specs = recorder.buffers
        self.is_staged: bool = recorder.device._needs_fixed_addresses
        uses = [command.buffers for command in recorder.commands]
        used = {number for numbers in uses for number in numbers}.union(lasting)

        arguments = [(index, number) for index, number in enumerate(recorder.arguments) if number in used]
        self.given = [(index, number) for index, number in arguments if index not in from_host]
        self.overwritten = [(index, number) for index, number in self.given if number in recorder.overwritten]
        self.sent = [(index, number) for index, number in arguments if index in from_host]
        self.uploads = {number: array for number, array in recorder.uploads if number in used}
        self.feeds = [(number if number in used else None, feed) for number, feed in recorder.feeds]

        given = [number for _, number in self.given]
        self.fresh = [number for number in dict.fromkeys(lasting) if self.is_staged or number not in given]
        self.external = dict.fromkeys([*given, *lasting])

        filled = [*(number for _, number in self.sent), *self.uploads, *(n for n, _ in self.feeds if n is not None)]
        if self.is_staged:
            apart = dict.fromkeys([*filled, *self.external])
        else:
            apart = dict.fromkeys(number for number in filled if number not in self.external)
        internal = [number for number in used if number in apart or number not in self.external]
        self.slots = assigned_slots(uses, {number: value_of(self._size_bytes(number)) for number in internal}, apart)

    def _size_bytes(self, number: int) -> Any:
        size, dtype = self.specs[number]
        return size * dtype.itemsize

    def bytes_by_slot(self) -> list[list[Any]]:
        """Of each buffer in each slot."""
        slots: list[list[Any]] = [[] for _ in range(1 + max(self.slots.values(), default=-1))]
        for number, slot in self.slots.items():
            slots[slot].append(self._size_bytes(number))
        return slots


class Workspace(NamedTuple):
    capacities: Sequence[int]
    buffers: list[Any]  # by their numbers, with None for those that each call brings; and then the launches' scratch
    is_kept: bool  # for the next call


class Workspaces:
    """A recording's workspaces, of which each thread takes one for a call.

    `capacities` has the most bytes that each slot has had to hold. Bindings and launches are kept only once it covers
    them. It is replaced, never changed, so a workspace is large enough if it has that very list.
    """

    def __init__(self, device: AnyDevice, slots: Mapping[int, int], buffers: int) -> None:
        self._device, self._slots, self._buffers = device, slots, buffers
        self._first_scratch = 1 + max(slots.values(), default=-1)  # among the slots
        self.capacities: Sequence[int] = [0] * self._first_scratch
        self.idle: list[Workspace] = []
        self._lock = threading.RLock()

    def reserve(self, needs: Sequence[int]) -> None:
        if len(needs) > len(self.capacities) or any(map(operator.gt, needs, self.capacities)):
            with self._lock:
                self.capacities = [max(pair) for pair in itertools.zip_longest(needs, self.capacities, fillvalue=0)]

    def reserve_scratch(self, needs: Sequence[int]) -> None:
        self.reserve([0] * self._first_scratch + list(needs))

    def new(self) -> Workspace:
        capacities = self.capacities
        memory = [self._device.allocate(-(-size // INT32.itemsize), INT32) for size in capacities]
        buffers = [None] * self._buffers + memory[self._first_scratch :]
        for number, slot in self._slots.items():
            buffers[number] = memory[slot]
        return Workspace(capacities, buffers, sum(capacities) <= self._device._workspace_bytes)

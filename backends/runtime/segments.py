"""Cuts a recording into segments: runs of commands whose launches depend on the same few sizes.

A segment calls its operations when it meets sizes for the first time, and keeps their launches for the next time. One
that takes an object made from a mask calls its operations in every replay.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from rnnx.backends.array import Array, Storage, next_serial
from rnnx.backends.runtime.buffer_assignment import last_uses
from rnnx.backends.runtime.commands import BufferSpec, Command, exact
from rnnx.backends.runtime.launches import LaunchRecorder
from rnnx.backends.symbolic import Symbol
from rnnx.backends.symbolic.nested import found_in
from rnnx.backends.symbolic.scope import SIZES, symbols_in
from rnnx.backends.symbolic.source import Writer

Factors = dict[str, Symbol] | None  # the integers that something depends on, or None if it depends on more


def _factors(symbols: Sequence[Symbol]) -> Factors:
    found = {}
    for symbol in symbols:
        if symbol.lowest is not None:
            found[symbol.name] = symbol
        elif (operands := symbols_in(symbol.operands)) and (own := _factors(operands)) is not None:
            found.update(own)
        else:
            return None
    return found


def _factors_of(command: Command, buffers: Sequence[BufferSpec]) -> Factors:
    results = [buffers[number] for number in command.results]
    of_views = [symbol for view in command.views for symbol in view.symbols]
    return _factors([*symbols_in((command.arguments, results)), *of_views])


def _seldom_repeat(factors: dict[str, Symbol]) -> bool:
    """Sizes from masks take many more values than those of arguments."""
    return any(symbol.inputs != {SIZES} for symbol in factors.values())


class Segment:
    def __init__(self, factors: Factors) -> None:
        self.factors = factors
        self.commands: list[Command] = []
        self.written: dict[Storage, None] = {}  # older storages, as an ordered set
        self.prepared: dict[tuple[int, ...] | None, Any] = {}  # by the factors' values
        self.kept: dict[Any, Any] = {}  # what the device keeps from one set of launches to the next
        self.known: Sequence[str] = ()  # the symbols whose values `operate` is given
        self._buffers: list[list[int]] = []
        self._dropped: list[list[int]] = []  # after each command

    def takes(self, command: Command, factors: Factors) -> bool:
        # Weights are packed before a segment, and only an operation that is not pointwise packs any.
        reads_written = any(view.storage in self.written for view in command.views)
        if reads_written and not command.function.__name__.startswith("map"):
            return False
        if factors is None or self.factors is None:
            return factors is self.factors
        return factors.keys() == self.factors.keys() or not (_seldom_repeat(factors) or _seldom_repeat(self.factors))

    def add(self, command: Command, factors: Factors, buffers: list[int], dropped: list[int]) -> None:
        self.commands.append(command)
        self._buffers.append(buffers)
        self._dropped.append(dropped)
        self.written.update(dict.fromkeys(command.writes))
        if self.factors is not None and factors:
            self.factors.update(factors)

    @functools.cached_property
    def _arguments(self) -> Callable[..., Iterator[Any]]:
        """A generator of each operation's arguments, from the buffers as the operations before it have left them."""
        writer = Writer("values, buffers")
        writer.unpack(self.known, "values")
        for command in self.commands:
            writer.add(f"yield {writer.text(command.arguments)}")
        return writer.function()

    @functools.cached_property
    def _older(self) -> list[set[Storage]]:
        return [{view.storage for view in c.views if isinstance(view.storage, Storage)} for c in self.commands]

    def operate(self, values: Sequence[Any], buffers: list[Any], recorder: LaunchRecorder | None) -> None:
        """Runs the commands as a plain call would. Their results take their places among `buffers`."""
        for index, arguments in enumerate(self._arguments(values, buffers)):
            command, since = self.commands[index], next_serial()
            result = command.function(*arguments)
            if command.results:
                for number, array in zip(command.results, found_in(exact(result, since), Array), strict=True):
                    buffers[number] = array.storage.data
                del array
            del arguments, result
            if recorder is not None:
                numbers = {id(buffers[number]): number for number in self._buffers[index]}
                if len(numbers) < len(self._buffers[index]) or any(id(s.data) in numbers for s in self._older[index]):
                    recorder.refuse("two of an operation's arrays are one in this call")
                recorder.end_operation(numbers)
            for number in self._dropped[index]:
                buffers[number] = None


def segments_of(commands: Sequence[Command], buffers: Sequence[BufferSpec], lasting: Collection[int]) -> list[Segment]:
    """`lasting` are the buffers that are needed after the last command."""
    uses = [command.buffers for command in commands]
    last, segments = last_uses(uses), list[Segment]()
    for index, command in enumerate(commands):
        factors = _factors_of(command, buffers)
        if not segments or not segments[-1].takes(command, factors):
            segments.append(Segment(None if factors is None else {}))
        dropped = [number for number in uses[index] if last[number] == index and number not in lasting]
        segments[-1].add(command, factors, uses[index], dropped)
    return segments

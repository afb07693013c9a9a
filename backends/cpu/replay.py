"""Launches as blocks of bytes, of which one call of C runs each."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from rnnx.backends.cpu.launches import HEADER_WORDS
from rnnx.backends.runtime.launches import Launch, Numbered, RunLaunches
from rnnx.backends.thresholds import cpu as thresholds

# pool.c's `run_relocated`: the launches, their number, a flag for each of their words, and the buffers' addresses.
RunRelocated = Callable[[bytes, int, bytes, bytes], None]

_ADDRESS = operator.attrgetter("address")


def _in_calls(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Groups launches into calls of C, between which Python sees Ctrl-C."""
    calls: list[list[Launch]] = [[]]
    seconds = 0.0
    for launch in launches:
        if seconds > thresholds.MAX_REPLAY_CALL_SECONDS:
            calls.append([])
            seconds = 0.0
        calls[-1].append(launch)
        seconds += launch.seconds
    return calls


def encoded(run: RunRelocated, launches: Sequence[Launch]) -> RunLaunches:
    indices: dict[int, int] = {}  # of each buffer that they use, in the table of addresses
    calls, held = [], []
    for together in _in_calls(launches):
        block, flags = [], []
        for kernel, arguments, _, _ in together:
            words = [indices.setdefault(x.number, len(indices)) if type(x) is Numbered else x for x in arguments]
            block.append(kernel.encode(*words))
            flags += [False] * (HEADER_WORDS - 1) + [type(x) is Numbered for x in arguments]
            held += [x for x in arguments if hasattr(x, "address")]
        calls.append((b"".join(block), len(together), bytes(flags)))
    numbers, pack = list(indices), struct.Struct(f"{len(indices)}q").pack

    def run_all(buffers: Sequence[Any], held: object = held) -> None:
        """`held` keeps alive the constants, of which the blocks have only addresses."""
        addresses = pack(*map(_ADDRESS, map(buffers.__getitem__, numbers)))
        for block, count, flags in calls:
            run(block, count, flags, addresses)

    return run_all

"""Gives a recording's launches other buffers than those that they were recorded with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rnnx.backends.runtime.recording import Command, Launch
from rnnx.backends.thresholds import host as thresholds

Relocated = Callable[[Sequence[Any]], None]  # runs launches on these buffers


def _take_best_fit(free: list[Any], size: int, sizes: Mapping[int, int]) -> Any:
    """Removes from `free` the smallest buffer that fits, and returns it. None if there is none."""
    largest = thresholds.BUFFER_REUSE_MAX_OVERSIZE * size
    fitting = [index for index, buffer in enumerate(free) if size <= sizes[id(buffer)] <= largest]
    if not fitting:
        return None
    return free.pop(min(fitting, key=lambda index: sizes[id(free[index])]))


def reuse_buffers(commands: Sequence[Command], temporaries: Mapping[int, int]) -> tuple[Sequence[Command], int]:
    """Buffer assignment: each temporary takes over one whose last use has passed. Also returns the bytes saved.

    So a recording needs as little memory as a plain call, and stays in the cache.
    `temporaries` gives the size in bytes, by its id, of each buffer that only the commands write and read.
    """
    launches = [command for command in commands if isinstance(command, Launch)]
    if len(launches) < len(commands):  # a library call does not show its buffers
        return commands, 0
    used = [[argument for argument in launch.arguments if id(argument) in temporaries] for launch in launches]
    last_use = {id(buffer): number for number, buffers in enumerate(used) for buffer in buffers}
    assigned: dict[int, Any] = {}  # by the id of the recorded buffer
    free: list[Any] = []  # the latest freed first, since it is likeliest to be in the cache
    rewritten, saved = [], 0
    for number, launch in enumerate(launches):
        for buffer in used[number]:
            if id(buffer) in assigned:
                continue
            size = temporaries[id(buffer)]
            reused = _take_best_fit(free, size, temporaries)
            if reused is None:
                assigned[id(buffer)] = buffer
            else:
                assigned[id(buffer)] = reused
                saved += size
        arguments = tuple(assigned.get(id(argument), argument) for argument in launch.arguments)
        rewritten.append(dataclasses.replace(launch, arguments=arguments))
        distinct = dict.fromkeys(map(id, used[number]))
        free[:0] = [assigned[key] for key in distinct if last_use[key] == number]
    return rewritten, saved


def relocated(launches: Sequence[Launch], numbers: Mapping[int, int]) -> Relocated:
    """`numbers` maps the id of each buffer that is to be replaced to its index among a run's buffers."""
    templates = [
        (launch.kernel, [(numbers[id(x)], None) if id(x) in numbers else (None, x) for x in launch.arguments])
        for launch in launches
    ]

    def run(buffers: Sequence[Any]) -> None:
        for kernel, arguments in templates:
            kernel(*[fixed if number is None else buffers[number] for number, fixed in arguments])

    return run

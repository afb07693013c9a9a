"""Gives a recording's launches other buffers than those that they were recorded with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rnnx.backends.runtime.recording import Command, Launch

Relocated = Callable[[Sequence[Any]], None]  # runs launches on these buffers


def sharing_memory(commands: Sequence[Command], temporaries: Mapping[int, int]) -> tuple[Sequence[Command], int]:
    """The commands with a temporary buffer in the place of an earlier one that is done with, and the bytes saved.

    So a recording needs as little memory as a plain call, and stays in the cache.
    `temporaries` gives the size in bytes, by its id, of each buffer that only the commands fill and read.
    """
    launches = [command for command in commands if isinstance(command, Launch)]
    if len(launches) < len(commands):  # a library's call does not show its buffers
        return commands, 0
    used = [[argument for argument in launch.arguments if id(argument) in temporaries] for launch in launches]
    last_use = {id(buffer): number for number, buffers in enumerate(used) for buffer in buffers}
    stand_ins: dict[int, Any] = {}
    free: list[Any] = []  # the latest freed first
    shared, saved = [], 0
    for number, launch in enumerate(launches):
        for buffer in used[number]:
            if id(buffer) not in stand_ins:
                size = temporaries[id(buffer)]
                fitting = [place for place, other in enumerate(free) if size <= temporaries[id(other)] <= 4 * size]
                best = min(fitting, key=lambda place: temporaries[id(free[place])], default=None)
                stand_ins[id(buffer)] = buffer if best is None else free.pop(best)
                saved += 0 if best is None else size
        arguments = tuple(stand_ins.get(id(argument), argument) for argument in launch.arguments)
        shared.append(dataclasses.replace(launch, arguments=arguments))
        free[:0] = [stand_ins[key] for key in dict.fromkeys(map(id, used[number])) if last_use[key] == number]
    return shared, saved


def relocated(launches: Sequence[Launch], numbers: Mapping[int, int]) -> Relocated:
    """`numbers` gives the place among a run's buffers, by its id, of each buffer that is to be replaced."""
    templates = [
        (launch.kernel, [(numbers[id(x)], None) if id(x) in numbers else (None, x) for x in launch.arguments])
        for launch in launches
    ]

    def run(buffers: Sequence[Any]) -> None:
        for kernel, arguments in templates:
            kernel(*[fixed if number is None else buffers[number] for number, fixed in arguments])

    return run

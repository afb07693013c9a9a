"""A mask that a function computes from its arguments, as `tokens != 0`, which the host needs before a replay can start.

The few commands that it comes from are a command buffer of their own, which runs first, and whose result is read.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from rnnx._jit.arguments import Arguments
from rnnx._jit.inputs import Input
from rnnx.backends.array import Array, Storage, plain
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.command_buffer import CommandBuffer
from rnnx.backends.runtime.commands import Command, CommandRecorder
from rnnx.backends.symbolic import HostArray, Scope
from rnnx.backends.symbolic.source import Writer
from rnnx.backends.thresholds import host as thresholds


def _commands_behind(recorder: CommandRecorder, storage: Storage) -> list[Command] | None:
    """All that may have written it, and what those read. None unless they can run before the others, and again."""
    given = {*recorder.arguments, *(number for number, _ in recorder.uploads)}
    needed, commands = {recorder.allocated[storage]}, list[Command]()
    for command in reversed(recorder.commands):
        if not needed.isdisjoint(set(command.buffers) - given):
            commands.insert(0, command)
            needed.update(command.buffers)
    older = [view.storage for command in commands for view in command.views if isinstance(view.storage, Storage)]
    written = {recorder.allocated.get(storage, storage) for storage in recorder.written}
    fed = {number for number, _ in recorder.feeds}
    is_pure = written.isdisjoint([*needed, *older]) and fed.isdisjoint(needed)
    return commands if is_pure and len(commands) <= thresholds.MAX_COMMANDS_BEHIND_A_MASK else None


def _prefix(
    recorder: CommandRecorder, commands: list[Command], array: Array, items: Sequence[Input]
) -> Callable[..., NDArray[Any]]:
    """A function of a call's sizes, hosts and data, which runs the commands and reads the array."""
    part = copy.copy(recorder)
    part.commands, part.feeds, part.checks = commands, [], []
    part.buffers, part.scope = recorder.buffers.copy(), Scope(recorder.scope.family)  # whose guards come before it
    arguments, writer = Arguments(items), Writer("sizes, hosts, data")
    buffer = CommandBuffer(part, recorder.results([array]), from_host=arguments.from_host)
    writer.add(f"binding = {writer.constant(buffer.bind)}(sizes, hosts, data)")
    (result,), _ = buffer.write_run(writer, arguments.write(writer)[0])
    writer.add(f"return {writer.constant(array.device.download)}({result})")
    return writer.function()


def values_of(recorder: CommandRecorder, array: Array, items: Sequence[Input], inputs: Sequence[Any]) -> Any:
    """A `HostArray` of a temporary's values, or None. `inputs` are the symbols of the call's sizes, hosts and data."""
    is_temporary = recorder.refusal is None and recorder.is_temporary(array.storage)
    if not is_temporary or (commands := _commands_behind(recorder, array.storage)) is None:
        return None
    with recording.recorded_by(None):
        values = array.device.download(plain(array))
    return HostArray(recorder.scope.known(values, _prefix(recorder, commands, array, items), *inputs), array.shape)

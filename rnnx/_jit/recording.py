"""One recorded call: how it is replayed on new data, with its effects on tensors and modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rnnx._core import Tensor
from rnnx._jit import trees
from rnnx._jit.arguments import Arguments
from rnnx._jit.backward import Backward, Saved
from rnnx._jit.cache_log import Change
from rnnx._jit.calls import Call, Rules
from rnnx._jit.conditions import Conditions
from rnnx._jit.inputs import is_on_a_shape
from rnnx._jit.pattern import MISS, Pattern
from rnnx._jit.watcher import CallWatcher
from rnnx.backends.array import Array
from rnnx.backends.runtime.command_buffer import CommandBuffer
from rnnx.backends.runtime.interrupts import uninterrupted
from rnnx.backends.symbolic.scope import SIZES, Guard
from rnnx.backends.symbolic.source import Writer

INVALID = object()  # like MISS, for a bad mask or id, which a plain call reports after the effects that come before it


class Effects:
    """How a call's outputs become its result, and the new values of the attributes that it set."""

    def __init__(self, result: Any, watcher: CallWatcher) -> None:
        def is_new(value: Any) -> bool:
            return isinstance(value, Tensor) and not watcher.is_older(value)

        self.tensors: list[Tensor] = []  # the outputs, until the recording is finished
        self.result = trees.template(result, trees.is_tensor, self.tensors)
        refs = [ref for ref in watcher.writes.values() if ref.owner() is not None]
        self.writes = [(ref, trees.template(ref.get(), is_new, self.tensors, whole=True)) for ref in refs]

    def set_attributes(self, tensors: Sequence[Tensor]) -> None:
        for ref, rebuild in self.writes:
            ref.put(rebuild(tensors))


def _write_back(tensor: Tensor, array: Array, is_transposed: bool) -> None:
    """After a replay has written to `array`, which is the tensor's own or a dense copy."""
    if array.storage is tensor._array.storage:
        array.storage.touch()
    else:
        tensor.copy_(Tensor._wrap(array.mT if is_transposed else array))


class Recording:
    """`replay(arguments)` gives a call's result, MISS or INVALID. Ctrl-C leaves it either done or not begun.

    Several threads may replay at once, unless it `has_effects`.
    """

    buffer: CommandBuffer
    replay: Callable[[Sequence[Any]], Any]

    def __init__(
        self, watcher: CallWatcher, conditions: Conditions, effects: Effects, backward: Backward | None
    ) -> None:
        self._conditions, self._effects, self.backward = conditions, effects, backward
        self.arguments = Arguments(watcher.inputs.items)
        self._overwritten = watcher.inputs.overwritten()
        self._branches = [value for _, value in watcher.branches]
        self._writes = bool(watcher.written_outside() or self._overwritten or effects.writes)
        self.has_effects = bool(self._writes or watcher.carried or watcher.recorder.feeds)

    def finish(self, buffer: CommandBuffer, arguments: Sequence[Any], rules: Rules) -> None:
        """`arguments` are those of the recorded call."""
        self.buffer, writer = buffer, Writer("arguments")
        constant = writer.constant
        Pattern(writer, arguments, rules)
        writer.add(f"if (data := {constant(self._conditions.admit)}(data)) is None: return {constant(MISS)}")
        writer.add(f"try: binding = {constant(buffer.bind.__call__)}(sizes, hosts, data)")
        writer.add(f"except Exception: return {constant(INVALID)}")
        writer.add(f"if type(binding) is {constant(Guard)}: return {constant(MISS)}")
        if self._writes:
            self._write_run(run := Writer("sizes, hosts, data, binding"))
            writer.add(f"return {constant(uninterrupted)}({constant(run.function())}, sizes, hosts, data, binding)")
        else:
            self._write_run(writer)
        self.replay = writer.function()

    def _write_run(self, writer: Writer) -> None:
        constant, (arguments, arrays) = writer.constant, self.arguments.write(writer)
        results, residuals = self.buffer.write_run(writer, arguments)

        for taken in reversed(self._branches):
            read = f"{constant(self.buffer.device.read)}({results.pop()}).item()"
            writer.add(f"if {read} != {taken}: return {constant(MISS)}")
        for index in self._overwritten:
            is_transposed = self.arguments.is_transposed[index]
            writer.add(f"{constant(_write_back)}(data[{index}], {arrays[index]}, {is_transposed})")
        tensors = [writer.variable(f"{constant(object.__new__)}({constant(Tensor)})") for _ in results]
        for tensor, array in zip(tensors, results, strict=True):
            writer.add(f"{tensor}._become({array})")
        if self.backward is None and not self._effects.writes:
            writer.add(f"return {constant(self._effects.result)}([{', '.join(tensors)}])")
        else:
            saved = f"{constant(Saved)}(sizes, hosts, binding.values, {residuals})" if self.backward else None
            writer.add(f"return {constant(self.result)}([{', '.join(tensors)}], data, {saved})")

    def release_workspaces(self) -> None:
        self.buffer.release_workspaces()
        if self.backward is not None:
            self.backward.release_workspaces()

    def failed_guard(self, call: Call, data: list[Any]) -> Change | None:
        """The guard that a call fails, unless that is only on the shape of an argument."""
        guard = self.buffer.bind(call.sizes, call.hosts, data)
        if not isinstance(guard, Guard) or is_on_a_shape(guard):
            return None
        what = (
            "a size that it looks at" if guard.symbol.inputs == {SIZES} else "the values of lengths, a mask or an index"
        )
        return Change(what, frames=guard.frames)

    def result(self, tensors: list[Tensor], data: Sequence[Any], saved: Saved | None) -> Any:
        """It also sets the attributes."""
        effects = self._effects
        if self.backward is not None and saved is not None:
            self.backward.attach(tensors, data, saved)
        if effects.writes:
            self._conditions.apply_unexamined(effects.set_attributes, tensors)
        return effects.result(tensors)

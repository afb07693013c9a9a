"""The host's part of a replay: it evaluates a recording's guards and symbols for one call.

A call has three inputs: `sizes`, the shapes of its arguments end to end; `hosts`, the objects among them that only the
host reads, such as a layout; and `data`, its tensors and arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rnnx.backends.runtime.commands import CommandRecorder, View
from rnnx.backends.runtime.segments import Segment
from rnnx.backends.symbolic.scope import DATA, HOSTS, SIZES, Guard, symbols_in
from rnnx.backends.symbolic.source import Writer
from rnnx.backends.thresholds import host as thresholds

_INPUTS = (SIZES, HOSTS, DATA)


class Binding(NamedTuple):
    values: tuple[Any, ...]  # of the symbols in `Binder.known`
    keys: tuple[tuple[int, ...] | None, ...]  # for each segment, the sizes that its launches depend on
    sizes: tuple[int, ...]  # of the buffers that outlive the replay
    allocators: tuple[Callable[[], Any], ...]  # of those buffers
    geometries: tuple[Any, ...]  # each result's shape, strides and offset
    uploads: tuple[Any, ...] = ()
    ids_are_checked: bool = True


def _write_guards(writer: Writer, guards: Iterable[Guard]) -> None:
    """The function returns the first that fails."""
    for guard in guards:
        test = writer.text(guard.symbol)
        writer.add(f"if {'not ' * guard.outcome}{test}: return {writer.constant(guard)}")


def size_guards(guards: Iterable[Guard]) -> Callable[[tuple[int, ...]], Guard | None]:
    """A function of `sizes` that gives the first to fail, of the guards that need nothing else."""
    writer = Writer(SIZES, [SIZES])
    _write_guards(writer, [guard for guard in guards if guard.symbol.inputs == {SIZES}])
    return writer.function()


class Binder:
    """A backward pass is given the values of the symbols that it has `inherited` from its forward pass."""

    def __init__(
        self,
        recorder: CommandRecorder,
        segments: Sequence[Segment],
        lasting: Sequence[int],
        results: Sequence[View],
        uploads: Sequence[Any],
        inherited: Sequence[str],
        slots: Sequence[Sequence[Any]],
        reserve: Callable[[Sequence[int]], None],
    ) -> None:
        """`slots` has the bytes of each buffer in each slot. For each new binding, `reserve` gets the slots' bytes."""
        guards = list(recorder.scope.guards.values())
        keys = tuple(None if s.factors is None else tuple(s.factors.values()) for s in segments)
        sizes = tuple(recorder.buffers[number].size for number in lasting)
        geometries = tuple(view.geometry for view in results)
        always_live = [command.arguments for s in segments if s.factors is None for command in s.commands]
        needed = symbols_in(([guard.symbol for guard in guards], keys, sizes, geometries, always_live, slots))
        # If the shapes decide everything, a binding is kept, and so holds only integers.
        self._kept: dict[tuple[int, ...], Binding] | None = {} if all(s.inputs == {SIZES} for s in needed) else None

        writer = self._writer("inherited", inherited)
        _write_guards(writer, guards)
        allocator, specs = recorder.device.allocator, [recorder.buffers[number] for number in lasting]
        allocators = "".join(f"{writer.call(allocator, spec)}, " for spec in specs)
        fields = [writer.text(keys), writer.text(sizes), f"({allocators})", writer.text(geometries)]
        largest = "".join(f"max({', '.join(dict.fromkeys(map(writer.text, slot)))}, 0), " for slot in slots)
        writer.add(f"{writer.constant(reserve)}(({largest}))")
        for symbol in needed:
            writer.evaluate(symbol)
        if self._kept is None:
            self.known = [name for name in writer.known if name != DATA]
        else:
            integers = {s.name for s in recorder.scope.family.values() if s.lowest is not None and s.inputs == {SIZES}}
            self.known = [SIZES, *(name for name in writer.known if name in integers)]
        writer.add(f"return {writer.constant(Binding)}(({', '.join(self.known)},), {', '.join(fields)})")
        self._bind = writer.function()

        self._complete: Callable[..., Binding] | None = None
        if uploads or recorder.checks:
            writer = self._writer("inherited, binding", inherited)
            writer.unpack(self.known, "binding.values")
            checked = f"all({writer.text(tuple(recorder.checks))})"
            writer.add(f"return {writer.constant(Binding)}(*binding[:5], {writer.text(tuple(uploads))}, {checked})")
            self._complete = writer.function()

    @staticmethod
    def _writer(parameters: str, inherited: Sequence[str]) -> Writer:
        writer = Writer(f"{', '.join(_INPUTS)}, {parameters}", _INPUTS)
        writer.unpack(inherited, "inherited")
        return writer

    def __call__(
        self, sizes: tuple[int, ...], hosts: Sequence[Any], data: Sequence[Any], inherited: Sequence[Any] = ()
    ) -> Binding | Guard:
        """The call's binding, or the guard that it fails. A bad mask or id raises the error of a plain call."""
        kept = self._kept
        if kept is None or (binding := kept.get(sizes)) is None:
            found: Binding | Guard = self._bind(sizes, hosts, data, inherited)
            if isinstance(found, Guard):
                return found
            binding = found
            if kept is not None:
                if len(kept) >= thresholds.MAX_BINDINGS:
                    kept.clear()
                kept[sizes] = binding
        return binding if self._complete is None else self._complete(sizes, hosts, data, inherited, binding)

"""The C of the register-resident loop. See kernels_cl/gpu/resident.cl."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence

from rnnx.backends.array import DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu import lanes
from rnnx.backends.codegen.gpu.resident.dataflow import (
    Axes,
    Constant,
    Dataflow,
    Input,
    Pointwise,
    Reduction,
    State,
    Value,
    Write,
    axes_of,
)
from rnnx.backends.codegen.gpu.resident.layout import Layout
from rnnx.backends.codegen.gpu.resident.split import reduced_axes
from rnnx.backends.codegen.launch import Limits
from rnnx.backends.codegen.loop_source import START
from rnnx.backends.ir.functions import FUNCTIONS
from rnnx.backends.ir.loop import At, Loop, Ref

# When a state that stays in registers goes to memory too. Whatever else a step writes, it writes always.
_WRITTEN_IF = {At.PONG: "is_last", At.ROW: "is_last", At.AFTER: "is_last || now[KEPT]"}


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


def slot_parameters(loop: Loop) -> list[str]:
    return [f"GLOBAL real *slot{slot}" for slot in range(len(loop.widths))]


class LoopEmitter:
    """Its `text` is the loop's kernel.

    snapshots   the slots whose first states are read from a copy, which follows the slots as a parameter
    exchanged   the most elements that a thread gives to the others at once, through shared memory
    iterations  a bound on a thread's loop iterations before the first step and in one step, together
    """

    def __init__(self, loop: Loop, dtype: DType, flow: Dataflow, layout: Layout, limits: Limits) -> None:
        self.loop, self.dtype, self.flow, self.layout, self.split = loop, dtype, flow, layout, layout.split
        self._limits, values = limits, self.split.values
        self._names = {value: f"v{number}" for number, value in enumerate(values)}
        self.exchanged, self.iterations = 0, 0
        # A thread may write a row's last state before another has read the first, in the same place.
        self._shared = [state for state in flow.updates if state.ref.at is not At.OLD and not layout.is_owned(state)]
        self.snapshots = sorted({state.ref.slot for state in self._shared})
        inputs = [value for value in values if isinstance(value, Input)]
        prefetched = [value for value in inputs if not value.is_invariant and value not in layout.reloaded]
        self.text = source.fill(
            "gpu/resident",
            lanes=lanes.text(limits),
            parameters=",\n".join([*slot_parameters(loop), *(f"GLOBAL const real *first{n}" for n in self.snapshots)]),
            indices=self._indices(),
            registers=[
                *(self._declare(value) for value in values if not isinstance(value, Constant)),
                *(self._declare(value, "next_") for value in prefetched),
                *(self._declare(state, "new_") for state in flow.updates),
            ],
            load_now=[
                *(line for value in inputs if value not in prefetched for line in self._load(value, "now")),
                *(line for state in flow.updates for line in self._load_state(state)),
            ],
            load_first=[line for value in prefetched for line in self._load(value, "now", "next_")],
            advance=[line for value in prefetched for line in self._copy(value, "", "next_")],
            load_next=[line for value in prefetched for line in self._load(value, "next", "next_")],
            step=[*self._compute(), *self._write_states(), *self._update_states()],
            reload=[line for value in layout.reloaded for line in self._load(value, "next")],
            merge_exports=self._merge_exports(),
        )

    def _indices(self) -> list[str]:
        lines, axes = [], self.layout.axes
        # A block's warps are neighbours along the axis over which they may merge their exports.
        order = sorted(range(len(axes)), key=lambda n: (n != self.layout.exports.merged_axis, -n))
        for place, n in enumerate(order):
            axis, pitch = axes[n], self.layout.lanes(range(n + 1, len(axes)))
            warps = math.prod(axes[inner].parts for inner in order[:place])
            lines.append(f"const int lane{n} = LOCAL_ID / {pitch} % {axis.lanes};")
            lines.append(f"const int part{n} = warp / {warps} % {axis.parts};")
            lines.append(f"const int i{n} = (part{n} * {axis.lanes} + lane{n}) * {axis.run};")
            if axis.is_padded:  # so that the last register may lie past the end. It then reads the last element.
                last = (axis.registers - 1) * axis.threads
                lines.append(f"const int inside{n} = i{n} + {last} < {axis.size};")
                lines.append(f"const int tail{n} = inside{n} ? {last} : {axis.size - 1} - i{n};")
        return lines

    def _tiled(self, axes: Axes) -> list[int]:
        return [axis for axis in sorted(axes) if self.layout.axes[axis].registers > 1]

    def _declare(self, value: Value, prefix: str = "") -> str:
        return f"real {prefix}{self._names[value]}[{self.layout.registers(value.axes)}];"

    def _element(self, value: Value, prefix: str = "") -> str:
        if isinstance(value, Constant):
            return source.literal(value.source.value, self.dtype)
        tiled = self._tiled(value.axes)
        terms = [f"r{axis} * {self.layout.registers(tiled[place + 1 :])}" for place, axis in enumerate(tiled)]
        return f"{prefix}{self._names[value]}[{' + '.join(terms).removesuffix(' * 1') or 0}]"

    def _for_each(self, axes: Axes, lines: Sequence[str]) -> list[str]:
        """Runs `lines` for each of a thread's registers along `axes`."""
        tile = {axis: self.layout.axes[axis].registers for axis in self._tiled(axes)}
        self.iterations += 2 * math.prod(count + 1 for count in tile.values())
        head = " ".join(f"EACH(r{axis}, {count})" for axis, count in tile.items())
        return block(head, lines) if head else list(lines)

    def _interleaved(self, axes: Axes, statements: Sequence[str]) -> list[str]:
        """As `_for_each`, but each statement runs for four registers in turn, which need not wait for each other."""
        tiled = self._tiled(axes)
        if not tiled or len(statements) == 1:
            return self._for_each(axes, statements)
        inner = max(reversed(tiled), key=lambda axis: self.layout.axes[axis].registers)
        count = self.layout.axes[inner].registers
        self.iterations += 2 * len(statements) * self.layout.registers(axes)
        fours = [f"EACH_OF_FOUR(r{inner}, {count}) {statement}" for statement in statements]
        return self._for_each(axes - {inner}, block(f"EACH(four, CEIL_DIV({count}, 4))", fours))

    def _copy(self, value: Value, to: str, origin: str) -> list[str]:
        return self._for_each(value.axes, [f"{self._element(value, to)} = {self._element(value, origin)};"])

    def _is_inside(self, axes: Axes) -> list[str]:
        padded = [(n, self.layout.axes[n].registers) for n in sorted(axes) if self.layout.axes[n].is_padded]
        return [f"(r{n} < {count - 1} || inside{n})" if count > 1 else f"inside{n}" for n, count in padded]

    def _memory(self, buffer: str, start: str, strides: Sequence[int]) -> str:
        """The current element of an array. The subscript is a constant, but for a padded axis's last register."""
        offsets = []
        for n, (axis, stride) in enumerate(zip(self.layout.axes, strides, strict=True)):
            if not stride:
                continue
            start += f" + i{n} * {stride}"
            if axis.registers > 1 and axis.is_padded:
                offsets.append(f"(r{n} < {axis.registers - 1} ? r{n} * {axis.threads} : tail{n}) * {stride}")
            elif axis.run > 1:
                offsets.append(f"(r{n} / {axis.run} * {axis.threads * axis.run} + r{n} % {axis.run}) * {stride}")
            elif axis.registers > 1:
                offsets.append(f"r{n} * {axis.threads * stride}")
            elif axis.is_padded:
                start += f" + tail{n} * {stride}"
        return f"({buffer} + ({start}))[{' + '.join(offsets) or 0}]"

    def _slot(self, ref: Ref, step: str, buffer: str = "slot") -> str:
        row = {At.SHARED: "0", At.ROW: "row"}.get(ref.at, f"({step}[{ref.at.name}] + row)")
        start = f"{row} * {self.loop.widths[ref.slot]} + {ref.column}"
        return self._memory(f"{buffer}{ref.slot}", start, ref.strides)

    def _by_quads(self, macro: str, ref: Ref, value: Value, register: str, memory: str) -> str | None:
        """A statement that moves four elements at once, at the last of them, if the layout allows that."""
        axis = self.layout.quad_axis(ref)
        if axis is None or axis not in value.axes:
            return None
        pitch = self.layout.registers(other for other in value.axes if other > axis)
        return f"if (r{axis} % 4 == 3) {macro}(&{register}, {pitch}, &{memory});"

    def _load(self, value: Input, step: str, prefix: str = "") -> list[str]:
        register, memory = self._element(value, prefix), self._slot(value.ref, step)
        line = self._by_quads("LOAD_QUAD", value.ref, value, register, memory) or f"{register} = {memory};"
        return self._for_each(value.axes, [line])

    def _load_state(self, state: State) -> list[str]:
        is_real = " && ".join(["active", *self._is_inside(state.axes)])
        memory = self._slot(state.ref, "now", "first" if state in self._shared else "slot")
        register = self._element(state)
        if quads := self._by_quads("LOAD_QUAD", state.ref, state, register, memory):
            return self._for_each(state.axes, [f"{register} = K(0);", f"if ({is_real}) {quads}"])
        return self._for_each(state.axes, [f"{register} = {is_real} ? {memory} : K(0);"])

    def _write(self, write: Write) -> str:
        """By one of the threads that have a copy."""
        register, memory, axes = self._element(write.value), self._slot(write.ref, "now"), axes_of(write.ref)
        line = self._by_quads("STORE_QUAD", *write, register, memory) or f"{memory} = {register};"
        first = [f"!i{axis}" for axis in self.layout.copied_along(axes)]
        return f"if ({' && '.join(['active', *first, *self._is_inside(axes)])}) {line}"

    def _is_first_warp(self, value: Value) -> list[str]:
        """Of those that have the same tile of an export."""
        return [f"!part{axis}" for axis in self.layout.copied_along(value.axes | reduced_axes(value))]

    def _export(self, value: Value) -> str:
        exports = self.layout.exports
        distinct = value.axes | reduced_axes(value) if value in exports.unshuffled else value.axes
        conditions = ["active", *(f"!lane{axis}" for axis in self.layout.copied_along(distinct))]
        if value in exports.merged:
            tile = f"staged + own_staging + {exports.staged_tile(value)}"
        else:
            tile = f"exported + {exports.own_tile(value)}"
            conditions += self._is_first_warp(value)
        return f"if ({' && '.join(conditions)}) ({tile})[{exports.within_tile(value)}] = {self._element(value)};"

    def _merge_exports(self) -> list[str]:
        exports, lines = self.layout.exports, []
        for value, column in exports.merged.items():
            assert isinstance(value, Reduction)
            condition, size = " && ".join(["active", *self._is_first_warp(value)]), exports.tile(value)
            count = exports.unshuffled.get(value, 1)
            tiles = f"{count}, staged + {column}, exported + {exports.own_tile(value)}"
            lines.append(f"if ({condition}) MERGE_WARPS(rx_{value.function}, {size}, {tiles});")
            self.iterations += (size // self.layout.block_size + 2) * (exports.merged_warps + 2) * (count + 2)
        return ["SYNC_LOCAL;", *lines] if lines else []

    def _accumulate(self, reduction: Reduction) -> str:
        total = self._element(reduction)
        line = f"{total} = rx_{reduction.function}({total}, {self._element(reduction.operands[0])});"
        inside = self._is_inside(reduction.reduced)
        return f"if ({' && '.join(inside)}) {line}" if inside else line

    def _combine_lanes(self, reductions: Sequence[Reduction]) -> list[str]:
        lines = []
        for reduction in reductions:
            if self.layout.lanes(reduction.reduced) == 1 or reduction in self.layout.exports.unshuffled:
                continue
            mask = sum(
                (self.layout.axes[axis].lanes - 1) * self.layout.lanes(range(axis + 1, len(self.layout.axes)))
                for axis in reduction.reduced
            )
            name, count = self._names[reduction], self.layout.registers(reduction.axes)
            lines.append(f"COMBINE_LANES(rx_{reduction.function}, {name}, {count}, {mask}, exchange)")
            self.iterations += lanes.iterations(count, mask)
            self.exchanged = max(self.exchanged, lanes.exchanged(self._limits, count, mask))
        return lines

    def _compute(self) -> list[str]:
        """Level by level. Within one, what has the same axes shares a loop, and fewer axes come first."""
        levels = self.split.levels
        statements: dict[int, dict[Axes, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for value in self.split.values:
            if isinstance(value, Pointwise):
                result = FUNCTIONS[value.function].source.format(*map(self._element, value.operands))
                statements[levels[value]][value.axes].append(f"{self._element(value)} = {result};")
            elif isinstance(value, Reduction):
                statements[levels[value] - 1][value.axes | value.reduced].append(self._accumulate(value))
        for write in self.split.writes:
            if write.ref.at not in _WRITTEN_IF:
                statements[levels[write.value]][axes_of(write.ref)].append(self._write(write))
        for value in self.split.exports:
            statements[levels[value]][value.axes].append(self._export(value))
        lines = []
        for level, by_axes in sorted(statements.items()):
            reductions = [v for v in self.split.values if isinstance(v, Reduction) and levels[v] == level + 1]
            for total in reductions:
                lines += self._for_each(total.axes, [f"{self._element(total)} = {START[total.function]};"])
            for axes in sorted(by_axes, key=len):
                lines += self._interleaved(axes, by_axes[axes])
            lines += self._combine_lanes(reductions)
        return lines

    def _write_states(self) -> list[str]:
        by_condition: dict[str, list[str]] = collections.defaultdict(list)
        for write in self.split.writes:
            if write.ref.at in _WRITTEN_IF:
                by_condition[_WRITTEN_IF[write.ref.at]] += self._for_each(axes_of(write.ref), [self._write(write)])
        return [line for condition, lines in by_condition.items() for line in block(f"if ({condition})", lines)]

    def _update_states(self) -> list[str]:
        """In two passes, since one state may become another."""
        lines = []
        for state, value in self.flow.updates.items():
            lines += self._for_each(state.axes, [f"{self._element(state, 'new_')} = {self._element(value)};"])
        return lines + [line for state in self.flow.updates for line in self._copy(state, "", "new_")]

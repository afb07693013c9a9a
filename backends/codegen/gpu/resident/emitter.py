"""The C of the register-resident strategy. See kernels_cl/gpu/resident.cl and resident_finish.cl."""

from __future__ import annotations

import collections
import itertools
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
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.functions import FUNCTIONS
from rnnx.backends.ir.loop import At, Loop, Ref

# When a state that stays in registers goes to memory too. Whatever else a step writes, it writes always.
_WRITTEN_IF = {At.PONG: "is_last", At.ROW: "is_last", At.AFTER: "is_last || now[KEPT]"}


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


class _Emitter:
    """What the two kernels agree on."""

    def __init__(self, loop: Loop, dtype: DType, flow: Dataflow, layout: Layout) -> None:
        self.loop, self.dtype, self.flow, self.layout, self.split = loop, dtype, flow, layout, layout.split
        starts = itertools.accumulate(map(layout.exported_size, self.split.exports), initial=0)
        self.export_columns = dict(zip(self.split.exports, starts, strict=False))
        self.parameters = [f"GLOBAL real *slot{slot}" for slot in range(len(loop.widths))]

    def dense_strides(self, axes: Axes) -> tuple[int, ...]:
        inner = [self.flow.size(other for other in axes if other > axis) for axis in range(len(self.flow.space))]
        return tuple(stride if axis in axes else 0 for axis, stride in enumerate(inner))


class LoopEmitter(_Emitter):
    """Its `text` is the loop's kernel.

    snapshots   the slots whose first states are read from a copy, which follows the slots as a parameter
    exchanged   the most elements that a thread gives to the others at once, through shared memory
    iterations  a bound on a thread's loop iterations before the first step and in one step, together
    """

    def __init__(self, loop: Loop, dtype: DType, flow: Dataflow, layout: Layout, limits: Limits) -> None:
        super().__init__(loop, dtype, flow, layout)
        self._limits, values = limits, self.split.values
        self._names = {value: f"v{number}" for number, value in enumerate(values)}
        self.exchanged, self.iterations = 0, 0
        # A thread may write a row's last state before another has read the first, in the same place.
        self._shared = [state for state in flow.updates if state.ref.at is not At.OLD and not layout.is_owned(state)]
        self.snapshots = sorted({state.ref.slot for state in self._shared})
        inputs = [value for value in values if isinstance(value, Input)]
        varying = [value for value in inputs if not value.is_invariant]
        self.text = source.fill(
            "gpu/resident",
            lanes=lanes.text(limits),
            parameters=",\n".join([*self.parameters, *(f"GLOBAL const real *first{n}" for n in self.snapshots)]),
            indices=self._indices(),
            registers=[
                *(self._declare(value) for value in values if not isinstance(value, Constant)),
                *(self._declare(value, "next_") for value in varying),
                *(self._declare(state, "new_") for state in flow.updates),
            ],
            load_once=[
                *(line for value in inputs if value.is_invariant for line in self._load(value, "now")),
                *(line for state in flow.updates for line in self._load_state(state)),
            ],
            load_first=[line for value in varying for line in self._load(value, "now", "next_")],
            advance=[line for value in varying for line in self._copy(value, "", "next_")],
            load_next=[line for value in varying for line in self._load(value, "next", "next_")],
            step=[*self._compute(), *self._write_states(), *self._update_states()],
        )

    def _indices(self) -> list[str]:
        lines, pitch, parts = [], 1, 1
        for n, axis in reversed(list(enumerate(self.layout.axes))):
            lines.append(
                f"const int lane{n} = LOCAL_ID / {pitch} % {axis.lanes}, part{n} = warp / {parts} % {axis.parts};"
            )
            lines.append(f"const int i{n} = (part{n} * {axis.lanes} + lane{n}) * {axis.run};")
            if axis.is_padded:  # so that the last register may lie past the end. It then reads the last element.
                last = (axis.registers - 1) * axis.threads
                lines.append(f"const int inside{n} = i{n} + {last} < {axis.size};")
                lines.append(f"const int tail{n} = inside{n} ? {last} : {axis.size - 1} - i{n};")
            pitch, parts = pitch * axis.lanes, parts * axis.parts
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
        return _block(head, lines) if head else list(lines)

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
        return self._for_each(state.axes, [f"{self._element(state)} = {is_real} ? {memory} : K(0);"])

    def _store(self, statement: str, axes: Axes, apart: Axes = frozenset()) -> str:
        """By one of the threads that have a copy. Warps that differ along the axes `apart` each store their own."""
        first = [f"!lane{axis}" if axis in apart else f"!i{axis}" for axis in self.layout.copied_along(axes)]
        return f"if ({' && '.join(['active', *first, *self._is_inside(axes)])}) {statement}"

    def _write(self, write: Write) -> str:
        register, memory = self._element(write.value), self._slot(write.ref, "now")
        line = self._by_quads("STORE_QUAD", *write, register, memory) or f"{memory} = {register};"
        return self._store(line, axes_of(write.ref))

    def _export(self, value: Value) -> str:
        start = f"(now[STEP] - first_position + row) * {self.layout.export_width} + {self.export_columns[value]}"
        size = self.flow.size(value.axes)
        for axis in sorted(reduced_axes(value)):
            start += f" + part{axis} * {size}"
            size *= self.layout.axes[axis].parts
        memory = self._memory("exports", start, self.dense_strides(value.axes))
        return self._store(f"{memory} = {self._element(value)};", value.axes, reduced_axes(value))

    def _accumulate(self, reduction: Reduction) -> str:
        total = self._element(reduction)
        line = f"{total} = rx_{reduction.function}({total}, {self._element(reduction.operands[0])});"
        inside = self._is_inside(reduction.reduced)
        return f"if ({' && '.join(inside)}) {line}" if inside else line

    def _combine_lanes(self, reductions: Sequence[Reduction]) -> list[str]:
        lines = []
        for reduction in reductions:
            if self.layout.lanes(reduction.reduced) == 1:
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
                lines += self._for_each(axes, by_axes[axes])
            lines += self._combine_lanes(reductions)
        return lines

    def _write_states(self) -> list[str]:
        by_condition: dict[str, list[str]] = collections.defaultdict(list)
        for write in self.split.writes:
            if write.ref.at in _WRITTEN_IF:
                by_condition[_WRITTEN_IF[write.ref.at]] += self._for_each(axes_of(write.ref), [self._write(write)])
        return [line for condition, lines in by_condition.items() for line in _block(f"if ({condition})", lines)]

    def _update_states(self) -> list[str]:
        """In two passes, since one state may become another."""
        lines = []
        for state, value in self.flow.updates.items():
            lines += self._for_each(state.axes, [f"{self._element(state, 'new_')} = {self._element(value)};"])
        return lines + [line for state in self.flow.updates for line in self._copy(state, "", "new_")]


class FinishEmitter(_Emitter):
    """Its `text` is the kernel for the deferred writes, which have `width` elements in each row of a step."""

    def __init__(self, loop: Loop, dtype: DType, flow: Dataflow, layout: Layout) -> None:
        super().__init__(loop, dtype, flow, layout)
        self.width, lines = 0, []
        for write in self.split.deferred:
            start, self.width = self.width, self.width + flow.size(axes_of(write.ref))
            lines += _block(f"if ({start} <= element && element < {self.width})", self._finish(write, start))
        self.text = source.fill("gpu/resident_finish", parameters=",\n".join(self.parameters), writes=lines)

    @staticmethod
    def _offset(strides: Sequence[int]) -> str:
        return "".join(f" + i{axis} * {stride}" for axis, stride in enumerate(strides) if stride)

    def _finish(self, write: Write, start: int) -> list[str]:
        ref, lines = write.ref, []
        for axis, stride in enumerate(self.dense_strides(axes_of(ref))):
            if stride:
                lines.append(f"const int i{axis} = (element - {start}) / {stride} % {self.flow.space[axis]};")
        names: dict[Value, str] = {}
        for value in walk([write.value], stop=self.export_columns.__contains__):
            name = names[value] = f"v{len(names)}"
            if value in self.export_columns:
                first = f"{self.export_columns[value]}{self._offset(self.dense_strides(value.axes))}"
                lines.append(f"real {name} = exported[{first}];")
                if isinstance(value, Reduction):
                    parts, size = self.layout.parts(value), self.flow.size(value.axes)
                    lines.append(f"COMBINE_PARTS(rx_{value.function}, {name}, {first}, {parts}, {size});")
            elif isinstance(value, Constant):
                names[value] = source.literal(value.source.value, self.dtype)
            elif isinstance(value, Pointwise):
                operands = [names[operand] for operand in value.operands]
                lines.append(f"const real {name} = {FUNCTIONS[value.function].source.format(*operands)};")
        row = f"(first_{ref.at.name.lower()} + position)"
        element = f"{row} * {self.loop.widths[ref.slot]} + {ref.column}{self._offset(ref.strides)}"
        return [*lines, f"slot{ref.slot}[{element}] = {names[write.value]};"]

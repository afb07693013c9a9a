"""Fills in kernels_cl/cpu/nest.cl for one nest."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from rnnx.backends.codegen import source
from rnnx.backends.codegen.cpu.nest_axes import lane_axis, line_axis, separated, sums_lines
from rnnx.backends.codegen.cpu.nest_splits import Forms, Split, forms_of, split_into
from rnnx.backends.codegen.cpu.partition import Partition
from rnnx.backends.codegen.loop_source import START, LoopSource
from rnnx.backends.ir.expr import nodes
from rnnx.backends.ir.loop import At, Ref, Stage, Store
from rnnx.backends.thresholds import cpu as thresholds

_ROW = -1  # the batch's rows, as one more axis


def _padded(stage: Stage) -> Stage:
    """The stage with at least two axes."""
    if len(stage.axes) > 1:
        return stage

    def padded(ref: Ref) -> Ref:
        return ref._replace(strides=(0, *ref.strides))

    stores = tuple(store._replace(target=padded(store.target)) for store in stage.stores)
    return stage._replace(axes=(1, *stage.axes), loads=tuple(map(padded, stage.loads)), stores=stores)


def stage_forms(stage: Stage, lanes: int, max_threads: int, partition: Partition | None) -> list[Forms]:
    """Of each of the nests that a stage with axes is run as, in teams of up to `max_threads`."""
    nests = separated(_padded(stage), lanes)
    if partition is None:
        return [forms_of(nest, lanes, max_threads) for nest in nests]
    return [Forms(split_into(nest, int(len(stage.axes) == 1), partition.parts, lanes)) for nest in nests]


class _Nest:
    """A nest's axes are one `lane` axis, which is vectorised, one `line` axis around it, and the `outer` ones."""

    def __init__(self, split: Split, text: LoopSource, lanes: int, tile_rows: int, is_partitioned: bool) -> None:
        self.stage = stage = split.nest
        self.text, self.split, self.is_partitioned = text, split, is_partitioned
        self.lane = lane_axis(stage, lanes)
        others = [axis for axis in range(len(stage.axes)) if axis != self.lane]
        self.line = line_axis(stage, self.lane)
        self.outer = [_ROW, *(axis for axis in others if axis != self.line)]
        self.index = {**{axis: f"i{axis}" for axis in others}, _ROW: "row", self.lane: "unit", self.line: "line"}
        self.whole_lines = not sums_lines(stage, self.lane, self.line)
        self.tiled = self._tiled_axis()
        self.tile = 1 if self.tiled is None else tile_rows
        is_cut_anywhere = is_partitioned and split.axis == self.lane
        self.ragged = stage.axes[self.lane] % (split.block * lanes) != 0 or is_cut_anywhere
        self.parts: dict[str, list[str]] = collections.defaultdict(list)

    def _stride(self, ref: Ref, axis: int) -> int:
        if axis != _ROW:
            return ref.strides[axis]
        return 0 if ref.at is At.SHARED else self.text.loop.widths[ref.slot]

    def _tiled_axis(self) -> int | None:
        """If the nest is a matmul: an outer axis along which its largest operand stays the same."""
        stage, (store, *others) = self.stage, self.stage.stores
        if others or not store.reduce or len(nodes(stage.program)) > thresholds.MAX_TILED_OPERATIONS:
            return None
        matrices = [ref for ref in stage.loads if ref.strides[self.lane] and ref.strides[self.line]]
        kept = [axis for axis in reversed(self.outer) if self._stride(store.target, axis)]
        return next((axis for axis in kept if any(not self._stride(ref, axis) for ref in matrices)), None)

    def _size(self, name: str, value: int) -> str:
        self.parts["sizes"].append(f"const int {name} = {self.text.dim(value)};")
        return name

    def _locate(self, name: str, ref: Ref) -> tuple[str, str]:
        """Declares a pointer to the first line. Returns the current vector's address, and its stride."""
        strides = {
            axis: "1" if stride == 1 and axis == self.lane else self._size(f"{name}_{self.index[axis]}", stride)
            for axis in self.index
            if (stride := self._stride(ref, axis))
        }
        outer = "".join(f" + i{axis} * {strides[axis]}" for axis in self.outer[1:] if axis in strides)
        self.parts["begin_block"].append(f"GLOBAL real *const {name} = {self.text.address(ref, 'row')}{outer};")
        inner = {self.tiled: "r", self.line: "line", self.lane: "(unit + v * LANES)"}
        offset = "".join(f" + {inner[axis]} * {stride}" for axis, stride in strides.items() if axis in inner)
        return name + offset, strides.get(self.lane, "0")

    def _load(self, name: str, ref: Ref) -> str:
        address, stride = self._locate(name, ref)
        if ref.table:
            size, step = (self._size(f"{name}_{field}", value) for field, value in ref.table._asdict().items())
            return f"fetch({address}, {stride}, n, {{}}, {size}, {step})"
        if ref.strides[self.lane]:
            return f"load_strided({address}, {stride}, n)"
        if self.tiled is not None:
            return f"K(*({address}))"
        self.parts["begin_line"].append(f"const V one_{name} = K(*({address}));")  # which no store can then change
        return f"one_{name}"

    def _store(self, name: str, store: Store, value: str) -> None:
        parts, totals, combine = self.parts, f"sums_{name}", f"rx_{store.reduce or 'sum'}"
        address, stride = self._locate(name, store.target)
        over = [axis for axis, step in enumerate(store.target.strides) if store.reduce and not step]
        starts = {axis: f"{i} == first_{i}" if axis == self.split.axis else f"!{i}" for axis, i in self.index.items()}
        at_start = " && ".join(starts[axis] for axis in over if axis != self.line) or "1"
        first = "0" if store.add else at_start  # whether the value replaces what the target holds
        if not store.reduce or not {self.lane, self.line} & {*over}:
            parts["body"].append(f"ACCUMULATE_LANES({combine}, {value}, {address}, {stride}, {first});")
            return
        start, span = START[store.reduce], "block" if self.line in over else "line"
        parts[f"begin_{span}"].append(f"SUMS({totals}, {start});")
        if self.lane in over:
            value = f"n < LANES ? keep_lanes({value}, n, {start}) : {value}"
            accumulate = f"ACCUMULATE_ONE({combine}, {totals}, {address}, {first})"
        else:
            accumulate = f"FOR_EACH_VECTOR ACCUMULATE_LANES({combine}, {totals}[r][v], {address}, {stride}, {first});"
        parts["body"].append(f"{totals}[r][v] = {combine}({totals}[r][v], {value});")
        parts[f"end_{span}"].append(accumulate)

    def source(self, parameters: str) -> str:
        stage, parts, index = self.stage, self.parts, self.index
        for axis, size in enumerate(stage.axes):
            parts["sizes"].append(f"int first_{index[axis]} = 0, end_{index[axis]} = {self.text.dim(size)};")
        loads = [self._load(f"in{i}", ref) for i, ref in enumerate(stage.loads)]
        parts["body"], results = source.statements(stage.program, loads, self.text.dtype)
        for i, (store, result) in enumerate(zip(stage.stores, results, strict=True)):
            self._store(f"out{i}", store, result)
        split = index[_ROW if self.split.axis is None else self.split.axis]
        grain = "BLOCK * LANES" if self.split.axis == self.lane else "1"
        if self.is_partitioned:
            grain = self._size("grain", self.split.grain)
        steps = {index[axis]: "TILE" if axis == self.tiled else "1" for axis in self.outer}
        return source.fill(
            "cpu/nest",
            parameters=parameters,
            block=str(self.split.block),
            ragged=str(int(self.ragged)),
            whole_lines=str(int(self.whole_lines)),
            tile=str(self.tile),
            share=f"if (parts > 1) SHARE(first_{split}, end_{split}, {grain})",
            outer_loops=[f"for (int {i} = first_{i}; {i} < end_{i}; {i} += {step})" for i, step in steps.items()],
            height="1" if self.tiled is None else f"end_{index[self.tiled]} - {index[self.tiled]}",
            **{key: parts[key] for key in ("sizes", "begin_block", "begin_line", "body", "end_line", "end_block")},
        )


class Nests:
    """A loop's nests, as functions: compilers are slow on long ones. Those that differ only in sizes share one."""

    def __init__(self, text: LoopSource, lanes: int, tile_rows: int, partition: Partition | None) -> None:
        self._text, self._lanes, self._tile_rows, self._partition = text, lanes, tile_rows, partition
        self._names: dict[str, str] = {}

    def call(self, nests: Sequence[Forms]) -> str:
        calls = list(map(self._choice, nests))
        return calls[0] if len(calls) == 1 and not nests[0].even else f"{{ {' '.join(calls)} }}"

    def _choice(self, forms: Forms) -> str:
        """As in `Forms.for_team`."""
        if not forms.even:
            return self._call(forms.plain)
        even, plain = self._call(forms.even), self._call(forms.plain)
        return f"if (parts >= {self._text.dim(forms.from_threads)}) {even} else {plain}"

    def _call(self, split: Split) -> str:
        text, private = self._text, self._partition.private_columns if self._partition else {}
        own, slots = LoopSource(text.loop, text.dtype), sorted({ref.slot for ref in split.nest.refs})
        parameters = ", ".join(own.slot_parameters()[slot] for slot in slots)
        function = _Nest(split, own, self._lanes, self._tile_rows, self._partition is not None).source(parameters)
        name, first = self._names.setdefault(function, f"nest{len(self._names)}"), len(text.dims)
        text.dims += own.dims
        buffers = [f"slot{s} + part * {text.dim(private[s])}" if s in private else f"slot{s}" for s in slots]
        return f"{name}(dims + {first}, step, top, bottom, part, parts, {', '.join(buffers)});"

    def functions(self) -> str:
        functions = [function.replace("NEST(", f"{name}(") for function, name in self._names.items()]
        return "".join([source.read("cpu/nests"), *functions]) if functions else ""

"""Fills in kernels_cl/cpu_nest.cl for one nest."""

from __future__ import annotations

import collections
import math

from rnnx.backends.expr import nodes
from rnnx.backends.kernels import source
from rnnx.backends.kernels.launch import ceil_div
from rnnx.backends.kernels.loop_source import START, LoopSource
from rnnx.backends.loop import Ref, Stage, Store

_COPIED_OPERATIONS = 96  # a program is written out once for each vector of a block, up to this much
_MOST_VECTORS = 4
_FOLD_COST = 8  # in loads of a vector


def _lane_axis(stage: Stage, lanes: int) -> int:
    """The axis along which vectors cost least."""

    def cost(axis: int) -> float:
        vectors = ceil_div(stage.axes[axis], lanes)
        moves = sum(1 if ref.strides[axis] in (0, 1) else 2 * lanes for ref in stage.refs)
        folds = _FOLD_COST * stage.reduces(axis) / vectors
        return vectors / stage.axes[axis] * (moves + folds + len(nodes(stage.program)))

    return min(reversed(range(len(stage.axes))), key=cost)


def _padded(stage: Stage) -> Stage:
    """With two axes at least."""
    if len(stage.axes) > 1:
        return stage

    def padded(ref: Ref) -> Ref:
        return ref._replace(strides=(0, *ref.strides))

    stores = tuple(store._replace(target=padded(store.target)) for store in stage.stores)
    return stage._replace(axes=(1, *stage.axes), loads=tuple(map(padded, stage.loads)), stores=stores)


def shared_axis(stage: Stage) -> int | None:
    """The axis that the members of a team share out, if they can."""
    return next((axis for axis, size in enumerate(stage.axes) if size > 1 and not stage.reduces(axis)), None)


class _Nest:
    def __init__(self, stage: Stage, text: LoopSource, lanes: int) -> None:
        self.stage, self.text = stage, text
        self.lane = _lane_axis(stage, lanes)
        others = [axis for axis in range(len(stage.axes)) if axis != self.lane]
        self.line = max(reversed(others), key=lambda axis: (stage.axes[axis] > 1, self._sums_lines(axis)))
        self.outer = [axis for axis in others if axis != self.line]
        self.index = {self.lane: "unit", self.line: "line", **{axis: f"i{axis}" for axis in self.outer}}
        most = min(_MOST_VECTORS, max(1, _COPIED_OPERATIONS // len(nodes(stage.program))))
        vectors = ceil_div(stage.axes[self.lane], lanes)
        self.block = ceil_div(vectors, ceil_div(vectors, most))
        self.ragged = stage.axes[self.lane] % (self.block * lanes) != 0
        self.parts: dict[str, list[str]] = collections.defaultdict(list)

    def _sums_lines(self, axis: int) -> bool:
        return any(s.reduce and s.target.strides[self.lane] and not s.target.strides[axis] for s in self.stage.stores)

    def _size(self, name: str, value: int) -> str:
        self.parts["sizes"].append(f"const int {name} = {self.text.dim(value)};")
        return name

    def _locate(self, name: str, ref: Ref) -> tuple[str, str]:
        """Declares a pointer to the block's first line. Returns the current vector's address, and its stride."""
        strides = {
            axis: "1" if stride == 1 and axis == self.lane else self._size(f"{name}_{axis}", stride)
            for axis, stride in enumerate(ref.strides)
            if stride
        }
        offset = "".join(f" + {self.index[axis]} * {stride}" for axis, stride in strides.items() if axis != self.line)
        self.parts["begin_block"].append(f"GLOBAL real *const {name} = {self.text.address(ref, 'row')}{offset};")
        line = f" + line * {strides[self.line]}" if self.line in strides else ""
        vector = f" + v * LANES * {strides[self.lane]}" if self.lane in strides else ""
        return name + line + vector, strides.get(self.lane, "0")

    def _load(self, name: str, ref: Ref) -> str:
        address, stride = self._locate(name, ref)
        if ref.table:
            size, step = (self._size(f"{name}_{field}", value) for field, value in ref.table._asdict().items())
            return f"fetch({address}, {stride}, n, {{}}, {size}, {step})"
        if ref.strides[self.lane]:
            return f"load_strided({address}, {stride}, n)"
        self.parts["begin_line"].append(f"const V one_{name} = K(*({address}));")
        return f"one_{name}"

    def _store(self, name: str, store: Store, value: str) -> None:
        parts, strides, total = self.parts, store.target.strides, f"total_{name}"
        address, stride = self._locate(name, store.target)
        over = [axis for axis, step in enumerate(strides) if store.reduce and not step]
        combine = f"rx_{store.reduce or 'sum'}"
        first = " && ".join(f"!{self.index[axis]}" for axis in over if axis != self.line) or "1"
        first = "0" if store.add else first
        if not store.reduce or not {self.lane, self.line} & {*over}:
            parts["body"].append(f"SETTLE_LANES({combine}, {value}, {address}, {stride}, {first});")
            return
        start = START[store.reduce]
        value = f"(n < LANES ? keep_lanes({value}, n, {start}) : {value})" if self.lane in over else value
        if self.line not in over:
            parts["begin_line"].append(f"V {total} = {start};")
            parts["body"].append(f"{total} = v ? {combine}({total}, {value}) : {value};")
            parts["end_line"].append(f"SETTLE_ONE({combine}, {total}, {address}, {first});")
            return
        parts["begin_block"].append(f"V {total}[BLOCK] = {{{', '.join([start] * self.block)}}};")
        parts["body"].append(f"{total}[v] = {combine}({total}[v], {value});")
        if self.lane in over:
            parts["end_block"] += [f"{total}[0] = {combine}({total}[0], {total}[{v}]);" for v in range(1, self.block)]
            parts["end_block"].append(f"SETTLE_ONE({combine}, {total}[0], {address}, {first});")
        else:
            parts["end_block"].append(
                f"FOR_EACH_VECTOR SETTLE_LANES({combine}, {total}[v], {address}, {stride}, {first});"
            )

    def source(self, number: int) -> str:
        stage, parts = self.stage, self.parts
        for axis, size in enumerate(stage.axes):
            parts["sizes"].append(f"int first_{self.index[axis]} = 0, end_{self.index[axis]} = {self.text.dim(size)};")
        loads = [self._load(f"in{i}", ref) for i, ref in enumerate(stage.loads)]
        parts["body"], results = source.statements(stage.program, loads, self.text.dtype)
        for i, (store, result) in enumerate(zip(stage.stores, results, strict=True)):
            self._store(f"out{i}", store, result)
        shared = shared_axis(stage)
        bounds = "first_row, last_row" if shared is None else f"first_{self.index[shared]}, end_{self.index[shared]}"
        indices = [self.index[axis] for axis in self.outer]
        return source.fill(
            "cpu_nest",
            number=str(number),
            block=str(self.block),
            ragged=str(int(self.ragged)),
            share=f"if (parts > 1) SHARE({bounds}, {'BLOCK * LANES' if shared == self.lane else 1})",
            outer_loops=[f"for (int {i} = first_{i}; {i} < end_{i}; ++{i})" for i in indices],
            **{key: parts[key] for key in ("sizes", "begin_block", "begin_line", "body", "end_line", "end_block")},
        )


def nest_source(number: int, stage: Stage, text: LoopSource, lanes: int) -> str:
    return _Nest(_padded(stage), text, lanes).source(number)


def nest_cost(stage: Stage) -> int:
    """Of a row, in multiplications."""
    return math.prod(stage.axes) * 2 * len(nodes(stage.program))

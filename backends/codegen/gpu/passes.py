"""A nest as a GPU runs it: in a pass for each set of axes that it reduces. See kernels_cl/gpu/pass.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.launch import iterations_of
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.loop_source import START, LoopSource
from rnnx.backends.ir.expr import nodes
from rnnx.backends.ir.loop import Ref, Stage

_MOST_WAYS = 32
_TERMS_IN_FLIGHT, _SHORT_PROGRAM = 8, 6  # a longer one has loads enough in a single term
_LOAD_CYCLES = 300
_TERMS_TO_A_WAY = 8  # with fewer, meeting costs more than it saves


class Pass:
    def __init__(self, stage: Stage, reduced: Sequence[int], stores: Sequence[int], group: int) -> None:
        self.stage, self.reduced, self.group = stage, reduced, group
        self.kept = [axis for axis in range(len(stage.axes)) if axis not in reduced]
        self.stores, self.program = [stage.stores[i] for i in stores], tuple(stage.program[i] for i in stores)
        self.terms = math.prod(stage.axes[axis] for axis in reduced)
        self.outputs = stage.units // self.terms
        self.in_flight = _TERMS_IN_FLIGHT if reduced and len(nodes(self.program)) <= _SHORT_PROGRAM else 1
        self.adjacent = len(stage.axes) - 1 in reduced
        wanted = self.terms // 2 if self.adjacent else self.terms // _TERMS_TO_A_WAY
        self.ways = 1 << max(1, min(wanted, _MOST_WAYS if self.adjacent else group // 32, group)).bit_length() - 1

    def rounds(self, members: int) -> int:
        return ceil_div(ceil_div(self.outputs, members), self.group // self.ways)

    def cycles(self, members: int) -> int:
        """A guess: items wait for memory once for all the terms that they have in flight."""
        terms = ceil_div(self.terms, self.ways)
        waiting = _LOAD_CYCLES * ceil_div(terms, self.in_flight)
        return self.rounds(members) * (waiting + 4 * terms * len(nodes(self.program)) + 8 * self.ways)

    def iterations(self, members: int, itemsize: int) -> int:
        """A bound on an item's loops. llvmpipe counts one more pass through each, even if it is not entered."""
        terms = (ceil_div(self.terms, self.ways) + 1) * iterations_of(self.program, itemsize)
        return (self.rounds(members) + 1) * (terms + len(self.stores) * (self.ways + 1) + 1)

    def _indices(self, axes: Sequence[int], flat: str, text: LoopSource) -> list[str]:
        lines, inside = [], 1
        for axis in reversed(axes):
            index = flat if axis == axes[-1] else f"{flat} / {text.dim(inside)}"
            lines.append(
                f"const int i{axis} = {index}{'' if axis == axes[0] else f' % {text.dim(self.stage.axes[axis])}'};"
            )
            inside *= self.stage.axes[axis]
        return lines

    @staticmethod
    def _offset(ref: Ref, axes: Sequence[int], text: LoopSource) -> str:
        return "".join(f" + i{axis} * {text.dim(ref.strides[axis])}" for axis in axes if ref.strides[axis])

    def source(self, number: int, text: LoopSource) -> str:
        begin, end, loads = self._indices(self.kept, "output", text), [], {}
        for i in sorted({node.attr for node in nodes(self.program) if node.op == "arg"}):
            ref = self.stage.loads[i]
            begin.append(
                f"GLOBAL const real *const in{i} = {text.address(ref, 'row')}{self._offset(ref, self.kept, text)};"
            )
            address = f"in{i}{self._offset(ref, self.reduced, text)}"
            loads[i] = (
                f"FETCH({address}, {{0}}, {', '.join(map(text.dim, ref.table))})" if ref.table else f"*({address})"
            )
        computing, results = source.statements(
            self.program, [loads.get(i, "") for i in range(len(self.stage.loads))], text.dtype
        )
        body = self._indices(self.reduced, "term", text) + computing
        for i, ((target, add, reduction), result) in enumerate(zip(self.stores, results, strict=True)):
            assign = f"*({text.address(target, 'row')}{self._offset(target, self.kept, text)}) {'+=' if add else '='}"
            if reduction:
                begin.append(f"real total{i} = {START[reduction]};")
                body.append(f"total{i} = rx_{reduction}(total{i}, {result});")
                end += [f"MEET(rx_{reduction}, total{i});", f"if (mine && !way) {assign} total{i};"]
            else:
                body.append(f"{assign} {result};")
        sizes = {name: text.dim(getattr(self, name)) if self.reduced else "1" for name in ("terms", "ways")}
        settings = {"number": str(number), "outputs": text.dim(self.outputs), "adjacent": str(int(self.adjacent))}
        return source.fill(
            "gpu/pass", **sizes, **settings, in_flight=str(self.in_flight), begin=begin, body=body, end=end
        )


def passes_of(stage: Stage, group: int) -> Iterator[Pass]:
    together: dict[tuple[int, ...], list[int]] = {}
    for number, (target, _, reduction) in enumerate(stage.stores):
        reduced = tuple(axis for axis, stride in enumerate(target.strides) if reduction and not stride)
        together.setdefault(reduced, []).append(number)
    return (Pass(stage, reduced, stores, group) for reduced, stores in together.items())

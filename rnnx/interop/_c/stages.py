"""C for the stages of a loop, with every size a constant."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnnx.backends.array import FLOAT32, Shape
from rnnx.backends.codegen.source import statements
from rnnx.backends.ir.expr import Arg, Expr, nodes, walk
from rnnx.backends.ir.functions import REDUCTIONS
from rnnx.backends.ir.loop import At, Ref, Stage, Table
from rnnx.interop._c.memory import Memory
from rnnx.interop._c.program import Storage

Lines = list[str]

_COMBINE = {"sum": "rx_sum", "max": "rx_max"}
_TYPICAL_LANES = 8
_CACHED_WEIGHTS = 8192  # so many fit in a first-level cache


class _Array(NamedTuple):
    pointer: str
    offset: int
    strides: Shape
    storage: Storage = "float32"
    table: Table | None = None

    def element(self) -> str:
        """The address of the one at the loops' indices."""
        moves = [f"i{axis}" if by == 1 else f"{by} * i{axis}" for axis, by in enumerate(self.strides) if by]
        return f"{self.pointer} + ({' + '.join([*moves, str(self.offset)])})" if moves or self.offset else self.pointer


class _Write(NamedTuple):
    value: Expr
    target: _Array
    reduce: str | None
    is_state: bool


def indented(lines: Iterable[str]) -> Lines:
    return [f"    {line}" for line in lines]


def _loops(axes: Sequence[int], sizes: Shape, body: Lines) -> Lines:
    for axis in reversed(axes):
        body = [f"for (int i{axis} = 0; i{axis} < {sizes[axis]}; ++i{axis}) {{", *indented(body), "}"]
    return body


class _Nest:
    """Loops over `sizes`, with the axes that are `reduced` innermost. One axis is taken a vector at a time."""

    def __init__(self, sizes: Shape, loads: dict[int, _Array], writes: Sequence[_Write], reduced: Shape) -> None:
        self._sizes, self._writes, self._reduced = sizes, writes, reduced
        self._program = tuple(write.value for write in writes)
        self._arguments = [expr for expr in nodes(self._program) if isinstance(expr, Arg)]
        self._loads = {expr.number: loads[expr.number] for expr in self._arguments}
        self._axis = min(reversed(range(len(sizes))), key=self._cost)

    def _varies(self, expr: Expr, axis: int) -> bool:
        return any(isinstance(x, Arg) and self._loads[x.number].strides[axis] for x in walk([expr]))

    def _cost(self, axis: int) -> float:
        """Roughly the instructions for an element, if vectors lie along this axis."""
        size = self._sizes[axis]
        lanes = min(size, _TYPICAL_LANES)
        is_gathered = [
            self._loads[x.number].strides[axis] not in (0, 1) or any(self._varies(index, axis) for index in x.operands)
            for x in self._arguments
        ]
        vector = len(nodes(self._program)) + 2 * lanes * sum(is_gathered)
        partial = 2 * (size % _TYPICAL_LANES) * sum(load.strides[axis] == 1 for load in self._loads.values())
        cost = (vector * math.ceil(size / _TYPICAL_LANES) + partial) / size
        for write in self._writes:
            terms = math.prod(self._sizes[a] for a in self._reduced) if write.reduce else 1
            if write.reduce and axis in self._reduced:
                cost += 2 * _TYPICAL_LANES / terms
            elif write.target.strides[axis] != 1:
                cost += 2 / terms
        return cost

    def _load(self, number: int) -> str:
        """For a table, `{0}` stands for the index."""
        if (array := self._loads.get(number)) is None:
            return ""
        where = f"{array.element()}, {array.storage.upper()}, {array.strides[self._axis]}, n"
        if array.table is None:
            return f"load({where})"
        varies = any(self._varies(x.operands[0], self._axis) for x in self._arguments if x.number == number)
        return f"{'look_up_each' if varies else 'look_up'}({where}, {{0}}, {array.table.size}, {array.table.stride})"

    def _store(self, write: _Write, value: str, count: str = "n") -> str:
        target = write.target
        value = f"flushed({value})" if write.is_state else value
        return f"store({value}, {target.element()}, {target.storage.upper()}, {target.strides[self._axis]}, {count});"

    def _vectors(self, body: Lines) -> Lines:
        return [f"FOR_VECTORS(i{self._axis}, {self._sizes[self._axis]},", *indented(body), ")"]

    def lines(self) -> Lines:
        arguments = list(map(self._load, range(1 + max(self._loads, default=0))))
        body, values = statements(self._program, arguments, FLOAT32)
        folds_lanes, before, after = self._axis in self._reduced, [], []
        for number, (write, value) in enumerate(zip(self._writes, values, strict=True)):
            if not write.reduce:
                body.append(self._store(write, value))
                continue
            total, combine = f"total{number}", _COMBINE[write.reduce]
            start = "K(0)" if REDUCTIONS[write.reduce][1] == 0 else "K(-INFINITY)"
            before.append(f"V {total} = {start};")
            body.append(
                f"{total} = {combine}({total}, {f'keep_lanes({value}, n, {start})' if folds_lanes else value});"
            )
            if folds_lanes:
                after.append(f"FOLD_LANES({total}, {combine});")
            after.append(self._store(write, total, "1" if folds_lanes else "n"))

        others = [axis for axis in range(len(self._sizes)) if axis != self._axis]
        inner = [axis for axis in others if axis in self._reduced]
        body = [*before, *_loops(inner, self._sizes, self._vectors(body) if folds_lanes else body), *after]
        body = body if folds_lanes else self._vectors(body)
        return ["{", *indented(_loops([axis for axis in others if axis not in inner], self._sizes, body)), "}"]


def _array(ref: Ref, memory: Memory) -> _Array:
    """A stage without axes is a nest over its units."""
    return _Array(*memory.address(ref), ref.strides or (int(ref.width > 1),), memory.storage(ref), ref.table)


def _start(ref: Ref, memory: Memory) -> str:
    return _Array(*memory.address(ref), ()).element()


def _solver(stage: Stage, memory: Memory) -> Lines:
    solver = stage.solver
    assert solver is not None
    operands = [f"{_start(ref, memory)}, {', '.join(map(str, ref.strides))}" for ref in stage.loads]
    sizes = solver.size, solver.columns, solver.matrices, int(solver.unit_diagonal), solver.stride
    result = _start(stage.stores[0].target, memory)
    return [f"solve({solver.kind.upper()}, {', '.join(map(str, sizes))}, {result}, {operands[0]}, {operands[-1]});"]


def _matmuls(stage: Stage, memory: Memory) -> tuple[Lines, list[_Array]]:
    """With where each gate then is."""
    units, calls, gates = stage.units, [], []
    columns = [matmul.gates * units for matmul in stage.matmuls]
    for matmul, offset in zip(stage.matmuls, memory.gates(columns), strict=True):
        calls.append(f"{memory.multiplier(matmul, units)}(scratch + {offset}, {_start(matmul.left, memory)}, turn);")
        gates += [_Array("scratch", offset + gate * units, (int(units > 1),)) for gate in range(matmul.gates)]
    if len(calls) > 1 and sum(m.left.width * n for m, n in zip(stage.matmuls, columns, strict=True)) > _CACHED_WEIGHTS:
        # Like the panels of each, they are taken backwards at every other step.
        cases = [
            f"if ((turn ? {len(calls) - 1} - done : done) == {number}) {call}" for number, call in enumerate(calls)
        ]
        calls = [f"for (int done = 0; done < {len(calls)}; ++done) {{", *indented(cases), "}"]
    return calls, gates


def stage_lines(stage: Stage, memory: Memory) -> Lines:
    if stage.solver:
        return _solver(stage, memory)
    lines, gates = _matmuls(stage, memory)
    read = {expr.number for expr in nodes(stage.program) if isinstance(expr, Arg)}
    loads = {number: _array(ref, memory) for number, ref in enumerate(stage.loads, len(gates)) if number in read}
    loads |= dict(enumerate(gates))

    # Reductions over different axes need different orders of the loops. What is only stored can join any.
    sizes, nests, plain = stage.axes or (stage.units,), dict[Shape, list[_Write]](), []
    for value, store in zip(stage.program, stage.stores, strict=True):
        write = _Write(value, _array(store.target, memory), store.reduce, store.target.at is At.PONG)
        if store.reduce:
            nests.setdefault(tuple(a for a, by in enumerate(write.target.strides) if not by), []).append(write)
        else:
            plain.append(write)
    nests.setdefault(next(iter(nests), ()), []).extend(plain)
    for reduced, writes in nests.items():
        lines += _Nest(sizes, loads, writes, reduced).lines()
    return lines

"""A step as one graph of values over the axes of the cell's largest state, with no memory between its stages.

Each load is replaced by the value that an earlier stage stored there. What is left to load is the step's inputs, and
the states that the step before it left.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rnnx.backends.array import Shape
from rnnx.backends.codegen.gpu.resident.stores import MisfitError, Site, Stores
from rnnx.backends.ir.expr import Arg, Call, Const, Expr, nodes, walk
from rnnx.backends.ir.loop import At, Loop, Ref
from rnnx.backends.thresholds import gpu as thresholds

Axes = frozenset[int]
# For each axis of a stage, its index as a constant and then a coefficient for each axis of the state.
Position = tuple[Shape, ...]

_READ_BY_THE_NEXT_STEP = {At.NEW: At.OLD, At.PONG: At.PING, At.AFTER: At.BEFORE, At.ROW: At.ROW}


@dataclass(frozen=True, eq=False)
class Value:
    """One number for each index of `axes`. Equal values of a graph are one object."""

    axes: Axes
    operands: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Constant(Value):
    source: Const


@dataclass(frozen=True, eq=False)
class Input(Value):
    """Memory that the loop never writes."""

    ref: Ref

    @property
    def is_invariant(self) -> bool:
        return self.ref.at in (At.SHARED, At.ROW)


@dataclass(frozen=True, eq=False)
class State(Value):
    """What the step before left at `ref`, by the store with this number."""

    ref: Ref
    store: int


@dataclass(frozen=True, eq=False)
class Pointwise(Value):
    function: str


@dataclass(frozen=True, eq=False)
class Reduction(Value):
    function: str
    reduced: Axes


class Write(NamedTuple):
    ref: Ref
    value: Value


V = TypeVar("V", bound=Value)


def axes_of(ref: Ref) -> Axes:
    return frozenset(axis for axis, stride in enumerate(ref.strides) if stride)


class Dataflow:
    """The graph of a step over axes of the sizes `space`. The store `matrix` lies over them at `position`.

    writes   what the step leaves in memory
    updates  for each state, its value after the step
    """

    def __init__(self, stores: Stores, space: Shape, matrix: int, position: Position) -> None:
        self.space, self._stores, self._matrix = space, stores, (matrix, position)
        self._interned: dict[Hashable, Any] = {}
        self._stored: dict[tuple[int, Position], Value | None] = {}
        self._needed: set[Value] = set()
        self.updates: dict[State, Value] = {}
        self.writes: list[Write] = []
        self._write(matrix, [position])
        for index, site in enumerate(stores.sites):
            if index != matrix and stores.is_final(index):
                self._write(index, _positions(space, site.stage.axes, site.kept))

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.space[axis] for axis in axes)

    def _make(self, kind: Callable[..., V], *fields: Hashable) -> V:
        value: V = self._interned.setdefault((kind, *fields), kind(*fields))
        return value

    def _apply(self, function: str, *operands: Value) -> Value:
        return self._make(Pointwise, Axes().union(*(operand.axes for operand in operands)), operands, function)

    def _added_work(self, values: Iterable[Value]) -> int:
        return sum(self.size(value.axes) for value in values if value not in self._needed)

    def _write(self, index: int, positions: Iterable[Position]) -> None:
        """Adds a store to the graph, at the position where it shares most with what is there."""
        options = []
        for position in positions:
            with contextlib.suppress(MisfitError):
                value = self._value_of(index, position)
                options.append((position, value, *self._with_updates(value)))
        if not options:
            raise MisfitError
        position, value, needed, updates = min(options, key=lambda option: self._added_work(option[2]))
        self._needed.update(needed)
        self.updates.update(updates)
        self.writes.append(Write(self._over_space(self._stores.sites[index].store.target, position), value))

    def _with_updates(self, value: Value) -> tuple[list[Value], dict[State, Value]]:
        """All that `value` needs, in this step and through the states in earlier ones."""
        updates: dict[State, Value] = {}
        while len(updates) <= thresholds.RESIDENT_MAX_STATES:
            needed = walk([value, *updates.values()])
            states = [each for each in needed if isinstance(each, State) and each not in updates]
            if not states:
                return needed, updates
            for state in states:
                updates[state] = self._value_of(state.store, self._position_in(state.store, state.ref))
        raise MisfitError

    def _over_space(self, ref: Ref, position: Position) -> Ref:
        """With strides along the state's axes, and the width of its whole slot."""
        column, *strides = (int(term) for term in np.array(ref.strides) @ np.array(position))
        return Ref(ref.slot, ref.at, ref.column + column, self._stores.widths[ref.slot], tuple(strides))

    def _position_in(self, index: int, ref: Ref) -> Position:
        """Where a store wrote what `ref` reads."""
        site = self._stores.sites[index]
        target = site.store.target
        rest = np.array([ref.column - target.column, *ref.strides])
        position = np.zeros((len(site.stage.axes), len(rest)), int)
        for axis in sorted(site.kept, key=lambda axis: -abs(target.strides[axis])):
            position[axis], rest = np.divmod(rest, target.strides[axis])
        highest = position @ [1, *(size - 1 for size in self.space)]
        if rest.any() or (position < 0).any() or (highest >= site.stage.axes).any():
            raise MisfitError
        return tuple(map(tuple, position.tolist()))

    def _load(self, site: Site, ref: Ref, position: Position) -> Value:
        sites, writers = self._stores.sites, self._stores.overlapping(ref, site.stage.axes)
        ref = self._over_space(ref, position)
        if not writers:
            return self._make(Input, axes_of(ref), (), ref)
        earlier = [i for i in writers if sites[i].number < site.number and sites[i].store.target.at is ref.at]
        if earlier:
            return self._value_of(earlier[-1], self._position_in(earlier[-1], ref))
        last = writers[-1]
        if _READ_BY_THE_NEXT_STEP.get(sites[last].store.target.at) is not ref.at or not self._stores.is_final(last):
            raise MisfitError
        if last == self._matrix[0] and self._position_in(last, ref) != self._matrix[1]:  # as a transposition would be
            raise MisfitError
        return self._make(State, axes_of(ref), (), ref, last)

    def _result(self, site: Site, position: Position) -> Value:
        values: dict[Expr, Value] = {}
        for node in nodes((site.result,)):
            match node:
                case Const():
                    values[node] = self._make(Constant, Axes(), (), node)
                case Arg():
                    values[node] = self._load(site, site.stage.loads[node.number], position)
                case Call():
                    values[node] = self._apply(node.function, *(values[operand] for operand in node.operands))
        return values[site.result]

    def _reduction(self, site: Site, position: Position) -> Value:
        """It runs along whichever of the axes that `position` leaves free suit its operand best."""
        taken, options = _axes_used(position), []
        for inner in _positions(self.space, site.stage.axes, site.reduced, taken):
            with contextlib.suppress(MisfitError):
                operand = self._result(site, tuple(map(tuple, np.add(position, inner).tolist())))
                reduced = _axes_used(inner)
                options.append(self._make(Reduction, operand.axes - reduced, (operand,), site.store.reduce, reduced))
        if not options:
            raise MisfitError
        return min(options, key=lambda option: self._added_work(walk([option])))

    def _value_of(self, index: int, position: Position) -> Value:
        """What a store leaves in its target."""
        if (index, position) not in self._stored:
            self._stored[index, position] = None  # which stays if it does not fit
            site = self._stores.sites[index]
            result = self._reduction(site, position) if site.reduced else self._result(site, position)
            if site.store.add:
                result = self._apply("add", self._load(site, site.store.target, position), result)
            self._stored[index, position] = result
        if (value := self._stored[index, position]) is None:
            raise MisfitError
        return value


def _axes_used(position: Position) -> Axes:
    return frozenset(axis for index in position for axis, coefficient in enumerate(index[1:]) if coefficient)


def _positions(space: Shape, sizes: Shape, axes: Sequence[int], taken: Axes = frozenset()) -> Iterator[Position]:
    """Each way to make every one of a stage's `axes` of one or more of the axes of `space` that are not taken."""
    if not axes:
        yield ((0,) * (1 + len(space)),) * len(sizes)
        return
    axis, free = axes[0], [each for each in range(len(space)) if each not in taken]
    for count in range(1, len(free) + 1):
        for merged in itertools.permutations(free, count):
            if math.prod(space[each] for each in merged) != sizes[axis]:
                continue
            index = [0] * (1 + len(space))
            for place, each in enumerate(merged):
                index[1 + each] = math.prod(space[inner] for inner in merged[place + 1 :])
            for rest in _positions(space, sizes, axes[1:], taken.union(merged)):
                yield (*rest[:axis], tuple(index), *rest[axis + 1 :])


def dataflow_of(nests: Loop) -> Dataflow | None:
    """The graph of a loop that has a state as large as its largest stage, if the whole step lies along that state."""
    stores, units = Stores(nests), max(stage.units for stage in nests.stages)
    matrices = [
        index
        for index, site in enumerate(stores.sites)
        if site.size == units and site.store.target.at in (At.NEW, At.PONG, At.AFTER)
    ]
    if not matrices:
        return None
    site = stores.sites[matrices[-1]]
    spaces = [tuple(size for size in stage.axes if size > 1) for stage in nests.stages if stage.units == units]
    for space in sorted(dict.fromkeys(spaces), key=len, reverse=True):
        if 0 < len(space) <= thresholds.RESIDENT_MAX_AXES:
            for position in _positions(space, site.stage.axes, site.kept):
                with contextlib.suppress(MisfitError):
                    if stores.is_final(matrices[-1]):
                        return Dataflow(stores, space, matrices[-1], position)
    return None

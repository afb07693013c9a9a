"""Stages that know only what they write, and how they become a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rnnx._compiler.ir.build import Weight
from rnnx._compiler.ir.views import View
from rnnx._compiler.schedule.buffers import Place, SlotName, Slots
from rnnx._compiler.schedule.segments import Fold
from rnnx.backends.array import Shape
from rnnx.backends.ir.expr import Expr, arg, call, walk
from rnnx.backends.ir.loop import At, Loop, Matmul, Ref, Stage, Store

_ARITHMETIC = ("add", "sub", "mul", "neg", "where", "lt", "le", "eq", "ne")
_MOST_REPEATED = 4  # of those, that a nest does again rather than load the result


class Compiled(NamedTuple):
    loop: Loop
    slots: tuple[tuple[SlotName, At], ...]  # what each of the loop's slots is called, and how it is laid out
    weights: tuple[Weight, ...]


class Write(NamedTuple):
    value: Expr  # a piece, or a nest's term
    place: Place
    add: bool = False
    reduce: str | None = None


@dataclass
class Draft:
    units: int
    axes: Shape
    writes: list[Write] = field(default_factory=list)
    loads: dict[Expr, Place] = field(default_factory=dict)

    def needs(self, known: Callable[[Expr], bool]) -> list[Expr]:
        """All that its writes are made of, down to what is known. A read from a table still needs its place."""
        return walk((write.value for write in self.writes), lambda value: value.op != "read" and known(value))


@functools.lru_cache(maxsize=4096)
def _is_cheap(term: Expr) -> bool:
    work = [node.op for node in walk([term]) if node.args]
    return len(work) <= _MOST_REPEATED and all(op in _ARITHMETIC for op in work)


def find_loads(
    drafts: Sequence[Draft], given: dict[Expr, Place], locate: Callable[[Expr], Place], scratch: Callable[[int], Place]
) -> None:
    """A stage loads what an earlier one computed. The earlier one then writes it, unless it does already."""
    written = dict(given)
    computed: dict[Expr, Draft] = {}

    def is_known(value: Expr) -> bool:
        return value in written or value in computed or value.op in ("load", "read")

    for draft in drafts:
        needed = draft.needs(is_known)
        for value in filter(is_known, needed):
            if value.op in ("load", "read"):
                written[value] = locate(value)
            elif value not in written:
                place = scratch(value.width)
                written[value] = place.viewed(View.dense(draft.axes)) if draft.axes else place
                computed[value].writes.append(Write(value, written[value]))
            draft.loads[value] = written[value]
        new = [value for value in needed if value.width > 1 and not is_known(value)]
        computed.update((value, draft) for value in new if not (draft.axes and _is_cheap(value)))
        for value, place, add, reduction in draft.writes:
            if reduction and not draft.axes:
                written[Expr("fold", (value,), Fold(reduction, draft.units))] = place
            elif not (add or reduction or value.op == "const") and (draft.axes or value.width == place.width):
                written.setdefault(value, place)


def compiled(drafts: Sequence[Draft], left_of: Callable[[Expr], Place], slots: Slots, backward: bool) -> Compiled:
    """`left_of` gives the place of a product's left factor."""
    numbers: dict[SlotName, tuple[int, At]] = {}
    weights: dict[Weight, int] = {}

    def ref(place: Place) -> Ref:
        return Ref(numbers.setdefault(place.slot, (len(numbers), place.at))[0], *place[1:])

    def products(gates: Sequence[Expr], units: int) -> tuple[Matmul, ...]:
        """Neighbouring gates share one."""
        found: list[Matmul] = []
        for before, gate in zip([None, *gates], gates, strict=False):
            node, start = gate.attr
            if before is not None and before.attr == (node, start - units):
                found[-1] = found[-1]._replace(gates=found[-1].gates + 1)
            else:
                found.append(Matmul(ref(left_of(node)), weights.setdefault(node.attr, len(weights)), start, 1))
        return tuple(found)

    def stage(draft: Draft) -> Stage:
        needed = draft.needs(draft.loads.__contains__)
        gates = [value for value in needed if value.op == "gate" and value not in draft.loads]
        order = list(dict.fromkeys(gate.attr.node for gate in gates))
        gates.sort(key=lambda gate: (order.index(gate.attr.node), gate.attr.start))
        numbered = {value: number for number, value in enumerate([*gates, *draft.loads])}
        program: dict[Expr, Expr] = {}
        for value in needed:
            if value.op == "read":
                program[value] = Expr("arg", tuple(program[place] for place in value.args), numbered[value])
            elif value in numbered:
                program[value] = arg(numbered[value])
            else:
                program[value] = call(value.op, *(program[a] for a in value.args)) if value.args else value
        return Stage(
            units=draft.units,
            matmuls=products(gates, draft.units),
            loads=tuple(map(ref, draft.loads.values())),
            program=tuple(program[write.value] for write in draft.writes),
            stores=tuple(Store(ref(write.place), write.add, write.reduce) for write in draft.writes),
            axes=draft.axes,
        )

    stages = tuple(map(stage, drafts))
    loop = Loop(stages, tuple(slots.widths[name] for name in numbers), backward)
    return Compiled(loop, tuple((name, at) for name, (_, at) in numbers.items()), tuple(weights))

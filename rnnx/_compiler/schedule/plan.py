"""From a cell's graph to its forward loop, its backward loop, and the work that follows the second."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

from rnnx._compiler.ir.views import View
from rnnx._compiler.passes.differentiate import differentiate, zeros
from rnnx._compiler.passes.nests import Lowering
from rnnx._compiler.schedule import tape
from rnnx._compiler.schedule.buffers import Place, SlotName, Slots
from rnnx._compiler.schedule.loop_builder import LoopBuilder
from rnnx._compiler.schedule.segments import Pieces
from rnnx._compiler.schedule.stage_builder import Compiled
from rnnx.backends.ir.expr import Expr, Program, nodes, walk
from rnnx.backends.ir.loop import At

# A leaf's slot is called (op, attribute). These are the others.
SCALARS = ("scalars", None)
TAPE = ("tape", None)  # what the forward loop saves for the backward one
SUMS = ("sums", None)  # each row's part of the gradients of vectors
OUTPUT_GRADIENT = ("output_gradient", None)

# In a cell with axes, a value is bulky if it has more numbers than both of these, the second in outputs.
_FEW_NUMBERS, _FEW_OUTPUTS = 256, 4
_MOST_SLOTS = 12  # for one kind of value. Any more share one, since a kernel has few arguments
# In operations, each of which takes a compiler about two milliseconds.
_STAGE_COST, _MOST_BUILD_COST = 30, 12_000
_MOST_TERMS = 32  # of a vector's gradient, that are looked at one by one
_LEAVES_AT = {"vector": At.SHARED, "memory": At.ROW}

Source = tuple[str, int]  # ("sequence", j), ("memory", j), or ("tensor", i) for a captured one


class Outer(NamedTuple):
    """A part of a vector's gradient that is a product of two small factors. It is summed after the loop."""

    vector: Expr
    factors: tuple[Place, ...]  # with a stride for each axis of `into`
    into: View


@dataclass
class Plan:
    forward: Compiled
    states: list[At]  # where the forward loop writes each
    bundled: dict[SlotName, Place]  # the leaves that have no slot of their own
    backward: Compiled | None = None
    replay: Compiled | None = None  # computes again the states that are not kept at every step
    sequence_gradients: dict[Expr, Place] = field(default_factory=dict)
    summed_gradients: dict[Expr, Place] = field(default_factory=dict)  # of memories, and of vectors by row
    # (a product or an embedding, its argument, its gradient), of which a part of its weight's gradient is made
    weight_gradients: list[tuple[Expr, Place, Place]] = field(default_factory=list)
    outer_gradients: list[Outer] = field(default_factory=list)

    @property
    def loops(self) -> list[Compiled]:
        """In the order in which they were planned."""
        return [compiled for compiled in (self.forward, self.backward, self.replay) if compiled]


def source_of(node: Expr) -> Source | None:
    """What outside the loop gets a gradient through this node."""
    if node.op in ("product", "embed"):
        return "tensor", node.attr.tensor
    if node.op in ("sequence", "memory", "vector"):
        return "tensor" if node.op == "vector" else node.op, node.attr
    return None


def _terms(total: Expr) -> list[Expr]:
    terms, waiting = list[Expr](), [total]
    while waiting and len(terms) < _MOST_TERMS:
        node = waiting.pop()
        if node.op == "add" and all(a.width == node.width for a in node.args):
            waiting += node.args
        else:
            terms.append(node)
    return terms + waiting


def _is_outer(node: Expr) -> bool:
    """Of a lowered node: whether it sums products of two factors that are far smaller than itself."""
    if node.op != "nest" or len(node.attr) > 1:
        return False
    term, _, reduction = node.attr[0]
    if reduction == "max" or term.op != "mul" or any(a.op != "read" or a.args for a in term.args):
        return False
    first, second = (a.attr.view for a in term.args)
    return _FEW_OUTPUTS * sum(a.width for a in node.args) <= node.width and not {*first.repeated} & {*second.repeated}


class _Planner:
    def __init__(self, outputs: Program) -> None:
        self.outputs, self.slots = outputs, Slots()
        self.states = [At.NEW, *[At.PONG] * (len(outputs) - 1)]  # the first state's history is the output
        self._bundled: dict[Expr, Place] = {}
        for op, at in {"sequence": At.STEP, **_LEAVES_AT}.items():
            many = [node for node in walk(outputs) if node.op == op][_MOST_SLOTS:]
            self._bundled.update((leaf, self.slots.allocate(("bundle", op), at, leaf.width)) for leaf in many)

    def place(self, leaf: Expr, new: bool = False) -> Place:
        """Where a leaf is read, or with `new`, where its next value is written."""
        if leaf.op == "scalar":
            return self.slots.share(SCALARS, At.SHARED, leaf.attr, 1)
        if leaf.op in ("state", "carry"):
            written = At.PONG if leaf.op == "carry" else self.states[leaf.attr]
            at = written if new else {At.NEW: At.OLD, At.PONG: At.PING, At.AFTER: At.BEFORE}[written]
        else:
            at = At.SHARED if leaf.op == "count" else _LEAVES_AT.get(leaf.op, At.STEP)
        if leaf in self._bundled:
            return self._bundled[leaf]
        return self.slots.share((leaf.op, leaf.attr), at, 0, leaf.width)

    @property
    def bundled(self) -> dict[SlotName, Place]:
        return {(leaf.op, leaf.attr): place for leaf, place in self._bundled.items()}

    def leaves(self, op: str) -> list[Expr]:
        return [Expr(op, attr=k, width=output.width) for k, output in enumerate(self.outputs)]

    def write(self, builder: LoopBuilder, op: str, values: dict[int, Expr]) -> None:
        leaves = self.leaves(op)
        for k, value in values.items():
            builder.write(value, self.place(leaves[k], new=True))

    def inference(self) -> Plan:
        outputs = list(map(Lowering(self.outputs), self.outputs))
        forward = LoopBuilder(Pieces(outputs), self.slots, self.place, "forward")
        self.write(forward, "state", dict(enumerate(outputs)))
        return Plan(forward.finish(), self.states, self.bundled)


class _Training(_Planner):
    """`wanted` are the sources that need a gradient beside the states."""

    def __init__(self, outputs: Program, wanted: frozenset[Source]) -> None:
        super().__init__(outputs)
        carries = self.leaves("carry")
        gradients = differentiate(outputs, [carries[0] + Expr("output_gradient", width=carries[0].width), *carries[1:]])
        of_states = [gradients.get(state) or zeros(state.width) for state in self.leaves("state")]
        reached = {node: gradients[node] for node in walk(outputs) if node in gradients and source_of(node) in wanted}
        lower = Lowering([*outputs, *of_states, *reached.values()])

        self.new, self.of_states = list(map(lower, outputs)), list(map(lower, of_states))
        self.lefts = {node: lower(node.args[0]) for node in reached if node.args}
        self.gradients: dict[Expr, Expr] = {}
        self.outers: list[tuple[Expr, Expr]] = []
        for node, g in reached.items():
            terms = list(map(lower, _terms(g))) if node.op == "vector" else []
            if not any(map(_is_outer, terms)):
                self.gradients[node] = lower(g)
            elif rest := list(itertools.filterfalse(_is_outer, terms)):
                self.gradients[node] = functools.reduce(operator.add, rest)
            self.outers += [(node, term) for term in filter(_is_outer, terms)]
        self.factors = [factor for _, outer in self.outers for factor in outer.args]
        self.roots = [*self.of_states, *self.gradients.values(), *self.factors]
        self.has_axes = any(node.op == "nest" for node in walk(self.new))
        self.largest_leaf = max((node.width for node in walk(outputs) if node.op in ("state", "memory")), default=0)
        multiplied = {(left.args or [left])[0] for left in self.lefts.values() if LoopBuilder.is_state(left)}
        self.thinned = {
            k: self.new[k]
            for k, state in enumerate(self.leaves("state"))
            if self.is_bulky(state) and state not in multiplied
        }
        self.states = [At.AFTER if k in self.thinned else At.NEW for k in range(len(outputs))]

    def is_bulky(self, node: Expr) -> bool:
        """Whether it is better computed again than kept for every step."""
        least = 0 if node.op == "state" else self.largest_leaf // _FEW_OUTPUTS**2
        return self.has_axes and node.width > max(_FEW_NUMBERS, _FEW_OUTPUTS * self.outputs[0].width, least)

    def _save(self, pieces: Pieces, forward: LoopBuilder) -> dict[Expr, Place]:
        """Writes the forward loop, and returns what it leaves to the others."""
        for left in dict.fromkeys(self.lefts.values()):
            if not forward.is_state(left):
                forward.homes[left] = self.slots.allocate(TAPE, At.STEP, left.width)
        states = self.leaves("state")
        lasting = {new: self.place(states[k], new=True) for k, new in enumerate(self.new) if k not in self.thinned}
        roots = [*self.roots, *self.thinned.values()]
        kept, saved = tape.choose(pieces, self.new, lasting | forward.homes, roots, self.is_bulky)
        for value in saved:
            kept[value] = forward.homes[value] = self.slots.allocate(TAPE, At.STEP, value.width)
        self.write(forward, "state", dict(enumerate(self.new)))
        for value in saved:
            forward.keep(value)
        return kept

    def plan(self) -> Plan:
        pieces = Pieces([*self.new, *self.roots, *self.lefts.values()])
        forward, replay, backward = (
            LoopBuilder(pieces, self.slots, self.place, name) for name in ("forward", "replay", "backward")
        )
        replay.given = backward.given = self._save(pieces, forward)
        lefts = {node: forward.in_memory(left)[0] for node, left in self.lefts.items()}
        planned = Plan(forward.finish(), self.states, self.bundled)

        summed = {node: g for node, g in self.gradients.items() if node.op in _LEAVES_AT}
        by_step = {node: g for node, g in self.gradients.items() if node not in summed}
        for number, g in enumerate(dict.fromkeys([*by_step.values(), *self.factors])):
            backward.homes[g] = self.slots.allocate(("gradient", min(number, _MOST_SLOTS)), At.STEP, g.width)
        slots = {g: (SUMS[0], min(node.attr, _MOST_SLOTS)) for node, g in summed.items()}
        slots.update((g, SUMS) for node, g in summed.items() if node.op == "vector")
        sums = {g: self.slots.allocate(slot, At.ROW, g.width) for g, slot in slots.items()}
        for g, place in sums.items():
            backward.write(g, place, add=True)
        self.write(backward, "carry", dict(enumerate(self.of_states)))

        planned.summed_gradients = {node: sums[g] for node, g in summed.items()}
        for node, g in by_step.items():
            if node in lefts:
                planned.weight_gradients.append((node, lefts[node], backward.in_memory(g)[0]))
            else:
                planned.sequence_gradients[node] = backward.in_memory(g)[0]
        for vector, outer in self.outers:
            ((term, into, _),) = outer.attr
            factors = tuple(backward.in_memory(read.attr.node)[0].viewed(read.attr.view) for read in term.args)
            planned.outer_gradients.append(Outer(vector, factors, into))
        planned.backward = backward.finish()

        if any(at is At.BEFORE for _, at in planned.backward.slots):
            self.write(replay, "state", self.thinned)
            planned.replay = replay.finish()
        return planned


def _build_cost(planned: Plan) -> int:
    stages = [stage for compiled in planned.loops for stage in compiled.loop.stages]
    return sum(
        len(nodes(stage.program)) + _STAGE_COST * (1 + bool(stage.axes) + len(stage.matmuls)) for stage in stages
    )


@functools.lru_cache(maxsize=512)
def plan(outputs: Program, wanted: frozenset[Source] | None) -> Plan | str:
    """Or why there is none. With None for the sources that need a gradient, there is no backward pass."""
    operations = sum(bool(node.args) for node in walk(outputs))
    if operations <= _MOST_BUILD_COST // 2:
        with contextlib.suppress(RecursionError):
            planned = _Planner(outputs).inference() if wanted is None else _Training(outputs, wanted).plan()
            if _build_cost(planned) <= _MOST_BUILD_COST:
                return planned
    return (
        f"its step of {operations:,} operations is too long to build in half a minute. A loop in Python is written out "
        "in full, so make it one operation along an axis, or a cell of its own"
    )

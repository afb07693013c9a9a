"""Makes a plan from a lowered graph: gives every value its buffer, and has each loop built."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping

from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Graph, Source
from rnnx._compiler.ir.lowered_ops import Nest, Read, Statement
from rnnx._compiler.ir.node import Node, Operation, Outputs
from rnnx._compiler.passes import pipeline
from rnnx._compiler.schedule import residuals
from rnnx._compiler.schedule.buffers import SCALARS, SUMS, TAPE, BufferRef, Internal, Slots
from rnnx._compiler.schedule.column_blocks import ColumnBlocks
from rnnx._compiler.schedule.loop_builder import LoopBuilder, as_state
from rnnx._compiler.schedule.plan import OuterGradient, Plan, WeightGradient
from rnnx._compiler.schedule.printing import report
from rnnx.backends import debug
from rnnx.backends.array import DType
from rnnx.backends.ir.expr import nodes, walk
from rnnx.backends.ir.loop import At
from rnnx.backends.thresholds import compiler as thresholds

_LAYOUTS: dict[type, At] = {
    ops.PerStep: At.STEP,
    ops.Shared: At.SHARED,
    ops.PerSegment: At.ROW,
    ops.Iota: At.SHARED,
    ops.OutputGradient: At.STEP,
}
_BEFORE_THE_STEP = {At.NEW: At.OLD, At.PONG: At.PING, At.AFTER: At.BEFORE}


class _Planner:
    """For inference."""

    def __init__(self, graph: Graph, leaves: list[Node]) -> None:
        self.graph, self.slots = graph, Slots()
        self.states = [At.NEW, *[At.PONG] * (len(graph.outputs) - 1)]  # the first state's history is the output
        self.bundled: dict[Operation, BufferRef] = {}
        for kind in (ops.PerStep, ops.Shared, ops.PerSegment):
            alike = [leaf for leaf in leaves if isinstance(leaf.op, kind)]
            for leaf in alike[thresholds.MAX_SLOTS_PER_KIND :]:
                bundle = Internal("bundle", kind.__name__)
                self.bundled[leaf.op] = self.slots.allocate(bundle, _LAYOUTS[kind], leaf.width)

    def locate(self, leaf: Node) -> BufferRef:
        """Where a step reads a leaf."""
        match leaf.op:
            case ops.Scalar(index):
                return self.slots.share(SCALARS, At.SHARED, index, 1)
            case ops.State(index):
                at = _BEFORE_THE_STEP[self.states[index]]
            case ops.Carry():
                at = At.PING
            case _:
                at = _LAYOUTS[type(leaf.op)]
        return self.bundled.get(leaf.op) or self.slots.share(leaf.op, at, 0, leaf.width)

    def new_state(self, index: int) -> BufferRef:
        return self.slots.share(ops.State(index), self.states[index], 0, self.graph.outputs[index].width)

    def write_states(self, builder: LoopBuilder, values: Mapping[int, Node]) -> None:
        for index, value in values.items():
            builder.write(value, self.new_state(index))

    def plan(self) -> Plan:
        forward = LoopBuilder(ColumnBlocks(self.graph.outputs), self.slots, self.locate, "forward")
        self.write_states(forward, dict(enumerate(self.graph.outputs)))
        return Plan(forward.finish(), self.states, self.bundled)


def _as_outer_product(node: Node) -> Statement | None:
    """If it sums the products of two factors that are far smaller than itself, or is worth a matmul."""
    if not isinstance(node.op, Nest) or len(node.op.statements) > 1:
        return None
    (statement,) = node.op.statements
    if statement.is_tiled:
        return statement
    if statement.reduction == "max" or not ops.is_call(statement.term, "mul"):
        return None
    factors = [x.op for x in statement.term.operands if isinstance(x.op, Read) and not x.operands]
    if len(factors) != 2 or not set(factors[0].view.repeated).isdisjoint(factors[1].view.repeated):
        return None
    factor_size = sum(operand.width for operand in node.operands)
    return statement if thresholds.MIN_OUTER_PRODUCT_RATIO * factor_size <= node.width else None


class _TrainingPlanner(_Planner):
    def __init__(self, graph: Graph, leaves: list[Node]) -> None:
        super().__init__(graph, leaves)
        self.operands = {g.of: g.operand for g in graph.gradients if g.operand is not None}
        self.gradients: dict[Node, Node] = {}
        self.outer_products: list[tuple[Node, Statement]] = []
        for of, value, terms, _ in graph.gradients:
            outers = [statement for term in terms if (statement := _as_outer_product(term))]
            others = [term for term in terms if not _as_outer_product(term)]
            self.outer_products += [(of, statement) for statement in outers]
            if not outers:
                self.gradients[of] = value
            elif others:
                self.gradients[of] = functools.reduce(build.add, others)
        self.factors = [read.source for _, statement in self.outer_products for read in statement.reads]
        # A factor that the forward loop computes is written to the tape at once, as a matmul's operand is.
        computed = {node for node in walk(graph.outputs) if node.operands and not as_state(node)}
        self.forward_factors = [factor for factor in self.factors if factor in computed]
        self.factors = [factor for factor in self.factors if factor not in computed]
        self.roots = [*graph.state_gradients, *self.gradients.values(), *self.factors]

        self.has_axes = any(isinstance(node.op, Nest) for node in walk(graph.outputs))
        carried = [leaf.width for leaf in leaves if isinstance(leaf.op, (ops.State, ops.PerSegment))]
        self.largest_leaf = max(carried, default=0)
        multiplied = {found[0] for operand in self.operands.values() if (found := as_state(operand))}
        self.checkpointed: dict[int, Node] = {}  # the new values of the states that are kept only at intervals
        for index, new in enumerate(graph.outputs):
            state = Node(ops.State(index), (), (new.width,), graph.dtype)
            if self.is_bulky(state) and state not in multiplied:
                self.checkpointed[index] = new
        self.states = [At.AFTER if index in self.checkpointed else At.NEW for index in range(len(graph.outputs))]

    def is_bulky(self, node: Node) -> bool:
        """Whether it is better computed again than kept for every step."""
        floors = [thresholds.MIN_BULKY_OUTPUTS * self.graph.outputs[0].width]
        if not isinstance(node.op, ops.State):
            floors.append(self.largest_leaf // thresholds.MAX_LEAF_TO_BULKY_RATIO)
        return self.has_axes and node.width > max(floors)

    def _build_forward(self, blocks: ColumnBlocks, forward: LoopBuilder) -> dict[Node, BufferRef]:
        """Returns what it leaves to the other loops."""
        outputs = self.graph.outputs
        for operand in dict.fromkeys([*self.operands.values(), *self.forward_factors]):
            if not as_state(operand):
                forward.targets[operand] = self.slots.allocate(TAPE, At.STEP, operand.width)
        lasting = {new: self.new_state(index) for index, new in enumerate(outputs) if index not in self.checkpointed}
        roots = [*self.roots, *self.checkpointed.values()]
        kept, saved = residuals.choose(blocks, outputs, lasting | forward.targets, roots, self.is_bulky)
        for value in saved:
            kept[value] = forward.targets[value] = self.slots.allocate(TAPE, At.STEP, value.width)
        self.write_states(forward, dict(enumerate(outputs)))
        for value in saved:
            forward.save(value)
        return kept

    def _sum_over_steps(self, backward: LoopBuilder, gradients: Mapping[Node, Node]) -> dict[Node, BufferRef]:
        """The gradients of leaves that all steps share."""
        slots: dict[Node, Internal] = {}
        for of, g in gradients.items():
            if isinstance(of.op, ops.Shared):
                slots[g] = SUMS
            elif isinstance(of.op, ops.PerSegment) and slots.get(g) != SUMS:
                slots[g] = Internal(SUMS.kind, min(of.op.index, thresholds.MAX_SLOTS_PER_KIND))
        sums = {g: self.slots.allocate(slot, At.ROW, g.width) for g, slot in slots.items()}
        for g, target in sums.items():
            backward.write(g, target, add=True)
        return {of: sums[g] for of, g in gradients.items()}

    def _build_backward(self, backward: LoopBuilder, planned: Plan, saved: Mapping[Node, BufferRef]) -> None:
        """`saved` has the operands and the factors that the forward loop leaves in memory."""
        summed = {of: g for of, g in self.gradients.items() if isinstance(of.op, (ops.Shared, ops.PerSegment))}
        by_step = {of: g for of, g in self.gradients.items() if of not in summed}
        for number, g in enumerate(dict.fromkeys([*by_step.values(), *self.factors])):
            slot = Internal("gradient", min(number, thresholds.MAX_SLOTS_PER_KIND))
            backward.targets[g] = self.slots.allocate(slot, At.STEP, g.width)
        planned.summed_gradients = self._sum_over_steps(backward, summed)
        for index, g in enumerate(self.graph.state_gradients):
            backward.write(g, self.slots.share(ops.Carry(index), At.PONG, 0, g.width))

        for of, g in by_step.items():
            stored = backward.in_memory(g).buffer
            if of in self.operands:
                planned.weight_gradients.append(WeightGradient(of, saved[self.operands[of]], stored))
            else:
                planned.step_gradients[of] = stored

        def in_memory(factor: Node) -> BufferRef:
            return saved[factor] if factor in self.forward_factors else backward.in_memory(factor).buffer

        for of, statement in self.outer_products:
            reads = [factor.op for factor in statement.term.operands if isinstance(factor.op, Read)]
            factors = tuple(in_memory(read.source).viewed(read.view) for read in reads)
            planned.outer_gradients.append(OuterGradient(of, factors, statement.into))
        planned.backward = backward.finish()

    def plan(self) -> Plan:
        blocks = ColumnBlocks([*self.graph.outputs, *self.roots, *self.operands.values()])
        forward, recompute, backward = (
            LoopBuilder(blocks, self.slots, self.locate, name) for name in ("forward", "recompute", "backward")
        )
        recompute.given = backward.given = self._build_forward(blocks, forward)
        saved = {node: forward.in_memory(node).buffer for node in (*self.operands.values(), *self.forward_factors)}
        planned = Plan(forward.finish(), self.states, self.bundled)

        self._build_backward(backward, planned, saved)
        if planned.backward and any(at is At.BEFORE for _, at in planned.backward.slots):
            self.write_states(recompute, self.checkpointed)
            planned.recompute = recompute.finish()
        return planned


def _build_cost(planned: Plan) -> int:
    """In operations."""
    stages = [stage for scheduled in planned.loops for stage in scheduled.loop.stages]
    parts = sum(1 + bool(stage.axes) + len(stage.matmuls) for stage in stages)
    return sum(len(nodes(stage.program)) for stage in stages) + thresholds.STAGE_BUILD_COST * parts


@functools.lru_cache(maxsize=512)
def plan(outputs: Outputs, dtype: DType, wanted: frozenset[Source] | None) -> Plan | str:
    """For a prepared graph, or why there is none. With None for `wanted`, there is no backward pass."""
    everything = walk(outputs)
    leaves = [node for node in everything if not node.operands]
    operations = len(everything) - len(leaves)
    if operations <= thresholds.MAX_BUILD_COST // 2:
        with contextlib.suppress(RecursionError):
            planner = _Planner if wanted is None else _TrainingPlanner
            planned = planner(pipeline.lowered(outputs, dtype, wanted), leaves).plan()
            if "plan" in debug.topics:
                report(planned)
            if _build_cost(planned) <= thresholds.MAX_BUILD_COST:
                return planned
    return (
        f"its step of {operations:,} operations is too long to build in half a minute. A loop in Python is written out "
        "in full, so make it one operation along an axis, or a cell of its own"
    )

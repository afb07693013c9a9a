"""Adds one traced step to a program, through the passes and the scheduler that make rnnx's own kernels.

Nothing runs before an exported loop, so what the engine would hoist stays in the step.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.composites import BadId
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.node import Node, Outputs
from rnnx._compiler.passes import pipeline
from rnnx._compiler.passes.decompose import decompose_composites
from rnnx._compiler.passes.transpose_states import transpose_states
from rnnx._compiler.schedule.buffers import BufferRef, Internal, Slots
from rnnx._compiler.schedule.column_blocks import ColumnBlocks
from rnnx._compiler.schedule.loop_builder import LoopBuilder, Stored
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.loop import At, Ref
from rnnx.interop._c.biases import with_biases_summed
from rnnx.interop._c.program import Constant, Program
from rnnx.interop._c.quantise import quantise

_EXACT = 2**24  # float32 holds every integer below it
_USUAL_LANES = 8


class _Specialiser:
    """Rewrites what the engine would do outside its loop. `faults` are each zero, unless an id is out of range."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.faults: list[Node] = []

    def _check(self, ids: Node, low: int, size: int) -> None:
        bounds = (build.constant(bound, self._trace.dtype) for bound in (low, size))
        self.faults.append(Node(BadId(), (ids, *bounds), (), ids.dtype))

    def _in_floats(self, node: Node, function: str) -> Node:
        """Integer arithmetic, which is exact for as long as its numbers are small."""
        result = Node(ops.Pointwise(function), node.operands, node.shape, node.dtype)
        for value in (*node.operands, result):
            if isinstance(value.op, ops.Constant) and abs(value.op.value) >= _EXACT:
                raise Untraceable(
                    f"it computes with the integer {value.op.value:.0f}, which float32 cannot hold exactly"
                )
            if value.dtype.kind == "i":
                self._check(value, 1 - _EXACT, _EXACT)
        return result

    def __call__(self, node: Node) -> Node:
        match node.op:
            case ops.Scalar(index):
                return build.constant(self._trace.scalars[index], node.dtype)
            case ops.Checked():
                self.faults += node.operands[1:]
                return node.operands[0]
            case ops.ExactPointwise(function):
                return self._in_floats(node, function)
            case ops.Embed(_, entries, _, is_index):
                (ids,) = node.operands
                self._check(ids, -entries * is_index, entries)
                if is_index:
                    from_the_end = build.pointwise("add", ids, entries)
                    return node.with_operands(
                        [build.pointwise("where", build.pointwise("lt", ids, 0), from_the_end, ids)]
                    )
            case ops.Contract(sizes) if (weight := ops.weight_of(node)) and sizes[0] > 1:  # a matmul takes one line
                left, right = node.operands
                return node.with_operands([left, Node(ops.Shared(weight.tensor), (), right.shape, right.dtype)])
            case ops.Pointwise("pow") if node.operands[1].op == ops.Constant(2.0):
                return Node(ops.Pointwise("mul"), (node.operands[0],) * 2, node.shape, node.dtype)
        return node


class _Builder(LoopBuilder):
    """A matmul reads an input where it lies, since no backward pass needs a copy."""

    def in_memory(self, node: Node) -> Stored:
        if isinstance(node.op, ops.Input):
            self._in_memory[node] = Stored(self._locate_leaf(node), 0)
        return super().in_memory(node)


class _Scheduler:
    def __init__(self, program: Program, constants: Sequence[Constant], leaves: dict[Any, Ref]) -> None:
        self._program, self._constants, self._leaves, self._slots = program, constants, leaves, Slots()

    def _named(self, ref: Ref) -> BufferRef:
        return self._slots.share(Internal("program", ref.slot), ref.at, ref.column, ref.width)

    def _locate(self, leaf: Node) -> BufferRef:
        if isinstance(leaf.op, ops.Iota):
            return self._named(self._program.add_constant(Constant(np.arange(leaf.width))))
        if isinstance(leaf.op, ops.Shared) and leaf.op not in self._leaves:
            self._leaves[leaf.op] = self._program.add_constant(self._constants[leaf.op.tensor])
        return self._named(self._leaves[leaf.op])

    def add_stages(self, outputs: Outputs, targets: Sequence[Ref]) -> None:
        program = self._program
        builder = _Builder(ColumnBlocks(outputs), self._slots, functools.cache(self._locate), "forward")
        for node, target in zip(outputs, targets, strict=True):
            builder.write(node, self._named(target))
        loop, names, weights = builder.finish()

        numbers = []
        for (name, _), width in zip(names, loop.widths, strict=True):
            assert isinstance(name, Internal)
            numbers.append(int(name.which) if name.kind == "program" else program.add_slot(At.ROW, width).slot)
        first_weight = len(program.weights)
        program.weights += [self._constants[weight.tensor] for weight in weights]

        def moved(ref: Ref) -> Ref:
            return ref._replace(slot=numbers[ref.slot])

        for stage in loop.stages:
            stage = stage._replace(
                matmuls=tuple(m._replace(left=moved(m.left), weight=first_weight + m.weight) for m in stage.matmuls),
                loads=tuple(map(moved, stage.loads)),
                stores=tuple(store._replace(target=moved(store.target)) for store in stage.stores),
            )
            program.stages.append(with_biases_summed(stage, program))


def add_step(
    program: Program,
    outputs: Outputs,
    trace: Trace,
    given: Mapping[Hashable, Ref],
    *,
    cleared: Ref | None,
    starts: Sequence[NDArray[Any] | None],
    in_int8: bool,
) -> list[Ref]:
    """Returns where each output is. One whose `State` the step reads becomes a state of the program.

    given    where each `Input` is
    cleared  a flag. If it is set, all the outputs are zero, and no id is at fault
    starts   the first values of the leading states. None is zeros
    """
    count, dtype = len(outputs), trace.dtype
    constants = [Constant(tensor.numpy()) for tensor in trace.tensors]
    leaves: dict[Any, Ref] = {ops.Input(key): ref for key, ref in given.items()}

    specialiser = _Specialiser(trace)
    outputs = Graph(outputs, dtype).rewritten(specialiser).outputs
    if faults := [build.pointwise("abs", fault) for fault in dict.fromkeys(specialiser.faults)]:
        outputs = (*outputs, functools.reduce(build.add, faults))
    if cleared:
        flag = Node(ops.Input(cleared), (), (), dtype)
        leaves[flag.op] = cleared
        outputs = tuple(build.pointwise("where", flag, 0, node) for node in outputs)

    graph = decompose_composites(Graph(outputs, dtype))
    graph = quantise(graph, constants) if in_int8 else graph
    if all(start is None for start in starts):
        graph = transpose_states(Graph(graph.outputs, dtype, len(constants), _USUAL_LANES))
        for tensor, shape in graph.transposed_tensors.items():
            constants.append(constants[tensor]._replace(values=constants[tensor].values.reshape(shape).T))
    outputs = pipeline.lowered(graph.outputs, dtype, None).outputs

    read, targets = {node.op for node in walk(outputs)}, []
    for index, node in enumerate(outputs):
        if ops.State(index) in read:
            targets.append(program.add_slot(At.PONG, node.width, values=starts[index] if index < len(starts) else None))
            leaves[ops.State(index)] = targets[-1]._replace(at=At.PING)
        else:
            targets.append(program.add_slot(At.ROW, node.width))
    _Scheduler(program, constants, leaves).add_stages(outputs, targets)
    program.faults += targets[count:]
    return targets[:count]

"""After a backward loop: the sums over all positions that give the gradients of captured tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.node import Node
from rnnx._compiler.schedule.buffers import SUMS, BufferRef, SlotName
from rnnx._compiler.schedule.plan import OuterGradient, Plan
from rnnx._core import compute
from rnnx.backends.array import INT32, Array
from rnnx.backends.ir.expr import ADD, COPY, call, program, where

# The forward pass has reported any id that is out of range.
_ROW_OR_NONE = program(lambda ids, entries: where(call("and", ids >= 0, ids < entries), ids, -1))


def _of_table(embed: ops.Embed, ids: Array, g: Array) -> Array:
    device = g.device
    (index,) = compute.run(_ROW_OR_NONE, [ids, embed.entries], ids.shape, ids.dtype, INT32)
    rows = device.dense(compute.reshape(g, (ids.size, g.shape[1] // ids.shape[1])))
    total: Array = device.sum_groups(rows, device.group(compute.reshape(index, (ids.size,)), embed.entries))
    if embed.frozen is not None:
        device.map(COPY, [0], [total.narrow(0, embed.frozen, 1)], total.dtype)
    return total


def _of_outer_products(outer: OuterGradient, slots: Mapping[SlotName, Array]) -> Array:
    """One contraction over all the positions."""
    into = outer.into
    axes = [*into.repeated, *(axis for axis in into.axes_by_stride() if into.strides[axis])]
    factors = []
    for buffer in outer.factors:
        slot = slots[buffer.slot]
        shape = (slot.shape[0], *(into.sizes[axis] for axis in axes))
        factors.append(slot.view(shape, (slot.strides[0], *(buffer.strides[axis] for axis in axes)), buffer.column))
    total: Array = factors[0].device.contract(*factors, summed=1 + len(into.repeated))
    return total


def captured_gradients(
    plan: Plan,
    used: Collection[Node],
    slots: Mapping[SlotName, Array],
    by_position: Callable[[BufferRef], Array],
    captured: Sequence[Array],
) -> dict[int, Array]:
    """By the tensors' numbers. `by_position` gives a buffer with a row for each position."""
    totals: dict[int, Array] = {}

    def add(tensor: int, part: Array) -> None:
        part = compute.reshape(part, captured[tensor].shape)
        earlier = totals.get(tensor)
        totals[tensor] = compute.run(ADD, [earlier, part], part.shape, part.dtype)[0] if earlier else part

    for node, operand, g in plan.weight_gradients:
        if node in used and isinstance(node.op, ops.Embed):
            add(node.op.tensor, _of_table(node.op, by_position(operand), by_position(g)))
        elif node in used and (weight := ops.weight_of(node)):
            add(weight.tensor, compute.weight_gradient(by_position(operand), by_position(g), captured[weight.tensor]))
    for outer in plan.outer_gradients:
        if outer.of in used and isinstance(outer.of.op, ops.Shared):
            add(outer.of.op.tensor, _of_outer_products(outer, slots))

    summed = [(leaf.op, buffer) for leaf, buffer in plan.summed_gradients.items() if leaf in used]
    if shared := {op.tensor: buffer for op, buffer in summed if isinstance(op, ops.Shared)}:
        sums = compute.reduce("sum", slots[SUMS], [0])
        for tensor, buffer in shared.items():
            add(tensor, sums.narrow(1, buffer.column, buffer.width))
    return totals

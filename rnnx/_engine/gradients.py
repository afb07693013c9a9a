"""After a backward loop: the sums over all positions that give the gradients of captured tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from string import ascii_lowercase

from rnnx._compiler.schedule.buffers import Place
from rnnx._compiler.schedule.plan import SUMS, Outer, Plan
from rnnx._core import Tensor, compute
from rnnx._ops.einsum import einsum
from rnnx.backends.array import INT32, Array
from rnnx.backends.ir.expr import COPY, Expr, call, program, where

# The forward pass has reported any id that is out of range.
_ROW = program(lambda ids, entries: where(call("and", ids >= 0, ids < entries), ids, -1))


def _of_table(embed: Expr, ids: Array, g: Array) -> Array:
    device, (_, entries, frozen, _) = g.device, embed.attr
    index = compute.reshape(compute.run(_ROW, [ids, entries], ids.shape, ids.dtype, INT32)[0], (ids.size,))
    rows = device.dense(compute.reshape(g, (index.size, g.shape[1] // ids.shape[1])))
    total: Array = device.sum_groups(rows, device.group(index, entries))
    if frozen is not None:
        device.map(COPY, [0], [total.narrow(0, frozen, 1)], total.dtype)
    return total


def _of_outer(outer: Outer, slots: Mapping[Hashable, Array]) -> Array:
    sizes, letters = outer.into.sizes, ascii_lowercase

    def subscripts(strides: Sequence[int]) -> str:
        return "".join(letter for letter, stride in zip(letters, strides, strict=False) if stride)

    def factor(place: Place) -> Tensor:
        slot, axes = slots[place.slot], [axis for axis, stride in enumerate(place.strides) if stride]
        shape, strides = ([of[axis] for axis in axes] for of in (sizes, place.strides))
        return Tensor._wrap(slot.view((slot.shape[0], *shape), (slot.strides[0], *strides), place.column))

    left = ",".join("N" + subscripts(place.strides) for place in outer.factors)
    kept = sorted(subscripts(outer.into.strides), key=lambda letter: -outer.into.strides[letters.index(letter)])
    return einsum(f"{left}->{''.join(kept)}", *map(factor, outer.factors))._array


def parts(
    plan: Plan,
    used: Collection[Expr],
    slots: Mapping[Hashable, Array],
    matrix: Callable[[Place], Array],
    captured: Sequence[Array],
) -> Iterator[tuple[int, Array]]:
    """Captured tensors by number, each time with a part of the gradient. `matrix` has a row for each position."""
    for node, left, g in plan.weight_gradients:
        if node in used and node.op == "embed":
            yield node.attr.tensor, _of_table(node, matrix(left), matrix(g))
        elif node in used:
            yield node.attr.tensor, compute.weight_gradient(matrix(left), matrix(g), captured[node.attr.tensor])
    for outer in plan.outer_gradients:
        if outer.vector in used:
            yield outer.vector.attr, _of_outer(outer, slots)
    if vectors := {n.attr: place for n, place in plan.summed_gradients.items() if n.op == "vector" and n in used}:
        sums = compute.reduce("sum", slots[SUMS], [0])
        for number, place in vectors.items():
            yield number, sums.narrow(1, place.column, place.width)

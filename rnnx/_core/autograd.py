"""Reverse-mode differentiation: the graph that operations record, and the pass that walks it."""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from rnnx._core import batch_rows, compute, sharing
from rnnx._core.context import changes, context, side_effect, watcher
from rnnx._core.convert import as_tensors
from rnnx._core.tensor import Own, Tensor
from rnnx.backends.array import Array, Shape, Storage, next_serial
from rnnx.backends.errors import DTypeError
from rnnx.backends.ir.expr import ADD
from rnnx.backends.symbolic import are_same

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike


class Patch(NamedTuple):
    """A gradient that is zero outside one view. Slicing a tensor T times then costs T slices, not T tensors."""

    shape: Shape
    locate: Callable[[Array], Array]
    values: Array


Gradient = Array | Patch | None
# Takes each output's gradient (None for an output that has none) and returns each input's.
Backward = Callable[..., Sequence[Gradient]]
Edge = tuple["Node", int] | Tensor  # where a gradient goes: to an operation's output, or to a leaf

# Every eager operation passes through this file, and `map` with these costs a fraction of a comprehension.
_VERSION, _WRITES = attrgetter("storage.version"), attrgetter("writes")
_REQUIRES_GRAD, _ROWS_OF = attrgetter("_requires_grad"), attrgetter("_rows_of")


class Node:
    """One recorded operation. It holds no tensor but leaves, and only the arrays that `backward` closes over."""

    __slots__ = ("backward", "copies", "edges", "outputs", "retained", "serial", "versions", "writes")

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Array], backward: Backward) -> None:
        self.backward: Backward | None = backward
        self.edges: list[Edge | None] = []
        self.versions = list(map(_VERSION, outputs))
        for tensor in inputs:
            self.edges.append((tensor._origin or tensor) if tensor._requires_grad else None)
            self.versions.append(tensor._array.storage.version)
        self.writes = 0  # of all its arrays. Counts only grow, so any write changes this sum
        for version in self.versions:
            self.writes += version.writes
            version.is_in_graph = True
        self.copies = sharing.copies_for([tensor._array for tensor in inputs], outputs) if sharing.shared else ()
        self.outputs = len(outputs)
        self.retained: tuple[tuple[int, weakref.ref[Tensor]], ...] = ()  # outputs that keep their gradient
        self.serial = next_serial()

    def is_freed(self, seeds: Sequence[Any]) -> bool:
        """For a backward pass that has these gradients of its outputs."""
        return self.backward is None

    def is_written(self, seeds: Sequence[Any]) -> bool:
        return sum(map(_WRITES, self.versions)) != self.writes

    def free(self, seeds: Sequence[Any]) -> None:
        self.backward, self.edges, self.copies = None, [], ()

    def checked_backward(self, seeds: Sequence[Any]) -> Backward:
        if self.backward is None or self.is_freed(seeds):
            raise RuntimeError(
                "backward() reached a part of the graph that an earlier backward() has freed. If a state is carried "
                "from batch to batch, cut it with nn.detach_state(state). To go through a graph twice, pass "
                "retain_graph=True the first time."
            )
        if self.is_written(seeds):
            raise RuntimeError(
                "backward() reached a tensor that has been written in place since it was used, by copy_, an "
                "optimiser's step or load_state_dict. Call backward() before the write, or compute the loss again."
            )
        if sharing.shared and sharing.is_written(self.copies, self.versions, self.serial):
            raise RuntimeError(
                "backward() reached a tensor whose memory is shared through DLPack, and has been written since it was "
                "used. Call backward() before the other library's write, or compute with a .clone() of the tensor."
            )
        return self.backward


def wants_gradient(tensor: Tensor) -> bool:
    return tensor._requires_grad and context.grad_enabled


def record_many(arrays: Sequence[Array], inputs: Sequence[Tensor], backward: Backward | None) -> list[Tensor]:
    """Wrap an operation's results as tensors. Every operation ends here, also one without a gradient."""
    results = list(map(Tensor._wrap, arrays))
    if backward is not None and context.grad_enabled and any(map(_REQUIRES_GRAD, inputs)):
        node = Node(inputs, arrays, backward)
        for index, result in enumerate(results):
            if result._array.dtype.kind == "f":
                result._origin, result._requires_grad = (node, index), True
    if context.cell is not None and any(map(_ROWS_OF, inputs)):
        for result in results:
            batch_rows.inherit_by_broadcasting(result, inputs)
    if watching := watcher():
        watching.note_operation(inputs, results)
    return results


def record(array: Array, inputs: Sequence[Tensor], backward: Backward | None) -> Tensor:
    return record_many([array], inputs, backward)[0]


def detach(x: Tensor) -> Tensor:
    """The same memory, cut off from the graph."""
    return record(x._array, [x], None)


def requires_grad_(x: Own, requires_grad: bool = True) -> Own:
    """Choose whether this leaf gets a gradient."""
    if requires_grad and x.dtype.kind != "f":
        raise DTypeError(f"Only floats can have a gradient; got {x.dtype}. Pass dtype='float32'.")
    if not requires_grad and x._origin is not None:
        raise RuntimeError("Only a leaf can stop requiring a gradient. For a computed tensor, use .detach().")
    if x._requires_grad != bool(requires_grad):
        x._requires_grad = bool(requires_grad)
        changes.note()
    if watching := watcher():
        watching.note_write(x, "_requires_grad")
    return x


def keep_grad(x: Tensor, array: Array | None) -> None:
    x._grad = None if array is None else Tensor._wrap(array)
    if watching := watcher():
        watching.note_write(x, "_grad")


def retain_grad(x: Tensor) -> None:
    """Have backward passes fill `.grad` of this computed tensor, as they do a leaf's."""
    if not x.requires_grad:
        raise RuntimeError("retain_grad() needs a tensor computed from one with requires_grad=True.")
    if x._origin is not None:
        node, index = x._origin
        if not any(tensor() is x for _, tensor in node.retained):
            node.retained += ((index, weakref.ref(x)),)


def gradient_like(x: Tensor, value: TensorLike) -> Array:
    _, gradient = as_tensors([x, value], "A gradient")
    if gradient.shape != x.shape:
        raise ValueError(f"A gradient must have its tensor's shape, {x.shape}; got {gradient.shape}.")
    return compute.cast(gradient._array, x.dtype)


def has_live_graph(tensor: Tensor) -> bool:
    """Whether it has a graph, of which no part has been freed."""
    waiting, seen = [tensor._origin[0]] if tensor._origin else [], set()
    while waiting:
        node = waiting.pop()
        if node.backward is None:
            return False
        seen.add(node)
        waiting += [edge[0] for edge in node.edges if isinstance(edge, tuple) and edge[0] not in seen]
    return bool(seen)


class _Sum:
    """The gradient of one tensor, as it arrives in parts."""

    __slots__ = ("dense", "patches")

    def __init__(self, dense: Array | None = None) -> None:
        self.dense = dense
        self.patches: list[Patch] = []

    def add(self, part: Array | Patch) -> None:
        if isinstance(part, Patch):
            self.patches.append(part)
        elif self.dense is None:
            self.dense = part
        else:
            self.dense = compute.added(self.dense, part)

    def total(self) -> Array | None:
        if not self.patches:
            return self.dense
        shape, _, like = self.patches[0]
        device = like.device
        total: Array = device.full(shape, 0, like.dtype) if self.dense is None else device.copy(self.dense)
        for _, locate, values in self.patches:
            part = locate(total)
            device.map(ADD, [part, values], [part], like.dtype)
        return total


def backward(root: Tensor, grad: TensorLike | None = None, retain_graph: bool = False) -> None:
    """Adds to `.grad` of every leaf that this tensor was computed from.

    Args:
        root: This tensor.
        grad: Its own gradient, of its shape. A tensor of one element needs none.
        retain_graph: Whether to keep the graph for another backward pass.
    """
    side_effect("it calls backward")
    if not root._requires_grad:
        raise RuntimeError(
            "backward() needs a tensor computed from one with requires_grad=True, outside rnnx.no_grad()."
        )
    if grad is None and root._array.size != 1:
        raise ValueError(
            f"backward() needs a single number or a gradient; got a tensor of shape {root.shape}. "
            "Reduce it with .sum() or .mean(), or pass grad."
        )
    seed = root.device.full(root.shape, 1, root.dtype) if grad is None else gradient_like(root, grad)
    _propagate(root, seed, retain_graph)


def _flow(seeds: Sequence[tuple[Edge, Array]], retain_graph: bool, since: int = 0) -> dict[int, tuple[Any, _Sum]]:
    """What reaches each leaf, by its id, from edges with these gradients. An edge to a node whose serial is
    below `since` counts as a leaf."""
    leaves: dict[int, tuple[Edge, _Sum]] = {}
    # By serial: a node, and its outputs' gradients so far. Most get only one, which is kept bare, without a `_Sum`.
    waiting: dict[int, tuple[Node, list[Any]]] = {}
    latest_first: list[int] = []  # a node's consumers were all recorded after it
    watching = watcher()

    def send(edge: Edge, part: Array | Patch) -> None:
        if not isinstance(edge, tuple) or edge[0].serial < since:
            if id(edge) not in leaves:
                leaves[id(edge)] = edge, _Sum()
            leaves[id(edge)][1].add(part)
            return
        node, index = edge
        if node.serial not in waiting:
            waiting[node.serial] = node, [None] * node.outputs
            heapq.heappush(latest_first, -node.serial)
        sums = waiting[node.serial][1]
        if sums[index] is None and type(part) is Array:
            sums[index] = part
            return
        if type(sums[index]) is not _Sum:
            sums[index] = _Sum(sums[index])
        sums[index].add(part)

    def visit(node: Node, totals: list[Any]) -> None:
        if watching:
            watching.note_node(node.serial)
        for index, parts in enumerate(totals):
            if type(parts) is _Sum:
                totals[index] = parts.total()
        for index, reference in node.retained:
            if (tensor := reference()) is not None and (total := totals[index]) is not None:
                send(tensor, total)
        backward = node.backward if since and node.backward else node.checked_backward(totals)
        for edge, part in zip(node.edges, backward(*totals), strict=True):
            if edge is not None and part is not None:
                send(edge, part)
        if not retain_graph:
            node.free(totals)

    for root, gradient in seeds:
        send(root, gradient)
    while latest_first:
        visit(*waiting.pop(-heapq.heappop(latest_first)))
    return leaves


def gradients_between(
    roots: Sequence[Edge | None], seeds: Sequence[Array | None], leaves: Sequence[Edge | None], within: int = 0
) -> list[Array | None]:
    """A backward pass that changes no `.grad`. A root may have no seed, and a leaf may get no gradient.

    Given a serial, it stays `within` what was recorded since then, and keeps that. Older tensors are then its leaves.
    That is for a graph whose writes another node looks for.
    """
    seeded = [(root, seed) for root, seed in zip(roots, seeds, strict=True) if root is not None and seed is not None]
    found = _flow(seeded, retain_graph=bool(within), since=within)
    return [found[id(leaf)][1].total() if id(leaf) in found else None for leaf in leaves]


def edge_of(tensor: Tensor | None) -> Edge | None:
    return (tensor._origin or tensor) if tensor is not None and tensor._requires_grad else None


def gradients_of(
    roots: Sequence[Tensor], seeds: Sequence[Array | None], leaves: Sequence[Tensor | None], within: int = 0
) -> list[Array | None]:
    """`gradients_between` tensors."""
    return gradients_between(list(map(edge_of, roots)), seeds, list(map(edge_of, leaves)), within)


def _propagate(root: Tensor, gradient: Array, retain_graph: bool) -> None:
    """No `.grad` changes until the whole pass has succeeded."""
    first_new_storage = next_serial()
    leaves = _flow([(root._origin or root, gradient)], retain_graph)
    claimed: set[Storage] = set()
    for leaf, parts in leaves.values():
        if (before := leaf.grad) is not None:
            parts.add(before._array)
        total = parts.total()
        assert total is not None
        # Clipping writes a gradient in place, so it must share its memory with nothing else.
        storage = total.storage
        if storage.serial < first_new_storage or storage in claimed or not are_same(storage.size, total.size):
            total = total.device.copy(total)
        claimed.add(storage)
        leaf._keep_grad(total.device.dense(total))

"""States what a valid graph is. The tests run it after every pass.

The rules for one node are with its operation, in `Operation.verify`. Those here are about the whole.
"""

from __future__ import annotations

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.node import InvalidGraphError, Node, Operation, require
from rnnx._compiler.ir.printing import node_text
from rnnx.backends.ir.expr import walk


def verify(graph: Graph) -> None:
    """Raises InvalidGraphError, with the rule that is broken."""
    require(graph.outputs, "a graph has an output")
    prologue = list(graph.prologue.values())
    leaves: dict[Operation, Node] = {}
    for node in walk([*graph.roots, *prologue]):
        try:
            _verify_node(graph, node)
            if isinstance(node.op, ops.Leaf) and not isinstance(node.op, (ops.Iota, ops.Constant)):
                require(leaves.setdefault(node.op, node) is node, "a leaf has one shape and one dtype")
        except InvalidGraphError as error:
            raise InvalidGraphError(f"{error}, but not in {node_text(node)}") from None

    for node in walk(graph.outputs):
        require(not isinstance(node.op, (ops.Carry, ops.OutputGradient)), "the forward step reads no gradient")
    for node in walk(prologue):
        require(not isinstance(node.op, ops.State), "the prologue reads no state")
    require(not any(isinstance(root.op, ops.Weight) for root in graph.roots), "only a contraction reads a weight")
    _verify_cotangents(graph)
    _verify_gradients(graph)


def _verify_node(graph: Graph, node: Node) -> None:
    op = node.op
    require(op.arity in (None, len(node.operands)), "an operation has its number of operands")
    require(all(size > 0 for size in node.shape), "a node is not empty")
    op.verify(node)
    if node.operands:
        require(node.dtype.kind != "f" or node.dtype == graph.dtype or _keeps_dtype(node), "floats have one precision")

    for position, operand in enumerate(node.operands):
        if isinstance(operand.op, ops.Weight):
            require(isinstance(op, ops.Contract) and position == 1, "only a contraction reads a weight")
        require(not isinstance(operand.op, ops.Checked), "checks are attached to the step's output")
    if isinstance(op, (ops.State, ops.Carry)):
        require(0 <= op.index < len(graph.outputs), "a state has a new value")
        require(node.width == graph.outputs[op.index].width, "a state keeps its size")
    if isinstance(op, (ops.PerStep, ops.PerSegment)) and graph.prologue:
        require(op in graph.prologue, "the prologue computes what the loop reads from it")
        require(graph.prologue[op].width == node.width, "a result of the prologue keeps its size")


def _keeps_dtype(node: Node) -> bool:
    """A captured tensor of another precision may be moved about before anything computes with it."""
    return isinstance(node.op, (ops.Slice, ops.Strided, ops.Concat))


def _verify_cotangents(graph: Graph) -> None:
    free: dict[Node, frozenset[int]] = {}  # the numbers of the cotangents that a node reads, and does not itself define
    for node in walk(graph.roots):
        own = {node.op.number} if isinstance(node.op, ops.Cotangent) else set()
        free[node] = frozenset(own).union(*(free[operand] for operand in node.operands))
        if isinstance(node.op, ops.CustomGradient) and node.op.number not in free[node.operands[0]]:
            free[node] -= {node.op.number}
    require(not any(free[root] for root in graph.roots), "a cotangent is read only by its own function's gradients")


def _verify_gradients(graph: Graph) -> None:
    if graph.state_gradients:
        widths = [gradient.width for gradient in graph.state_gradients]
        require(widths == [output.width for output in graph.outputs], "each state has a gradient of its size")
    for gradient in graph.gradients:
        require(gradient.value.width == gradient.of.width, "a gradient has its input's size")

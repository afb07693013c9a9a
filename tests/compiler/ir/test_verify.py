"""The verifier refuses a bad graph, and names the rule that it breaks."""

import pytest

import rnnx
from rnnx import nn
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.graph import Gradient, Graph
from rnnx._compiler.ir.lowered_ops import Nest, Read, Statement
from rnnx._compiler.ir.node import InvalidGraphError, Node
from rnnx._compiler.ir.verify import verify
from rnnx._compiler.ir.views import View
from rnnx._compiler.passes import pipeline
from rnnx.backends.array import FLOAT32, FLOAT64
from rnnx.backends.ir.loop import Table


def node(op, *operands, shape=(4,), dtype=FLOAT32):
    return Node(op, operands, shape, dtype)


def graph(*outputs, **fields):
    return Graph(outputs, FLOAT32, **fields)


X, H, WEIGHT = node(ops.Input(), shape=(6,)), node(ops.State(0)), node(ops.Weight(0), shape=(6, 4))
TANH, ADD, MATMUL = ops.Pointwise("tanh"), ops.Pointwise("add"), ops.Contract((1, 6, 4), (0, 1), (1, 2), (0, 2))
HOISTED, WHOLE = node(ops.PerStep(0)), View.dense([4])


def nest(source, view, into, *operands):
    return node(Nest((Statement(node(Read(source, view)), into),)), *operands)


PLANTED = {
    "a graph has an output": graph(),
    "an operation has its number of operands": graph(node(ops.Slice(0), X, H)),
    "a node is not empty": graph(H, node(ops.Slice(0), X, shape=(0,))),
    "a pointwise function is in the table": graph(node(ops.Pointwise("tanj"), H)),
    "a function has all its arguments": graph(node(ADD, H)),
    "pointwise operands have the result's size": graph(node(ADD, H, X)),
    "an exact function computes in integers": graph(node(ops.ExactPointwise("neg", FLOAT32), H)),
    "floats have one precision": graph(node(TANH, H, dtype=FLOAT64)),
    "a scalar has one element": graph(node(ops.Scalar(0))),
    "a slice lies inside its operand": graph(node(ops.Slice(3), X)),
    "a view lies inside its operand": graph(node(ops.Strided(View((4,), (2,))), X)),
    "a reduction is a sum or a maximum": graph(H, node(ops.Reduce("mean", View((4,), (0,))), H, shape=())),
    "a reduction maps its whole operand": graph(node(ops.Reduce("sum", View((2, 4), (0, 1))), X)),
    "a concatenation is as large as its operands": graph(node(ops.Concat(1), X, H)),
    "a gather's table lies inside": graph(node(ops.Gather(View((4,), (0,)), Table(7, 1)), X, H)),
    "a contraction's axes cover": graph(node(MATMUL, H, WEIGHT)),
    "only a contraction reads a weight": graph(node(ops.Slice(0), WEIGHT)),
    "a state has a new value": graph(node(ops.State(1))),
    "a state keeps its size": graph(node(ops.Slice(0), H, shape=(2,))),
    "a leaf has one shape and one dtype": graph(node(ADD, H, node(ops.State(0), shape=(2, 2)))),
    "checks are attached to the step's output": graph(node(TANH, node(ops.Checked(()), H))),
    "a cotangent is read only by its own": graph(node(ops.CustomGradient(0), H, H, node(ops.Cotangent(1)))),
    "the forward step reads no gradient": graph(node(ADD, H, node(ops.Carry(0)))),
    "the prologue reads no state": graph(HOISTED, prologue={ops.PerStep(0): H}),
    "the prologue computes what the loop reads": graph(HOISTED, prologue={ops.PerStep(1): X}),
    "each state has a gradient of its size": graph(H, state_gradients=(X,)),
    "a gradient has its input's size": graph(HOISTED, gradients=(Gradient(HOISTED, X),)),
    "a nest reads only its operands": graph(nest(H, WHOLE, WHOLE, X)),
    "a nest reads inside its operands": graph(nest(H, View((4,), (1,), 1), WHOLE, H)),
    "a nest writes each of its elements": graph(nest(H, WHOLE, View((4,), (0,)), H)),
}


@pytest.mark.parametrize("rule", PLANTED)
def test_a_bad_graph_is_refused_by_the_rule_that_it_breaks(rule):
    with pytest.raises(InvalidGraphError, match=f"^{rule}"):
        verify(PLANTED[rule])


def test_the_parts_of_those_make_a_valid_graph():
    custom = node(ops.CustomGradient(0), H, H, node(ops.Cotangent(0)))
    assert verify(graph(build.add(node(MATMUL, X, WEIGHT), nest(custom, WHOLE, WHOLE, custom)))) is None


def test_a_pass_that_breaks_a_graph_is_named(monkeypatch):
    def drop_operands(graph):
        return graph.rewritten(lambda node: node.with_operands(node.operands[:1]))

    monkeypatch.setattr(pipeline, "LOWERING", (*pipeline.LOWERING, drop_operands))
    with pytest.raises(InvalidGraphError, match=r"after drop_operands: a function .* f32\[31\] = add f32\[31\]"):
        nn.RNN(29, 31)(rnnx.ones(2, 2, 29))

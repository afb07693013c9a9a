"""What the passes are given, and what each makes of it."""

import pytest

import rnnx
from rnnx import nn
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.ir import ops
from rnnx._compiler.ir.graph import Graph
from rnnx._compiler.ir.lowered_ops import StridedContract
from rnnx._compiler.ir.printing import graph_text
from rnnx._compiler.passes import pipeline
from rnnx._core.context import context, setting
from rnnx.backends.array import FLOAT32
from rnnx.backends.ir.expr import walk
from rnnx.nn import functional as F


def traced(step):
    """Of a function of an input of (batch, 3, 4) and a state of (batch, 12)."""
    trace = Trace(2, FLOAT32, rnnx.device())
    with setting(context, "cell", trace):
        new = step(trace.input(None, (2, 3, 4), FLOAT32), *trace.states([12])).reshape(2, 12)
    return Graph((trace.row(new),), FLOAT32)


def test_a_graph_prints_with_its_shapes_and_dtypes():
    bias = rnnx.ones(4)
    graph = traced(lambda x, h: rnnx.where(x > bias, h.view(2, 3, 4), x.sum(-1, keepdim=True)))
    assert graph_text(graph).splitlines() == [
        "{ lambda shared0:f32[4] input:f32[3,4] state0:f32[12]. let",
        "    a:f32[3,4] = strided[view=(3:0,4:1)] shared0",
        "    b:bool[3,4] = lt a input",
        "    c:f32[3] = reduce[kind=sum into=(3:1,4:0)] input",
        "    d:f32[3,4] = strided[view=(3:1,4:0)] c",
        "    e:f32[3,4] = where b state0 d",
        "  in (e) }",
    ]


SPELLINGS = {
    "linear": lambda x, h: F.linear(h, rnnx.ones(12, 12)),
    "@ a weight": lambda x, h: h.view(2, 3, 4) @ rnnx.ones(4, 4),
    "a weight @": lambda x, h: rnnx.ones(3, 3) @ h.view(2, 3, 4),
    "@ within a row": lambda x, h: h.view(2, 3, 4)[:, :, :3] @ x,
    "einsum with a weight": lambda x, h: rnnx.einsum("bi,ij->bj", h, rnnx.ones(12, 12)),
    "einsum by heads": lambda x, h: rnnx.einsum("bhi,hij->bhj", h.view(2, 3, 4), rnnx.ones(3, 4, 4)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_sum_of_products_is_one_contraction_until_it_is_lowered(spelling):
    def kinds(graph):
        return [type(node.op) for node in walk(graph.roots)]

    graph = pipeline.run(pipeline.PREPARING, traced(SPELLINGS[spelling]))
    assert kinds(graph).count(ops.Contract) == 1 and ops.Reduce not in kinds(graph)
    both_ways = pipeline.run([pipeline.differentiate], Graph(graph.outputs, FLOAT32, wanted=frozenset()))
    assert kinds(both_ways).count(ops.Contract) == 2
    assert ops.Contract not in kinds(pipeline.lowered(graph.outputs, FLOAT32, frozenset()))


def test_a_convolution_is_one_operation_and_then_one_contraction_each_way():
    graph = traced(lambda x, h: F.conv1d(h.view(2, 3, 4), rnnx.ones(3, 3, 3), padding=1))
    assert [type(node.op) for node in walk(graph.roots) if node.operands] == [ops.Convolution]
    both_ways = Graph(graph.outputs, FLOAT32, wanted=frozenset())
    tiled = pipeline.run([pipeline.differentiate, pipeline.tile_contractions], both_ways)
    assert sum(isinstance(node.op, StridedContract) for node in walk(tiled.roots)) == 2


@pytest.mark.parametrize("apply", [*pipeline.PREPARING, *pipeline.LOWERING])
def test_a_pass_shows_what_it_does(apply):
    assert "Before:" in apply.__doc__ and "After:" in apply.__doc__


def test_nothing_is_printed_unless_it_is_asked_for(capfd):
    nn.GRU(17, 19)(rnnx.ones(2, 2, 17))
    assert capfd.readouterr().err == ""

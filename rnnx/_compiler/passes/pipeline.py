"""The passes, in order. Each is a function from a graph to a graph that computes the same."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from rnnx._compiler.ir.graph import Graph, Source
from rnnx._compiler.ir.node import InvalidGraphError, Outputs
from rnnx._compiler.ir.printing import graph_text
from rnnx._compiler.ir.verify import verify
from rnnx._compiler.passes.checks import keep_checks_in_a_state
from rnnx._compiler.passes.decompose import decompose_composites, lower_contractions
from rnnx._compiler.passes.differentiate import differentiate
from rnnx._compiler.passes.flatten import flatten
from rnnx._compiler.passes.hoist import hoist
from rnnx._compiler.passes.nests import form_nests
from rnnx._compiler.passes.reassociate import reassociate
from rnnx._compiler.passes.tile import tile_contractions
from rnnx._compiler.passes.transpose_states import transpose_states
from rnnx._compiler.passes.unroll import unroll_short_axes
from rnnx.backends import debug
from rnnx.backends.array import DType

Pass = Callable[[Graph], Graph]

# These see the forward step alone, and decide what the loop takes from outside. The engine then computes that, and so
# learns what needs a gradient. A pass that should also simplify the prologue goes here, before `hoist`.
PREPARING: tuple[Pass, ...] = (
    decompose_composites,
    keep_checks_in_a_state,
    reassociate,
    hoist,
    transpose_states,
)
# These turn the loop's graph into one that the scheduler can cut into stages. A pass that should also simplify the
# backward step goes here, after `flatten`.
LOWERING: tuple[Pass, ...] = (
    differentiate,
    tile_contractions,
    lower_contractions,
    flatten,
    unroll_short_axes,
    form_nests,
)

verifies = "graph" in debug.topics  # the tests turn it on too


def _inspect(graph: Graph, title: str, is_new: bool) -> None:
    if is_new and "graph" in debug.topics:
        debug.report("graph", title, graph_text(graph))
    if verifies:
        try:
            verify(graph)
        except InvalidGraphError as error:
            raise InvalidGraphError(f"In the graph {title}: {error}.") from None


def run(passes: Sequence[Pass], graph: Graph) -> Graph:
    for apply in passes:
        before, graph = graph, apply(graph)
        _inspect(graph, f"after {apply.__name__}", is_new=graph != before)
    return graph


@functools.lru_cache(maxsize=512)
def prepared(outputs: Outputs, dtype: DType, captured: int, vector_lanes: int) -> Graph:
    graph = Graph(outputs, dtype, captured, vector_lanes)
    _inspect(graph, "as traced", is_new=True)
    return run(PREPARING, graph)


def lowered(outputs: Outputs, dtype: DType, wanted: frozenset[Source] | None) -> Graph:
    """`outputs` are those of a prepared graph."""
    return run(LOWERING, Graph(outputs, dtype, wanted=wanted))

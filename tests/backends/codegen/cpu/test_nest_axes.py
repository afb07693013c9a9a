"""Which axis of a nest is vectorised."""

import pytest

from rnnx.backends.codegen.cpu.nest_axes import lane_axis, separated
from rnnx.backends.ir.expr import MULTIPLY, program
from rnnx.backends.ir.loop import At, Ref, Stage, Store


def matrix(slot, *strides):
    return Ref(slot, At.ROW, 0, 144, strides)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_a_small_matmul_scatters_its_sums_rather_than_gather_each_term(lanes):
    loads, store = (matrix(0, 1, 12, 0), matrix(1, 0, 1, 12)), Store(matrix(2, 12, 0, 1), reduce="sum")
    assert lane_axis(Stage(12**3, (), loads, MULTIPLY, (store,), (12, 12, 12)), lanes) == 0


def test_sums_that_want_different_vectors_get_a_nest_each_with_their_own_loads():
    g, left, right = matrix(0, 12, 0, 1), matrix(1, 0, 1, 12), matrix(2, 1, 12, 0)
    stores = (Store(matrix(3, 12, 1, 0), reduce="sum"), Store(matrix(4, 0, 1, 12), reduce="sum"))
    stage = Stage(12**3, (), (g, left, right), program(lambda g, a, b: (g * a, g * b)), stores, (12, 12, 12))
    assert [(nest.loads, nest.program, nest.stores) for nest in separated(stage, 8)] == [
        ((g, left), MULTIPLY, stores[:1]),
        ((g, right), MULTIPLY, stores[1:]),
    ]

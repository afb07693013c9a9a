"""Cells with axes, exported, in onnxruntime."""

import pytest

from examples import cells
from rnnx import nn
from tests import workload
from tests.engine import test_contractions
from tests.engine.test_axes import EQUATIONS, Equation
from tests.helpers import assert_close, flatten, normal
from tests.interop.onnx.test_onnx import exported

CELLS = {
    **{name: lambda row=row: Equation(row[0], **row[1]) for name, row in EQUATIONS.items()},
    **{
        kind.__name__: lambda kind=kind: kind(12, 8)
        for kind in (cells.Mamba, cells.MLSTM, cells.GatedDeltaNet, cells.LIF)
    },
    "computed ids": lambda: workload.Chooser(12),
}


@pytest.mark.slow(keep=15)
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_with_axes_is_served_at_another_batch_size(name, tmp_path):
    model, x, lengths = nn.Sequencer(CELLS[name]()).eval(), normal(4, 5, 12), [4, 1, 0, 3, 4]
    assert_close(exported(model, x, tmp_path, lengths=lengths, example=x[:, :2]), flatten(model(x, lengths=lengths)))


@pytest.mark.parametrize("name", test_contractions.CELLS)
def test_a_cell_with_large_contractions_is_served(name, tmp_path):
    model, size = test_contractions.model_of(name)
    x = normal(3, 4, size)
    assert_close(exported(model.eval(), x, tmp_path, example=x[:, :2]), flatten(model(x)))

"""Cells, their loops, and the limits of real cards, for the tests of the GPU's strategies."""

import functools
from unittest import mock

import pytest

import rnnx
from examples import cells
from rnnx import nn
from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen.gpu import loop as gpu_loop
from rnnx.backends.codegen.gpu.strategies.partitioned import Partitioned
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec
from tests.helpers import normal

INPUTS = 5
T4 = {"cores": 40, "local_bytes": 64 << 10}
V100 = {"cores": 80, "local_bytes": 96 << 10}
A100 = {"cores": 108, "local_bytes": 163 << 10}
H100 = {"cores": 132, "local_bytes": 227 << 10}
RTX_5090 = {"cores": 170, "local_bytes": 99 << 10}
RADEON = {"cores": 60, "local_bytes": 64 << 10, "group_size": 256}


class Mixer(nn.Cell):
    """Its units cross between blocks, its widths differ, and it has a maximum and a sum in one stage."""

    def __init__(self, inputs, hidden):
        super().__init__(state_size=(hidden, 3))
        self.wx, self.wh, self.down = nn.Linear(inputs, hidden), nn.Linear(3, hidden), nn.Linear(hidden, 3)

    def forward(self, x, state):
        h, small = state
        mixed = self.wx(x) + self.wh(small) + rnnx.cat([h[:, 5:], h[:, :5]], -1)
        return mixed.softmax(-1) + mixed.mean(-1, keepdim=True).tanh(), self.down(h).tanh()


CELLS = {
    "peepholes": functools.partial(nn.LSTMCell, peephole=True),
    "layer norm": functools.partial(nn.LSTMCell, layer_norm=True),
    "projection": functools.partial(nn.LSTMCell, proj_size=7),
    "GRU": nn.GRUCell,
    "RNN": nn.RNNCell,
    "Mixer": Mixer,
    **{kind.__name__: kind for kind in cells.CELLS},
}

_CORE_SIZES = [("peepholes", 128), ("peepholes", 768)]
SIZES = [
    pytest.param(cell, units, marks=[pytest.mark.exhaustive] * ((cell, units) not in _CORE_SIZES))
    for cell in ("peepholes", "layer norm", "GRU", "MuFuRu")
    for units in (64, 128, 512, 768)
]


@functools.cache
def of(cell, units):
    """The forward and the backward loop of a training step."""
    with rnnx.use("numpy") as device, mock.patch.object(device, "run_loop", wraps=device.run_loop) as spy:
        x = rnnx.tensor(normal(2, 2, INPUTS), requires_grad=True)
        nn.Sequencer(CELLS[cell](INPUTS, units))(x)[0].sum().backward()
    return [call.args[0] for call in spy.call_args_list]


def top_candidate(device, loop, sizes_vary=False):
    """The cost model's choice, planned but not built."""
    plans = gpu_loop.ranked(LoopSpec(device, loop, FLOAT32, sizes_vary=sizes_vary))
    return next(plan for name, plan in plans.items() if name.startswith(device.schedule.preferred))


def split_rows(monkeypatch, parts):
    """Has so many blocks share each row's nests, whatever the cost model says."""

    def split(plan, rows):
        return plan.nests.split(min(parts, plan.splits(rows)[-1].parts))

    monkeypatch.setattr(Partitioned, "_best_split", split)


def program(plan):
    """The name and the whole text of a strategy's kernel."""
    with mock.patch.object(plan.device, "build") as build, mock.patch.object(plan.device, "_kernels", {}):
        plan.build()
    return build.call_args.args[:2]

"""The estimate that chooses between rnnx and PyTorch for a call of a converted layer.

The times are in microseconds. They were fitted to 877 random calls, each timed both ways with PyTorch 2.13 on two cores
of an AMD EPYC (Zen 3), with a loss weighing five times as much as a gain. The calls had 1 to 255 steps and rows, 8 to
1,024 units and 1 to 3 layers. A cell is one layer and direction.
"""

from typing import NamedTuple


class Balance(NamedTuple):
    """What rnnx costs beyond PyTorch, and then what it saves."""

    call_cost: float
    cell_cost: float
    first_step_cost: float  # for a million multiply-accumulates of a thread. A wide layer needs steps to gain
    step_saving: float  # for each cell
    unit_saving: float  # for a thousand units that a thread computes
    weight_saving: float  # for a million recurrent weights, at each step


# By how PyTorch would run the call, and whether gradients are recorded.
BALANCES = {
    ("onednn", False): Balance(170, 100, 110, 0.7, 17, 18),
    ("onednn", True): Balance(400, 220, 60, 2.3, 33, 220),
    ("gated loop", False): Balance(170, 100, 5, 9.5, 6, 25),
    ("gated loop", True): Balance(400, 220, 18, 90, 12, 48),
    ("plain loop", False): Balance(170, 100, 250, 2.8, 12, 8),
    ("plain loop", True): Balance(400, 220, 18, 36, 18, 9),
}

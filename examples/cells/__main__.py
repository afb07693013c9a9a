"""Trains the cells on a small task: recall the sum of two marked numbers in a sequence.

python -m examples.cells
"""

import numpy as np

import rnnx
from rnnx import nn, optim

from . import CELLS, LIF, LRU, MLSTM, CfC, GatedDeltaNet, Mamba

KINDS = (*CELLS, Mamba, LRU, MLSTM, GatedDeltaNet, CfC, LIF)


def adding_problem(rng: np.random.Generator, steps: int = 20, batch: int = 32) -> tuple[np.ndarray, np.ndarray]:
    numbers = rng.uniform(-1, 1, (steps, batch))
    marks = rng.permuted(np.tile(np.arange(steps)[:, None] < 2, batch), axis=0)
    return np.stack([numbers, marks], -1), (numbers * marks).sum(0)[:, None]


def main(updates: int = 600, steps: int = 20, kinds: tuple[type[nn.Cell], ...] = KINDS) -> None:
    rnnx.manual_seed(0)
    rng = np.random.default_rng(0)
    print(f"Mean squared error on {rnnx.device()}. Always answering 0 gives 0.667.")
    for kind in kinds:
        model = nn.Sequencer(nn.Linear(2, 16), nn.ReLU(), kind(16, 32), nn.Linear(32, 1))
        adam = optim.Adam(model.parameters(), lr=1e-2)
        for _ in range(updates):
            x, target = adding_problem(rng, steps)
            adam.zero_grad()
            nn.mse_loss(model(x)[0][-1], target).backward()
            optim.clip_grad_norm_(model.parameters(), 1)
            adam.step()
        x, target = adding_problem(rng, steps, batch=500)
        (record,) = rnnx.explain(model, x)
        print(f"{kind.__name__:15}{record.path:9}{nn.mse_loss(model(x)[0][-1], target):.3f}")


if __name__ == "__main__":
    main()

"""The solvers of backends/ir/solver.py, on stacks of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.ir.solver import Solver

Matrices = NDArray[Any]


def _eliminate(both: Matrices, size: int) -> None:
    """Makes the first `size` columns upper triangular."""
    each = np.arange(len(both))
    for k in range(size):
        best = k + np.abs(both[:, k:, k]).argmax(1)
        top = both[each, best] * np.where(best == k, 1, -1)[:, None]
        both[each, best] = both[:, k]
        both[:, k] = top
        pivots = both[:, k, k, None]
        factors = np.where(pivots == 0, 0, both[:, k + 1 :, k] / pivots)
        both[:, k + 1 :, k + 1 :] -= factors[:, :, None] * both[:, None, k, k + 1 :]


def _substitute(upper: Matrices, pivots: Matrices, x: Matrices) -> None:
    for k in reversed(range(x.shape[1])):
        x[:, k] /= pivots[:, k, None]
        x[:, :k] -= upper[:, :k, k, None] * x[:, None, k]


def _cholesky(a: Matrices) -> tuple[Matrices, Matrices]:
    x = a.copy()
    for k in range(x.shape[1]):
        rest = x[:, k, k + 1 :]
        x[:, k + 1 :, k + 1 :] -= (rest / x[:, k, k, None])[:, :, None] * rest[:, None]
    pivots = x.diagonal(0, 1, 2)
    return np.triu(x / np.sqrt(pivots)[:, :, None]), pivots


def solve(solver: Solver, a: Matrices, b: Matrices | None = None) -> Matrices:
    """(n, size, size) and (n, size, columns) -> (n, solver.stride)."""
    size = solver.size
    if solver.kind == "cholesky":
        x, pivots = _cholesky(a)
    else:
        both = a.copy() if b is None else np.concatenate([a, b], 2)
        if solver.kind == "lu":
            _eliminate(both, size)
        a, x = both[..., :size], both[..., size:]
        pivots = np.ones_like(a[:, 0]) if solver.unit_diagonal else a.diagonal(0, 1, 2)
        order = slice(None, None, -1 if solver.kind == "lower" else 1)
        _substitute(a[:, order, order], pivots[:, order], x[:, order])
    failed = ~(pivots > 0) if solver.kind == "cholesky" else pivots == 0
    result = np.zeros((len(a), solver.stride), a.dtype)
    result[:, : solver.info] = x.reshape(len(a), solver.info)
    result[:, solver.info] = np.where(failed.any(1), failed.argmax(1) + 1, 0)
    result[:, solver.determinant] = pivots.prod(1)
    result[:, solver.pivots : solver.pivots + size] = pivots
    return result

"""The selective state-space layer of the family of cells, as PyTorch code whose loop is `interop.scan`."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import rnnx
from rnnx._bench import cells
from rnnx._bench.cases import Sizes, Work

with_torch = cells.with_torch


class Problem(cells.Problem):
    """Its data, and all that the peer computes, are those of the case `mamba`."""

    def __init__(self, case: str, shape: Sizes) -> None:
        super().__init__("mamba", shape)
        self.case = case


def _scanned(step: Callable[[Any, Any], Any], state: Any, projected: Sequence[Any]) -> Any:
    return rnnx.interop.scan(step, state, tuple(projected))[1]


def with_rnnx(problem: Problem) -> tuple[Work, str]:
    """PyTorch's tensors are on rnnx's device if it knows that, and otherwise on the host."""
    torch, name = importlib.import_module("torch"), rnnx.device()._torch_name
    place = name if name and torch.cuda.is_available() else "cpu"
    forward, given, training = cells.in_torch(problem, place, _scanned)
    return training, rnnx.explain(forward, given[0][:1])[0].path

"""The family of LSTMs, GRUs and the like. It has a module for each library."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from rnnx._bench.cases import Work
from rnnx._bench.ours import prepare as with_rnnx
from rnnx._bench.problem import Problem

__all__ = ["Problem", "with_jax", "with_onnxruntime", "with_rnnx", "with_torch"]


def _imported_late(module: str) -> Callable[[Problem, str], Work]:
    return lambda problem, device: importlib.import_module(f"rnnx._bench.{module}").prepare(problem, device)


with_torch, with_jax, with_onnxruntime = map(_imported_late, ("with_torch", "with_jax", "with_onnxruntime"))

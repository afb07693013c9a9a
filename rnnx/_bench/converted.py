"""A case of the family of layers, as a PyTorch model that has been through `interop.convert`."""

from __future__ import annotations

import importlib

import rnnx
from rnnx._bench import layers
from rnnx._bench.cases import Sizes, Work


class Problem:
    """Its data, and all that PyTorch computes, are those of the case whose name follows `convert_`."""

    def __init__(self, case: str, sizes: Sizes) -> None:
        self.case, self.plain = case, layers.Problem(case.removeprefix("convert_"), sizes)
        self.checked, self.operations, self.trains = self.plain.checked, self.plain.operations, self.plain.trains

    def tiny(self) -> Problem:
        """With enough steps and rows that the call is not left to PyTorch, so that it builds rnnx's kernels."""
        return Problem(self.case, (100, 32, 3, 16, self.plain.shape.layers))


def with_torch(problem: Problem, device: str) -> Work:
    return layers.with_torch(problem.plain, device)


def with_rnnx(problem: Problem) -> tuple[Work, str]:
    """PyTorch's tensors are on rnnx's device if it knows that, and otherwise on the host."""
    peer = importlib.import_module("rnnx._bench.with_torch")
    torch, plain = peer.torch, problem.plain
    torch_device = (rnnx.device()._torch_name if torch.cuda.is_available() else None) or "cpu"
    model = rnnx.interop.convert(peer.model_of(plain).to(torch_device))
    work = peer.work_of(model, plain, torch_device)
    with torch.set_grad_enabled(plain.trains):
        (record,) = rnnx.explain(model, torch.zeros(plain.shape[:3], device=torch_device))
    return work, record.path

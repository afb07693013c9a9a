"""The custom cell of the family of layers, as a PyTorch module under PyTorch's autograd and optimiser."""

from __future__ import annotations

import importlib
from typing import Any

import rnnx
from rnnx._bench import layers
from rnnx._bench.cases import Sizes, Work
from rnnx._bench.problem import custom_step


class Problem:
    """Its data, and all that the peers compute, are those of the case `custom`."""

    def __init__(self, case: str, sizes: Sizes) -> None:
        self.case, self.custom = case, layers.Problem("custom", sizes)
        self.checked, self.operations = self.custom.checked, self.custom.operations

    def tiny(self) -> Problem:
        return Problem(self.case, self.custom.tiny().shape)


def with_torch(problem: Problem, device: str) -> Work:
    return layers.with_torch(problem.custom, device)


def with_jax(problem: Problem, device: str) -> Work:
    return layers.with_jax(problem.custom, device)


def _cell(torch: Any, weights: dict[str, Any], layer: int) -> Any:
    def forward(self: Any, x: Any, state: Any) -> Any:
        matmuls = torch.nn.functional.linear(x, self.weight_ih, self.bias_ih), state[0] @ self.weight_hh.T
        gates = [matmul.chunk(3, -1) for matmul in matmuls]
        return custom_step(gates[0], gates[1], state[1], self.peephole, torch.sigmoid, torch.tanh)

    cell = type("Custom", (torch.nn.Module,), {"forward": forward})()
    for name in ("weight_ih", "weight_hh", "bias_ih", "peephole"):
        cell.register_parameter(name, torch.nn.Parameter(torch.from_numpy(weights[f"{name}_l{layer}"])))
    return cell


def with_rnnx(problem: Problem) -> tuple[Work, str]:
    """PyTorch's tensors are on rnnx's device if it knows that, and otherwise on the host."""
    torch, device, weights = importlib.import_module("torch"), rnnx.device(), problem.custom.weights()
    shape = problem.custom.shape
    torch_device = device._torch_name if device._torch_name != "cpu" and torch.cuda.is_available() else None
    cells = [_cell(torch, weights, layer) for layer in range(shape.layers)]
    model = torch.nn.ModuleList(rnnx.interop.fuse(cell, (shape.hidden,) * 2, device=device) for cell in cells)
    x, seed = (torch.from_numpy(array).to(torch_device) for array in problem.custom.data())
    sgd = torch.optim.SGD(model.to(torch_device).parameters())
    x.requires_grad_()

    def work(rate: float) -> list[Any]:
        sgd.param_groups[0]["lr"] = rate
        sgd.zero_grad()
        x.grad, y = None, x
        for layer in model:
            y = layer(y)[0]
        y.backward(seed)
        sgd.step()
        rnnx.synchronize()
        return [y.detach(), x.grad]

    return work, rnnx.explain(model[0], x[:1])[0].path

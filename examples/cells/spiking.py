"""Neurons that fire or do not, and learn through a gradient that stands in for the step's."""

from typing import Any

import rnnx
from rnnx import Tensor, nn


class Spike(rnnx.autograd.Function):
    """A step, with the slope of a fast sigmoid (Zenke and Ganguli, 2018)."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (excess,) = ctx.saved_tensors
        return grad / (1 + 5 * excess.abs()) ** 2


class LIF(nn.Cell):
    """Leaky integrate-and-fire, as in Neftci et al., 2019. Spikes feed a current, which charges the voltage."""

    def __init__(self, inputs: int, hidden: int, threshold: float = 0.5) -> None:
        super().__init__(state_size=(hidden, hidden, hidden))
        self.wx = nn.Linear(inputs, hidden)
        self.wh = nn.Linear(hidden, hidden, bias=False)
        self.leak = nn.Parameter(rnnx.randn(hidden))
        self.threshold = threshold

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        spikes, current, voltage = state
        current = 0.8 * current + self.wx(x) + self.wh(spikes)
        voltage = self.leak.sigmoid() * voltage + current - self.threshold * spikes.detach()
        return Spike.apply(voltage - self.threshold), current, voltage

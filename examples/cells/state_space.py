"""Linear recurrences, in which each number of the state decays by itself."""

import math

import rnnx
from rnnx import Tensor, nn
from rnnx.nn import functional as F


class Mamba(nn.Cell):
    """Gu and Dao, 2023. The input selects how long a step lasts, what it writes and what it reads."""

    def __init__(self, inputs: int, channels: int, size: int = 16) -> None:
        super().__init__(state_size=((channels, size),), output_size=channels)
        self.wx = nn.Linear(inputs, 2 * channels)
        self.wdt = nn.Linear(channels, channels)
        self.wbc = nn.Linear(channels, 2 * size, bias=False)
        self.log_a = nn.Parameter(rnnx.linspace(-4, 0, size).repeat(channels, 1))
        self.d = nn.Parameter(rnnx.ones(channels))

    def forward(self, x: Tensor, state: tuple[Tensor]) -> tuple[Tensor, tuple[Tensor]]:
        (h,) = state  # (batch, channels, size)
        u, gate = F.silu(self.wx(x)).chunk(2, -1)
        dt = F.softplus(self.wdt(u))
        b, c = self.wbc(u).chunk(2, -1)
        h = (-dt[:, :, None] * self.log_a.exp()).exp() * h + rnnx.einsum("bd,bn->bdn", dt * u, b)
        return (rnnx.einsum("bdn,bn->bd", h, c) + self.d * u) * gate, (h,)


class LRU(nn.Cell):
    """Orvieto et al., 2023. Each unit is a complex number that turns and shrinks, kept as its two parts."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(state_size=(hidden, hidden), output_size=hidden)
        self.log_decay = nn.Parameter((-(0.9 + 0.099 * rnnx.rand(hidden)).log()).log())
        self.log_angle = nn.Parameter((math.pi / 10 * (1 - rnnx.rand(hidden))).log())
        self.b = nn.Linear(inputs, 2 * hidden, bias=False)
        self.c = nn.Linear(2 * hidden, hidden, bias=False)
        self.d = nn.Linear(inputs, hidden)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        re, im = state
        radius, angle = (-self.log_decay.exp()).exp(), self.log_angle.exp()
        cos, sin, gain = radius * angle.cos(), radius * angle.sin(), (1 - radius**2).sqrt()
        u_re, u_im = self.b(x).chunk(2, -1)
        re, im = cos * re - sin * im + gain * u_re, sin * re + cos * im + gain * u_im
        return self.c(rnnx.cat([re, im], -1)) + self.d(x), (re, im)

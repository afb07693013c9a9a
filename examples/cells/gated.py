"""Cells whose state is a few vectors, and whose output is the first of them."""

import math

import rnnx
from rnnx import Tensor, nn


class MinGRU(nn.Cell):
    """Feng et al., 2024. Its gates see only the input, so the loop holds no matmul at all."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(state_size=hidden)
        self.wx = nn.Linear(inputs, 2 * hidden)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z, candidate = self.wx(x).chunk(2, -1)
        return h + z.sigmoid() * (candidate - h)


class IndRNN(nn.Cell):
    """Li et al., 2018. Each unit sees only its own past."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(state_size=hidden)
        self.wx = nn.Linear(inputs, hidden)
        self.u = nn.Parameter(rnnx.randn(hidden).sigmoid())

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        return (self.wx(x) + self.u * h).relu()


class SLSTM(nn.Cell):
    """Beck et al., 2024. Exponential gates, a normaliser n, and a stabiliser m that keeps them from overflowing."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(state_size=(hidden,) * 4)
        self.wx = nn.Linear(inputs, 4 * hidden)
        self.wh = nn.Linear(hidden, 4 * hidden, bias=False)

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        h, c, n, m = state
        i, f, z, o = (self.wx(x) + self.wh(h)).chunk(4, -1)
        f = rnnx.where(n > 0, f + m, -math.inf)  # before the first step there is nothing to keep
        m = rnnx.maximum(f, i)
        i, f = (i - m).exp(), (f - m).exp()
        c, n = f * c + i * z.tanh(), f * n + i
        return o.sigmoid() * c / n, c, n, m


class MinimalGated(nn.Cell):
    """Zhou et al., 2016. One gate both resets and updates."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(state_size=hidden)
        self.wx = nn.Linear(inputs, 2 * hidden)
        self.wf = nn.Linear(hidden, hidden, bias=False)
        self.wn = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        xf, xn = self.wx(x).chunk(2, -1)
        f = (xf + self.wf(h)).sigmoid()
        return (1 - f) * h + f * (xn + self.wn(f * h)).tanh()


class MuFuRu(nn.Cell):
    """Weissenborn and Rocktäschel, 2016. Each unit mixes seven ways to combine its state with a new value."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(state_size=hidden)
        self.reset = nn.Linear(inputs + hidden, hidden)
        self.value = nn.Linear(inputs + hidden, hidden)
        self.choice = nn.Linear(inputs + hidden, 7 * hidden)

    def forward(self, x: Tensor, s: Tensor) -> Tensor:
        both = rnnx.cat([x, s], -1)
        v = self.value(rnnx.cat([x, self.reset(both).sigmoid() * s], -1)).tanh()
        ways = rnnx.stack([s, v, rnnx.maximum(s, v), rnnx.minimum(s, v), s * v, (s - v).abs() / 2, 0 * s], 1)
        return (self.choice(both).reshape(ways.shape).softmax(1) * ways).sum(1)

"""Cells in which each head keeps a matrix, writes to it under a key, and reads it with a query."""

import rnnx
from rnnx import Tensor, nn
from rnnx.nn import functional as F


class MLSTM(nn.Cell):
    """Beck et al., 2024. Its input gate is exponential, with a normaliser n and a stabiliser m."""

    def __init__(self, inputs: int, hidden: int, heads: int = 4) -> None:
        size = hidden // heads
        super().__init__(state_size=((heads, size, size), (heads, size), (heads, 1)), output_size=hidden)
        self.wqkv = nn.Linear(inputs, 3 * hidden)
        self.wif = nn.Linear(inputs, 2 * heads)
        self.wo = nn.Linear(inputs, hidden)

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        c, n, m = state
        batch, heads, size = n.shape
        q, k, v = self.wqkv(x).view(batch, 3, heads, size).unbind(1)
        i, f = self.wif(x).view(batch, 2, heads, 1).unbind(1)
        f = F.logsigmoid(f) + m
        m = rnnx.maximum(f, i)
        f, k = (f - m).exp(), (i - m).exp() * k / size**0.5
        c = f[..., None] * c + rnnx.einsum("bhv,bhk->bhvk", v, k)
        n = f * n + k
        h = rnnx.einsum("bhvk,bhk->bhv", c, q) / rnnx.maximum((n * q).sum(-1, keepdim=True).abs(), (-m).exp())
        return self.wo(x).sigmoid() * h.flatten(1), (c, n, m)


class GatedDeltaNet(nn.Cell):
    """Yang et al., 2025. It forgets a little of everything, and corrects what it recalls for the key."""

    def __init__(self, inputs: int, hidden: int, heads: int = 4) -> None:
        size = hidden // heads
        super().__init__(state_size=((heads, size, size),), output_size=hidden)
        self.wqkv = nn.Linear(inputs, 3 * hidden)
        self.gates = nn.Linear(inputs, 2 * heads)

    def forward(self, x: Tensor, state: tuple[Tensor]) -> tuple[Tensor, tuple[Tensor]]:
        (s,) = state
        batch, heads, size, _ = s.shape
        q, k, v = F.silu(self.wqkv(x)).view(batch, 3, heads, size, 1).unbind(1)
        q, k = F.normalize(q, dim=2), F.normalize(k, dim=2)
        alpha, beta = self.gates(x).sigmoid().view(batch, 2, heads, 1, 1).unbind(1)
        s = alpha * s
        s = s + beta * (v - s @ k) @ k.transpose(2, 3)
        return (s @ q).flatten(1), (s,)

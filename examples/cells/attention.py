"""A cell that reads a memory, which the call gives it as its `context`."""

import math

import rnnx
from rnnx import Tensor, nn


class AttentionDecoder(nn.Cell):
    """Bahdanau et al., 2015. It takes a `memory` of (batch, source, hidden), and `padding` of (batch, source)."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(state_size=hidden, output_size=2 * hidden)
        self.key = nn.Linear(hidden, hidden)
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.score = nn.Linear(hidden, 1, bias=False)
        self.gru = nn.GRUCell(inputs + hidden, hidden)

    def forward(self, x: Tensor, h: Tensor, context: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        keys = self.key(context["memory"])  # no step changes them, so a call computes them once
        scores = self.score((keys + self.query(h)[:, None]).tanh()).squeeze(-1)
        weights = scores.masked_fill(context["padding"], -math.inf).softmax(-1)
        seen = rnnx.einsum("bs,bsd->bd", weights, context["memory"])
        h = self.gru(rnnx.cat([x, seen], -1), h)
        return rnnx.cat([h, seen], -1), h

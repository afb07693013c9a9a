"""The problems in rnnx."""

from __future__ import annotations

from typing import Any

import rnnx
from rnnx import Tensor, nn, optim
from rnnx._bench.problem import RATE, VOCABULARY, Problem, Work, custom_step


class _Custom(nn.Cell):
    def __init__(self, weights: dict[str, Any], suffix: str) -> None:
        self.wx, self.wh, self.bias, self.peephole = (
            nn.Parameter(weights[name + suffix]) for name in ("weight_ih", "weight_hh", "bias_ih", "peephole")
        )
        super().__init__(state_size=self.peephole.shape * 2)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        products = (x @ self.wx.T + self.bias).chunk(3, -1), (state[0] @ self.wh.T).chunk(3, -1)
        return custom_step(*products, state[1], self.peephole, rnnx.sigmoid, rnnx.tanh)


def _model(problem: Problem) -> nn.Module:
    (_, _, inputs, hidden, layers), weights = problem.shape, problem.weights()
    if problem.case == "custom":
        return nn.Sequencer(*(_Custom(weights, f"_l{layer}") for layer in range(layers)))
    model: nn.Module = (nn.GRU if problem.case == "gru" else nn.LSTM)(
        inputs, hidden, layers, bidirectional=problem.sides == 2
    )
    if problem.case == "recipe":
        model = nn.Sequencer(nn.Embedding(VOCABULARY, inputs), model, nn.Linear(hidden, VOCABULARY))
    model.load_state_dict(weights)
    return model


def prepare(problem: Problem) -> tuple[Work, str]:
    """The work, and the path that it takes."""
    model, (given, wanted) = _model(problem), problem.data()
    optimizer = (optim.Adam if problem.case == "recipe" else optim.SGD)(model.parameters(), lr=RATE)
    x, seed = rnnx.tensor(given, requires_grad=problem.case != "recipe"), rnnx.tensor(wanted)

    def infer() -> list[Tensor]:
        with rnnx.no_grad():
            y = model(x)[0]
        rnnx.synchronize()
        return [y]

    def train() -> list[Any]:
        optimizer.zero_grad()
        x.grad = None
        y = model(given if problem.case == "recipe" else x, lengths=problem.lengths)[0]
        if problem.case == "recipe":
            nn.cross_entropy(y, wanted).backward()
            second: Tensor | None = optim.clip_grad_norm_(model.parameters(), 5)
        else:
            y.backward(seed)
            second = x.grad
        optimizer.step()
        rnnx.synchronize()
        return [y, second]

    with rnnx.no_grad():
        path = rnnx.explain(model, x[:1])[0].path
    return infer if problem.case == "infer" else train, path

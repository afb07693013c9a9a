"""The problems in rnnx."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import rnnx
from rnnx import Tensor, nn, optim
from rnnx._bench.cases import Work
from rnnx._bench.problem import MAX_NORM, VOCABULARY, Problem, custom_step


class _Custom(nn.Cell):
    def __init__(self, weights: dict[str, Any], suffix: str) -> None:
        self.wx, self.wh, self.bias, self.peephole = (
            nn.Parameter(weights[name + suffix]) for name in ("weight_ih", "weight_hh", "bias_ih", "peephole")
        )
        super().__init__(state_size=self.peephole.shape * 2)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        matmuls = (x @ self.wx.T + self.bias).chunk(3, -1), (state[0] @ self.wh.T).chunk(3, -1)
        return custom_step(*matmuls, state[1], self.peephole, rnnx.sigmoid, rnnx.tanh)


def _model(problem: Problem) -> Any:
    (_, _, inputs, hidden, layers), weights = problem.shape, problem.weights()
    if problem.case == "custom":
        return nn.Sequencer(*(_Custom(weights, f"_l{layer}") for layer in range(layers)))
    kind = nn.GRU if problem.case == "gru" else nn.LSTM
    model: Any = kind(
        inputs, hidden, layers, bidirectional=problem.directions == 2, recompute=problem.case == "recompute"
    )
    if problem.outputs:
        embedding = [nn.Embedding(VOCABULARY, inputs)] if problem.case == "recipe" else []
        model = nn.Sequencer(*embedding, model, nn.Linear(hidden, problem.outputs))
    model.load_state_dict(weights)
    return model


def _stream(problem: Problem, model: Any, frames: Any) -> Work:
    model.eval()
    step = rnnx.capture(model.step) if problem.case == "captured" else model.step

    def work(rate: float) -> list[Any]:
        state, outputs = None, []
        with rnnx.no_grad():
            for frame in frames:
                y, state = step(frame, state)
                outputs.append(y.numpy())
        return [outputs]

    return work


def _inference(model: Any, x: Tensor) -> Work:
    def work(rate: float) -> list[Any]:
        with rnnx.no_grad():
            y = model(x)[0]
        rnnx.synchronize()
        return [y]

    return work


def _sgd(problem: Problem, model: Any, x: Tensor, seed: Tensor) -> Work:
    sgd = optim.SGD(model.parameters())

    def work(rate: float) -> list[Any]:
        sgd.param_groups[0]["lr"] = rate
        sgd.zero_grad()
        x.grad = None
        y = model(x, lengths=problem.lengths)[0]
        y.backward(seed)
        sgd.step()
        rnnx.synchronize()
        return [y, x.grad]

    return work


def _adam(problem: Problem, model: Any, given: Any, wanted: Any) -> Work:
    adam, recipe = optim.Adam(model.parameters()), problem.case == "recipe"

    def update(x: Any, targets: Any) -> list[Tensor]:
        adam.zero_grad()
        y = model(x)[0]
        loss = nn.cross_entropy(y, targets) if recipe else nn.mse_loss(y, targets)
        loss.backward()
        norm = optim.clip_grad_norm_(model.parameters(), MAX_NORM[problem.case])
        adam.step()
        return [y if recipe else loss, norm]

    call = update if recipe else rnnx.capture(update)

    def work(rate: float) -> list[Tensor]:
        adam.param_groups[0]["lr"] = rate
        results = call(given, wanted)
        rnnx.synchronize()
        return results

    return work


def _at_medium_precision(exact: Work) -> Work:
    def work(rate: float) -> Sequence[Any]:
        before = rnnx.get_float32_matmul_precision()
        rnnx.set_float32_matmul_precision("medium")
        try:
            return exact(rate)
        finally:
            rnnx.set_float32_matmul_precision(before)

    return work


def prepare(problem: Problem) -> tuple[Work, str]:
    """The work, and the path that it takes."""
    model, (given, wanted) = _model(problem), problem.data()
    with rnnx.no_grad():
        path = rnnx.explain(model, given[:1])[0].path
    if problem.streams:
        return _stream(problem, model, given), path
    if problem.case in MAX_NORM:
        return _adam(problem, model, given, wanted), path
    if problem.trains:
        work = _sgd(problem, model, rnnx.tensor(given, requires_grad=True), rnnx.tensor(wanted))
        return _at_medium_precision(work) if problem.case == "bf16" else work, path
    return _inference(model, rnnx.tensor(given)), path

"""The family of small calls that differ each time: updates on ever new lengths, and a server's ticks."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rnnx
from rnnx import nn, optim
from rnnx._bench import problem as dense
from rnnx._bench.cases import TIMED_RATE, Sizes, Work

_UPDATES = 20  # of one repetition


class Problem:
    """An LSTM under a linear output. A batch is cut to its longest row. A tick has from 1 to `batch` streams."""

    def __init__(self, case: str, sizes: Sizes) -> None:
        self.case, self.trains = case, case != "serve"
        self.model = dense.Problem("update" if self.trains else "step", sizes)
        self.shape = self.model.shape

    def tiny(self) -> Problem:
        return Problem(self.case, self.model.tiny().shape)

    def batches(self) -> Iterator[tuple[NDArray[Any], ...]]:
        """Without end: an input, its targets, its lengths, and those as a mask."""
        (x, targets), rng, (steps, batch, *_) = self.model.data(), np.random.default_rng(2), self.shape
        while True:
            lengths = rng.integers(1, rng.integers((steps + 1) // 2, steps + 1) + 1, batch)
            yield x[: lengths.max()], targets[: lengths.max()], lengths, np.arange(lengths.max())[:, None] < lengths

    def ticks(self) -> list[tuple[NDArray[Any], ...]]:
        """Each with its frames, and h and c as (layers, streams, hidden)."""
        rng, (_, batch, _, hidden, layers) = np.random.default_rng(2), self.shape
        frames = [frame[: rng.integers(1, batch + 1)] for frame in self.model.data()[0]]
        return [(frame, *rng.standard_normal((2, layers, len(frame), hidden), np.float32)) for frame in frames]

    def checked(self, work: Work) -> Sequence[Any]:
        """The results to compare. They follow updates that move the weights, and so depend on them."""
        work(0.005 / self.shape.hidden**0.5)
        return work(TIMED_RATE)

    def operations(self) -> int:
        """On average."""
        return self.model.operations() * _UPDATES * 3 // 8 if self.trains else self.model.operations() // 2


def _updating(problem: Problem, update: Callable[..., Any], adam: Any) -> Work:
    batches = problem.batches()

    def work(rate: float) -> list[Any]:
        adam.param_groups[0]["lr"] = rate
        return [[update(*next(batches)).item() for _ in range(_UPDATES)]]

    return work


def with_rnnx(problem: Problem) -> tuple[Work, str]:
    _, _, inputs, hidden, layers = problem.shape
    model = nn.Sequencer(nn.LSTM(inputs, hidden, layers), nn.Linear(hidden, inputs))
    model.load_state_dict(problem.model.weights())
    path = rnnx.explain(model, rnnx.zeros(1, 1, inputs))[0].path
    if not problem.trains:
        ticks = [(frame, ((rnnx.tensor(h), rnnx.tensor(c)),)) for frame, h, c in problem.ticks()]
        return rnnx.no_grad(lambda rate: [np.concatenate([model.step(*tick)[0].numpy() for tick in ticks])]), path
    adam = optim.Adam(model.parameters())

    def update(x: Any, targets: Any, lengths: Any, mask: Any) -> Any:
        adam.zero_grad()
        loss = nn.mse_loss(model(x, lengths=lengths)[0], targets, mask=mask)
        loss.backward()
        adam.step()
        return loss

    return _updating(problem, rnnx.capture(update) if problem.case == "captured_lengths" else update, adam), path


def with_torch(problem: Problem, device: str) -> Work:
    torch, (_, _, inputs, hidden, layers) = importlib.import_module("torch"), problem.shape
    torch.backends.cudnn.allow_tf32 = False
    lstm, output = model = torch.nn.ModuleList([torch.nn.LSTM(inputs, hidden, layers), torch.nn.Linear(hidden, inputs)])
    model.load_state_dict({name: torch.from_numpy(weight) for name, weight in problem.model.weights().items()})
    model.to(device)

    def moved(array: NDArray[Any]) -> Any:
        return torch.from_numpy(array).to(device)

    if not problem.trains:
        ticks = [(frame[None], (moved(h), moved(c))) for frame, h, c in problem.ticks()]

        def serve(rate: float) -> list[Any]:
            with torch.inference_mode():
                return [np.concatenate([output(lstm(moved(x), state)[0][0]).cpu().numpy() for x, state in ticks])]

        return serve
    adam = torch.optim.Adam(model.parameters(), fused=True)

    def update(x: Any, targets: Any, lengths: Any, mask: Any) -> Any:
        """In one direction it is faster to compute the padding than to pack."""
        adam.zero_grad()
        loss = torch.nn.functional.mse_loss(output(lstm(moved(x))[0])[moved(mask)], moved(targets[mask]))
        loss.backward()
        adam.step()
        return loss

    return _updating(problem, update, adam)


def with_onnxruntime(problem: Problem, device: str) -> Work:
    session = importlib.import_module("rnnx._bench.with_onnxruntime").session_of(problem.model)
    names = [entry.name for entry in session.get_inputs()]
    ticks = []
    for frame, h, c in problem.ticks():
        states = [state[None] for pair in zip(h, c, strict=True) for state in pair]
        ticks.append(dict(zip(names, (frame[None], *states), strict=True)))
    return lambda rate: [np.concatenate([session.run(None, tick)[0][0] for tick in ticks])]

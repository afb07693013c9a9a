"""The family of the speech recogniser: an update of the model in examples/speech.py."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rnnx
from rnnx import nn, optim
from rnnx._bench.cases import TIMED_RATE, Sizes, Work

_KERNEL, _STRIDE, _CLASSES, _MAX_DIGITS, _MAX_NORM = 11, 4, 11, 5, 5.0


class Problem:
    """An utterance has one to five digits, and frames in proportion. Each repetition takes its batch from the host."""

    def __init__(self, case: str, shape: Sizes) -> None:
        self.case, (frames, batch, self.inputs, self.hidden) = case, shape
        self._rng = rng = np.random.default_rng(1)
        self.digits = 1 + rng.permutation(batch) % _MAX_DIGITS
        self.targets = rng.integers(1, _CLASSES, (batch, _MAX_DIGITS))
        own_frames = np.ceil(frames * self.digits / self.digits.max()).astype(int)
        self.lengths = (own_frames - 1) // _STRIDE + 1
        self.spectrograms = rng.standard_normal((batch, frames, self.inputs), np.float32)
        self.spectrograms[np.arange(frames) >= own_frames[:, None]] = 0

    def tiny(self) -> Problem:
        return Problem(self.case, (9, 2, 3, 5))

    def layers(self, library: Any) -> list[Any]:
        """From a library's `nn`, with the same weights whichever it is."""
        hidden = self.hidden
        convolution = library.Conv1d(self.inputs, hidden, _KERNEL, stride=_STRIDE, padding=_KERNEL // 2)
        lstm = library.LSTM(hidden, hidden, bidirectional=True)
        return [convolution, library.BatchNorm1d(hidden), lstm, library.Linear(hidden, _CLASSES)]

    def weight(self, shape: Sizes) -> NDArray[np.float32]:
        return self._rng.uniform(-1, 1, shape).astype(np.float32) / math.sqrt(math.prod(shape[1:]))

    def checked(self, work: Work) -> Sequence[Any]:
        """The results to compare. They follow an update that moves the weights by some percent, and so depend on it."""
        work(0.01 / math.sqrt(self.hidden))
        return work(TIMED_RATE)

    def operations(self) -> int:
        """At live steps. The convolution's input needs no gradient."""
        convolution, rest = _KERNEL * self.inputs * self.hidden, (16 * self.hidden + _CLASSES) * self.hidden
        return 2 * int(self.lengths.sum()) * (2 * convolution + 3 * rest)


def _updating(loss_of_batch: Callable[[], Any], adam: Any, clip: Any, wait: Callable[[], Any]) -> Work:
    def work(rate: float) -> list[Any]:
        (group,) = adam.param_groups
        group["lr"] = rate
        adam.zero_grad()
        loss = loss_of_batch()
        loss.backward()
        norm = clip(group["params"], _MAX_NORM)
        adam.step()
        wait()
        return [loss.detach(), norm]

    return work


def with_rnnx(problem: Problem) -> tuple[Work, str]:
    convolution, norm, lstm, output = layers = problem.layers(nn)
    parameters, front = list(nn.ModuleList(layers).parameters()), nn.Sequencer(norm, nn.ReLU(), lstm)
    for parameter in parameters:
        parameter.copy_(problem.weight(parameter.shape))

    def loss() -> Any:
        features = convolution(rnnx.tensor(problem.spectrograms).transpose(1, 2)).permute(2, 0, 1)
        forwards, backwards = front(features, lengths=problem.lengths)[0].chunk(2, -1)
        log_probs = output(forwards + backwards).log_softmax(-1)
        return nn.ctc_loss(log_probs, problem.targets, problem.lengths, problem.digits, zero_infinity=True)

    path = rnnx.explain(lstm, rnnx.zeros(1, 1, problem.hidden))[0].path
    return _updating(loss, optim.Adam(parameters), optim.clip_grad_norm_, rnnx.synchronize), path


def with_torch(problem: Problem, device: str) -> Work:
    torch = importlib.import_module("torch")
    torch.backends.cudnn.allow_tf32 = False
    convolution, norm, lstm, output = layers = torch.nn.ModuleList(problem.layers(torch.nn)).to(device)
    parameters, rnn = list(layers.parameters()), torch.nn.utils.rnn
    for parameter in parameters:
        parameter.data.copy_(torch.from_numpy(problem.weight(parameter.shape)))
    lengths, digits, targets = map(torch.from_numpy, (problem.lengths, problem.digits, problem.targets))

    def loss() -> Any:
        features = convolution(torch.from_numpy(problem.spectrograms).to(device).transpose(1, 2)).permute(2, 0, 1)
        packed = rnn.pack_padded_sequence(features, lengths, enforce_sorted=False)
        both = lstm(packed._replace(data=norm(packed.data).relu()))[0]
        forwards, backwards = rnn.pad_packed_sequence(both)[0].chunk(2, -1)
        log_probs = output(forwards + backwards).log_softmax(-1)
        return torch.nn.functional.ctc_loss(log_probs, targets.to(device), lengths, digits, zero_infinity=True)

    def wait() -> None:
        if device != "cpu":
            torch.cuda.synchronize(device)

    return _updating(loss, torch.optim.Adam(parameters, fused=True), torch.nn.utils.clip_grad_norm_, wait)

"""The family of single operations, each forward and backward, with the same code for rnnx and for PyTorch."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import rnnx
from rnnx._bench.cases import TIMED_RATE, Sizes, Work

_BATCH = 16  # of a convolution

# A library's result, and the tensors that it has gradients for.
Operation = tuple[Callable[[], Any], list[Any]]


class Problem:
    trains = False  # there are gradients, but no update

    def __init__(self, case: str, shape: Sizes) -> None:
        self.case, self.shape, self._rng = case, shape, np.random.default_rng(1)
        self._rank = 1 + (case == "conv2d")

    def tiny(self) -> Problem:
        return Problem(self.case, (3,) * len(self.shape))

    def _convolution(self, library: Any, device: Any) -> Operation:
        size, inputs, outputs, kernel, stride = self.shape
        layer = getattr(library.nn, f"Conv{self._rank}d")(inputs, outputs, kernel, stride, kernel // 2, device=device)
        for parameter in layer.parameters():
            parameter.data.copy_(self.normal(library, device, parameter.shape))
        x = self.normal(library, device, (_BATCH, inputs, *[size] * self._rank)).requires_grad_()
        return lambda: layer(x), [x, *layer.parameters()]

    def _ctc(self, library: Any, device: Any) -> Operation:
        steps, batch, labels, classes = self.shape
        x = self.normal(library, device, (steps, batch, classes)).log_softmax(-1).requires_grad_()
        targets = library.tensor(self._rng.integers(1, max(classes, 2), (batch, labels)), device=device)
        lengths = [self._rng.integers(most - most // 2, most + 1, batch).tolist() for most in (steps, labels)]
        return lambda: library.nn.functional.ctc_loss(x, targets, *lengths, zero_infinity=True), [x]

    def normal(self, library: Any, device: Any, shape: Sizes) -> Any:
        return library.tensor(self._rng.standard_normal(tuple(shape), np.float32), device=device)

    def operation(self, library: Any, device: Any) -> Operation:
        return (self._ctc if self.case == "ctc" else self._convolution)(library, device)

    def checked(self, work: Work) -> Sequence[Any]:
        return work(TIMED_RATE)

    def operations(self) -> int:
        """Those in matmuls, of which CTC has none."""
        if self.case == "ctc":
            return 0
        size, inputs, outputs, kernel, stride = self.shape
        positions = (size - kernel % 2) // stride + 1
        return 6 * _BATCH * inputs * outputs * math.prod([positions * kernel] * self._rank)


def _work(problem: Problem, library: Any, device: Any, wait: Callable[[], Any]) -> Work:
    forward, leaves = problem.operation(library, device)
    seed = problem.normal(library, device, forward().shape)

    def work(rate: float) -> list[Any]:
        for leaf in leaves:
            leaf.grad = None
        y = forward().contiguous()
        y.backward(seed)
        wait()
        return [y.detach(), *(leaf.grad for leaf in leaves)]

    return work


def with_rnnx(problem: Problem) -> tuple[Work, str]:
    return _work(problem, rnnx, None, rnnx.synchronize), "eager"


def with_torch(problem: Problem, device: str) -> Work:
    torch = importlib.import_module("torch")
    torch.backends.cudnn.allow_tf32 = False
    return _work(problem, torch, device, lambda: device == "cpu" or torch.cuda.synchronize(device))

"""The family of `equations`: a training step in a Sequencer, in a PyTorch loop and in a JAX scan."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rnnx
from rnnx import nn, optim
from rnnx._bench.cases import TIMED_RATE, Sizes, Work
from rnnx._bench.equations import CRF, INPUTS, Attention, DeltaNet, Equations, Mamba

_EQUATIONS: dict[str, Callable[[int, int], Equations]] = {
    "mamba": Mamba,
    "deltanet": DeltaNet,
    "attention": Attention,
    "crf": CRF,
}
_FUNCTIONS = ("exp", "tanh", "sigmoid", "softplus", "rsqrt", "softmax", "log_softmax", "logsumexp")


class Problem:
    """A repetition gives the output and the gradients of the input and of any memory, and updates the weights."""

    def __init__(self, case: str, shape: Sizes) -> None:
        self.case, (self.steps, self.batch, *self._sizes) = case, shape
        self.equations, self._rng = _EQUATIONS[case](*self._sizes), np.random.default_rng(1)

    def tiny(self) -> Problem:
        """With the same kernels, which are built for a row's sizes."""
        return type(self)(self.case, (2, 2, *self._sizes))

    def _normal(self, *shape: int) -> NDArray[np.float32]:
        return self._rng.standard_normal(shape, np.float32)

    def weights(self) -> dict[str, NDArray[np.float32]]:
        return {name: self._normal(*shape) / math.sqrt(shape[0]) for name, shape in self.equations.weights.items()}

    def given(self) -> list[NDArray[np.float32]]:
        """The input, and then the memory if there is one."""
        memory = self.equations.memory
        return [self._normal(self.steps, self.batch, INPUTS), *([self._normal(self.batch, *memory)] if memory else [])]

    def output_gradient(self) -> NDArray[np.float32]:
        return self._normal(self.steps, self.batch, self.equations.outputs)

    def checked(self, work: Work) -> Sequence[Any]:
        """The results to compare. They follow an update that moves the weights, and so depend on their gradients."""
        work(0.01 / math.sqrt(self.steps * self.batch * self.equations.outputs))
        return work(TIMED_RATE)

    def operations(self) -> int:
        return 6 * self.steps * self.batch * self.equations.multiplications


def _functions(*homes: Any, thirds: Any = lambda x: x.chunk(3, -1)) -> SimpleNamespace:
    found = {name: next(getattr(home, name) for home in homes if hasattr(home, name)) for name in _FUNCTIONS}
    return SimpleNamespace(**found, thirds=thirds)


def _training(forward: Callable[..., Any], given: Sequence[Any], seed: Any, sgd: Any, wait: Callable[[], Any]) -> Work:
    def work(rate: float) -> list[Any]:
        sgd.param_groups[0]["lr"] = rate
        sgd.zero_grad()
        for tensor in given:
            tensor.grad = None
        y = forward(*given)
        y.backward(seed)
        sgd.step()
        wait()
        return [y.detach(), *(tensor.grad for tensor in given)]

    return work


class _Cell(nn.Cell):
    def __init__(self, problem: Problem) -> None:
        self.equations, self.m = problem.equations, _functions(rnnx)
        super().__init__(state_size=(self.equations.state,), output_size=self.equations.outputs)
        for name, weight in problem.weights().items():
            setattr(self, name, nn.Parameter(weight))

    def forward(self, x: Any, state: Any, context: Any = None) -> Any:
        projected, memory = self.equations.project(self.m, self, x), self.equations.remember(self, context)
        y, new = self.equations.step(self.m, self, projected, state[0], memory)
        return y, (new,)


def with_rnnx(problem: Problem) -> tuple[Work, str]:
    model, given = nn.Sequencer(_Cell(problem)), [rnnx.tensor(array, requires_grad=True) for array in problem.given()]

    def forward(x: Any, memory: Any = None) -> Any:
        return model(x, context=memory)[0]

    path = rnnx.explain(model, given[0][:1], context=given[1] if given[1:] else None)[0].path
    seed = rnnx.tensor(problem.output_gradient())
    return _training(forward, given, seed, optim.SGD(model.parameters()), rnnx.synchronize), path


def _looped(step: Callable[[Any, Any], Any], state: Any, projected: Sequence[Any]) -> Any:
    outputs = []
    for x in zip(*[part.unbind() for part in projected], strict=True):
        state, y = step(state, x)
        outputs.append(y)
    return importlib.import_module("torch").stack(outputs)


def in_torch(problem: Problem, device: str, scan: Callable[..., Any]) -> tuple[Callable[..., Any], list[Any], Work]:
    """The forward pass, its arguments and the training step. `scan(step, state, projected)` gives the outputs."""
    torch, equations = importlib.import_module("torch"), problem.equations
    m, leaf = _functions(torch, torch.nn.functional), functools.partial(torch.tensor, device=device, requires_grad=True)
    w = SimpleNamespace(**{name: leaf(weight) for name, weight in problem.weights().items()})

    def forward(x: Any, memory: Any = None) -> Any:
        remembered = equations.remember(w, memory)

        def step(state: Any, projected: Any) -> Any:
            return equations.step(m, w, projected, state, remembered)[::-1]

        return scan(step, x.new_zeros(problem.batch, *equations.state), equations.project(m, w, x))

    def wait() -> None:
        if device != "cpu":
            torch.cuda.synchronize(device)

    given, seed = list(map(leaf, problem.given())), leaf(problem.output_gradient(), requires_grad=False)
    return forward, given, _training(forward, given, seed, torch.optim.SGD(vars(w).values()), wait)


def with_torch(problem: Problem, device: str) -> Work:
    return in_torch(problem, device, _looped)[2]


def with_jax(problem: Problem, device: str, remat: bool = False) -> Work:
    jax, equations = importlib.import_module("jax"), problem.equations
    jax.config.update("jax_platforms", device)
    m = _functions(jax.nn, jax.lax, thirds=lambda x: jax.numpy.split(x, 3, -1))

    def forward(weights: Any, x: Any, memory: Any = None) -> Any:
        w = SimpleNamespace(**weights)
        remembered = equations.remember(w, memory)

        def advance(state: Any, projected: Any) -> Any:
            return equations.step(m, w, projected, state, remembered)[::-1]

        advance = jax.checkpoint(advance, prevent_cse=False) if remat else advance
        return jax.lax.scan(advance, jax.numpy.zeros((problem.batch, *equations.state)), equations.project(m, w, x))[1]

    def update(weights: Any, rate: Any, given: Any, seed: Any) -> Any:
        y, pullback = jax.vjp(forward, weights, *given)
        of_weights, *of_given = pullback(seed)
        return jax.tree.map(lambda w, g: w - rate * g, weights, of_weights), y, *of_given

    kept, *data = jax.device_put((problem.weights(), problem.given(), problem.output_gradient()))
    compiled, on_device = jax.jit(update, donate_argnums=0), functools.cache(jax.numpy.float32)

    def work(rate: float) -> list[Any]:
        nonlocal kept
        kept, *results = compiled(kept, on_device(rate), *data)
        return list(jax.block_until_ready(results))

    return work


def with_jax_remat(problem: Problem, device: str) -> Work:
    """It computes each step again in the backward pass, which is faster than keeping large intermediates."""
    return with_jax(problem, device, remat=True)

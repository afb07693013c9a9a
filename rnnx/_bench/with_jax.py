"""The problems in JAX: a scan for each layer and direction, and one compiled function for the whole update."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

from rnnx._bench.cases import Work
from rnnx._bench.problem import MAX_NORM, Problem, custom_step

jax: Any = importlib.import_module("jax")
jnp, sigmoid = jax.numpy, jax.nn.sigmoid
Weights = dict[str, Any]


def _advance(problem: Problem, w: Weights, state: Any, step: Any) -> tuple[Any, Any]:
    (h, c), (projected, live) = state, step
    a, b = (jnp.split(v, problem.gates, -1) for v in (projected, h @ w["weight_hh"].T + w.get("bias_hh", 0)))
    if problem.case == "custom":
        h, c = custom_step(a, b, c, w["peephole"], sigmoid, jnp.tanh)
    elif problem.case == "gru":
        candidate = jnp.tanh(a[2] + sigmoid(a[0] + b[0]) * b[2])
        h = candidate + sigmoid(a[1] + b[1]) * (h - candidate)
    else:
        c = sigmoid(a[1] + b[1]) * c + sigmoid(a[0] + b[0]) * jnp.tanh(a[2] + b[2])
        h = sigmoid(a[3] + b[3]) * jnp.tanh(c)
    if live is None:
        return (h, c), h
    return (jnp.where(live, h, state[0]), jnp.where(live, c, state[1])), jnp.where(live, h, 0)


def _layers(problem: Problem, weights: Weights, x: Any, live: Any) -> Any:
    """`live` is (steps, batch, 1), or None if every step is."""
    start = jnp.zeros((problem.shape.batch, problem.shape.hidden))
    for layer in range(problem.shape.layers):
        outputs = []
        for side, suffix in enumerate((f"_l{layer}", f"_l{layer}_reverse")[: problem.directions]):
            w = {
                name.removesuffix(suffix).removeprefix("0."): v for name, v in weights.items() if name.endswith(suffix)
            }
            steps = x @ w["weight_ih"].T + w["bias_ih"], live
            advance = functools.partial(_advance, problem, w)
            outputs.append(jax.lax.scan(advance, (start, start), steps, reverse=bool(side))[1])
        x = jnp.concatenate(outputs, -1)
    return x


def _sgd(problem: Problem, weights: Weights, rate: Any, x: Any, seed: Any, live: Any) -> Any:
    y, pullback = jax.vjp(lambda w, x: _layers(problem, w, x, live), weights, x)
    of_weights, of_x = pullback(seed)
    return jax.tree.map(lambda w, g: w - rate * g, weights, of_weights), y, of_x


def _adam(problem: Problem, kept: Any, rate: Any, x: Any, targets: Any, live: Any) -> Any:
    def loss_of(w: Weights) -> Any:
        return jnp.mean((_layers(problem, w, x, live) @ w["1.weight"].T + w["1.bias"] - targets) ** 2)

    weights, means, squares, count = kept
    loss, gradients = jax.value_and_grad(loss_of)(weights)
    norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in gradients.values()))
    factor, count = jnp.minimum(MAX_NORM[problem.case] / (norm + 1e-6), 1), count + 1
    for name, gradient in gradients.items():
        means[name] = 0.9 * means[name] + 0.1 * factor * gradient
        squares[name] = 0.999 * squares[name] + 0.001 * (factor * gradient) ** 2
        weights[name] -= rate / (1 - 0.9**count) * means[name] / (jnp.sqrt(squares[name] / (1 - 0.999**count)) + 1e-8)
    return (weights, means, squares, count), loss, norm


def prepare(problem: Problem, device: str) -> Work:
    jax.config.update("jax_platforms", device)
    kept, update = jax.device_put(problem.weights()), _adam if problem.case in MAX_NORM else _sgd
    if update is _adam:
        kept = kept, jax.tree.map(jnp.zeros_like, kept), jax.tree.map(jnp.zeros_like, kept), jnp.float32(0)
    live = None if problem.lengths is None else np.arange(problem.shape.steps)[:, None, None] < problem.lengths[:, None]
    data, on_device = jax.device_put((*problem.data(), live)), functools.cache(jnp.float32)
    compiled = jax.jit(functools.partial(update, problem), donate_argnums=0)

    def work(rate: float) -> list[Any]:
        nonlocal kept
        kept, *results = compiled(kept, on_device(rate), *data)
        return list(jax.block_until_ready(results))  # one computation, whose results are all ready together

    return work

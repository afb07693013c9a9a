"""Cells that keep a matrix or read a memory, written once for every library.

`m` has a library's functions, and `w` the weights as attributes. What needs no state is apart, in `project`, since the
peers compute it for all the steps before their loops. rnnx is given both parts in one cell, and finds that by itself.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from rnnx.backends.array import Shape

INPUTS = 64


class Equations(abc.ABC):
    weights: dict[str, Shape]  # a matrix is (inputs, outputs)
    state: Shape  # of a row
    outputs: int
    multiplications: int  # in one step of one row
    memory: Shape | None = None  # a row's, which is given beside the input

    @abc.abstractmethod
    def project(self, m: Any, w: Any, x: Any) -> Sequence[Any]: ...

    @abc.abstractmethod
    def step(self, m: Any, w: Any, projected: Sequence[Any], state: Any, memory: Any) -> tuple[Any, Any]:
        """The output and the next state."""

    def remember(self, w: Any, memory: Any) -> Any:
        """The memory as `step` wants it."""
        return memory


class Mamba(Equations):
    def __init__(self, channels: int, size: int) -> None:
        wide, narrow = (INPUTS, channels), (INPUTS, size)
        self.weights = {"signal": wide, "duration": wide, "write": narrow, "read": narrow, "rate": (channels, size)}
        self.state, self.outputs = (channels, size), channels
        self.multiplications = 2 * INPUTS * (channels + size) + 4 * channels * size

    def project(self, m: Any, w: Any, x: Any) -> Sequence[Any]:
        dt = m.softplus(x @ w.duration)
        return dt, dt * (x @ w.signal), x @ w.write, x @ w.read

    def step(self, m: Any, w: Any, projected: Sequence[Any], state: Any, memory: Any) -> tuple[Any, Any]:
        dt, drive, b, c = projected
        h = m.exp(dt[..., None] * -m.exp(w.rate)) * state + drive[..., None] * b[:, None]
        return (h * c[:, None]).sum(2), h


class DeltaNet(Equations):
    def __init__(self, heads: int, size: int) -> None:
        self.weights = dict.fromkeys(("query", "key", "value"), (INPUTS, heads * size))
        self.weights |= dict.fromkeys(("alpha", "beta"), (INPUTS, heads))
        self.state, self.outputs = (heads, size, size), heads * size
        self.multiplications = heads * (INPUTS * (3 * size + 2) + 4 * size * size)

    def project(self, m: Any, w: Any, x: Any) -> Sequence[Any]:
        def by_head(weight: Any) -> Any:
            return (x @ weight).reshape(*x.shape[:-1], self.state[0], 1, -1)

        q, k, v, alpha, beta = map(by_head, (w.query, w.key, w.value, w.alpha, w.beta))
        return q, k * m.rsqrt((k * k).sum(-1)[..., None] + 1e-6), v, m.sigmoid(alpha), m.sigmoid(beta)

    def step(self, m: Any, w: Any, projected: Sequence[Any], state: Any, memory: Any) -> tuple[Any, Any]:
        q, k, v, alpha, beta = projected  # (batch, heads, 1, size or 1)
        kept = alpha * state
        new = kept + k.mT * (beta * (v - k @ kept))
        return (q @ new).reshape(-1, self.outputs), new


class Attention(Equations):
    def __init__(self, source: int, hidden: int) -> None:
        self.weights = {"key": (hidden, hidden), "query": (hidden, hidden), "score": (hidden,)}
        self.weights |= {"of_x": (INPUTS, 3 * hidden), "of_seen": (hidden, 3 * hidden), "of_h": (hidden, 3 * hidden)}
        self.state, self.outputs, self.memory = (hidden,), hidden, (source, hidden)
        self.multiplications = hidden * (3 * INPUTS + 7 * hidden + 2 * source)

    def project(self, m: Any, w: Any, x: Any) -> Sequence[Any]:
        return [x @ w.of_x]

    def remember(self, w: Any, memory: Any) -> Any:
        return memory @ w.key, memory

    def step(self, m: Any, w: Any, projected: Sequence[Any], state: Any, memory: Any) -> tuple[Any, Any]:
        keys, values = memory
        scores = m.tanh(keys + (state @ w.query)[:, None]) @ w.score
        seen = (m.softmax(scores, 1)[:, None] @ values)[:, 0]
        given, own = m.thirds(projected[0] + seen @ w.of_seen), m.thirds(state @ w.of_h)
        candidate = m.tanh(given[2] + m.sigmoid(given[0] + own[0]) * own[2])
        h = candidate + m.sigmoid(given[1] + own[1]) * (state - candidate)
        return h, h


class CRF(Equations):
    """Several chains share a row's input. Their scores are normalised at each step, so that they stay small."""

    def __init__(self, tags: int, chains: int) -> None:
        self.weights = {"emissions": (INPUTS, chains * tags), "transitions": (tags, tags)}
        self.state, self.outputs = (chains, tags), chains * tags
        self.multiplications = chains * tags * (INPUTS + tags)

    def project(self, m: Any, w: Any, x: Any) -> Sequence[Any]:
        return [(x @ w.emissions).reshape(*x.shape[:-1], *self.state)]

    def step(self, m: Any, w: Any, projected: Sequence[Any], state: Any, memory: Any) -> tuple[Any, Any]:
        alpha = m.log_softmax(m.logsumexp(state[..., None] + w.transitions, 2) + projected[0], 2)
        return alpha.reshape(-1, self.outputs), alpha

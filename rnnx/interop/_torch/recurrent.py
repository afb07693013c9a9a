"""What PyTorch's own cells and recurrent layers compute, for a cell that calls one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._ops.shapes import stack
from rnnx.nn import functional

Weight = Tensor | None


def _projections(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Weight, b_hh: Weight) -> tuple[Tensor, Tensor]:
    return functional.linear(x, w_ih, b_ih), functional.linear(h, w_hh, b_hh)


def _summed(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Weight = None, b_hh: Weight = None) -> Tensor:
    of_input, of_state = _projections(x, h, w_ih, w_hh, b_ih, b_hh)
    return of_input + of_state


def _lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Any) -> tuple[Tensor, Tensor]:
    h, c = state
    i, f, g, o = _summed(x, h, *weights).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Weight = None, b_hh: Weight = None) -> Tensor:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = (part.chunk(3, -1) for part in _projections(x, h, w_ih, w_hh, b_ih, b_hh))
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return n + (x_z + h_z).sigmoid() * (h - n)


def _layers(
    cell: Callable[..., Any],
    x: Tensor,
    state: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Unrolled. Inside a cell such a layer mostly gets a single step."""
    count, single = 4 if has_biases else 2, isinstance(state, Tensor)
    if bidirectional or len(weights) != count * num_layers:
        raise Untraceable("it calls a recurrent layer that is bidirectional, projects, or gets a packed sequence")
    steps, finals = list(x.unbind(int(batch_first))), []
    for layer in range(num_layers):
        own = state[layer] if single else [part[layer] for part in state]
        for t, given in enumerate(steps):
            given = functional.dropout(given, dropout, train and layer > 0)
            own = cell(given, own, *weights[layer * count : (layer + 1) * count])
            steps[t] = own if single else own[0]
        finals.append([own] if single else own)
    return stack(steps, int(batch_first)), *map(stack, zip(*finals, strict=True))


_CELLS: dict[str, Callable[..., Any]] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda *arguments: _summed(*arguments).tanh(),
    "rnn_relu": lambda *arguments: _summed(*arguments).relu(),
}
BY_NAME: dict[str, Callable[..., Any]] = {
    **{f"{name}_cell": cell for name, cell in _CELLS.items()},
    **{name: functools.partial(_layers, cell) for name, cell in _CELLS.items()},
}

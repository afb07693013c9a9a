"""What PyTorch's own cells and recurrent layers compute: for a cell that calls one, and for a converted layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rnnx._compiler.frontend.effect_cache import HasEffectCache
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._engine import dispatch
from rnnx._engine.layout import Layout
from rnnx._jit.auto_replay import AutoReplayer, cache_of, is_small
from rnnx._jit.trace_cache import Declared
from rnnx._ops.shapes import stack
from rnnx.interop._torch.layer_call import Options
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


class _LayerCell(HasEffectCache):
    """One layer and direction of a converted layer, with one call's weights."""

    def __init__(self, options: Options, weights: Sequence[Tensor]) -> None:
        self._settings, self._weights = (_LayerCell, options.mode, options.bias, options.proj_size), weights
        self._function, self._projects = _CELLS[options.mode.lower()], bool(options.proj_size)

    def _declared(self) -> Declared:
        return Declared(self._settings, self._weights)

    def step(self, x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(states) == 1:
            return [self._function(x, states[0], *self._weights)]
        if not self._projects:
            return list(self._function(x, states, *self._weights))
        h, c = self._function(x, states, *self._weights[:-1])
        return [functional.linear(h, self._weights[-1]), c]


def run_layers(
    owner: object, options: Options, layout: Layout, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    """The output and the final states of a whole layer, without dropout. x has the steps first, or is packed."""
    function = functools.partial(_run_layers, owner, options)
    if not is_small(x):
        return function(layout, x, states, weights)
    results: list[Tensor] = cache_of(owner, AutoReplayer).call(options, function, (layout, x, states, weights))
    return results


def _run_layers(
    owner: object, options: Options, layout: Layout, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    count, sides = len(options.weight_names), options.directions
    steps = [_LayerCell(options, weights[first : first + count]).step for first in range(0, len(weights), count)]
    layers = [steps[first : first + sides] for first in range(0, len(steps), sides)]
    starts: Sequence[Tensor | None] = states or [None] * len(options.widths)
    y, finals = dispatch.run_stack(owner, layers, x if x.ndim == 2 else layout.pack(x), layout, starts, options.widths)
    return [y if x.ndim == 2 else layout.unpack(y), *finals]

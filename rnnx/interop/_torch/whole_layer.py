"""Calls a fused LSTM, GRU or RNN as the module that it is: while PyTorch makes a graph, or once it is quantised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rnnx._engine.layout import Layout, Masks
from rnnx.interop._torch import stacks


def is_quantised(module: torch.nn.Module) -> bool:
    """Of a module that was a recurrent layer. Quantisation puts one of another class in its place."""
    return not isinstance(module, torch.nn.RNNBase)


def _each(function: Callable[..., torch.Tensor], *states: Any) -> Any:
    return function(*states) if isinstance(states[0], torch.Tensor) else tuple(map(function, *states))


def _filled(module: Any, x: torch.Tensor, state: Any) -> Any:
    """The state, with zeros for each None."""
    cells, sizes = (
        stacks.cell_count(module),
        [getattr(module, "proj_size", 0) or module.hidden_size, module.hidden_size],
    )
    if module.mode != "LSTM":
        return x.new_zeros(cells, x.shape[1], module.hidden_size) if state is None else state
    pairs = zip(state or (None, None), sizes, strict=True)
    return tuple(x.new_zeros(cells, x.shape[1], size) if part is None else part for part, size in pairs)


def _called(module: Any, x: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:
    state = None if state is None else _filled(module, x, state)
    y, state = module(x.transpose(0, 1) if module.batch_first else x, state)
    return y.transpose(0, 1) if module.batch_first else y, state


def step(module: Any, x: torch.Tensor, state: Any, live: Any, fresh: Any) -> tuple[torch.Tensor, Any]:
    """x is (batch, inputs). `live` and `fresh` are booleans for each row, or None."""
    state = _filled(module, x[None], state)
    if fresh is not None:
        state = _each(lambda part: part.masked_fill(fresh[:, None], 0), state)
    if live is None:
        y, state = _called(module, x[None], state)
        return y[0], state
    y = x.new_zeros(len(x), module.hidden_size)
    if live.any():  # the live rows alone, since all the rows of a step share the scale of their quantisation
        own, new = _called(module, x[None, live], _each(lambda part: part[:, live], state))
        y[live], state = own[0], _each(lambda old, part: old.index_copy(1, torch.where(live)[0], part), state, new)
    return y, state


def run(module: Any, x: torch.Tensor, state: Any, masks: Masks | None, reverse: bool) -> tuple[torch.Tensor, Any]:
    """x is (steps, batch, inputs)."""
    if masks is None:
        y, state = _called(module, x.flip(0) if reverse else x, state)
        return y.flip(0) if reverse else y, state
    layout = Layout(masks, reverse)
    if module.bidirectional:
        return _packed(module, x, state, layout)
    lives, cuts = (torch.tensor(flags.copy(), device=x.device) for flags in (layout.live, layout.cuts))
    outputs, state = [], _filled(module, x, state)
    for frame, live, fresh in zip(x.flip(0) if reverse else x, lives, cuts, strict=False):
        y, state = step(module, frame, state, live, fresh)
        outputs.append(y)
    return torch.stack(outputs[::-1] if reverse else outputs), state


def _packed(module: Any, x: torch.Tensor, state: Any, layout: Layout) -> tuple[torch.Tensor, Any]:
    live = layout.live
    if layout.reverse or layout.cuts.any() or not live[0].all() or (live[1:] > live[:-1]).any():
        raise ValueError(
            f"A quantised bidirectional {type(module).__name__} takes only lengths of 1 or more; got another mask, a "
            "reset or reverse=True. Leave this layer out of the quantisation."
        )
    packed = pack_padded_sequence(x, torch.tensor(live.sum(0)), enforce_sorted=False)
    y, state = module(packed, _filled(module, x, state))
    return pad_packed_sequence(y, total_length=len(x))[0], state

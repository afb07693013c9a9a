"""PyTorch's LSTM, GRU and RNN, as a cell for each layer and direction."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from rnnx._scan.recurrence import Recurrence
from rnnx.backends.array import Shape
from rnnx.interop._torch.recurrence import CellContract, CellResults, States

_CELLS = {"LSTM": "lstm_cell", "GRU": "gru_cell", "RNN_TANH": "rnn_tanh_cell", "RNN_RELU": "rnn_relu_cell"}


def state_shapes(module: torch.nn.RNNBase) -> tuple[Shape, ...]:
    size = module.hidden_size
    return ((module.proj_size or size,), (size,)) if module.mode == "LSTM" else ((size,),)


def cell_count(module: torch.nn.RNNBase) -> int:
    return module.num_layers * (1 + bool(module.bidirectional))


def prepare(module: torch.nn.RNNBase, x: torch.Tensor) -> None:
    """The layer itself is never called. Pruning and the old weight norms are hooks that compute its weights."""
    hooks = [*module._forward_pre_hooks.values()]
    has_others = module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    if has_others or not all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks):
        raise ValueError(
            f"This {type(module).__name__} has a hook, which fuse would not call. Register it on the module "
            "that fuse returned."
        )
    for hook in hooks:
        hook(module, (x,))


def _standard(x: torch.Tensor, state: Any, mode: str, weights: list[Any]) -> Any:
    return getattr(torch, _CELLS[mode])(x, state, *weights)


def _projected(x: torch.Tensor, state: Any, weights: list[Any], projection: torch.Tensor) -> Any:
    (h, c), (weight_ih, weight_hh, bias_ih, bias_hh) = state, weights
    i, f, g, o = (functional.linear(x, weight_ih, bias_ih) + functional.linear(h, weight_hh, bias_hh)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return functional.linear(o.sigmoid() * c.tanh(), projection), c


def _cell(module: torch.nn.RNNBase, suffix: str, dtype: torch.dtype) -> Recurrence:
    weights = [getattr(module, name + suffix, None) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
    function = functools.partial(_standard, mode=module.mode, weights=weights)
    if module.proj_size:
        function = functools.partial(_projected, weights=weights, projection=getattr(module, "weight_hr" + suffix))
    name = type(module).__name__
    return Recurrence(name, function, CellContract(name, state_shapes(module), dtype, module.mode != "LSTM"))


def run(
    module: torch.nn.RNNBase,
    run_cell: Callable[[Recurrence, torch.Tensor, bool, States], CellResults],
    x: torch.Tensor,
    states: States,
) -> CellResults:
    """`run_cell` is told whether a cell is of the reverse direction. A state is (cells, batch, size)."""
    prepare(module, x)
    finals: list[Any] = []
    for layer in range(module.num_layers):
        if layer and module.dropout:
            x = functional.dropout(x, module.dropout, module.training)
        outputs = []
        for side in ("", "_reverse")[: 1 + bool(module.bidirectional)]:
            starts = [None if state is None else state[len(finals)] for state in states]
            y, lasts = run_cell(_cell(module, f"_l{layer}{side}", x.dtype), x, bool(side), starts)
            outputs.append(y)
            finals.append(lasts)
        x = torch.cat(outputs, -1) if module.bidirectional else outputs[0]
    return x, [torch.stack(parts) for parts in zip(*finals, strict=True)]

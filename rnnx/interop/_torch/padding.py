"""Keeps masked rows out of a step that PyTorch takes, where a cell lets its rows see each other."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_SUMS = ("sum", "mean", "var", "std", "var_mean", "std_mean", "norm", "logsumexp", "prod")  # a copied row changes these
_SPREADS = ("softmax", "log_softmax")
_MOVES = ("__get__", "t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "einsum")  # .T first


def needs_every_row(cell: torch.nn.Module, batch: int) -> bool:
    """It does if it holds a tensor with a row for each, such as an encoder's outputs, or if a hook will see them."""
    for member in cell.modules():
        held = [value for name, value in vars(member).items() if name not in ("_parameters", "_modules")]
        tensors = [leaf for leaf in tree_leaves(held) if isinstance(leaf, torch.Tensor)]
        if member._forward_hooks or member._forward_pre_hooks or any(batch in t.shape[:-1][:2] for t in tensors):
            return True
    return False


def _flat(values: Any) -> list[Any]:
    return [part for value in values for part in (value if isinstance(value, (tuple, list)) else [value])]


def in_all_rows(own: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """The live rows' values in their places, with a copy of the first in each of the others."""
    return own[(live.cumsum(0) - 1) * live]


def _covers_rows(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a reduction takes in the first axis."""
    place = 2 if name == "norm" else 1
    dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis"))
    if dim is None or isinstance(dim, bool):  # as in var(unbiased)
        return name in _SUMS
    return any(axis in (0, -args[0].ndim) for axis in (dim if isinstance(dim, (tuple, list)) else [dim]))


class LiveStatistics(TorchFunctionMode):
    """Batch norm, and sums along the batch, count the live rows alone.

    A tensor is known to have the batch first if it comes from the input or the state, and has kept its rank.
    """

    def __init__(self, dead: torch.Tensor, given: Any) -> None:
        super().__init__()
        self._dead = dead
        self._with_rows = {id(tensor): tensor for tensor in tree_leaves(given)}  # which keeps their ids in use

    def _live(self, x: torch.Tensor) -> torch.Tensor:
        if torch._C._get_tracing_state():
            raise RuntimeError(
                "torch.jit.trace cannot follow a cell that takes statistics over the live rows of its batch. Call "
                "eval() first, or leave out the masks."
            )
        return (~self._dead).repeat_interleave(len(x) // len(self._dead))

    def _batch_norm(self, x: torch.Tensor, mean: Any, var: Any, **options: Any) -> torch.Tensor:
        live = self._live(x)
        own = x[live]
        if own.numel() > x.shape[1]:
            return in_all_rows(functional.batch_norm(own, mean, var, **options), live)
        # One value has no spread, as when the longest row has outlived the others.
        if mean is None:
            return 0 * x if options["bias"] is None else 0 * x + options["bias"].view(-1, *[1] * (x.ndim - 2))
        options["training"] = False
        return functional.batch_norm(x, mean.clone(), var.clone(), **options)

    def _result(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is functional.batch_norm and kwargs["training"] and len(args[0]) % len(self._dead) == 0:
            return self._batch_norm(*args, **kwargs)
        reduces = (name in _SUMS or name in _SPREADS) and args and id(args[0]) in self._with_rows
        if reduces and _covers_rows(name, args, kwargs):
            live = self._live(args[0])
            result = func(args[0][live], *args[1:], **kwargs)
            return in_all_rows(result, live) if name in _SPREADS else result
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        result = self._result(func, name, args, kwargs or {})
        if name in _MOVES or not isinstance(result, (torch.Tensor, tuple, list)):
            return result
        forms = [(x.ndim, x.shape[0]) for x in _flat(args) if id(x) in self._with_rows]
        for y in _flat([result]):
            if isinstance(y, torch.Tensor) and y.ndim and (y.ndim, y.shape[0]) in forms:
                self._with_rows[id(y)] = y
        return result

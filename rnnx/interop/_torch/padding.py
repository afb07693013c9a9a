"""Keeps masked rows out of a step that PyTorch takes, where a cell lets its rows see each other."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_SUMS = ("sum", "mean", "var", "std", "var_mean", "std_mean", "norm", "logsumexp", "prod")  # a copied row changes these
_REDUCTIONS = {*_SUMS, "softmax", "log_softmax"}
_MOVES = ("__get__", "t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "einsum")  # .T first


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def needs_every_row(cell: torch.nn.Module, batch: int) -> bool:
    """Whether a cell needs masked rows too: it holds a tensor with a row for each, or a hook will see the rows."""
    for member in cell.modules():
        held = [value for name, value in vars(member).items() if name not in ("_parameters", "_modules")]
        has_rows = any(batch in tensor.shape[:-1][:2] for tensor in _tensors(held))
        if has_rows or member._forward_hooks or member._forward_pre_hooks:
            return True
    return False


def in_all_rows(own: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """The live rows' values in their own rows, with a copy of the first in each of the others."""
    return own[(live.cumsum(0) - 1) * live]


def _covers_rows(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a reduction takes in the first axis."""
    position = 2 if name == "norm" else 1
    dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis"))
    if dim is None or isinstance(dim, bool):  # as in var(unbiased)
        return name in _SUMS
    first = (0, -getattr(args[0], "ndim", 0))
    return any(axis in first for axis in (dim if isinstance(dim, (tuple, list)) else [dim]))


class LiveStatistics(TorchFunctionMode):
    """Batch norm, and sums along the batch, count the live rows alone.

    A tensor is known to have the batch first if it comes from the input or the state, and has kept its rank.
    """

    def __init__(self, dead: torch.Tensor, given: Any) -> None:
        super().__init__()
        self._dead, self._given = dead, given
        self._done: list[tuple[str, Any, Any]] = []  # each operation's name, arguments and result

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

    def _has_rows(self, x: torch.Tensor) -> bool:
        """Whether x has the batch first. It is worked out only now, since most cells never ask."""
        known = set(map(id, _tensors(self._given)))
        for name, args, result in self._done:
            row_shapes = [(given.ndim, given.shape[0]) for given in _tensors(args) if id(given) in known]
            tensors = [y for y in _tensors(result) if y.ndim and name not in _MOVES]
            known.update(id(y) for y in tensors if (y.ndim, y.shape[0]) in row_shapes)
        return id(x) in known

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is functional.batch_norm and kwargs["training"] and len(args[0]) % len(self._dead) == 0:
            result = self._batch_norm(*args, **kwargs)
        elif name in _REDUCTIONS and args and _covers_rows(name, args, kwargs) and self._has_rows(args[0]):
            live = self._live(args[0])
            result = func(args[0][live], *args[1:], **kwargs)
            result = result if name in _SUMS else in_all_rows(result, live)
        else:
            result = func(*args, **kwargs)
        self._done.append((name, args, result))
        return result

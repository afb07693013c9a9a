"""Keeps masked rows out of a step that PyTorch takes, where a cell lets its rows see each other."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rnnx._engine import mixing
from rnnx.backends.thresholds import host as thresholds
from rnnx.interop._torch import row_flow
from rnnx.interop._torch.row_flow import Operation, Verdict, tensors_in

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_verdicts: weakref.WeakKeyDictionary[torch.nn.Module, dict[Hashable, Verdict]] = weakref.WeakKeyDictionary()

_SUMS = ("sum", "mean", "var", "std", "var_mean", "std_mean", "norm", "logsumexp", "prod")  # a copied row changes these
_EXTREMES = ("amax", "amin", "max", "min")
_REDUCTIONS = {*_SUMS, *_EXTREMES, "softmax", "log_softmax"}
_MOVES = ("__get__", "t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "einsum")  # .T first


def holds_rows(cell: torch.nn.Module, batch: int) -> bool:
    """Whether it holds a tensor with a row for each of the batch's, such as an encoder's outputs."""
    for module in cell.modules():
        held = [value for name, value in vars(module).items() if name not in ("_parameters", "_modules")]
        if any(batch in tensor.shape[:-1][:2] for tensor in tensors_in(held)):
            return True
    return False


def needs_every_row(cell: torch.nn.Module, batch: int) -> bool:
    """It does if it holds rows, or if a hook will see them."""
    has_hook = any(module._forward_hooks or module._forward_pre_hooks for module in cell.modules())
    return has_hook or holds_rows(cell, batch)


def is_in_hook() -> bool:
    """A module that has hooks calls them, and its `forward`, from a function of PyTorch's named `inner`."""
    frame = sys._getframe(1)
    while (caller := frame.f_back) is not None:
        is_from_module = caller.f_code.co_name == "inner" and caller.f_code.co_filename.startswith(_TORCH_FOLDER)
        if is_from_module and frame.f_code.co_name != "forward" and "hook" in caller.f_locals:
            return True
        frame = caller
    return False


def _constants(value: Any) -> Hashable:
    """The arguments that may name an axis or an index."""
    if type(value) in (tuple, list):
        return tuple(map(_constants, value))
    if type(value) is slice:
        return _constants((value.start, value.stop, value.step))
    return value if type(value) in (int, str) else None


def in_all_rows(own: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """The live rows' values in their own rows, with a copy of the first in each of the others."""
    return own[(live.cumsum(0) - 1) * live]


def _covers_rows(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a reduction takes in the first axis."""
    position = 2 if name == "norm" else 1
    dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis"))
    if dim is None or isinstance(dim, bool):  # as in var(unbiased)
        return "softmax" not in name and "other" not in kwargs
    if isinstance(dim, torch.Tensor):  # as in max(a, b)
        return False
    first = (0, -getattr(args[0], "ndim", 0))
    return any(axis in first for axis in (dim if isinstance(dim, (tuple, list)) else [dim]))


class LiveStatistics(TorchFunctionMode):
    """Runs one step, in which batch norm and reductions along the batch count the live rows alone.

    A tensor is known to have the batch first if it comes from the input or the state, and has kept its rank.
    """

    def __init__(self, masked: torch.Tensor, given: Any, is_traced: bool) -> None:
        """`given` is the step's positional arguments and its keywords."""
        super().__init__()
        self._masked, self._given, self._is_traced = masked, given, is_traced
        self._operations: list[Operation] = []
        self._may_count_rows = False  # a sum over the live rows may have been divided by the number of all

    def _live(self, x: torch.Tensor) -> torch.Tensor:
        if torch._C._get_tracing_state():
            raise RuntimeError(
                "torch.jit.trace cannot follow a cell that takes statistics over the live rows of its batch. Call "
                "eval() first, or leave out the masks."
            )
        return (~self._masked).repeat_interleave(len(x) // len(self._masked))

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
        known = set(map(id, tensors_in(self._given)))
        for name, _, args, _, result, _ in self._operations:
            row_shapes = [(given.ndim, given.shape[0]) for given in tensors_in(args) if id(given) in known]
            tensors = [y for y in tensors_in(result) if y.ndim and name not in _MOVES]
            known.update(id(y) for y in tensors if (y.ndim, y.shape[0]) in row_shapes)
        return id(x) in known

    def _is_statistic(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        """Copies of a live row leave an extreme as it is, so a trace may do without masking those."""
        is_reduction = name in _REDUCTIONS and not (self._is_traced and name in _EXTREMES)
        return bool(is_reduction and args and _covers_rows(name, args, kwargs) and self._has_rows(args[0]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, is_masked = getattr(func, "__name__", ""), kwargs or {}, True
        if func is functional.batch_norm and kwargs["training"] and len(args[0]) % len(self._masked) == 0:
            result = self._batch_norm(*args, **kwargs)
        elif self._is_statistic(name, args, kwargs):
            live = self._live(args[0])
            result = func(args[0][live], *args[1:], **kwargs)
            result = in_all_rows(result, live) if "softmax" in name else result
            if name in ("sum", "norm") and not is_in_hook():
                self._may_count_rows |= mixing.caller_reads_sizes(LiveStatistics.run.__code__, _TORCH_FOLDER)
        else:
            result, is_masked = func(*args, **kwargs), False
        if not (name in row_flow.READS and is_in_hook()):  # a hook may look at whatever it likes
            self._operations.append(Operation(name, func, args, kwargs, result, is_masked))
        return result

    def run(self, function: Callable[..., Any]) -> Any:
        args, kwargs = self._given
        with self:
            return function(*args, **kwargs)

    def verdict(self, cell: torch.nn.Module, results: Any) -> Verdict:
        """Whether the step that has just run kept its rows apart. Each sequence of operations is analysed once."""
        if self._may_count_rows and not self._is_traced:
            return max(Verdict.UNKNOWN, row_flow.verdict(self._operations, self._given, results, False))
        key = tuple([(name, _constants((*args, *kwargs.values()))) for name, _, args, kwargs, _, _ in self._operations])
        known = _verdicts.setdefault(cell, {})
        if key in known:
            return known[key]
        verdict = row_flow.verdict(self._operations, self._given, results, self._is_traced)
        if any(isinstance(module, torch.jit.ScriptModule) for module in cell.modules()):
            verdict = max(verdict, Verdict.UNKNOWN)
        if len(known) >= thresholds.MAX_ROW_VERDICTS:
            known.clear()
        if not self._is_traced and len(self._masked) > 1:
            known[key] = verdict
        return verdict

"""Runs the body of a function that PyTorch spells in Python, so that a mode sees the operations in it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_redispatch = getattr(torch.overrides, "redispatch_function", None)


@functools.lru_cache(maxsize=256)
def _unchecked(function: types.FunctionType) -> Callable[..., Any]:
    """A twin that never hands itself to the mode, for the versions of PyTorch that cannot be asked to skip that."""
    names = function.__globals__ | dict.fromkeys(_CHECKS, lambda *_: False)
    twin = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def can_run(function: types.FunctionType) -> bool:
    return _redispatch is not None or any(name in function.__code__.co_names for name in _CHECKS)


def run(function: types.FunctionType, kinds: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _redispatch(function, kinds, args, kwargs) if _redispatch else _unchecked(function)(*args, **kwargs)

"""What `RNNX_DEBUG=cache` says of recordings: that one was made, why one was made again, or why none could be.

Nothing here runs while that topic is off.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx.backends import debug, registry
from rnnx.backends.runtime import precision

Summary = dict[str, str]  # all that a recording is keyed by, as text, by name

OVER_BUDGET = "its latest recordings were not replayed often enough to pay"


def name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    owner = getattr(function, "__self__", None)
    return name if owner is None else f"{type(owner).__name__}.{name}"


def named_arguments(function: Callable[..., Any], arguments: Sequence[Any]) -> dict[str, Any]:
    """Positional arguments, by the names of the function's parameters."""
    try:
        return dict(inspect.signature(function).bind_partial(*arguments).arguments)
    except (TypeError, ValueError):
        return {f"argument {number}": value for number, value in enumerate(arguments)}


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, (Tensor, np.ndarray)):
        text = f"{value.dtype}{list(value.shape)}"
        if isinstance(value, Tensor):
            text += f" on {value.device._spec}"
            if value._requires_grad and context.grad_enabled:
                text += " with a gradient"
        yield name, text
    elif isinstance(value, (tuple, list, dict)) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}[{key!r}]", item)
    elif value is None or isinstance(value, (int, float, str, bytes, tuple, list, dict, np.generic)):
        yield name, repr(value)
    else:
        yield name, f"the {type(value).__name__} at {id(value):#x}"


def summarise(arguments: Mapping[str, Any]) -> Summary:
    """A call's arguments, and then the settings under which it runs."""
    summary = dict(leaf for name, value in arguments.items() for leaf in _leaves(name, value))
    summary["grad mode"] = "on" if context.grad_enabled else "off"
    summary["precision"] = precision.level
    summary["default device"] = registry.device()._spec
    return summary


def difference(earlier: Sequence[Summary], summary: Summary) -> str | None:
    """How a call differs from the closest of some earlier ones. None if there are none."""

    def changes(old: Summary) -> list[str]:
        names = [name for name in old | summary if old.get(name) != summary.get(name)]
        return [f"{name} is {summary.get(name, 'absent')}, and was {old.get(name, 'absent')}" for name in names]

    if not earlier:
        return None
    fewest = min([changes(old) for old in earlier], key=len)
    return "; ".join(fewest) or "it has other objects of the same shapes"


class CacheLog:
    """Reports on one function or module."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._reason: str | None = None  # of the latest refusal, which is not reported twice in a row

    def recorded(self, summary: Summary, cause: str | None) -> None:
        """`cause` is why no earlier recording would do, if there is one."""
        self._reason = None
        if cause is None:
            call = ", ".join(f"{name}: {value}" for name, value in summary.items())
            debug.report("cache", f"{self._subject} is recorded, for {call}")
        else:
            debug.report("cache", f"{self._subject} is recorded again, because {cause}")

    def refused(self, reason: str) -> None:
        if reason != self._reason:
            self._reason = reason
            debug.report("cache", f"{self._subject} is not recorded, because {reason}")

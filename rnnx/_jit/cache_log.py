"""What is said of recordings: why a function keeps missing, and all that `RNNX_DEBUG=cache` reports."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._core.frames import with_users_line
from rnnx.backends import debug, registry
from rnnx.backends.runtime import precision

Summary = dict[str, str]  # all that a recording is keyed by, as text, by name

OVER_BUDGET = "its latest recordings were not replayed often enough to pay"
AS_AN_ARRAY = "pass its values as an array among the arguments"


class Change(NamedTuple):
    """Why a recording does not serve a call."""

    subject: str
    predicate: str = "changed"
    frames: Sequence[traceback.FrameSummary] = ()  # where the function depends on it
    cure: str | None = None

    def __str__(self) -> str:
        return with_users_line(f"{self.subject} {self.predicate}", self.frames)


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


def difference(earlier: Sequence[Summary], summary: Summary) -> Change | None:
    """How a call differs from the closest of some earlier ones. None if there are none."""

    def changed(old: Summary) -> list[str]:
        return [name for name in old | summary if old.get(name) != summary.get(name)]

    if not earlier:
        return None
    old = min(earlier, key=lambda old: len(changed(old)))
    if not (names := changed(old)):
        return Change("an object that it gets", "is another one")
    changes = [f"{name} is {summary.get(name, 'absent')}, and was {old.get(name, 'absent')}" for name in names]
    first, is_array = names[0], summary.get(names[0], "").startswith(("bool[", "int", "float"))
    predicate = "; ".join(changes).removeprefix(f"{first} ")
    return Change(first, predicate, cure=None if is_array else AS_AN_ARRAY)


class CacheLog:
    """Reports on one function or module."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._reason: str | None = None  # of the latest refusal, which is not reported twice in a row

    def recorded(self, summary: Summary, cause: Change | None) -> None:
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

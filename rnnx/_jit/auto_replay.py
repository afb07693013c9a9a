"""Automatic replay: records and replays small calls of built-in modules, losses and optimisers, without `capture`."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from rnnx._core import Tensor
from rnnx._core.context import changes, context
from rnnx._jit.replayer import Function, Replayer
from rnnx._jit.watcher import BuiltInWatcher
from rnnx.backends import debug
from rnnx.backends.runtime.recording import active
from rnnx.backends.thresholds import host as thresholds

P = ParamSpec("P")
R = TypeVar("R")


class AutoReplayer(Replayer):
    """Records rnnx's own code, forward and backward, when a small call comes a second time at any sizes."""

    kind = "automatic replay"
    max_bytes = thresholds.AUTO_REPLAY_MAX_BYTES
    watcher_type = BuiltInWatcher
    keeps_graph, waits = True, False

    def _is_worth_recording(self, function: Function, is_new: bool) -> bool:
        return not is_new


class ModuleReplayer(AutoReplayer):
    """For a module's methods, unless the module may run a user's code."""

    hid_python_at: object = None  # the latest change that had been noted when it was last found to

    def _like(self, function: Function, arguments: Sequence[Any]) -> Tensor | None:
        return cast(Any, function).__self__._any_parameter()  # type: ignore[no-any-return]

    def _is_worth_recording(self, function: Function, is_new: bool) -> bool:
        if not cast(Any, function).__self__._hides_python():
            return not is_new
        self.hid_python_at, self.misses, self.skips = changes.last, 0, 0
        if "cache" in debug.topics:
            self._log(function).refused("it may run your own code or a hook, which only rnnx.capture follows")
        return False


def is_small(x: Any) -> bool:
    """Whether an input is worth a replay. In training, a small table's rows are not: a matmul takes the table."""
    if isinstance(x, dict):
        return all(map(is_small, x.values()))
    if active.recorder is not None or (getattr(x, "_lookup", None) is not None and context.grad_enabled):
        return False
    return math.prod(getattr(x, "shape", ())) <= thresholds.AUTO_REPLAY_MAX_ELEMENTS


class _FunctionReplayer(AutoReplayer):
    def _like(self, function: Function, arguments: Sequence[Any]) -> Tensor | None:
        return arguments[0]  # type: ignore[no-any-return]


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    """For a function of a tensor that has no effects, and that puts any arrays beside it on that tensor's device."""
    replayer = _FunctionReplayer()

    @functools.wraps(function)
    def with_keywords(x: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> R:
        return cast(Any, function)(x, *args, **kwargs)  # type: ignore[no-any-return]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not (args and type(args[0]) is Tensor and is_small(args[0])):
            return function(*args, **kwargs)
        return replayer.call(None, with_keywords, (args[0], args[1:], kwargs))  # type: ignore[no-any-return]

    return call


T = TypeVar("T")
_caches: dict[int, dict[type, Any]] = {}  # by their owner's id, so that its copies and pickles leave them out


def cache_of(owner: object, kind: type[T]) -> T:
    """The owner's one instance of a class that holds recordings."""
    own = _caches.get(id(owner))
    if own is None:
        own = _caches[id(owner)] = {}
        weakref.finalize(owner, _caches.pop, id(owner), None)
    found: T = own.get(kind) or own.setdefault(kind, kind())
    return found


def release(owner: object) -> None:
    """Frees the memory that an owner's recordings hold."""
    _caches.get(id(owner), {}).clear()

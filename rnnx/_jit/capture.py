"""`rnnx.capture`."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from rnnx._core import Tensor
from rnnx._core.convert import as_tensor
from rnnx._core.frames import users_level, with_users_line
from rnnx._jit import cache_log, trees
from rnnx._jit.attempt import Entry
from rnnx._jit.models import named_modules
from rnnx._jit.replayer import Function, Replayer
from rnnx.backends import debug, registry
from rnnx.backends.runtime.recording import Refusal
from rnnx.backends.thresholds import host as thresholds

R = TypeVar("R")


class _Captured(Replayer):
    """The recordings of one captured function."""

    kind = "captured function"
    _has_warned = False
    _misses = 0  # since the latest replay
    _replays_at_miss = 0

    def _is_worth_recording(self, function: Function, description: list[Any]) -> bool:
        if self.replays != self._replays_at_miss:
            self._misses, self._replays_at_miss = 0, self.replays
        self._misses += 1
        if self._misses <= thresholds.CAPTURE_MAX_MISSES or self._misses % thresholds.MISSES_PER_RETRY == 0:
            return True
        if self._misses == thresholds.CAPTURE_MAX_MISSES + 1 and (reason := self._what_keeps_changing(description)):
            self._refused(function, Refusal(reason, ()))
        if "cache" in debug.topics:
            self._log(function).refused(cache_log.OVER_BUDGET)
        return False

    def _what_keeps_changing(self, description: list[Any]) -> str | None:
        """The variable or the argument that spoiled the latest recording, if the user can do something about it."""
        if not self._entries or self._entries[0].recording is None:
            return None
        conditions = self._entries[0].conditions
        cure = "keeps changing (pass its values as an array among the arguments)"
        if conditions.description == description:
            name = conditions.python_guards and conditions.python_guards.first_change()
            return f"{name}, which it reads, {cure}" if name else None
        for old, new in zip(conditions.description, description, strict=False):
            if isinstance(new, trees.Opaque) and old != new:
                return f"an argument of type {type(new.value).__name__} {cure}"
        return None

    def _like(self, function: Function, arguments: Sequence[Any]) -> Tensor | None:
        """A parameter of a model that the function names, since that is where the model would put an array itself."""
        modules = named_modules((function, arguments))
        parameters = [found for module in modules if (found := module._any_parameter()) is not None]
        tensors = [data for data in trees.data_in(arguments) if isinstance(data, Tensor)]
        if not tensors and not parameters:
            return None
        device = tensors[0].device if tensors else registry.device()
        on_device = [parameter for parameter in parameters if parameter.device is device]
        return (on_device or tensors or parameters)[0]

    def _plainly(self, function: Function, arguments: Sequence[Any], entry: Entry | None) -> Any:
        arrays: list[Any] = []
        rebuild = trees.template(arguments, lambda value: isinstance(value, np.ndarray), arrays, whole=True)
        like = entry.like if entry else None
        if arrays and not entry:
            like = self._like(function, arguments)
        return trees.call_on_copy(function, arguments, rebuild([as_tensor(array, like) for array in arrays]))

    def _log(self, function: Function) -> cache_log.CacheLog:
        return super()._log(function.function if isinstance(function, _WithKeywords) else function)

    def _named(self, function: Function, arguments: Sequence[Any]) -> dict[str, Any]:
        if not isinstance(function, _WithKeywords):
            return super()._named(function, arguments)
        args, kwargs = arguments
        return {**super()._named(function.function, args), **kwargs}

    def _refused(self, function: Function, refusal: Refusal) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        function = function.function if isinstance(function, _WithKeywords) else function
        frames, code = refusal.frames, getattr(inspect.unwrap(function), "__code__", None)
        if not frames:
            own = [traceback.FrameSummary(code.co_filename, _last_line(code), code.co_name)] if code else []
            frames = [*traceback.extract_stack(), *own]
        name = getattr(function, "__name__", type(function).__name__)
        reason = with_users_line(refusal.reason, frames)
        warnings.warn(f"{name} cannot be replayed, and so runs plainly, because {reason}", stacklevel=users_level())


def _last_line(code: Any) -> int:
    return int(max(line for _, _, line in code.co_lines() if line))


class _WithKeywords(NamedTuple):
    function: Function

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.function(*args, **kwargs)


def _call(replayer: Replayer, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        return replayer.call((function, "with keywords"), cast(Function, _WithKeywords(function)), (args, kwargs))
    return replayer.call(function, function, args)


class _CapturedFunction(functools.partial[Any]):
    """Like the function that it stands for, it can be a method, and can be copied and pickled."""

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = vars(self).get("__qualname__", "")
        is_a_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_a_global else (capture, (self.args[1],))


def capture(function: Callable[..., R]) -> Callable[..., R]:
    """A function with the same results and effects, whose later calls replay its work on the device, without Python.

        step = rnnx.capture(model.step)
        with rnnx.no_grad():
            for frame in frames:
                y, state = step(frame, state)

    Arguments and results are tensors, NumPy arrays, numbers, None, and tuples, lists and dicts of them. Arrays reach
    the function as tensors. Another shape, dtype, number or grad mode records again, and so does a change to anything
    that the function read: a module, a global, a closure's variable, a setting. A function with an effect on Python,
    such as a `print`, an `append` or a draw from a NumPy generator, runs plainly, and warns once.
    """
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"capture takes a function, a method or a module, as in capture(model.step); got {function!r}.")
    return functools.update_wrapper(_CapturedFunction(_call, _Captured(), function), function, updated=())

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
from rnnx._core.context import changes
from rnnx._core.convert import as_tensor
from rnnx._core.frames import users_level, with_users_line
from rnnx._jit import cache_log, trees
from rnnx._jit.calls import data_in
from rnnx._jit.models import named_modules
from rnnx._jit.replayer import Entry, Function, Replayer
from rnnx.backends import registry
from rnnx.backends.runtime.recording import Refusal
from rnnx.backends.thresholds import host as thresholds

R = TypeVar("R")


class _Captured(Replayer):
    """The recordings of one captured function."""

    kind = "captured function"
    _has_warned = False
    _steady_like: tuple[Tensor | None, object, int] = (
        None,
        None,
        0,
    )  # with the latest change, and how often it was found

    def _like(self, function: Function, arguments: Sequence[Any]) -> Tensor | None:
        """A parameter of a model that the function names, since that is where the model would put an array itself."""
        modules = named_modules((function, arguments))
        parameters = [found for module in modules if (found := module._any_parameter()) is not None]
        tensors = [data for data in data_in(arguments) if isinstance(data, Tensor)]
        if not tensors and not parameters:
            return None
        device = tensors[0].device if tensors else registry.device()
        on_device = [parameter for parameter in parameters if parameter.device is device]
        return (on_device or tensors or parameters)[0]

    def _like_after_a_miss(self, function: Function, arguments: Sequence[Any]) -> Tensor | None:
        """The search for a model is slow, so a function that keeps missing repeats it only now and then."""
        before, change, count = self._steady_like
        if self.skips and count >= thresholds.MISSES_BEFORE_PAUSING and change is changes.last:
            return before
        like = self._like(function, arguments)
        self._steady_like = like if type(like) is not Tensor else None, changes.last, count + 1 if like is before else 0
        return like

    def _plainly(self, function: Function, arguments: Sequence[Any], entry: Entry | None) -> Any:
        if not trees.holds_array(arguments):
            return function(*arguments)
        like = entry.like if entry else self._like_after_a_miss(function, arguments)
        given = [as_tensor(value, like) if isinstance(value, np.ndarray) else value for value in arguments]
        if not trees.holds_array(given):
            return function(*given)
        arrays: list[Any] = []
        rebuild = trees.template(given, lambda value: isinstance(value, np.ndarray), arrays, whole=True)
        return trees.call_on_copy(function, given, rebuild([as_tensor(array, like) for array in arrays]))

    def _subject(self, function: Function) -> str:
        return super()._subject(function.function if isinstance(function, _WithKeywords) else function)

    def _summary(self, function: Function, arguments: Sequence[Any]) -> cache_log.Summary:
        if not isinstance(function, _WithKeywords):
            return super()._summary(function, arguments)
        args, kwargs = arguments
        return cache_log.summarise({**cache_log.named_arguments(function.function, args), **kwargs})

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

    Arguments and results are tensors, NumPy arrays, numbers, None, and tuples, lists and dicts of them. Arrays reach
    the function as tensors. Steps, batch, lengths, masks and resets may differ from call to call. Another dtype, number
    or grad mode records again. So does a change to anything that the function's own code read: a size, a module, a
    global, a closure's variable, a setting. A function with an effect on Python, such as a `print`, an `append` or a
    draw from a NumPy generator, runs plainly, and warns once.

    Args:
        function: Any callable, such as a model's `step` or a whole training step.

    Returns:
        The captured function, which takes the same arguments.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        step, state = rnnx.capture(nn.GRU(3, 8).step), None
        with rnnx.no_grad():
            for frame in rnnx.randn(10, 1, 3):
                y, state = step(frame, state)
        assert y.shape == (1, 8)
        ```
    """
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"capture takes a function, a method or a module, as in capture(model.step); got {function!r}.")
    return functools.update_wrapper(_CapturedFunction(_call, _Captured(), function), function, updated=())

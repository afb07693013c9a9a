"""Settings that hold for a `with` block, or while a decorated function runs."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from rnnx.backends.runtime.interrupts import compiled_exit

F = TypeVar("F", bound=Callable[..., Any])


class setting:  # noqa: N801 (used like a function; a class is several times quicker than a generator)
    """Sets an attribute inside a `with` block. Ctrl-C cannot leave it set."""

    __slots__ = ("__exit__", "_name", "_owner", "_value")
    __exit__: Callable[..., None]

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self.__exit__ = compiled_exit(functools.partial(setattr, owner, name, getattr(owner, name)))

    def __enter__(self) -> None:
        try:
            setattr(self._owner, self._name, self._value)
        except BaseException:
            self.__exit__()
            raise


class _Exit:
    """A scope's `__exit__`. A `with` statement looks it up before it enters."""

    def __get__(self, scope: Scope | None, kind: object = None) -> Callable[..., None]:
        if scope is None:  # as ExitStack asks
            return lambda scope, *error: scope.__exit__(*error)
        return compiled_exit(map(scope._put, iter(scope._outside.values.pop, _Exit)).__next__)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.values: list[Any] = []


class Scope:
    """One instance may be entered again, inside itself and by several threads.

    `get` and `put` read and make the setting. `put` is compiled, so that Ctrl-C cannot come between it and the block.
    """

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object], value: Callable[[], Any]) -> None:
        self._get, self._put, self._value = get, put, value
        self._outside = _Stack()  # what to go back to

    def __enter__(self) -> Any:
        before, value, outside = self._get(), self._value(), self._outside.values
        try:
            self._put(value)
            outside += [before]
        except BaseException:
            self._put(before)
            raise
        return value

    __exit__ = _Exit()

    def _resumed(self, body: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A generator's body runs when it is resumed, not when it is called. Between resumptions the setting is off."""
        resume: Callable[[Any], Any] = body.send
        value: Any = None
        while True:
            try:
                with self:
                    item = resume(value)
            except StopIteration as end:
                return end.value
            try:
                resume, value = body.send, (yield item)
            except BaseException as error:  # GeneratorExit too, which so reaches the body's `finally`
                resume, value = body.throw, error

    def __call__(self, function: F) -> F:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from self._resumed(function(*args, **kwargs)))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await _Awaitable(self._resumed(function(*args, **kwargs).__await__()))

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
            body, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield await _Awaitable(self._resumed(body.asend(sent)))
            except StopAsyncIteration:
                return
            finally:
                await _Awaitable(self._resumed(body.aclose()))

        kinds = {
            inspect.isgeneratorfunction: generator,
            inspect.iscoroutinefunction: coroutine,
            inspect.isasyncgenfunction: async_generator,
        }
        wrapper = next((own for is_kind, own in kinds.items() if is_kind(function)), plain)
        return cast(F, functools.wraps(function)(wrapper))


class _Awaitable:
    def __init__(self, steps: Generator[Any, Any, Any]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._steps

"""Follows the current thread's Python, instruction by instruction, for any number of nested observers."""

from __future__ import annotations

import gc
import inspect
import platform
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from rnnx._observe import calls, monitoring
from rnnx._observe.guards import CONTAINERS
from rnnx._observe.instructions import decoded
from rnnx._observe.libraries import Origin, origin_of
from rnnx._observe.locations import Location
from rnnx._observe.observer import Observer
from rnnx._observe.stack import Stack, is_readable, own_cells

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_FINALIZERS = {"weakref": ("remove", "__call__"), "_weakrefset": ("_remove",)}


class _Thread(threading.local):
    observers: tuple[Observer, ...] = ()  # the innermost first
    is_sealed = False  # inside code of which nothing is followed
    is_collecting = False  # garbage, whose finalizers are no part of the observed code


_thread = _Thread()


def _trace_function(function: F) -> F:
    """Python 3.10 copies a frame's variables before it calls a trace function, and writes them back afterwards. That
    would undo what another thread has set meanwhile, so the copy is made anew as the very last thing."""

    def refreshing(*arguments: Any) -> Any:
        frame = arguments[-3]
        try:
            return function(*arguments)
        finally:
            frame.f_locals  # noqa: B018

    return cast(F, refreshing) if sys.version_info < (3, 11) else function


class _Frame:
    """The trace function of one frame that is followed."""

    def __init__(self, frame: types.FrameType, origin: Origin) -> None:
        code = frame.f_code
        self._observers, self._stack, self._instructions = _thread.observers, Stack(frame), decoded(code)
        self._is_users = origin is Origin.USER and not frame.f_globals.get("__name__", "").startswith("torch.")
        caller = getattr(frame.f_back, "f_trace", None)
        is_setter = code.co_name == "__setattr__" and frame.f_globals.get("__name__") == "torch.nn.modules.module"
        self._is_storing: bool = is_setter or (type(caller) is _Frame and caller._is_storing and not self._is_users)
        self._own = list(own_cells(code))  # with the dict of keywords, the variables that each call makes
        if code.co_flags & inspect.CO_VARKEYWORDS:
            self._own.append(code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS))

    @_trace_function
    def __call__(self, frame: types.FrameType, event: str, value: Any) -> None:
        if event == "opcode":
            self.instruction(frame, frame.f_lasti)
        elif event == "return":
            frame.f_trace = None  # a generator may be resumed after its observers have gone
            for observer in self._observers if _may_be_read_unseen(frame, value) else ():
                calls.use(observer, value, as_data=True)

    def instruction(self, frame: types.FrameType, offset: int) -> None:
        found = self._instructions.get(offset)
        if found is None:
            return
        stack, made = self._stack, []
        if self._own:  # only now, since a frame makes its cells after it has started
            made, self._own = [stack.variable(index) for index in self._own], []
        stack.offset = offset
        if found.takes_result:
            made += stack.unshared_top()

        for observer in self._observers:
            for value in made:
                observer.note_new(value)
            observer.settle()
            if found.act is not None:
                observer.is_storing = self._is_storing
                if self._is_users:
                    observer.line = frame.f_code, frame.f_lineno
                try:
                    found.act(observer, frame, stack)
                except Exception as error:  # most likely the instruction is about to raise it too
                    observer.act(f"it does something that raises {type(error).__name__}")


def _may_be_read_unseen(frame: types.FrameType, value: Any) -> bool:
    """Of what a frame returns or yields. Compiled code, such as `sum`, may stand between it and its caller."""
    if not isinstance(value, (tuple, *CONTAINERS)):
        return isinstance(value, np.ndarray)
    return type(getattr(frame.f_back, "f_trace", None)) is not _Frame or bool(
        frame.f_code.co_flags & inspect.CO_GENERATOR
    )


@_trace_function
def _unseal(frame: types.FrameType, event: str, value: Any) -> Any:
    if event == "return":
        _thread.is_sealed = False
    return _unseal


def _is_interruption(frame: types.FrameType) -> bool:
    """A finalizer or a signal's handler runs in the middle of other code, of which it is no part."""
    code = frame.f_code
    if code.co_name == "__del__" or code.co_name in _FINALIZERS.get(frame.f_globals.get("__name__", ""), ()):
        return True
    stack = Stack(frame)
    given = [stack.variable(index) for index in range(min(code.co_nlocals, 3))]
    arguments = [part for value in given for part in (value[:3] if type(value) is tuple else [value])]
    return any(argument is frame.f_back for argument in arguments)


def _note_construction(frame: types.FrameType) -> None:
    """A class has made the first argument of `__init__`, unless the user's code calls that itself."""
    made = Stack(frame).variable(0)
    if isinstance(made, types.CellType):
        made = made.cell_contents
    if frame.f_back is None or "__init__" not in frame.f_back.f_code.co_names:
        for observer in _thread.observers:
            observer.note_new(made)


@_trace_function
def _on_call(frame: types.FrameType, event: str, value: Any) -> Any:
    if _thread.is_sealed or _thread.is_collecting:
        return None
    origin = origin_of(frame.f_globals)
    if not is_readable():
        for observer in _thread.observers if origin is Origin.USER else ():
            observer.act(f"rnnx cannot tell what it does under Python {platform.python_version()}")
        return None
    if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount and origin is not Origin.SEALED:
        _note_construction(frame)
    if origin is Origin.TRUSTED:
        return None
    if origin is Origin.LIBRARY and type(getattr(frame.f_back, "f_trace", None)) is not _Frame:
        return None
    frame.f_trace_lines = False
    if origin is Origin.SEALED or _is_interruption(frame) or _is_seeding(frame):
        _thread.is_sealed = True
        return _unseal
    frame.f_trace = followed = _Frame(frame, origin)
    monitoring.follow(frame)
    return followed


def _is_seeding(frame: types.FrameType) -> bool:
    """NumPy's generators take entropy even when they are given a seed. `calls` has seen whether they were."""
    return frame.f_code.co_name == "getrandbits" and frame.f_globals.get("__name__") == "random"


def _before_collection(phase: str, info: object) -> None:
    """The first of the collector's callbacks. Neither finalisers nor the other callbacks, as JAX's, are followed."""
    _thread.is_collecting = True


def _after_collection(phase: str, info: object) -> None:
    _thread.is_collecting = phase == "start"


def observed(observer: Observer, function: Callable[..., R], arguments: Sequence[Any] = ()) -> R:
    """`function(*arguments)`. Whatever an observer raises comes out of the instruction that it was told of."""
    outer, previous, was_sealed = _thread.observers, sys.gettrace(), _thread.is_sealed
    try:
        _thread.observers, _thread.is_sealed, _thread.is_collecting = (observer, *outer), False, False
        gc.callbacks.append(_after_collection)
        gc.callbacks.insert(0, _before_collection)
        monitoring.start()
        sys.settrace(_on_call)
        result = function(*arguments)
        if sys.gettrace() is not _on_call:
            observer.act("it stops Python's tracing, as a debugger does")
        return result
    finally:
        _thread.observers, _thread.is_sealed = outer, was_sealed
        sys.settrace(previous)
        gc.callbacks.remove(_before_collection)
        gc.callbacks.remove(_after_collection)
        if not outer:
            monitoring.stop()


def note_made(value: Any) -> None:
    """rnnx has made this container for the user's code, which may therefore change it."""
    for observer in _thread.observers:
        observer.note_new(value)


def note_write(location: Location, value: Any) -> None:
    """rnnx is about to store a value on behalf of the user's code."""
    for observer in _thread.observers:
        observer.write(location, value, "sets")


def note_module_write(module: Any, name: str, value: Any) -> None:
    """A module reports each attribute that is about to be set, by the user's code or by rnnx's."""
    for observer in () if _thread.is_sealed else _thread.observers:
        calls.set_attribute(observer, module, name, value, is_reported=True)

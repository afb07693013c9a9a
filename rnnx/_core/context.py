"""What the current thread is doing: whether it records gradients, and whether it is inside a cell."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from rnnx.backends.runtime import recording
from rnnx.backends.runtime.scopes import Scope
from rnnx.backends.runtime.scopes import setting as setting

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from rnnx._core.tensor import Tensor
    from rnnx.backends.array import Array, DType, Shape, Storage
    from rnnx.backends.device import Device

P = ParamSpec("P")
R = TypeVar("R")


class CellScope(Protocol):
    """Surrounds a cell's `forward`, as it is traced or run step by step."""

    batch: int
    dtype: DType
    device: Device

    def uniform(self, shape: Shape, dtype: DType, of: Tensor | None = None) -> Tensor:
        """Noise in [0, 1) that is new at each step. Dropout names the tensor that it is `of`."""

    def locked_uniform(self, of: Tensor, owner: object) -> Tensor:
        """Noise like `of`, which the module `owner` draws once for the call."""

    def live_rows(self) -> Tensor | None:
        """In a call with padding, which of the rows that this step was given are live. A trace sees only live ones."""

    def note_function(self, function: Any, ctx: Any, outputs: Sequence[Array]) -> None:
        """A `Function` has been applied to tensors with values. Its backward pass must get each step's gradient."""

    def side_effect(self, what: str) -> None:
        """The cell is about to do something that must happen at every step."""


class _Context(threading.local):
    grad_enabled = True
    cell: CellScope | None = None
    before_write: Callable[[Array], None] | None = None  # told of each array that is about to be written in place
    in_hook = False  # while a forward hook runs
    replays = True  # off while `explain` has to see a call's Python run


context = _Context()


class Watcher(Protocol):
    """Follows a function while it is being recorded: see rnnx/_jit/watcher.py."""

    def note_use(self, tensor: Tensor) -> None: ...
    def note_operation(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None: ...
    def note_node(self, serial: int) -> None: ...
    def note_write(self, owner: Any, name: str) -> None: ...
    def pass_on_write(self, storage: Storage) -> None: ...
    def allows_read(self, array: Array, values: NDArray[Any]) -> bool: ...
    def note_structure(self, tensor: Tensor, stays_symbolic: bool) -> Any: ...
    def gradient(self, tensor: Tensor) -> Any: ...
    def attribute(self, module: Any, name: str) -> Any: ...


def watcher() -> Watcher | None:
    recorder = recording.active.recorder
    return None if recorder is None else recorder.watcher


class _Changes:
    """Notes any change to a module's attributes or a tensor's flags. Until one comes, a replay need not check those."""

    last = object()

    def note(self) -> None:
        self.last = object()


changes = _Changes()


_get_grad_mode = functools.partial(getattr, context, "grad_enabled")
_set_grad_mode = functools.partial(setattr, context, "grad_enabled")
_NO_GRAD = Scope(_get_grad_mode, _set_grad_mode, lambda: False)
_ENABLE_GRAD = Scope(_get_grad_mode, _set_grad_mode, lambda: True)


@overload
def no_grad() -> Scope: ...
@overload
def no_grad(function: Callable[P, R], /) -> Callable[P, R]: ...
def no_grad(function: Any = None, /) -> Any:
    """Record no gradients inside a `with` block, or in a decorated function, generator or coroutine.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        with rnnx.no_grad():
            assert not nn.Linear(3, 8)(rnnx.ones(3)).requires_grad
        ```
    """
    return _NO_GRAD if function is None else _NO_GRAD(function)


@overload
def enable_grad() -> Scope: ...
@overload
def enable_grad(function: Callable[P, R], /) -> Callable[P, R]: ...
def enable_grad(function: Any = None, /) -> Any:
    """Record gradients again inside `no_grad`, and used as that is.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        with rnnx.no_grad(), rnnx.enable_grad():
            assert nn.Linear(3, 8)(rnnx.ones(3)).requires_grad
        ```
    """
    return _ENABLE_GRAD if function is None else _ENABLE_GRAD(function)


def side_effect(what: str) -> None:
    if context.cell is not None:
        context.cell.side_effect(what)


def traceable(primitive: Callable[P, R]) -> Callable[P, R]:
    """Hand a call with a symbolic argument to the method of the same name on that argument's trace."""
    name = primitive.__name__

    @functools.wraps(primitive)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        for argument in args:
            trace: Any = getattr(argument, "_trace", None)
            if trace is not None:
                result: R = getattr(trace, name)(*args, **kwargs)
                return result
        return primitive(*args, **kwargs)

    return dispatch


def traced_as(spelling: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Hand a call with a symbolic argument to `spelling`, which computes the same in traceable primitives."""

    def decorate(operation: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(operation)
        def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
            symbolic = any(getattr(argument, "_trace", None) is not None for argument in args)
            return (spelling if symbolic else operation)(*args, **kwargs)

        return dispatch

    return decorate

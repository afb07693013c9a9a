"""A `torch.autograd.Function` inside a cell, as an `rnnx.Function`."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.overrides import handle_torch_function

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._core.context import context, setting
from rnnx._ops.function import Function, FunctionContext
from rnnx.interop._torch.proxy import Proxy


class Translation(Protocol):
    """What this module needs of the `Translator`, which is a mode that a `with` block turns on."""

    in_function: bool

    def proxy(self, value: Any) -> Any: ...
    def ours(self, value: Any) -> Any: ...
    def __enter__(self) -> object: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...


# PyTorch tells nobody of `apply`, and a user's code may have bound it long ago. But it ends in `super().apply`.
_BASE: Any = torch.autograd.Function.__mro__[1]
_lock = threading.Lock()
_traces = 0


class _Thread(threading.local):
    is_tracing = False


_thread = _Thread()


def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, torch.Tensor)]
    has_proxy = any(isinstance(tensor, Proxy) for tensor in tensors)
    if has_proxy or (_thread.is_tracing and torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        placed = inspect.signature(cls.forward).bind(None, *args, **kwargs).args[1:] if kwargs else args
        if has_proxy:
            return handle_torch_function(apply, (), cls, *placed)
        handle_torch_function(check_linear, (), cls, *placed)
    return super(_BASE, cls).apply(*args, **kwargs)


@contextlib.contextmanager
def noticed() -> Iterator[None]:
    """While any thread is inside, a Function of proxy tensors reaches its translator. The last restores PyTorch."""
    global _traces
    with _lock:
        if not _traces:
            _BASE.apply = classmethod(apply)
        _traces += 1
    try:
        with setting(_thread, "is_tracing", True):
            yield
    finally:
        with _lock:
            _traces -= 1
            if not _traces:
                del _BASE.apply


class _Context:
    """The `ctx` that the user's two methods share."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.constants: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = self.saved_variables = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """There is no forward mode."""

    def set_materialize_grads(self, value: bool) -> None:
        """Zeros serve wherever None would."""

    def mark_non_differentiable(self, *outputs: Any) -> None:
        self.constants = outputs

    def mark_dirty(self, *inputs: Any) -> None:
        raise Untraceable("its autograd.Function writes to an input")


def _summed_to(gradient: Any, argument: Any) -> Any:
    """PyTorch sums a gradient over the axes along which its argument would be broadcast."""
    if not (isinstance(gradient, Tensor) and isinstance(argument, torch.Tensor)) or gradient.ndim < argument.ndim:
        return gradient
    added = gradient.ndim - argument.ndim
    sizes = enumerate((*[1] * added, *argument.shape))
    axes = [axis for axis, size in sizes if size == 1 and gradient.shape[axis] != 1]
    total = gradient.sum(axes, keepdim=True) if axes else gradient
    return total.reshape(total.shape[added:])


@contextlib.contextmanager
def _inside(translator: Translation) -> Iterator[None]:
    with noticed(), torch.no_grad(), setting(translator, "in_function", True), translator:
        yield


def _forward(translator: Translation, cls: Any, ctx: _Context, given: Sequence[Any]) -> Any:
    with _inside(translator):
        if cls.setup_context is _BASE.setup_context:
            result = cls.forward(ctx, *given)
        else:
            result = cls.forward(*given)
            cls.setup_context(ctx, tuple(given), result)
    values = (*given, *(result if isinstance(result, tuple) else [result]))
    if any(isinstance(value, torch.Tensor) and value.is_complex() for value in values):
        raise Untraceable("its autograd.Function takes or returns a complex tensor")
    return result


def _backward(translator: Translation, cls: Any, ctx: _Context, gradients: Sequence[Tensor]) -> tuple[Any, ...]:
    given = [translator.proxy(gradient) for gradient in gradients]
    method = cls.vjp if cls.backward is _BASE.backward else cls.backward
    with _inside(translator):
        result = method(ctx, *given)
    return tuple(map(translator.ours, result if isinstance(result, tuple) else (result,)))


def check_linear(translator: Translation, cls: Any, *args: Any) -> None:
    """PyTorch applies a Function of parameters once for all the steps, so its backward gets their gradients' sum.

    `translator` is a spare one, since this only looks at the Function.
    """
    if cls.__module__ == "torch.nn.modules._functions":
        raise Untraceable("it calls a module that has a backward hook, which must see each step")
    ctx = _Context(tuple(getattr(argument, "requires_grad", False) for argument in args))
    result = _forward(translator, cls, ctx, args)
    outputs = [translator.ours(y)._array for y in (result if isinstance(result, tuple) else [result])]

    def backward(_: Any, *gradients: Tensor) -> Any:
        return _backward(translator, cls, ctx, gradients)[: len(args)]

    assert context.cell is not None
    function = type(cls.__name__, (Function,), {"backward": staticmethod(backward)})
    context.cell.note_function(function, FunctionContext(ctx.needs_input_grad), outputs)


def translated(translator: Translation, cls: Any, *args: Any) -> Any:
    ctx = _Context(tuple(isinstance(a, Proxy) or getattr(a, "requires_grad", False) for a in args))
    constant: list[bool] = []

    def forward(_: Any, *values: Any) -> Any:
        given = [translator.proxy(v) if isinstance(a, Proxy) else a for a, v in zip(args, values, strict=True)]
        result = _forward(translator, cls, ctx, given)
        if any(isinstance(value, Proxy) and value.memory.writes for value in given):
            ctx.mark_dirty()
        outputs = result if isinstance(result, tuple) else [result]
        constant[:] = [any(output is marked for marked in ctx.constants) for output in outputs]
        return tuple(map(translator.ours, result)) if isinstance(result, tuple) else translator.ours(result)

    def backward(_: Any, *gradients: Tensor) -> Any:
        found = _backward(translator, cls, ctx, gradients)
        if len(found) < len(args) or any(extra is not None for extra in found[len(args) :]):
            return found
        return tuple(map(_summed_to, found, args))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(cls.__name__, (Function,), methods)
    values = [translator.ours(a) if isinstance(a, torch.Tensor) else a for a in args]
    with setting(context, "grad_enabled", torch.is_grad_enabled()):
        result = function.apply(*values)
    outputs = result if isinstance(result, tuple) else [result]
    outputs = [translator.proxy(y.detach() if fixed else y) for y, fixed in zip(outputs, constant, strict=True)]
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]

"""Methods that write in place. They do it as `copy_` does, and so refuse a value whose gradient would be lost."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rnnx._core.context import context, no_grad, side_effect
from rnnx._core.convert import as_tensor, is_number
from rnnx._core.tensor import Own, Tensor
from rnnx._core.transfer import refuse_losing_gradient
from rnnx._ops.creation import full
from rnnx._ops.pointwise import apply
from rnnx._ops.sampling import rand_like, randn_like
from rnnx.backends.errors import DTypeError

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

_buffers: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # of all modules, by id


def fill_(x: Own, value: TensorLike) -> Own:
    """Write one value everywhere."""
    side_effect("it writes a tensor in place")
    refuse_losing_gradient(x, value)
    return x.copy_(full((), value, dtype=x.dtype, device=x.device))


def zero_(x: Own) -> Own:
    """Write zeros."""
    return fill_(x, 0)


def uniform_(x: Own, a: float = 0.0, b: float = 1.0) -> Own:
    """Write numbers that are uniform between a and b."""
    if a > b:
        raise ValueError(f"uniform_ needs a <= b; got {a} and {b}.")
    return x.copy_(rand_like(x) * (b - a) + a)


def normal_(x: Own, mean: float = 0.0, std: float = 1.0) -> Own:
    """Write normal numbers."""
    if std < 0:
        raise ValueError(f"normal_ needs a std of 0 or more; got {std}.")
    return x.copy_(randn_like(x) * std + mean)


def _write_result(x: Own, result: Tensor, what: str) -> Own:
    if result.dtype.kind != x.dtype.kind:
        raise DTypeError(f"{what} cannot write a result of {result.dtype} into {x.dtype}. Convert the tensor first.")
    return x.copy_(result)


def _combine(x: Own, op: str, other: TensorLike) -> Own:
    side_effect("it writes a tensor in place")
    if x._origin is not None:  # what was computed is a part of the value that is written
        refuse_losing_gradient(x, x)
    refuse_losing_gradient(x, other)
    with no_grad():
        result: Tensor = apply(op, x, other)
    return _write_result(x, result, f"{op}_")


def add_(x: Own, other: TensorLike, *, alpha: float = 1) -> Own:
    """Write x + alpha * other."""
    if alpha != 1:
        side_effect("it writes a tensor in place")
        refuse_losing_gradient(x, other)
        with no_grad():
            other = alpha * (other if is_number(other) else as_tensor(other, x))
    return _combine(x, "add", other)


def mul_(x: Own, other: TensorLike) -> Own:
    """Write x * other."""
    return _combine(x, "mul", other)


def note_buffer(x: Tensor) -> None:
    """A module has it as a buffer."""
    _buffers[id(x)] = x


def augmented(operator: Callable[[Any, Any], Any], sign: str) -> Callable[[Tensor, Any], Any]:
    """Under no_grad, `p -= step` writes to a parameter or a buffer. Anywhere else it makes a new tensor."""

    def method(x: Tensor, other: Any) -> Any:
        result = operator(x, other)
        if context.grad_enabled or not (x._is_parameter or id(x) in _buffers) or not isinstance(result, Tensor):
            return result
        if result.shape == x.shape and sign in ("*", "/"):  # scaling all a module's buffers rounds its counts
            return x.copy_(result)
        if result.shape == x.shape:
            return _write_result(x, result, f"{sign}=")
        warnings.warn(
            f"A parameter or buffer of shape {x.shape} cannot hold a result of shape {result.shape}, so it is "
            f"unchanged and this makes a new tensor. If that is meant, write y = p {sign} x.",
            stacklevel=2,
        )
        return result

    return method

"""Pointwise operations. Each is a row of `FUNCTIONS`, in backends/ir/functions.py."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from rnnx._core import compute
from rnnx._core.autograd import record_many, wants_gradient
from rnnx._core.context import context, traceable
from rnnx._core.convert import NUMBERS, as_tensor, as_tensors, broadcast_shapes, promote
from rnnx._core.tensor import Tensor
from rnnx.backends.array import BOOL, FLOAT32, INT32, INT64, Array, DType, Shape
from rnnx.backends.device import Operand
from rnnx.backends.ir.expr import Program, arg, arguments_read, call
from rnnx.backends.ir.functions import FUNCTIONS
from rnnx.backends.thresholds import host as thresholds

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

_INT32_END = 2**31
_SIGNED = ("sub", "neg", "abs", "relu", "floor_divide", "remainder", "fmod")  # these make no sense on booleans


def dtypes(op: str, operands: Sequence[Any]) -> tuple[DType, DType]:
    """The dtype in which `op` computes, and its result's. As in PyTorch, a number never widens a float."""
    values = operands[1:] if op == "where" else operands
    dtype = promote([BOOL, *(x.dtype for x in values if not isinstance(x, NUMBERS))])
    if dtype.kind != "f":
        numbers: list[Any] = [x for x in values if isinstance(x, NUMBERS) and not isinstance(x, (bool, np.bool_))]
        if FUNCTIONS[op].result == "float" or any(isinstance(x, (float, np.floating)) for x in numbers):
            dtype = FLOAT32
        elif (dtype == BOOL and (numbers or op in _SIGNED)) or (
            dtype == INT32 and any(abs(x) >= _INT32_END for x in numbers)
        ):
            dtype = INT64
    return dtype, BOOL if FUNCTIONS[op].result == "bool" else dtype


@functools.cache
def _forward(op: str, count: int) -> Program:
    return (call(op, *map(arg, range(count))),)


@functools.cache
def _gradients(op: str, wanted: tuple[bool, ...]) -> tuple[list[int | None], Program, set[int]]:
    """A program over (gradient, output, *operands), the arguments that it reads, and where each operand's
    gradient is: 0 for the output's own, i + 1 for the program's output i, or None."""
    rule = FUNCTIONS[op].gradient
    assert rule is not None
    parts = rule(*map(arg, range(len(wanted) + 2)))
    kept = [part if want else None for part, want in zip(parts, wanted, strict=True)]
    distinct = list(dict.fromkeys([arg(0), *(part for part in kept if part is not None)]))
    program = tuple(distinct[1:])
    return [None if part is None else distinct.index(part) for part in kept], program, arguments_read(program)


class _Plan(NamedTuple):
    """All that follows from an operation and its operands' shapes and dtypes."""

    program: Program
    shape: Shape
    dtype: DType
    result: DType
    gradients: Program | None = None  # over (gradient, output, *operands)
    unread: Sequence[int] = ()  # among (output, *operands): what `gradients` does not read need not be kept
    targets: Sequence[tuple[int | None, Shape, DType]] = ()  # each tensor's gradient's index, its shape and its dtype


_plans: dict[tuple[Any, ...], _Plan] = {}


def _plan(op: str, operands: Sequence[Any]) -> _Plan:
    shape = broadcast_shapes([x.shape for x in operands if not isinstance(x, NUMBERS)], op)
    plan = _Plan(_forward(op, len(operands)), shape, *dtypes(op, operands))
    wanted = tuple(not isinstance(x, NUMBERS) and wants_gradient(x) for x in operands)
    if not any(wanted) or FUNCTIONS[op].gradient is None:
        return plan
    indices, program, read = _gradients(op, wanted)
    targets = [(index, x.shape, x.dtype) for index, x in zip(indices, operands, strict=True) if isinstance(x, Tensor)]
    unread = [i for i in range(len(operands) + 1) if i + 1 not in read]
    return plan._replace(gradients=program, unread=unread, targets=targets)


def _backward(plan: _Plan, saved: list[Operand], g: Array) -> list[Array | None]:
    results = [g, *compute.run(plan.gradients, [g, *saved], g.shape, g.dtype)] if plan.gradients else [g]
    parts: list[Array | None] = []
    for index, shape, dtype in plan.targets:
        parts.append(None if index is None else compute.cast(compute.sum_to(results[index], shape), dtype))
    return parts


@traceable
def pointwise(op: str, *operands: Any) -> Tensor:
    """The primitive. Operands are tensors on one device, and numbers. On small tensors its time is all Python."""
    tensors, arrays, signature = [], list[Operand](), list[Any]((op, context.grad_enabled))
    for x in operands:
        if isinstance(x, Tensor):
            tensors.append(x)
            arrays.append(array := x._array)
            signature += (array.shape, array.dtype, x._requires_grad)
        else:
            arrays.append(x)
            signature += (type(x), -_INT32_END < x < _INT32_END)
    if (plan := _plans.get(key := tuple(signature))) is None:
        if len(_plans) >= thresholds.MAX_POINTWISE_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(op, operands)
    outputs = compute.run(plan.program, arrays, plan.shape, plan.dtype, plan.result)
    if plan.gradients is None:
        return record_many(outputs, tensors, None)[0]
    saved = [*outputs, *arrays]
    for index in plan.unread:
        saved[index] = 0
    return record_many(outputs, tensors, functools.partial(_backward, plan, saved))[0]


_eagerly: Callable[..., Tensor] = inspect.unwrap(pointwise)


def _are_ready(values: Sequence[Any]) -> bool:
    """Whether they are tensors with values, on one device, and Python's own numbers."""
    device = None
    for x in values:
        if isinstance(x, Tensor) and x._trace is None:
            if device is not None and x._array.storage.device is not device:
                return False
            device = x._array.storage.device
        elif type(x) is not float and type(x) is not int:
            return False
    return device is not None


def apply(op: str, *values: TensorLike) -> Tensor:
    if _are_ready(values):
        return _eagerly(op, *values)
    trace = getattr(values[0], "_trace", None) or getattr(values[-1], "_trace", None)
    traced: Tensor | None = trace and trace.plain_pointwise(op, values)
    if traced is not None:
        return traced
    operands = as_tensors(values, op, keep_numbers=True)
    if all(isinstance(x, NUMBERS) for x in operands):
        operands = as_tensors(values, op)
    return pointwise(op, *operands)


def power(x: TensorLike, exponent: TensorLike) -> Tensor:
    """x to the power of `exponent`. Common exponents take a shortcut, which also keeps integers exact.

    As `torch.pow`. Integers give floats, unless the exponent is a Python integer that is not negative.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.pow(x, 2).tolist() == [1.0, 4.0, 9.0]
        ```
    """
    if isinstance(exponent, NUMBERS) and not isinstance(x, NUMBERS):
        (base,) = as_tensors([x], "pow")
        exact = base.dtype.kind != "f" and isinstance(exponent, (int, np.integer)) and exponent >= 0
        if exact or (base.dtype.kind == "f" and exponent in (2, 3, 4)):
            return _whole_power(base, int(exponent))
        if exponent in (0.5, -0.5):
            return sqrt(base) if exponent > 0 else apply("div", 1, sqrt(base))
    return apply("pow", x, exponent)


def divided(op: str, a: TensorLike, b: TensorLike) -> Tensor:
    """`//` or `%`, by Python's rules. Integers in a tensor that are zero give zero, as in NumPy."""
    if isinstance(b, (int, np.integer)) and not b and as_tensor(a).dtype.kind != "f":
        raise ZeroDivisionError("Integers cannot be divided by zero.")
    return apply(op, a, b)


def _whole_power(x: Tensor, n: int) -> Tensor:
    if n < 2:
        return x * n + (1 - n)
    half = x if n < 4 else _whole_power(x, n // 2)
    return half * half * x if n % 2 else half * half


def _public_function(op: str) -> Callable[..., Tensor]:
    def unary(x: TensorLike) -> Tensor:
        return apply(op, x)

    def binary(a: TensorLike, b: TensorLike) -> Tensor:
        return apply(op, a, b)

    row = FUNCTIONS[op]
    function = binary if "{1}" in row.source else unary
    function.__name__ = function.__qualname__ = op
    shapes = "The operands broadcast" if function is binary else "The result has the shape of x"
    operands = "[0.5, 2.0], 1.0" if function is binary else "[0.5, 2.0]"
    example = f"Example:\n    ```python\n    import rnnx\n\n    print(rnnx.{op}({operands}))\n    ```"
    function.__doc__ = f"{row.doc}\n\nElementwise, as `torch.{op}`. {shapes}.\n\n{example}"
    return function


# Each of these becomes `rnnx.NAME` and `Tensor.NAME`, and stands for `torch.NAME` in a fused PyTorch cell.
PUBLIC = {op: _public_function(op) for op, row in FUNCTIONS.items() if row.doc is not None}


class _Unary(Protocol):
    def __call__(self, x: TensorLike) -> Tensor: ...


class _Binary(Protocol):
    def __call__(self, a: TensorLike, b: TensorLike) -> Tensor: ...


# Those that are imported by name, with their types. A new row works without a line here.
absolute: _Unary = PUBLIC["abs"]
atan: _Unary = PUBLIC["atan"]
cos: _Unary = PUBLIC["cos"]
erf: _Unary = PUBLIC["erf"]
exp: _Unary = PUBLIC["exp"]
expm1: _Unary = PUBLIC["expm1"]
lgamma: _Unary = PUBLIC["lgamma"]
log: _Unary = PUBLIC["log"]
log1p: _Unary = PUBLIC["log1p"]
log2: _Unary = PUBLIC["log2"]
maximum: _Binary = PUBLIC["maximum"]
minimum: _Binary = PUBLIC["minimum"]
relu: _Unary = PUBLIC["relu"]
sigmoid: _Unary = PUBLIC["sigmoid"]
sign: _Unary = PUBLIC["sign"]
sin: _Unary = PUBLIC["sin"]
softplus: _Unary = PUBLIC["softplus"]
sqrt: _Unary = PUBLIC["sqrt"]
tanh: _Unary = PUBLIC["tanh"]


def clip(x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """x limited to [min, max]. Either bound may be left out.

    As `torch.clip`. `clamp` is the same function.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.clip(x, -1, 2).tolist() == [1.0, -1.0, 2.0]
        ```
    """
    if min is None and max is None:
        raise ValueError("clip needs min, max or both; got neither.")
    (x,) = as_tensors([x], "clip")
    bounds = [bound for bound in (min, max) if bound is not None]
    if x.dtype.kind != "f" and len(bounds) == 1:  # an infinite bound would make it a float
        return apply("minimum" if min is None else "maximum", x, bounds[0])
    return apply("clip", x, -np.inf if min is None else min, np.inf if max is None else max)


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where the condition holds, else `b`.

    As `torch.where`.

    Example:
        ```python
        import rnnx

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert rnnx.where(x > 0, x, 0).tolist() == [1.0, 0.0, 3.0]
        ```
    """
    condition, *values = as_tensors([condition, a, b], "where", keep_numbers=True)
    if not isinstance(condition, NUMBERS) and condition.dtype not in (BOOL, dtypes("where", [condition, *values])[0]):
        condition = condition != 0  # a cast to the values' dtype could round it to zero
    return apply("where", condition, *values)

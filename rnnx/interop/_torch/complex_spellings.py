"""PyTorch's operations on complex tensors, spelled in operations on their parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._core.convert import as_floats
from rnnx._ops.creation import full_like, zeros_like
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import stack
from rnnx.backends.array import BOOL, DType
from rnnx.interop._torch import complex_numbers, spellings
from rnnx.interop._torch.complex_numbers import (
    Complex,
    absolute,
    add,
    as_complex,
    chosen,
    conj,
    div,
    equal,
    is_complex,
    joined,
    mul,
    over_i,
    part_dtype,
    parts,
    power,
    sub,
    times_i,
)

Equal = Callable[..., Any]

# Linear in all their floats together, so that they are done to each part by itself.
_LINEAR = """view reshape flatten unflatten squeeze unsqueeze transpose permute movedim t T mT expand
    __getitem__ chunk split tensor_split unbind narrow select diagonal linalg_diagonal unfold detach data contiguous
    positive clone neg cat stack hstack vstack flip roll repeat repeat_interleave tile tril triu diag diag_embed gather
    index_select take_along_dim sum mean cumsum diff zero"""
# Linear in each tensor by itself.
_MULTILINEAR = "matmul __rmatmul__ mm bmm outer einsum tensordot linalg_cross"
_POINTWISE = "exp expm1 log sqrt sinh cosh tanh sigmoid angle"


def cast(x: Tensor | Complex, dtype: DType | None) -> Any:
    if dtype is None:
        return x
    if dtype.kind == "c":
        return joined(*(part.to(dtype=part_dtype(dtype)) for part in parts(as_complex(x))))
    return ~equal(x, 0) if dtype == BOOL else spellings.cast(parts(x)[0], dtype)


def _part_of(argument: Any, which: int) -> Any:
    """Anything but floats is an index, a size or an option, and is the same for both parts."""
    if isinstance(argument, (tuple, list)):
        return type(argument)([_part_of(item, which) for item in argument])
    if isinstance(argument, Complex) or (isinstance(argument, Tensor) and argument.dtype.kind == "f"):
        return parts(as_complex(argument))[which]
    return part_dtype(argument) if is_complex(argument) else argument


def _check_dtype(dtype: DType | None) -> None:
    if dtype is not None and not is_complex(dtype):
        raise Untraceable(f"it asks for {dtype} from an operation on complex numbers")


def by_parts(real_equal: Equal, x: Any, *args: Any, **options: Any) -> Any:
    _check_dtype(options.get("dtype"))
    x = [*map(as_complex, x)] if isinstance(x, (tuple, list)) else as_complex(x)
    real, imag = (
        real_equal(*_part_of([x, *args], which), **{name: _part_of(value, which) for name, value in options.items()})
        for which in (0, 1)
    )
    return Complex(real, imag) if isinstance(real, Tensor) else tuple(map(Complex, real, imag))


def _shaped(real_equal: Equal, x: Tensor | Complex, like: Tensor | Complex) -> Any:
    return by_parts(real_equal, x, like.shape) if isinstance(x, Complex) else real_equal(x, like.shape)


def _multilinear(real_equal: Equal, *args: Any, **options: Any) -> Any:
    """f(a + ib, ...) = f(a, ...) + i f(b, ...), for one argument after another."""
    if isinstance(args[0], str) and isinstance(args[1], Sequence):  # einsum's operands in a list
        args = (args[0], *args[1])
    position = next((k for k, argument in enumerate(args) if isinstance(argument, Complex)), None)
    if position is None:
        return real_equal(*args, **options)
    of_real, of_imag = (
        _multilinear(real_equal, *args[:position], part, *args[position + 1 :], **options)
        for part in parts(args[position])
    )
    return Complex(of_real, of_imag) if isinstance(of_real, Tensor) else add(of_real, times_i(of_imag))


def _scaled(x: Any, factor: Any) -> Any:
    if factor == 1:
        return x
    return mul(x, factor) if isinstance(x, Complex) or (isinstance(x, Tensor) and is_complex(factor)) else x * factor


def _view_as_complex(x: Tensor) -> Complex:
    if x.dtype.kind != "f" or x.shape[-1:] != (2,):
        raise ValueError(f"view_as_complex needs floats of shape (..., 2); got {x.dtype} of shape {x.shape}.")
    return Complex(x[..., 0], x[..., 1])


def _drawn(draw: Equal, spread: float, *args: Any, **options: Any) -> Complex:
    """Each part is drawn by itself."""
    _check_dtype(options.get("dtype"))
    given = {name: _part_of(value, 0) for name, value in options.items()}
    return Complex(*(spread * draw(*_part_of(args, 0), **given) for _ in range(2)))


def _copy(x: Complex, value: Any) -> Complex:
    z = as_complex(value) if isinstance(value, Tensor) else value
    pairs = zip(parts(x), parts(z), strict=True)
    return joined(*(new.expand(x.shape) if isinstance(new, Tensor) else full_like(old, new) for old, new in pairs))


def _product(x: Complex, dim: int, keepdim: bool = False) -> Complex:
    whole = functools.reduce(mul, by_parts(Tensor.split, x, 1, dim))
    product: Complex = whole if keepdim else by_parts(Tensor.squeeze, whole, dim)
    return product


def on_complex(real: Mapping[str, Equal]) -> dict[str, Equal]:
    """By name, what an operation is if any argument is complex. `real` has what each is otherwise."""
    matmul = functools.partial(_multilinear, real["matmul"])

    def with_item(x: Complex, key: Any, value: Any) -> Complex:
        new = parts(as_complex(value) if isinstance(value, Tensor) else value)
        return Complex(real["__setitem__"](x.real, key, new[0]), real["__setitem__"](x.imag, key, new[1]))

    def linear(x: Any, weight: Any, bias: Any = None) -> Any:
        product = _multilinear(real["linear"], x, weight)
        return product if bias is None else add(product, bias)

    def addmm(x: Any, left: Any, right: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
        product = _scaled(matmul(left, right), alpha)
        return add(product, _scaled(x, beta)) if beta else product

    def pad(z: Complex, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Complex:
        return Complex(real["pad"](z.real, pad, mode, value), real["pad"](z.imag, pad, mode))

    def of_size(name: str) -> Equal:
        return lambda z, *args, **options: real[name](absolute(z), *args, **options)

    def adjoint(z: Complex) -> Any:
        return by_parts(real["mT"], conj(z))

    return {
        **{name: functools.partial(by_parts, real[name]) for name in _LINEAR.split()},
        **{name: functools.partial(_multilinear, real[name]) for name in _MULTILINEAR.split()},
        **{name: of_size(name) for name in ("norm", "linalg_norm", "linalg_vector_norm")},
        **{name: getattr(complex_numbers, name) for name in _POINTWISE.split()},
        **dict.fromkeys(("addmm", "addmv", "baddbmm"), addmm),
        **dict.fromkeys(("conj", "conj_physical"), conj),
        **dict.fromkeys(("mH", "adjoint"), adjoint),
        **dict.fromkeys(("copy", "fill"), _copy),
        **dict.fromkeys(("resolve_conj", "resolve_neg"), lambda z: z),
        "view_as": lambda x, other: _shaped(real["reshape"], x, other),
        "expand_as": lambda x, other: _shaped(real["expand"], x, other),
        "H": lambda z: by_parts(real["t"], conj(z)),
        "real": lambda z: z.real,
        "imag": lambda z: z.imag,
        "view_as_real": lambda z: stack([z.real, z.imag], -1),
        "add": lambda x, other, *, alpha=1: add(x, _scaled(other, alpha)),
        "sub": lambda x, other, *, alpha=1: sub(x, _scaled(other, alpha)),
        "rsub": lambda x, other, *, alpha=1: sub(other, _scaled(x, alpha)),
        "mul": lambda x, other: mul(x, other),
        "div": lambda x, other: div(x, other),
        "pow": power,
        "__radd__": add,
        "__rmul__": mul,
        "__rsub__": lambda x, other: sub(other, x),
        "__rtruediv__": lambda x, other: div(other, x),
        "__rpow__": lambda x, other: power(other, x),
        "addcmul": lambda x, tensor1, tensor2, *, value=1: add(x, _scaled(mul(as_complex(tensor1), tensor2), value)),
        "addcdiv": lambda x, tensor1, tensor2, *, value=1: add(x, _scaled(div(as_complex(tensor1), tensor2), value)),
        "lerp": lambda x, end, weight: add(x, mul(sub(end, x), weight)),
        "square": lambda z: mul(z, z),
        "reciprocal": lambda z: div(1, z),
        "rsqrt": lambda z: div(1, complex_numbers.sqrt(z)),
        "abs": absolute,
        "sign": complex_numbers.sgn,
        "sin": lambda z: over_i(complex_numbers.sinh(times_i(z))),
        "cos": lambda z: complex_numbers.cosh(times_i(z)),
        "tan": lambda z: over_i(complex_numbers.tanh(times_i(z))),
        "eq": equal,
        "ne": lambda x, other: ~equal(x, other),
        "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
        "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
        "where": chosen,
        "masked_fill": lambda z, mask, value: chosen(mask, value, z),
        "__setitem__": with_item,
        "prod": _product,
        "pad": pad,
        "linear": linear,
        "vdot": lambda x, other: matmul(conj(x), other),
        "linalg_vecdot": lambda x, y, *, dim=-1: by_parts(real["sum"], mul(conj(as_complex(x)), y), dim),
        **{name: functools.partial(_drawn, real[name], 1.0) for name in ("rand", "rand_like")},
        **{name: functools.partial(_drawn, real[name], math.sqrt(0.5)) for name in ("randn", "randn_like")},
    }


def _angle_of_real(x: Tensor) -> Tensor:
    x = as_floats(x)
    return where(x < 0, math.pi, where(x.isnan(), math.nan, zeros_like(x)))


# Of real arguments.
BY_NAME: dict[str, Equal] = {
    "complex": lambda real, imag: joined(real, imag),
    "polar": complex_numbers.polar,
    "view_as_complex": _view_as_complex,
    "angle": _angle_of_real,
    "conj_physical": Tensor.clone,
    **dict.fromkeys(("real", "conj", "resolve_conj", "resolve_neg"), lambda x: x),
    **dict.fromkeys(("mH", "adjoint"), lambda x: x.mT),
    "H": Tensor.t,
    "vdot": Tensor.matmul,
}

"""The table of pointwise functions. One row gives eager mode, fused mode, the gradient and the public names.

To add `rnnx.sinh`, for example, add this row:

    "sinh": Function(
        np.sinh,
        "(rx_expm1({0}) - rx_expm1(-{0})) * K(0.5)",
        lambda g, y, x: (g * (y + call("exp", -x)),),
        "float",
        onnx="Sinh",
        doc="The hyperbolic sine.",
    ),

It then runs everywhere. Type checkers know of a new name once it is declared, in `rnnx/__init__.py` and
`rnnx/_core/declarations.py`. Without an `onnx` operator, its export is spelled out in `rnnx/interop/_onnx/graph.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from rnnx.backends.ir.expr import Expr, Term, call, lift, where


class Function(NamedTuple):
    numpy: Callable[..., Any]
    # C for scalars and vectors alike. In a kernel, truth is the number 1 or 0. See kernels_cl/math/common.cl.
    source: str
    # (output's gradient, output, *arguments) -> each argument's gradient, or None where it has none.
    gradient: Callable[..., tuple[Expr | None, ...]] | None
    # The result's dtype: that of the arguments, a float even for integers, or a boolean.
    result: Literal["same", "float", "bool"] = "same"
    # The ONNX operator that computes the same from the same arguments. None where the exporter must spell it out.
    onnx: str | None = None
    # A docstring makes a unary or binary function public: `rnnx.NAME`, `Tensor.NAME`, and `torch.NAME` in a fused cell.
    doc: str | None = None


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _by_element(function: Callable[[float], float]) -> Callable[[Any], Any]:
    """For what Python has and NumPy lacks."""
    return np.vectorize(function, otypes=[np.float64])


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or beyond the largest float
        return math.inf


def _digamma(x: Expr) -> Expr:
    """The slope of lgamma: an asymptotic series at x + 10, and a reflection where x is not positive."""
    positive = where(x > 0, x, 1 - x)
    far = positive + 10
    square, series = 1 / (far * far), lift(0)
    for coefficient in (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) * square
    value = call("log", far) - 0.5 / far - series - sum(1 / (positive + k) for k in range(10))
    angle = math.pi * (x - call("round", x))
    reflected = value - math.pi * call("cos", angle) / call("sin", angle)
    return where(x > 0, value, where(call("eq", angle, 0) * (x < 0), math.nan, reflected))


def _flat(g: Expr, y: Expr, *arguments: Expr) -> tuple[Expr, ...]:
    """The gradient of a staircase: zeros, shaped like g whatever it holds."""
    return (where(0, g, 0),) * len(arguments)


def _truncated(x: Expr) -> Expr:
    return where(x < 0, -call("floor", -x), call("floor", x))


def _pow_gradient(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    # The selections keep 0 * inf out of the limits at a zero exponent and at a zero base.
    by_base = where(call("eq", b, 0), 0, b * call("pow", a, b - 1))
    by_exponent = where(call("eq", a, 0) * (b >= 0), 0, y * call("log", a))
    return g * by_base, g * by_exponent


def _share(g: Expr, loses: Term, a: Expr, b: Expr) -> Expr:
    """An argument's part of the gradient of a maximum or a minimum: half on a tie."""
    return where(loses, 0, where(call("eq", a, b), g * 0.5, g))


def _clip_gradient(g: Expr, y: Expr, x: Expr, low: Expr, high: Expr) -> tuple[Expr, Expr, Expr]:
    return (
        where((x >= low) * (x <= high), g, 0),
        where((x < low) * (low <= high), g, 0),
        where(call("or", x > high, high < low), g, 0),
    )


FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, "{0} + {1}", lambda g, y, a, b: (g, g), onnx="Add"),
    "sub": Function(np.subtract, "{0} - {1}", lambda g, y, a, b: (g, -g), onnx="Sub"),
    "mul": Function(np.multiply, "{0} * {1}", lambda g, y, a, b: (g * b, g * a), onnx="Mul"),
    "div": Function(np.divide, "{0} / {1}", lambda g, y, a, b: (g / b, -(g / b) * y), "float", onnx="Div"),
    "pow": Function(np.power, "rx_pow({0}, {1})", _pow_gradient, "float", onnx="Pow"),
    "floor_divide": Function(np.floor_divide, "rx_floor_divide({0}, {1})", _flat),
    "remainder": Function(
        np.remainder, "rx_remainder({0}, {1})", lambda g, y, a, b: (g, -g * call("floor_divide", a, b))
    ),
    "fmod": Function(np.fmod, "rx_fmod({0}, {1})", lambda g, y, a, b: (g, -g * _truncated(a / b))),
    "floor": Function(np.floor, "rx_floor({0})", _flat, "float", onnx="Floor"),
    "round": Function(np.rint, "rx_round({0})", _flat, "float", onnx="Round"),
    "sign": Function(
        lambda x: 1 * (x > 0) - (x < 0),
        "TRUTH({0} > K(0)) - TRUTH({0} < K(0))",
        _flat,
        onnx="Sign",
        doc="-1, 0 or 1; 0 for NaN. Its gradient is zero.",
    ),
    "neg": Function(np.negative, "-{0}", lambda g, y, x: (-g,), onnx="Neg"),
    "abs": Function(
        np.abs,
        "rx_abs({0})",
        lambda g, y, x: (where(x > 0, g, where(x < 0, -g, 0)),),
        onnx="Abs",
        doc="The absolute value.",
    ),
    "sqrt": Function(
        np.sqrt, "rx_sqrt({0})", lambda g, y, x: (g / (y + y),), "float", onnx="Sqrt", doc="The square root."
    ),
    "exp": Function(np.exp, "rx_exp({0})", lambda g, y, x: (g * y,), "float", onnx="Exp", doc="e to the power of x."),
    "expm1": Function(
        np.expm1, "rx_expm1({0})", lambda g, y, x: (g * (y + 1),), "float", doc="exp(x) - 1, accurate near zero."
    ),
    "log": Function(np.log, "rx_log({0})", lambda g, y, x: (g / x,), "float", onnx="Log", doc="The natural logarithm."),
    "log1p": Function(
        np.log1p, "rx_log1p({0})", lambda g, y, x: (g / (x + 1),), "float", doc="log(1 + x), accurate near zero."
    ),
    "log2": Function(
        np.log2,
        "rx_log2({0})",
        lambda g, y, x: (g / (x * math.log(2)),),
        "float",
        doc="The logarithm to base 2, which is whole at a power of two.",
    ),
    "sin": Function(np.sin, "rx_sin({0})", lambda g, y, x: (g * call("cos", x),), "float", onnx="Sin", doc="The sine."),
    "cos": Function(
        np.cos, "rx_cos({0})", lambda g, y, x: (-g * call("sin", x),), "float", onnx="Cos", doc="The cosine."
    ),
    "atan": Function(
        np.arctan, "rx_atan({0})", lambda g, y, x: (g / (x * x + 1),), "float", onnx="Atan", doc="The arc tangent."
    ),
    "erf": Function(
        _by_element(math.erf),
        "rx_erf({0})",
        lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * call("exp", -x * x),),
        "float",
        onnx="Erf",
        doc="The error function.",
    ),
    "lgamma": Function(
        _by_element(_lgamma),
        "rx_lgamma({0})",
        lambda g, y, x: (g * _digamma(x),),
        "float",
        doc="The logarithm of the gamma function's absolute value.",
    ),
    "tanh": Function(
        np.tanh, "rx_tanh({0})", lambda g, y, x: (g * (1 - y * y),), "float", onnx="Tanh", doc="The hyperbolic tangent."
    ),
    "sigmoid": Function(
        _sigmoid,
        "rx_sigmoid({0})",
        lambda g, y, x: (g * (y * (1 - y)),),
        "float",
        onnx="Sigmoid",
        doc="1 / (1 + exp(-x)).",
    ),
    "softplus": Function(
        lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
        "rx_softplus({0})",
        lambda g, y, x: (g * call("sigmoid", x),),
        "float",
        onnx="Softplus",
        doc="log(1 + exp(x)), without overflow.",
    ),
    "relu": Function(
        lambda x: np.maximum(x, 0),
        "SELECT({0} < K(0), K(0), {0})",
        lambda g, y, x: (where(y <= 0, 0, g),),
        onnx="Relu",
        doc="max(x, 0).",
    ),
    "maximum": Function(
        np.maximum,
        "rx_max({0}, {1})",
        lambda g, y, a, b: (_share(g, a < b, a, b), _share(g, b < a, a, b)),
        onnx="Max",
        doc="The larger of each pair. On a tie each gets half of the gradient.",
    ),
    "minimum": Function(
        np.minimum,
        "rx_min({0}, {1})",
        lambda g, y, a, b: (_share(g, a > b, a, b), _share(g, b > a, a, b)),
        onnx="Min",
        doc="The smaller of each pair. On a tie each gets half of the gradient.",
    ),
    "clip": Function(
        lambda x, low, high: np.minimum(np.maximum(x, low), high), "rx_min(rx_max({0}, {1}), {2})", _clip_gradient
    ),
    "where": Function(
        np.where, "SELECT({0} != K(0), {1}, {2})", lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g))
    ),
    "detach": Function(lambda x: x, "{0}", None),
    "lt": Function(np.less, "TRUTH({0} < {1})", None, "bool", onnx="Less"),
    "le": Function(np.less_equal, "TRUTH({0} <= {1})", None, "bool", onnx="LessOrEqual"),
    "eq": Function(np.equal, "TRUTH({0} == {1})", None, "bool", onnx="Equal"),
    "ne": Function(np.not_equal, "TRUTH({0} != {1})", None, "bool"),
    "and": Function(np.logical_and, "TRUTH(({0} != K(0)) & ({1} != K(0)))", None, "bool"),
    "or": Function(np.logical_or, "TRUTH(({0} != K(0)) | ({1} != K(0)))", None, "bool"),
}

# Each reduction's pointwise function, and the value from which it starts.
REDUCTIONS: dict[str, tuple[str, float]] = {"sum": ("add", 0.0), "max": ("maximum", -np.inf)}

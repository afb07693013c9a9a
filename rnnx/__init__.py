"""Recurrent networks in which any cell, with any mask, runs fused on any device."""

from rnnx import _pickles, autograd, data, distributed, interop, linalg, nn, optim
from rnnx._core import Tensor
from rnnx._core.context import enable_grad, no_grad
from rnnx._core.random import get_rng_state, manual_seed, set_rng_state
from rnnx._files import load, save
from rnnx._jit.capture import capture
from rnnx._ops import arithmetic as _arithmetic
from rnnx._ops import ordering as _ordering
from rnnx._ops import pointwise as _pointwise
from rnnx._ops import statistics as _statistics
from rnnx._ops.arithmetic import (
    allclose,
    ceil,
    floor,
    fmod,
    isfinite,
    isnan,
    lerp,
    logaddexp,
    masked_fill,
    nan_to_num,
    reciprocal,
    rsqrt,
    square,
)
from rnnx._ops.arranging import diag, diagonal, flatten, repeat, repeat_interleave, roll, split, t, tril, triu, unbind
from rnnx._ops.creation import arange, eye, full, full_like, linspace, ones, ones_like, tensor, zeros, zeros_like
from rnnx._ops.einsum import einsum
from rnnx._ops.exchange import from_dlpack, from_numpy
from rnnx._ops.function import Function
from rnnx._ops.indexing import gather
from rnnx._ops.matmul import bmm, matmul, outer
from rnnx._ops.ordering import amin, argmin, argsort, sort
from rnnx._ops.pointwise import absolute as abs
from rnnx._ops.pointwise import (
    atan,
    clip,
    cos,
    erf,
    exp,
    expm1,
    lgamma,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    relu,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
)
from rnnx._ops.reductions import amax, argmax, log_softmax, mean, softmax, topk
from rnnx._ops.reductions import total as sum
from rnnx._ops.sampling import bernoulli, multinomial, rand, rand_like, randint, randn, randn_like, randperm
from rnnx._ops.scans import cumsum, logcumsumexp
from rnnx._ops.scatter import index_add
from rnnx._ops.shapes import (
    cat,
    chunk,
    clone,
    contiguous,
    expand,
    flip,
    permute,
    reshape,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)
from rnnx._ops.spellings import add, div, index_select, mm, mul, sub
from rnnx._ops.statistics import logsumexp, norm, std, var
from rnnx._scan.scan import scan
from rnnx._version import __version__ as __version__
from rnnx.backends import array as _array
from rnnx.backends.errors import DeviceError
from rnnx.backends.registry import device, devices, synchronize, use
from rnnx.backends.runtime.precision import get_float32_matmul_precision, set_float32_matmul_precision
from rnnx.nn._explain import explain

clamp, view = clip, reshape
float32, float64, int32, int64, long = _array.FLOAT32, _array.FLOAT64, _array.INT32, _array.INT64, _array.INT64

# These are public too. They stay out of `__all__`, so that `from rnnx import *` does not hide Python's own.
all, any = _statistics.all_true, _statistics.any_true
max, min = _ordering.largest, _ordering.smallest
bool, pow, round = _array.BOOL, _pointwise.power, _arithmetic.rounded

__all__ = [
    "DeviceError", "Function", "Tensor", "abs", "add", "allclose", "amax", "amin", "arange", "argmax", "argmin",
    "argsort", "atan", "autograd", "bernoulli", "bmm", "capture", "cat", "ceil", "chunk", "clamp", "clip", "clone",
    "contiguous", "cos", "cumsum", "data", "device", "devices", "diag", "diagonal", "distributed", "div", "einsum",
    "enable_grad", "erf", "exp", "expand", "explain", "expm1", "eye", "flatten", "flip", "float32", "float64", "floor",
    "fmod", "from_dlpack", "from_numpy", "full", "full_like", "gather", "get_float32_matmul_precision", "get_rng_state",
    "index_add", "index_select", "int32", "int64", "interop", "isfinite", "isnan", "lerp", "lgamma", "linalg",
    "linspace", "load", "log", "log1p", "log2", "log_softmax", "logaddexp", "logcumsumexp", "logsumexp", "long",
    "manual_seed", "masked_fill", "matmul", "maximum", "mean", "minimum", "mm", "mul", "multinomial", "nan_to_num",
    "nn", "no_grad", "norm", "ones", "ones_like", "optim", "outer", "permute", "rand", "rand_like", "randint", "randn",
    "randn_like", "randperm", "reciprocal", "relu", "repeat", "repeat_interleave", "reshape", "roll", "rsqrt", "save",
    "scan", "set_float32_matmul_precision", "set_rng_state", "sigmoid", "sign", "sin", "softmax", "softplus", "sort",
    "split", "sqrt", "square", "squeeze", "stack", "std", "sub", "sum", "synchronize", "t", "tanh", "tensor", "topk",
    "transpose", "tril", "triu", "unbind", "unsqueeze", "use", "var", "view", "where", "zeros", "zeros_like",
]  # fmt: skip

# A public row of the table of pointwise functions needs no line above, which only gives it a type.
globals().update(_pointwise.PUBLIC)
__all__ += sorted(_pointwise.PUBLIC.keys() - __all__)

_pickles.name_publicly()
_pickles.answer_old_paths()

"""The one table of PyTorch's names, and what each is in rnnx."""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._ops.arranging import split
from rnnx._ops.pointwise import PUBLIC, where
from rnnx._ops.sampling import rand_like, randn_like
from rnnx._ops.shapes import cat, stack
from rnnx._ops.statistics import norm
from rnnx.interop._torch import (
    attention,
    complex_spellings,
    convolutions,
    draws,
    fourier,
    gamma,
    layers,
    linalg,
    recurrent,
    spellings,
    statistics,
    writes,
)
from rnnx.interop._torch.complex_numbers import is_complex
from rnnx.nn import functional as our_functional

# The kinds of operation that need more than their equal.
ABOUT = "tells a tensor's shape, dtype or device, which PyTorch knows of a proxy tensor too"
LIKE = "makes a constant with a tensor's shape, dtype or device"
CONVERSION = "changes the dtype or the device"
VIEW = "shares its argument's memory"
RANDOM = "draws, so it differs from step to step whatever its arguments"

_KINDS = {
    ABOUT: """size dim ndim ndimension shape dtype device layout numel nelement element_size __len__ __hash__ is_cuda
        is_cpu is_meta is_sparse is_nested is_quantized is_floating_point is_complex get_device is_contiguous
        _set_grad_enabled""",
    LIKE: """zeros_like ones_like full_like empty_like new new_zeros new_ones new_full new_empty new_tensor
        result_type""",
    CONVERSION: "to type type_as float double half bfloat16 cfloat cdouble long int bool cpu cuda as_tensor",
    VIEW: """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose swapaxes swapdims permute
        movedim moveaxis t T mT expand expand_as broadcast_to __getitem__ chunk unsafe_chunk split split_with_sizes
        tensor_split unbind narrow select diagonal linalg_diagonal unfold detach data contiguous positive __pos__
        view_as_complex view_as_real real imag conj resolve_conj resolve_neg H mH adjoint""",
}
_DRAWS = re.compile(
    r"^rand|dropout|attention|bernoulli|normal_?$|uniform|nomial|poisson|exponential|cauchy|geometric"
    r"|_gamma$|dirichlet$|gumbel|rrelu|^(lstm|gru|rnn_tanh|rnn_relu)$"
)

# Spelled alike, and with the same arguments. So are the public rows of the table of pointwise functions.
_SAME_METHODS = """all amax amin any argmax argmin argsort bmm ceil chunk clamp clip clone contiguous cumsum diag
    expand flatten flip floor gather isfinite isnan lerp logaddexp logsumexp masked_fill matmul max mean min
    nan_to_num norm outer permute pow reciprocal repeat repeat_interleave reshape roll round rsqrt sort square squeeze
    std sum t topk transpose tril triu unbind unsqueeze var view bernoulli multinomial add sub mul mm neg eq ne lt le
    gt ge clamp_min clamp_max logical_not unflatten view_as expand_as __radd__ __rsub__ __rmul__ __rtruediv__ __rpow__
    __rmatmul__ diagonal index_add logcumsumexp"""
_SAME_FUNCTIONS = (cat, rand_like, randn_like, split, stack, where)
_SAME_FUNCTIONAL = """cosine_similarity elu gelu glu hardtanh layer_norm leaky_relu linear logsigmoid normalize
    one_hot selu silu softplus"""
_SYNONYMS = {
    "__rtruediv__": "__rdiv__",
    "abs": "absolute __abs__",
    "add": "__add__ __iadd__",
    "atan": "arctan",
    "atan2": "arctan2",
    "bitwise_and": "__and__ __rand__ __iand__",
    "bitwise_not": "__invert__",
    "bitwise_or": "__or__ __ror__ __ior__",
    "bitwise_xor": "__xor__ __rxor__ __ixor__",
    "cat": "concat concatenate",
    "chunk": "unsafe_chunk",
    "div": "divide true_divide __div__ __truediv__ __idiv__ __itruediv__",
    "eq": "__eq__",
    "expand": "broadcast_to",
    "floor_divide": "__floordiv__ __ifloordiv__",
    "ge": "greater_equal __ge__",
    "gt": "greater __gt__",
    "le": "less_equal __le__",
    "logsigmoid": "log_sigmoid",
    "lt": "less __lt__",
    "matmul": "mv dot __matmul__ linalg_matmul",
    "movedim": "moveaxis",
    "mul": "multiply __mul__ __imul__",
    "ne": "not_equal __ne__",
    "neg": "negative __neg__",
    "positive": "__pos__",
    "pow": "__pow__ __ipow__",
    "remainder": "__mod__ __imod__",
    "sigmoid": "expit",
    "sign": "sgn",
    "split": "split_with_sizes",
    "sub": "subtract __sub__ __isub__",
    "transpose": "swapaxes swapdims",
    "trunc": "fix",
    "view_as": "reshape_as",
}

# A name serves wherever PyTorch has it: as a function, as a method, and with a trailing _ in place.
EQUALS: dict[str, Callable[..., Any]] = {
    **PUBLIC,
    **{function.__name__: function for function in _SAME_FUNCTIONS},
    **{name: getattr(our_functional, name) for name in _SAME_FUNCTIONAL.split()},
    **{name: getattr(Tensor, name) for name in _SAME_METHODS.split()},
    "__getitem__": operator.getitem,
    "positive": operator.pos,
    "__setitem__": writes.with_item,
    "T": operator.attrgetter("T"),
    "mT": operator.attrgetter("mT"),
    "data": operator.methodcaller("detach"),
    "detach": operator.methodcaller("detach"),
    **spellings.BY_NAME,
    **draws.BY_NAME,
    **writes.BY_NAME,
    **layers.BY_NAME,
    **convolutions.BY_NAME,
    **linalg.BY_NAME,
    **statistics.BY_NAME,
    **attention.BY_NAME,
    **recurrent.BY_NAME,
    **complex_spellings.BY_NAME,
    **fourier.BY_NAME,
    **gamma.BY_NAME,
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: norm(x, ord, dim, keepdim),
    "linalg_norm": spellings.linalg_norm,
}
_ON_COMPLEX = complex_spellings.on_complex(EQUALS) | fourier.BY_NAME
_FIRST_NAMES = {other: name for name, others in _SYNONYMS.items() for other in others.split()}
EQUALS |= {other: EQUALS[name] for other, name in _FIRST_NAMES.items()}

# Where one name has other arguments as a method, or in another module.
_EXCEPTIONS: dict[Any, Callable[..., Any] | None] = {
    torch.Tensor.where: lambda x, condition, other: where(condition, x, other),
    torch.Tensor.split: Tensor.split,
    torch.Tensor.normal_: draws.fill_normal,
    torch.Tensor.bernoulli_: draws.fill_bernoulli,
    functional.unfold: None,  # which gathers an image's patches
    torch.embedding: lambda weight, ids: our_functional.embedding(ids, weight),
    torch.layer_norm: lambda x, shape, weight=None, bias=None, eps=1e-5, cudnn_enable=True: our_functional.layer_norm(
        x, shape, weight, bias, eps
    ),
    functional.softmax: our_functional.softmax,
    functional.log_softmax: our_functional.log_softmax,
    functional.batch_norm: layers.batch_norm,
}
_COMPLEX_EXCEPTIONS: dict[Any, Callable[..., Any] | None] = {
    torch.Tensor.where: lambda x, condition, other: _ON_COMPLEX["where"](condition, x, other),
    torch.Tensor.split: functools.partial(complex_spellings.by_parts, Tensor.split),
}

_OUR_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_WITHOUT_EFFECT = ("_stacklevel", "memory_format", "layout", "pin_memory", "non_blocking")
_MODULES = ("torch._C", "torch._tensor", "torch.functional", "torch.nn.functional")


class Operation(NamedTuple):
    name: str
    equal: Callable[..., Any] | None
    kind: str = ""
    in_place: bool = False
    in_python: bool = False  # PyTorch spells it in other operations
    on_complex: Callable[..., Any] | None = None  # in place of `equal`, if any argument is complex

    def applied(self, *args: Any, **options: Any) -> Any:
        """To arguments as rnnx has them."""
        has_complex = is_complex(args) or is_complex([*options.values()])
        equal = self.on_complex if has_complex else self.equal
        if equal is None:
            raise Untraceable(f"it uses {self.name}{' on complex numbers' * has_complex}, which has no fused form")
        return equal(*args, **options)


CAST = Operation("to", spellings.cast, on_complex=complex_spellings.cast)
WITH_ITEM = Operation("__setitem__", writes.with_item, on_complex=_ON_COMPLEX["__setitem__"])


@functools.lru_cache(maxsize=2048)
def operation(func: Any) -> Operation:
    name = getattr(func, "__name__", str(func))
    is_property = name == "__get__"
    if is_property:
        name = getattr(func.__self__, "__name__", name)
    name = name.removeprefix("special_")
    in_place = bool(re.fullmatch(r".*[^_]_|__set(item)?__|__i(?!nt|nvert|ndex|ter)\w+__", name))
    plain = name if name.endswith("__") else name.removesuffix("_")
    kind = RANDOM if _DRAWS.search(name) else next((k for k, names in _KINDS.items() if plain in names.split()), "")
    # Another library's function may share a name with one of PyTorch's.
    module = getattr(getattr(func, "__objclass__", func), "__module__", None)
    is_torchs = is_property or str(module).startswith(_MODULES) or getattr(torch, name, None) is func
    equal = _EXCEPTIONS.get(func, EQUALS.get(plain) if is_torchs else None)
    is_plain = is_torchs and func not in _EXCEPTIONS
    on_complex = _COMPLEX_EXCEPTIONS.get(func, _ON_COMPLEX.get(_FIRST_NAMES.get(plain, plain)) if is_plain else None)
    kind = kind if is_torchs or kind == RANDOM else ""
    return Operation(name, equal, kind, in_place, inspect.isfunction(func), on_complex)


def our_options(kwargs: dict[str, Any], torch_device: torch.device) -> dict[str, Any]:
    if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != torch_device.type:
        raise Untraceable("it makes a tensor on another device")
    return {
        _OUR_KEYWORDS.get(name, name): value
        for name, value in kwargs.items()
        if name not in (*_WITHOUT_EFFECT, "device") and not (name in ("out", "generator", "dtype") and value is None)
    }

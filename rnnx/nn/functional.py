"""Layers and activations as functions, spelled as in `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from rnnx._core import Tensor
from rnnx._core.convert import as_floats, as_tensor, as_tensors, axis_of, broadcast_shapes, sizes_of
from rnnx._ops import matmul, pointwise
from rnnx._ops.indexing import lookup, one_hot
from rnnx._ops.pointwise import where
from rnnx.nn._layers import activations, basic
from rnnx.nn._layers.activations import gelu
from rnnx.nn._layers.convolutions import conv1d
from rnnx.nn._layers.padding import pad
from rnnx.nn._losses.ctc import ctc_loss

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

__all__ = [
    "conv1d", "cosine_similarity", "ctc_loss", "dropout", "elu", "embedding", "gelu", "glu", "hardtanh", "layer_norm",
    "leaky_relu", "linear", "log_softmax", "logsigmoid", "normalize", "one_hot", "pad", "relu", "selu", "silu",
    "softmax", "softplus",
]  # fmt: skip

_LOSSES = ("cross_entropy", "nll_loss", "mse_loss", "binary_cross_entropy_with_logits")


def _operand(input: TensorLike, inplace: bool) -> Tensor:
    if inplace:
        raise ValueError("inplace=True is not supported. Leave it out, and use the result.")
    return as_tensor(input)


def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`input @ weight.T + bias`.

    As `torch.nn.functional.linear`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        assert F.linear(rnnx.ones(10, 4, 3), rnnx.ones(8, 3)).shape == (10, 4, 8)
        ```
    """
    x, matrix = as_tensors([input, weight], "linear")
    shift = None if bias is None else as_tensor(bias, matrix)
    if matrix.ndim == 1:
        return matmul.linear(x, matrix[None], shift, "linear").squeeze(-1)
    return matmul.linear(x, matrix, shift, "linear")


def relu(input: TensorLike, inplace: bool = False) -> Tensor:
    """max(x, 0).

    As `torch.nn.functional.relu`. `inplace=True` is refused.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert F.relu(x).tolist() == [1.0, 0.0, 3.0]
        ```
    """
    return _operand(input, inplace).relu()


def leaky_relu(input: TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where it is positive, else negative_slope * x.

    As `torch.nn.functional.leaky_relu`. `inplace=True` is refused.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert F.leaky_relu(x, 0.5).tolist() == [1.0, -1.0, 3.0]
        ```
    """
    return activations.leaky_relu(_operand(input, inplace), negative_slope)


def elu(input: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, else alpha * (exp(x) - 1).

    As `torch.nn.functional.elu`. `inplace=True` is refused.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([1.0, -2.0, 3.0])
        y = F.elu(x)
        assert rnnx.allclose(y, rnnx.tensor([1.0, -0.8647, 3.0]), atol=1e-4)
        ```
    """
    return activations.elu(_operand(input, inplace), alpha)


def selu(input: TensorLike, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1.

    As `torch.nn.functional.selu`. `inplace=True` is refused.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([1.0, -2.0, 3.0])
        y = F.selu(x)
        assert rnnx.allclose(y, rnnx.tensor([1.0507, -1.5202, 3.1521]), atol=1e-4)
        ```
    """
    return activations.BY_NAME["selu"](_operand(input, inplace))


def silu(input: TensorLike, inplace: bool = False) -> Tensor:
    """x * sigmoid(x).

    As `torch.nn.functional.silu`. `inplace=True` is refused.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([1.0, -2.0, 3.0])
        y = F.silu(x)
        assert rnnx.allclose(y, rnnx.tensor([0.7311, -0.2384, 2.8577]), atol=1e-4)
        ```
    """
    return activations.BY_NAME["silu"](_operand(input, inplace))


def glu(input: TensorLike, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second.

    As `torch.nn.functional.glu`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        assert F.glu(rnnx.tensor([6.0, 0.0])).tolist() == [3.0]
        ```
    """
    x = as_tensor(input)
    if not x.ndim or x.shape[axis_of(dim, x.ndim)] % 2:
        raise ValueError(f"glu needs an even size along dim {dim}; got shape {x.shape}.")
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()


def softplus(input: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or just x where beta * x is above the threshold.

    As `torch.nn.functional.softplus`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        y = F.softplus(rnnx.tensor([0.0, 30.0]))
        assert rnnx.allclose(y, rnnx.tensor([0.6931, 30.0]), atol=1e-4)
        ```
    """
    x = as_tensor(input)
    if beta == 1:
        return where(x > threshold, x, x.softplus())
    return where(x * beta > threshold, x, (x * beta).softplus() / beta)


def logsigmoid(input: TensorLike) -> Tensor:
    """log(sigmoid(x)), without overflow or underflow.

    As `torch.nn.functional.logsigmoid`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        y = F.logsigmoid(rnnx.tensor([-1000.0, 0.0]))
        assert rnnx.allclose(y, rnnx.tensor([-1000.0, -0.6931]), atol=1e-4)
        ```
    """
    return -pointwise.softplus(-as_tensor(input))


def hardtanh(input: TensorLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x limited to [min_val, max_val]. Unlike `clamp`, it has no gradient at the bounds themselves.

    As `torch.nn.functional.hardtanh`. `inplace=True` is refused.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert F.hardtanh(x).tolist() == [1.0, -1.0, 1.0]
        ```
    """
    if min_val > max_val:
        raise ValueError(f"hardtanh needs min_val <= max_val; got {min_val} and {max_val}.")
    x = _operand(input, inplace)
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _classes_axis(x: Tensor, dim: int | None) -> int:
    if dim is None and x.ndim > 2:
        raise ValueError(f"A softmax over more than two axes needs a dim; got shape {x.shape}. Pass dim=-1.")
    return -1 if dim is None else dim


def softmax(input: TensorLike, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`.

    As `torch.nn.functional.softmax`. An input of more than two axes needs a `dim`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        assert F.softmax(rnnx.zeros(2), -1).tolist() == [0.5, 0.5]
        ```
    """
    x = as_tensor(input).to(dtype=dtype)
    return x.softmax(_classes_axis(x, dim))


def log_softmax(input: TensorLike, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`.

    As `torch.nn.functional.log_softmax`. An input of more than two axes needs a `dim`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        y = F.log_softmax(rnnx.zeros(2), -1)
        assert rnnx.allclose(y, rnnx.tensor([-0.6931, -0.6931]), atol=1e-4)
        ```
    """
    x = as_tensor(input).to(dtype=dtype)
    return x.log_softmax(_classes_axis(x, dim))


def normalize(input: TensorLike, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """x over its p-norm along `dim`, or over eps if that is larger.

    As `torch.nn.functional.normalize`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        y = F.normalize(rnnx.tensor([[3.0, 4.0]]))
        assert rnnx.allclose(y, rnnx.tensor([[0.6, 0.8]]), atol=1e-4)
        ```
    """
    x = as_floats(input)
    return x / x.norm(p, dim, keepdim=True).clip(min=eps)


def cosine_similarity(x1: TensorLike, x2: TensorLike, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. The two broadcast, and a length counts as at least `eps`.

    As `torch.nn.functional.cosine_similarity`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        y = F.cosine_similarity(x, 2 * x)
        assert rnnx.allclose(y, rnnx.tensor([1.0, 1.0]), atol=1e-4)
        ```
    """
    a, b = as_tensors([x1, x2], "cosine_similarity")
    shape = broadcast_shapes([a.shape, b.shape], "cosine_similarity")
    return (normalize(a.expand(shape), dim=dim, eps=eps) * normalize(b.expand(shape), dim=dim, eps=eps)).sum(dim)


def layer_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """What `nn.LayerNorm` computes.

    As `torch.nn.functional.layer_norm`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        y = F.layer_norm(x, (2,))
        assert rnnx.allclose(y, rnnx.tensor([[-1.0, 1.0], [-1.0, 1.0]]), atol=1e-4)
        ```
    """
    x, shape = as_tensor(input), sizes_of([normalized_shape])
    basic.check_last_axes("layer_norm", x, shape)
    scale, shift = (None if given is None else as_tensor(given, x) for given in (weight, bias))
    for given in (scale, shift):
        if given is not None and given.shape != shape:
            raise ValueError(f"layer_norm needs a weight and a bias of shape {shape}; got {given.shape}.")
    return basic.layer_norm(x, scale, shift, eps, len(shape))


def dropout(input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """What `nn.Dropout` computes.

    As `torch.nn.functional.dropout`. `inplace=True` is refused.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert F.dropout(x, 0.5, training=False).tolist() == [1.0, -2.0, 3.0]
        ```
    """
    if not 0 <= p <= 1:
        raise ValueError(f"dropout's p must be a probability, from 0 to 1; got {p!r}.")
    return basic.dropout(_operand(input, inplace), p if training else 0)


def embedding(input: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that the ids name. The row `padding_idx` gets no gradient.

    As `torch.nn.functional.embedding`. It takes no further options, such as `max_norm`.

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([[1.0, 2.0], [3.0, 4.0]])
        assert F.embedding(rnnx.tensor([1]), x).tolist() == [[3.0, 4.0]]
        ```
    """
    table = as_tensors([weight, input], "embedding")[0] if isinstance(input, Tensor) else as_tensor(weight)
    if table.ndim != 2:
        raise ValueError(f"embedding takes the ids, and then a matrix; got a weight of shape {table.shape}.")
    return lookup(table, input, basic.padding_row(padding_idx, table.shape[0]))


def _missing(name: str) -> NoReturn:
    message = f"module 'rnnx.nn.functional' has no attribute {name!r}"
    if name in _LOSSES:
        message += f". Use rnnx.nn.{name}: its losses take a mask, and have classes on the last axis, not on axis 1."
    raise AttributeError(message)


if not TYPE_CHECKING:  # to which it would make every name exist
    __getattr__ = _missing

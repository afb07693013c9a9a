"""Modules without a state. They work on any leading axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rnnx._core import Tensor, random
from rnnx._core.convert import as_floats, as_tensor, as_tensors, detached
from rnnx._ops.creation import zeros
from rnnx._ops.indexing import lookup
from rnnx._ops.matmul import linear
from rnnx.backends.array import Shape
from rnnx.backends.errors import DTypeError
from rnnx.backends.registry import DeviceSpec
from rnnx.nn._layers.activations import BY_NAME, gelu
from rnnx.nn._module.checks import check_chances, check_sizes
from rnnx.nn._module.module import Module
from rnnx.nn._module.parameter import Parameter


def blank(*shape: int, device: DeviceSpec, dtype: DTypeLike | None) -> Parameter:
    return Parameter(zeros(shape, dtype=dtype, device=device))


def fill_uniform(parameter: Tensor, fan: int) -> None:
    parameter.copy_(random.generator().uniform(-(fan**-0.5), fan**-0.5, parameter.shape))


def dropout(x: Tensor, p: float, locked_by: object = None) -> Tensor:
    if p and x.dtype.kind != "f":
        raise DTypeError(f"Dropout needs floats; got {x.dtype}. Put it after the Embedding.")
    return x * random.dropout_mask(x, p, locked_by) if p else x


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5, axes: int = 1) -> Tensor:
    dims = tuple(range(-axes, 0))
    centred = x - x.mean(dims, keepdim=True)
    y = centred * ((centred * centred).mean(dims, keepdim=True) + eps) ** -0.5
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def check_last_axes(what: str, x: Tensor, shape: Shape) -> None:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{what} expects an input whose last axes are {shape}; got shape {x.shape}.")


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx must be one of the Embedding's {rows} ids; got {padding_idx}.")
    return None if padding_idx is None else padding_idx % rows


class Linear(Module):
    """An affine map of the last axis: `x @ weight.T + bias`.

    The parameters start uniform within `1 / sqrt(in_features)` of zero.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's.
        bias: Whether there is a bias.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.

    Shapes:
        - x: (..., in_features).
        - y: (..., out_features).
        - weight: (out_features, in_features).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert nn.Linear(3, 8)(rnnx.randn(10, 4, 3)).shape == (10, 4, 8)
        ```
    """

    _needs_features = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        check_sizes(self, in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = blank(out_features, in_features, device=device, dtype=dtype)
        self.bias = blank(out_features, device=device, dtype=dtype) if bias else None
        self._initialise()

    def _initialise(self) -> None:
        for _, parameter in self._own_parameters():
            fill_uniform(parameter, self.in_features)

    def _settings(self) -> str:
        return self._shown(self.in_features, self.out_features) + ", bias=False" * (self.bias is None)

    def forward(self, x: Any) -> Tensor:
        """Maps (..., in_features) to (..., out_features)."""
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """Looks up a learnt vector for each token id: `weight[ids]`.

    The vectors start standard normal. An id out of range raises an `IndexError`, at the next read at the latest.

    Args:
        num_embeddings: The number of ids.
        embedding_dim: The size of each vector.
        padding_idx: An id whose vector starts at zero and gets no gradient.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.

    Shapes:
        - ids: integers of any shape, (...).
        - y: (..., embedding_dim).

    Example:
        ```python
        from rnnx import nn

        assert nn.Embedding(100, 8, padding_idx=0)([[5, 7, 0]]).shape == (1, 3, 8)
        ```
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
        _weight: Parameter | None = None,
    ) -> None:
        check_sizes(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_row(padding_idx, num_embeddings)
        self.weight = blank(num_embeddings, embedding_dim, device=device, dtype=dtype) if _weight is None else _weight
        if _weight is None:
            self._initialise()

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None) -> Embedding:
        """An `Embedding` with a copy of a given table.

        Args:
            embeddings: The table, (num_embeddings, embedding_dim).
            freeze: If False, the table learns.
            padding_idx: An id whose vector gets no gradient.

        Example:
            ```python
            from rnnx import nn

            assert nn.Embedding.from_pretrained([[1.0, 2.0], [3.0, 4.0]])([1]).tolist() == [[3.0, 4.0]]
            ```
        """
        table = as_floats(as_tensor(detached(embeddings)))
        if table.ndim != 2:
            raise ValueError(f"from_pretrained needs a table with a row for each id; got shape {table.shape}.")
        return cls(len(table), table.shape[1], padding_idx, _weight=Parameter(table, requires_grad=not freeze))

    def _initialise(self) -> None:
        values = random.generator().standard_normal(self.weight.shape)
        if self.padding_idx is not None:
            values[self.padding_idx] = 0
        self.weight.copy_(values)

    def _settings(self) -> str:
        return self._shown(self.num_embeddings, self.embedding_dim, padding_idx=None)

    def forward(self, ids: Any) -> Tensor:
        """Maps token ids, (...), to their vectors, (..., embedding_dim)."""
        if isinstance(ids, Tensor):
            as_tensors([self.weight, ids], "Embedding")
        return lookup(self.weight, ids, self.padding_idx)


class Dropout(Module):
    """In training, zeroes each element with chance p, and scales the rest by 1 / (1 - p).

    It takes floats of any shape, and keeps that shape. In eval mode it returns its input.

    Args:
        p: The chance, from 0 to 1.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert set(nn.Dropout(0.5)(rnnx.ones(100)).tolist()) == {0.0, 2.0}
        ```
    """

    def __init__(self, p: float = 0.5) -> None:
        check_chances(self, p=p)
        self.p = p

    def _settings(self) -> str:
        return self._shown(self.p)

    def _keeps_rows_apart(self) -> bool:
        return not (self.training and self.p) and super()._keeps_rows_apart()

    def forward(self, x: Any) -> Tensor:
        """Applies a new mask to x in training, and returns x in eval mode."""
        return dropout(as_tensor(x), self.p if self.training else 0)


class _Norm(Module):
    """Its weight starts at one, and its bias at zero."""

    _needs_features = True

    def _initialise(self) -> None:
        for name, parameter in self._own_parameters():
            parameter.copy_(name == "weight")

    def _checked_shape(self, normalized_shape: int | Sequence[int]) -> Shape:
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        for size in shape or (0,):
            check_sizes(self, normalized_shape=size)
        return shape


class LayerNorm(_Norm):
    """Gives the last axes a mean of 0 and a variance of 1, then scales and shifts them.

    ```math
    y = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias
    ```

    Args:
        normalized_shape: The size of the last axis, or the sizes of the last few.
        eps: Added to the variance, which is the biased one.
        elementwise_affine: Whether there are a weight and a bias, of shape `normalized_shape`. They start at 1 and 0.
        bias: If False, there is only the weight.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.

    Shapes:
        - x and y: `(..., *normalized_shape)`.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert rnnx.allclose(nn.LayerNorm(2)([[1.0, 3.0]]), [[-1.0, 1.0]], atol=1e-4)
        ```
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        shape = self._checked_shape(normalized_shape)
        self.normalized_shape, self.eps = shape, eps
        self.weight = blank(*shape, device=device, dtype=dtype) if elementwise_affine else None
        self.bias = blank(*shape, device=device, dtype=dtype) if elementwise_affine and bias else None
        self._initialise()

    def _settings(self) -> str:
        return self._shown(self.normalized_shape, eps=1e-5)

    def forward(self, x: Any) -> Tensor:
        """Normalises the last axes of x, which must be `normalized_shape`."""
        x, shape = self._input(x), self.normalized_shape
        check_last_axes("LayerNorm", x, shape)
        return layer_norm(x, self.weight, self.bias, self.eps, len(shape))


class RMSNorm(_Norm):
    """Divides the last axes by their root mean square, then scales them.

    ```math
    y = x / sqrt(mean(x^2) + eps) * weight
    ```

    Args:
        normalized_shape: The size of the last axis, or the sizes of the last few.
        eps: Added to the mean square. None is the machine epsilon of the input's dtype.
        elementwise_affine: Whether there is a weight, of shape `normalized_shape`. It starts at 1.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.

    Shapes:
        - x and y: `(..., *normalized_shape)`.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert rnnx.allclose(nn.RMSNorm(2)([[3.0, -3.0]]), [[1.0, -1.0]])
        ```
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape, self.eps = self._checked_shape(normalized_shape), eps
        self.weight = blank(*self.normalized_shape, device=device, dtype=dtype) if elementwise_affine else None
        self._initialise()

    def _settings(self) -> str:
        return self._shown(self.normalized_shape, eps=None)

    def forward(self, x: Any) -> Tensor:
        """Normalises the last axes of x, which must be `normalized_shape`."""
        x = as_floats(self._input(x))
        check_last_axes("RMSNorm", x, self.normalized_shape)
        eps = float(np.finfo(x.dtype).eps) if self.eps is None else self.eps
        y: Tensor = x * (x.square().mean(range(-len(self.normalized_shape), 0), keepdim=True) + eps).rsqrt()
        return y if self.weight is None else y * self.weight


class GroupNorm(_Norm):
    """Gives each group of a row's channels a mean of 0 and a variance of 1, then scales and shifts each channel.

    Args:
        num_groups: The number of groups. It must divide `num_channels`.
        num_channels: The size of axis 1.
        eps: Added to the variance.
        affine: Whether there are a weight and a bias for each channel. They start at 1 and 0.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.
        bias: If False, there is only the weight.

    Shapes:
        - x and y: (batch, num_channels, ...). A group's statistics cover the further axes too.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert nn.GroupNorm(2, 6)(rnnx.randn(4, 6, 10)).shape == (4, 6, 10)
        ```
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        check_sizes(self, num_groups=num_groups, num_channels=num_channels)
        if num_channels % num_groups:
            raise ValueError(f"GroupNorm's num_groups must divide its {num_channels} channels; got {num_groups}.")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight = blank(num_channels, device=device, dtype=dtype) if affine else None
        self.bias = blank(num_channels, device=device, dtype=dtype) if affine and bias else None
        self._initialise()

    def _settings(self) -> str:
        return self._shown(self.num_groups, self.num_channels, eps=1e-5, affine=True)

    def forward(self, x: Any) -> Tensor:
        """Normalises x, of shape (batch, num_channels, ...)."""
        x = self._input(x)
        if x.shape[1:2] != (self.num_channels,):
            raise ValueError(f"GroupNorm expects an input of shape (batch, {self.num_channels}, ...); got {x.shape}.")
        groups = x.reshape(x.shape[0], self.num_groups, math.prod(x.shape[1:]) // self.num_groups)
        y, by_channel = layer_norm(groups, None, None, self.eps).reshape(x.shape), (-1, *[1] * (x.ndim - 2))
        y = y if self.weight is None else y * self.weight.reshape(by_channel)
        return y if self.bias is None else y + self.bias.reshape(by_channel)


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can replace any layer.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        x = rnnx.ones(3)
        assert nn.Identity(64, bias=False)(x) is x
        ```
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        """Returns x."""
        return x


class GELU(Module):
    """x times the normal distribution's chance of less than x, for each element of a tensor of any shape.

    Args:
        approximate: "none", or "tanh" to estimate that chance by a tanh.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert rnnx.allclose(nn.GELU()([0.0, 1.0]), [0.0, 0.8413], atol=1e-4)
        ```
    """

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def _settings(self) -> str:
        return self._shown(approximate="none")

    def forward(self, x: Any) -> Tensor:
        """`nn.functional.gelu(x, approximate)`."""
        return gelu(x, self.approximate)


class SiLU(Module):
    """`x * sigmoid(x)`, for each element of a tensor of any shape.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert rnnx.allclose(nn.SiLU()([0.0, 1.0]), [0.0, 0.7311], atol=1e-4)
        ```
    """

    def forward(self, x: Any) -> Tensor:
        """`x * x.sigmoid()`."""
        return BY_NAME["silu"](as_tensor(x))


class Tanh(Module):
    """The hyperbolic tangent of each element of a tensor of any shape.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert rnnx.allclose(nn.Tanh()([0.0, 1.0]), [0.0, 0.7616], atol=1e-4)
        ```
    """

    def forward(self, x: Any) -> Tensor:
        """`x.tanh()`."""
        return as_tensor(x).tanh()


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`, for each element of a tensor of any shape.

    Example:
        ```python
        from rnnx import nn

        assert nn.Sigmoid()([0.0]).tolist() == [0.5]
        ```
    """

    def forward(self, x: Any) -> Tensor:
        """`x.sigmoid()`."""
        return as_tensor(x).sigmoid()


class ReLU(Module):
    """`max(x, 0)`, for each element of a tensor of any shape.

    Example:
        ```python
        from rnnx import nn

        assert nn.ReLU()([-1.0, 2.0]).tolist() == [0.0, 2.0]
        ```
    """

    def forward(self, x: Any) -> Tensor:
        """`x.relu()`."""
        return as_tensor(x).relu()


class LogSoftmax(Module):
    """`x - log(sum(exp(x)))` along one axis, without overflow. The result has the shape of x.

    Args:
        dim: The axis of the classes.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert rnnx.allclose(nn.LogSoftmax()(rnnx.randn(4, 5)).exp().sum(-1), rnnx.ones(4))
        ```
    """

    _needs_features = True

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def _settings(self) -> str:
        return self._shown(dim=-1)

    def forward(self, x: Any) -> Tensor:
        """`x.log_softmax(dim)`."""
        return as_tensor(x).log_softmax(self.dim)

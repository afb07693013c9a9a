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
    """`x @ weight.T + bias`: (..., in_features) -> (..., out_features)."""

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
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """Token ids (...) -> vectors (..., embedding_dim). The row `padding_idx` starts at zero and gets no gradient."""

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
        """With a copy of a (num_embeddings, embedding_dim) table, which learns only with `freeze=False`."""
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
        if isinstance(ids, Tensor):
            as_tensors([self.weight, ids], "Embedding")
        return lookup(self.weight, ids, self.padding_idx)


class Dropout(Module):
    """In training, zeroes each element with chance p, and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        check_chances(self, p=p)
        self.p = p

    def _settings(self) -> str:
        return self._shown(self.p)

    def _keeps_rows_apart(self) -> bool:
        return not (self.training and self.p) and super()._keeps_rows_apart()

    def forward(self, x: Any) -> Tensor:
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
    """Gives the last axes, `normalized_shape`, a mean of 0 and a variance of 1, then scales and shifts them."""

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
        x, shape = self._input(x), self.normalized_shape
        check_last_axes("LayerNorm", x, shape)
        return layer_norm(x, self.weight, self.bias, self.eps, len(shape))


class RMSNorm(_Norm):
    """Divides the last axes, `normalized_shape`, by their root mean square, then scales them."""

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
        x = as_floats(self._input(x))
        check_last_axes("RMSNorm", x, self.normalized_shape)
        eps = float(np.finfo(x.dtype).eps) if self.eps is None else self.eps
        y: Tensor = x * (x.square().mean(range(-len(self.normalized_shape), 0), keepdim=True) + eps).rsqrt()
        return y if self.weight is None else y * self.weight


class GroupNorm(_Norm):
    """(batch, channels, ...): gives each group of channels a mean of 0 and a variance of 1, then scales and shifts."""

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
        x = self._input(x)
        if x.shape[1:2] != (self.num_channels,):
            raise ValueError(f"GroupNorm expects an input of shape (batch, {self.num_channels}, ...); got {x.shape}.")
        groups = x.reshape(x.shape[0], self.num_groups, math.prod(x.shape[1:]) // self.num_groups)
        y, by_channel = layer_norm(groups, None, None, self.eps).reshape(x.shape), (-1, *[1] * (x.ndim - 2))
        y = y if self.weight is None else y * self.weight.reshape(by_channel)
        return y if self.bias is None else y + self.bias.reshape(by_channel)


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can replace any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class GELU(Module):
    """`nn.functional.gelu` as a module."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def _settings(self) -> str:
        return self._shown(approximate="none")

    def forward(self, x: Any) -> Tensor:
        return gelu(x, self.approximate)


class SiLU(Module):
    """`x * x.sigmoid()` as a module."""

    def forward(self, x: Any) -> Tensor:
        return BY_NAME["silu"](as_tensor(x))


class Tanh(Module):
    """`x.tanh()` as a module."""

    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).tanh()


class Sigmoid(Module):
    """`x.sigmoid()` as a module."""

    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).sigmoid()


class ReLU(Module):
    """`x.relu()` as a module."""

    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).relu()


class LogSoftmax(Module):
    """`x.log_softmax(dim)` as a module."""

    _needs_features = True

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def _settings(self) -> str:
        return self._shown(dim=-1)

    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).log_softmax(self.dim)

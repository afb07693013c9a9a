"""Batch normalisation."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rnnx._core import Tensor, compute
from rnnx._core.autograd import record_many, wants_gradient
from rnnx._core.context import no_grad, side_effect
from rnnx._core.convert import as_tensors, on_host
from rnnx._ops.creation import ones, zeros
from rnnx._ops.indexing import take
from rnnx._ops.padding import live_rows, unmarked
from rnnx.backends.array import Array
from rnnx.backends.device import Operand
from rnnx.backends.errors import DTypeError
from rnnx.backends.ir.expr import call, program
from rnnx.backends.registry import DeviceSpec
from rnnx.backends.symbolic import derive_object
from rnnx.nn._layers.basic import blank
from rnnx.nn._module.checks import check_sizes
from rnnx.nn._module.module import Module

_SQUARED_DEVIATION = program(lambda x, total, count: (x - total / count) * (x - total / count))
_MOMENTS = program(
    lambda total, squares, count, eps: (total / count, squares / (count - 1), 1 / call("sqrt", squares / count + eps))
)
_NORMALISED = program(lambda x, mean, inverse, weight, bias: (x - mean) * inverse * weight + bias)
_TIMES_NORMALISED = program(lambda g, x, mean, inverse: g * ((x - mean) * inverse))
_INPUT_GRADIENT = program(
    lambda g, x, mean, inverse, weight, by_weight, by_bias, share: (
        (g - (by_bias + (x - mean) * inverse * by_weight) * share) * (inverse * weight)
    )
)


def _normalised(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> list[Tensor]:
    """(rows, features) by its own statistics, which follow it: the mean, and the variance over `rows - 1`."""
    rows, dtype, shape, features = x.device.dense(x._array), x.dtype, x.shape, x.shape[1:]
    total = compute.sum_to(rows, features)
    squares = compute.sum_to(compute.run(_SQUARED_DEVIATION, [rows, total, shape[0]], shape, dtype)[0], features)
    mean, variance, inverse = compute.run(_MOMENTS, [total, squares, shape[0], eps], features, dtype)
    scale: Operand = 1 if weight is None else weight._array
    (y,) = compute.run(_NORMALISED, [rows, mean, inverse, scale, 0 if bias is None else bias._array], shape, dtype)
    inputs, wanted = [tensor for tensor in (x, weight, bias) if tensor is not None], wants_gradient(x)

    def backward(g: Array, *of_statistics: None) -> list[Array | None]:
        by_weight = compute.sum_to(compute.run(_TIMES_NORMALISED, [g, rows, mean, inverse], shape, dtype)[0], features)
        by_bias = compute.sum_to(g, features)
        share = derive_object(operator.truediv, 1, shape[0])
        operands: list[Operand] = [g, rows, mean, inverse, scale, by_weight, by_bias, share]
        by_input = compute.run(_INPUT_GRADIENT, operands, shape, dtype)[0] if wanted else None
        pairs = (x, by_input), (weight, by_weight), (bias, by_bias)
        return [gradient for tensor, gradient in pairs if tensor is not None]

    return record_many([y, mean, variance], inputs, backward)


class BatchNorm1d(Module):
    """Gives each feature a mean of 0 and a variance of 1 over the batch, then scales and shifts it.

    Training takes the batch's statistics, and `eval()` their running averages. As a member of a `Sequencer` it is given
    the live steps alone, so padding never enters the statistics. Inside a cell it takes those of each step's live rows,
    or the running averages at a step that has only one.

    Args:
        num_features: The size of axis 1.
        eps: Added to the variance.
        momentum: The share of each new batch in the running averages. None gives all batches so far an equal share.
        affine: Whether there are a weight and a bias for each feature. They start at 1 and 0.
        track_running_stats: If False, there are no running averages, and eval mode takes the batch's statistics too.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.
        bias: If False, there is only the weight.

    Shapes:
        - x and y: (batch, num_features) or (batch, num_features, steps).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        y = nn.BatchNorm1d(3)(rnnx.randn(16, 3) + 5)
        assert rnnx.allclose(y.mean(0), rnnx.zeros(3), atol=1e-4)
        ```
    """

    _needs_features = True
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        check_sizes(self, num_features=num_features)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = blank(num_features, device=device, dtype=dtype) if affine else None
        self.bias = blank(num_features, device=device, dtype=dtype) if affine and bias else None
        statistics = {
            "running_mean": zeros(num_features, dtype=dtype, device=device),
            "running_var": ones(num_features, dtype=dtype, device=device),
            "num_batches_tracked": zeros((), dtype="int64", device=device),
        }
        for name, start in statistics.items():
            self.register_buffer(name, start if track_running_stats else None)
        self._initialise()

    def _initialise(self) -> None:
        for name, parameter in self._own_parameters():
            parameter.copy_(name == "weight")
        self.reset_running_stats()

    def reset_running_stats(self) -> None:
        """Forget every batch so far."""
        for buffer, start in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.copy_(start)

    def _settings(self) -> str:
        return self._shown(self.num_features, eps=1e-5, momentum=0.1, affine=True, track_running_stats=True)

    @property
    def _uses_batch(self) -> bool:
        return self.training or self.running_mean is None

    def _keeps_rows_apart(self) -> bool:
        return not self._uses_batch and super()._keeps_rows_apart()

    def _checked(self, given: Any) -> Tensor:
        own = [tensor for tensor in (self.weight, self.running_mean) if tensor is not None]
        x: Tensor = as_tensors([given, *own], "BatchNorm1d")[0]
        if x.ndim not in (2, 3) or x.shape[1] != self.num_features:
            raise ValueError(
                f"BatchNorm1d expects an input of shape (batch, {self.num_features}) or (batch, {self.num_features}, "
                f"steps); got {x.shape}. For (steps, batch, features), put it in an nn.Sequencer."
            )
        if x.dtype.kind != "f" or any(tensor.dtype != x.dtype for tensor in own):
            raise DTypeError(f"BatchNorm1d needs floats of its own dtype; got {x.dtype}. Convert with .to(dtype=...).")
        return x

    @no_grad
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        count = self.num_batches_tracked.add_(1)
        share = count.to(dtype=mean.dtype).reciprocal() if self.momentum is None else self.momentum
        self.running_mean.copy_(self.running_mean.lerp(mean, share))
        self.running_var.copy_(self.running_var.lerp(variance, share))

    def _by_batch(self, x: Tensor) -> Tensor:
        """x has its features last."""
        side_effect("it takes statistics over the batch, in a BatchNorm1d that trains or keeps no running averages")
        flags = live_rows(x)
        if flags is None:
            return self._by_own_statistics(x)
        live, mark, x = on_host(flags).reshape(-1), x._rows_of, unmarked(x)
        rows = np.flatnonzero(live)
        if rows.shape[0] * math.prod(x.shape[1:-1]) > 1:
            y = self._by_own_statistics(x if live.all() else take(x, rows))
            y = y if live.all() else take(y, np.where(live, np.cumsum(live) - 1, 0))
        elif self.running_mean is not None:  # the longest row has outlived the others
            y = self._by_averages(x)
        else:
            y = 0 * x if self.bias is None else 0 * x + self.bias
        y._rows_of = mark
        return y

    def _by_own_statistics(self, x: Tensor) -> Tensor:
        count = math.prod(x.shape[:-1])
        if count == 1:
            raise ValueError(
                "BatchNorm1d needs more than one value of each feature for its statistics; got 1. Use a larger batch, "
                "or call eval() to use the running averages."
            )
        if not count:
            y = x if self.weight is None else x * self.weight
            return y if self.bias is None else y + self.bias
        y, mean, variance = _normalised(x.reshape(count, self.num_features), self.weight, self.bias, self.eps)
        if self.training and self.track_running_stats:
            self._track(mean, variance)
        return y.reshape(x.shape)

    def _by_averages(self, x: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None
        # In training, a later step may write to the averages before the backward pass.
        mean = self.running_mean.clone() if self.training else self.running_mean
        scale = (self.running_var + self.eps).rsqrt()
        y: Tensor = (x - mean) * (scale if self.weight is None else scale * self.weight)
        return y if self.bias is None else y + self.bias

    def forward(self, x: Any) -> Tensor:
        """Normalises x, of shape (batch, num_features) or (batch, num_features, steps)."""
        x = self._checked(x)
        normalise = self._by_batch if self._uses_batch else self._by_averages
        return normalise(x) if x.ndim == 2 else normalise(x.transpose(1, 2)).transpose(1, 2)

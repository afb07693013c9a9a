"""Losses. Classes are on the last axis, and a masked element is never read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rnnx._core import Tensor, compute
from rnnx._core.autograd import record
from rnnx._core.convert import as_tensor, as_tensors, booleans, check_range, host_array, integers
from rnnx._core.indexing import take
from rnnx._core.pointwise import softplus
from rnnx._engine.layout import Flags, Index
from rnnx.backends.array import Array, Shape
from rnnx.backends.errors import DTypeError
from rnnx.backends.expr import call, program

_REDUCTIONS = ("mean", "sum", "none")

_SHIFTED_EXP = program(lambda x, largest: call("exp", x - largest))
_SURPRISE = program(lambda total, largest, picked: call("log", total) + (largest - picked))
_SURPRISE_GRADIENT = program(lambda g, e, total, column, label: g * (e / total - call("eq", column, label)))


class _Live:
    """The elements of a target that count, and the way back from their losses to the result."""

    def __init__(self, name: str, shape: Shape, mask: Any, reduction: str, counted: Flags | None = None) -> None:
        if reduction not in _REDUCTIONS:
            raise ValueError(f"{name}'s reduction must be one of {', '.join(_REDUCTIONS)}; got {reduction!r}.")
        if mask is not None:
            flags = booleans(mask, "mask")
            if flags.shape != shape[: flags.ndim]:
                raise ValueError(
                    f"{name} expects a mask that covers the leading axes of the target, {shape}; got {flags.shape}."
                )
            flags = np.broadcast_to(flags.reshape(flags.shape + (1,) * (len(shape) - flags.ndim)), shape)
            counted = flags if counted is None else flags & counted
        self.shape, self.reduction = shape, reduction
        self.index = None if counted is None or counted.all() else np.flatnonzero(counted)

    def rows(self, x: Any) -> Any:
        """(*shape, ...) -> (live elements, ...), for a tensor or a NumPy array."""
        flat = x.reshape((math.prod(self.shape), *x.shape[len(self.shape) :]))
        if self.index is None:
            return flat
        return take(flat, self.index) if isinstance(flat, Tensor) else flat[self.index]

    def result(self, losses: Tensor, weights: Tensor | None = None) -> Tensor:
        """A mean is over the sum of `weights`, if there are any."""
        if self.reduction == "none":
            if self.index is not None:
                places = np.full(math.prod(self.shape), -1)
                places[self.index] = np.arange(len(self.index))
                losses = take(losses, places)
            return losses.reshape(self.shape)
        if self.reduction == "sum":
            return losses.sum()
        if weights is None:
            return losses.sum() / max(len(losses), 1)
        total = weights.sum()
        return losses.sum() / (total + (total == 0))


def _scores(name: str, value: Any, target: Any) -> Tensor:
    scores = as_tensor(value, target if isinstance(target, Tensor) else None)
    if isinstance(target, Tensor):
        as_tensors([scores, target], name)
    if scores.dtype.kind != "f":
        raise DTypeError(f"{name} expects floats as its input; got {scores.dtype}. The target comes second.")
    return scores


def _class_weights(name: str, weight: Any, scores: Tensor) -> Tensor | None:
    if weight is None:
        return None
    weights = as_tensors([scores, weight], name)[1]
    if weights.shape != scores.shape[-1:]:
        raise ValueError(f"{name} expects a weight for each class, {scores.shape[-1:]}; got shape {weights.shape}.")
    return as_tensor(weights).to(dtype=scores.dtype)


def _labelled(name: str, scores: Tensor, target: Any, mask: Any, reduction: str, ignore: int) -> tuple[_Live, Index]:
    labels = integers(target, f"{name}'s target classes")
    if not scores.ndim or labels.shape != scores.shape[:-1]:
        raise ValueError(
            f"{name} expects an input of shape (..., classes) and a target of shape (...); got {scores.shape} and "
            f"{labels.shape}. Classes go on the last axis."
        )
    live = _Live(name, labels.shape, mask, reduction, labels != ignore)
    labels, classes = live.rows(labels), scores.shape[-1]
    check_range(labels, 0, classes, f"A target among {classes} classes", "Mask it, or name it in ignore_index.")
    return live, labels


def _flat_places(rows: Tensor, labels: Index) -> Index:
    return np.arange(len(labels)) * rows.shape[1] + labels


def _surprise(logits: Tensor, labels: Index) -> Tensor:
    """-log_softmax(logits)[label] for each row, with a backward pass of one kernel."""
    x, device, dtype = logits._array, logits.device, logits.dtype
    shape, column = x.shape, (len(labels), 1)
    if not x.size:
        return logits.sum(1)
    largest = compute.reduce("max", x, [1])
    (powers,) = compute.run(_SHIFTED_EXP, [x, largest], shape, dtype)
    total = compute.reduce("sum", powers, [1])
    picked = device.take(compute.reshape(x, (x.size, 1)), _flat_places(logits, labels))
    (losses,) = compute.run(_SURPRISE, [total, largest, picked], column, dtype)
    wanted = labels.astype(dtype).reshape(column)  # exact in float32 up to 2^24 classes

    def backward(g: Array) -> list[Array]:
        numbers = [device.upload(np.arange(shape[1], dtype=dtype)), device.upload(wanted)]
        return compute.run(_SURPRISE_GRADIENT, [compute.reshape(g, column), powers, total, *numbers], shape, dtype)

    return record(compute.reshape(losses, column[:1]), [logits], backward)


def cross_entropy(
    input: Any,
    target: Any,
    *,
    mask: Any = None,
    reduction: str = "mean",
    weight: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Logits (..., classes) against class numbers (...), or against probabilities (..., classes).

    `mask` covers the target's leading axes. The mean is over the live elements, and 0 if there are none.
    """
    name = "cross_entropy"
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {label_smoothing}.")
    logits, target = _scores(name, input, target), target if isinstance(target, Tensor) else host_array(target)
    weights = _class_weights(name, weight, logits)

    def weighted_sum(values: Tensor) -> Tensor:
        return (values if weights is None else values * weights).sum(-1)

    if logits.ndim and target.shape == logits.shape and target.dtype.kind == "f":
        live = _Live(name, logits.shape[:-1], mask, reduction)
        chances = as_tensor(live.rows(target), logits) * (1 - label_smoothing) + label_smoothing / logits.shape[-1]
        return live.result(-weighted_sum(chances * live.rows(logits).log_softmax(-1)))

    live, labels = _labelled(name, logits, target, mask, reduction, ignore_index)
    rows = live.rows(logits)
    own = None if weights is None else take(weights, labels)
    losses = _surprise(rows, labels) if own is None else _surprise(rows, labels) * own
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing / rows.shape[1] * weighted_sum(rows.log_softmax(-1))
    return live.result(losses, own)


def nll_loss(
    input: Any, target: Any, *, mask: Any = None, reduction: str = "mean", weight: Any = None, ignore_index: int = -100
) -> Tensor:
    """Log-probabilities (..., classes) against class numbers (...). Masks work as in `cross_entropy`."""
    scores = _scores("nll_loss", input, target)
    weights = _class_weights("nll_loss", weight, scores)
    live, labels = _labelled("nll_loss", scores, target, mask, reduction, ignore_index)
    rows = live.rows(scores)
    losses = -take(rows.reshape(math.prod(rows.shape)), _flat_places(rows, labels))
    own = None if weights is None else take(weights, labels)
    return live.result(losses if own is None else losses * own, own)


def _elements(name: str, input: Any, target: Any, mask: Any, reduction: str, *extras: Any) -> tuple[_Live, list[Any]]:
    """The live elements of the input, of the target, and of each extra that is not None, broadcast."""
    scores = _scores(name, input, target)
    target = as_tensor(target, scores)
    if target.shape != scores.shape:
        raise ValueError(
            f"{name} expects an input and a target of one shape; got {scores.shape} and {target.shape}. "
            "Broadcasting them is usually a mistake: squeeze or expand one."
        )
    live = _Live(name, scores.shape, mask, reduction)
    values = [None if v is None else as_tensor(v, scores) for v in (scores, target, *extras)]
    return live, [None if v is None else live.rows(v.to(dtype=scores.dtype).expand(scores.shape)) for v in values]


def mse_loss(input: Any, target: Any, *, mask: Any = None, reduction: str = "mean", weight: Any = None) -> Tensor:
    """The squared error. `mask` covers the target's leading axes, or all of them."""
    live, (x, y, weights) = _elements("mse_loss", input, target, mask, reduction, weight)
    losses = (x - y) ** 2
    return live.result(losses if weights is None else losses * weights, weights)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, *, mask: Any = None, reduction: str = "mean", weight: Any = None, pos_weight: Any = None
) -> Tensor:
    """Logits against probabilities of the same shape. `mask` covers the target's leading axes, or all of them."""
    name = "binary_cross_entropy_with_logits"
    live, (x, y, weights, positive) = _elements(name, input, target, mask, reduction, weight, pos_weight)
    losses = (1 - y) * softplus(x) + (y if positive is None else y * positive) * softplus(-x)
    return live.result(losses if weights is None else losses * weights)

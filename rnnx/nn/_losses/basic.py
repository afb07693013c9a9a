"""Losses. Classes are on the last axis. What a masked element holds reaches neither the loss nor any gradient.

Targets and masks are data: whatever their values, a loss asks the same work of its device.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from rnnx._core import Tensor, batch_rows, compute
from rnnx._core.autograd import record
from rnnx._core.convert import as_tensor, as_tensors, booleans, host_array, upload
from rnnx._jit.auto_replay import replayed
from rnnx._ops import ids
from rnnx._ops.indexing import kept, take
from rnnx._ops.pointwise import softplus
from rnnx.backends.array import BOOL, INT32, Array, Shape
from rnnx.backends.errors import DTypeError
from rnnx.backends.ir.expr import call, program, where
from rnnx.backends.runtime.ids import Bounds

P = ParamSpec("P")

_REDUCTIONS = ("mean", "sum", "none")

_TARGET_RULE = (
    "A target among {size} classes must be from {low} to {last}; got {id}. Mask it, or name it in ignore_index."
)
_MASK_RULE = "mask must hold booleans, or zeros and ones; got {}. Compare it, as in x != 0."
_INTEGER_FLAGS, _FLOAT_FLAGS = Bounds(_MASK_RULE.format("{id}"), 2), Bounds(_MASK_RULE.format("another number"), 2)

_IS_ODD = program(lambda flag: 2 * call("and", call("ne", flag, 0), call("ne", flag, 1)))
_OVER_COUNT = program(lambda x, count: x / call("maximum", count, 1))
_LABEL_AND_LIVE = program(lambda row: (row, row >= 0))
_SHIFTED_EXP = program(lambda x, largest: call("exp", x - largest))
_NLL = program(lambda live, total, largest, picked: where(live, call("log", total) + (largest - picked), 0))
_NLL_GRADIENT = program(
    lambda g, e, total, column, label: where(label < 0, 0, g * (e / total - call("eq", column, label)))
)
_PICK_GRADIENT = program(lambda g, column, label: where(call("eq", column, label), g, 0))


def _loss(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Gives it automatic replay. A mask on the host is checked there first, as it is without one."""
    call = replayed(function)

    @functools.wraps(function)
    def loss(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if not isinstance(kwargs.get("mask"), (Tensor, type(None))):
            kwargs["mask"] = booleans(kwargs["mask"], "mask")
        return call(*args, **kwargs)

    return loss


def check_reduction(name: str, reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{name}'s reduction must be one of {', '.join(_REDUCTIONS)}; got {reduction!r}.")


def _mask(name: str, mask: Any, shape: Shape, scores: Tensor) -> Array | None:
    """Zeros and ones on the device of the scores, with as many axes as `shape`."""
    if mask is None:
        return None
    flags: Array = mask._array if ids.is_on(mask, scores.device) else upload(booleans(mask, "mask"), scores.device)
    if flags.shape != shape[: len(flags.shape)]:
        raise ValueError(
            f"{name} expects a mask that covers the leading axes of the target, {shape}; got {flags.shape}."
        )
    if flags.dtype.kind == "f":
        ids.locate(compute.run(_IS_ODD, [flags], flags.shape, flags.dtype, INT32)[0], _FLOAT_FLAGS)
    elif flags.dtype != BOOL:
        ids.locate(flags, _INTEGER_FLAGS)
    return compute.reshape(flags, flags.shape + (1,) * (len(shape) - len(flags.shape)))


class _Live:
    """The elements of a target that count, and the reduction of their losses."""

    def __init__(self, name: str, shape: Shape, flags: Array | None, reduction: str) -> None:
        """`flags` are zeros and ones in the dtype of the losses, and broadcast against them."""
        check_reduction(name, reduction)
        self.shape, self.flags, self.reduction = shape, flags, reduction

    @staticmethod
    def masked(name: str, scores: Tensor, shape: Shape, mask: Any, reduction: str) -> _Live:
        flags = _mask(name, mask, shape, scores)
        return _Live(name, shape, None if flags is None else compute.cast(flags, scores.dtype), reduction)

    def only(self, x: Tensor) -> Tensor:
        """x, which may have further axes, with zeros at the elements that do not count."""
        if self.flags is None:
            return x
        shape = self.flags.shape
        return kept(x, compute.reshape(self.flags, shape + (1,) * (x.ndim - len(shape))))

    def result(self, losses: Tensor, weights: Tensor | None = None) -> Tensor:
        """Reduces the losses. A mean is over the sum of `weights`, if given. Both are zero at masked elements."""
        if self.reduction == "none":
            return losses.reshape(self.shape)
        total = losses.sum()
        if self.reduction == "sum":
            return total
        batch_rows.mark_mixed(total, losses)  # in a cell's padded step, the count would include the masked rows
        if weights is not None:
            weight = weights.sum()
            return total / (weight + (weight == 0))
        if self.flags is None:
            return total / max(math.prod(self.shape), 1)
        count = compute.sum_to(self.flags.broadcast(losses.shape), ())

        def over_count(x: Array) -> list[Array]:
            return compute.run(_OVER_COUNT, [x, count], (), x.dtype)

        return record(over_count(total._array)[0], [total], over_count)


def checked_scores(name: str, value: Any, target: Any) -> Tensor:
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


def _columns_and_labels(labels: Array, classes: int) -> list[Array]:
    """A row and a column that are equal where a score is its row's class's."""
    return [labels.device.upload(np.arange(classes, dtype=labels.dtype)), compute.reshape(labels, (labels.size, 1))]


class _Labelled:
    """Scores as a matrix, with a class for each row that counts."""

    def __init__(self, name: str, scores: Tensor, target: Any, mask: Any, reduction: str, ignore: int) -> None:
        labels = ids.as_ids(target, scores.device, f"{name}'s target classes")
        shape = labels.shape
        if not scores.ndim or shape != scores.shape[:-1]:
            raise ValueError(
                f"{name} expects an input of shape (..., classes) and a target of shape (...); got {scores.shape} and "
                f"{shape}. Classes go on the last axis."
            )
        count, classes, flags = math.prod(shape), scores.shape[-1], _mask(name, mask, shape, scores)
        labels = as_tensor(labels, scores)
        bounds = Bounds(_TARGET_RULE, classes, ignored=ignore)
        index = ids.locate(labels._array, bounds, None if flags is None else flags.broadcast(shape))
        self.classes = ids.Rows(index, (count,), classes)
        self.scores = scores.reshape(count, classes)
        # As floats, which are exact in float32 up to 2^24 classes.
        self._labels, self._counted = compute.run(_LABEL_AND_LIVE, [index], (count,), scores.dtype)
        self.live = _Live(name, shape, self._counted, reduction)

    def _picked(self) -> Array:
        x = self.scores._array
        return self.scores.device.take(x.view((*x.shape, 1), (*x.strides, 1)), self.classes.index)

    def picked(self) -> Tensor:
        """Each row's score for its class."""
        shape, dtype, labels = self.scores.shape, self.scores.dtype, self._labels

        def backward(g: Array) -> list[Array]:
            operands = [compute.reshape(g, (shape[0], 1)), *_columns_and_labels(labels, shape[1])]
            return compute.run(_PICK_GRADIENT, operands, shape, dtype)

        return record(compute.reshape(self._picked(), shape[:1]), [self.scores], backward)

    def negative_log_likelihood(self) -> Tensor:
        """-log_softmax(scores)[class] for each row, with a backward pass of one kernel."""
        x, labels = self.scores._array, self._labels
        shape, column, dtype = x.shape, (x.shape[0], 1), x.dtype
        if not x.size:
            return self.scores.sum(1)
        largest = compute.reduce("max", x, [1])
        (powers,) = compute.run(_SHIFTED_EXP, [x, largest], shape, dtype)
        total = compute.reduce("sum", powers, [1])
        counted = compute.reshape(self._counted, column)
        (losses,) = compute.run(_NLL, [counted, total, largest, self._picked()], column, dtype)

        def backward(g: Array) -> list[Array]:
            operands = [compute.reshape(g, column), powers, total, *_columns_and_labels(labels, shape[1])]
            return compute.run(_NLL_GRADIENT, operands, shape, dtype)

        return record(compute.reshape(losses, shape[:1]), [self.scores], backward)


@_loss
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
    """The cross entropy of logits against their targets: `-log_softmax(input)[target]`.

    Classes are on the **last** axis, where PyTorch has them on axis 1.

    Args:
        input: Logits, (..., classes).
        target: Class numbers, (...); or probabilities, (..., classes).
        mask: Booleans that cover the leading axes of (...), or all of them. What a False element holds reaches neither
            the loss nor any gradient.
        reduction: "mean" over the live elements, which is 0 if there are none; "sum"; or "none".
        weight: (classes,), a factor for each class. With class numbers as targets, the mean divides by the sum of their
            weights.
        ignore_index: A class number that counts as masked.
        label_smoothing: The share of each target, from 0 to 1, that is spread evenly over all the classes.

    Returns:
        A tensor without axes; or with "none", each element's loss, which is zero where it is masked.

    Example:
        ```python
        import math
        import rnnx
        from rnnx import nn

        tokens = rnnx.tensor([[3, 1], [2, 0]])  # (steps, batch), padded with 0
        loss = nn.cross_entropy(rnnx.zeros(2, 2, 5), tokens, mask=tokens != 0)
        assert math.isclose(loss.item(), math.log(5), rel_tol=1e-5)
        ```
    """
    name = "cross_entropy"
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {label_smoothing}.")
    logits = checked_scores(name, input, target)
    target = target if isinstance(target, Tensor) else host_array(target)
    weights = _class_weights(name, weight, logits)

    def weighted_sum(values: Tensor) -> Tensor:
        return (values if weights is None else values * weights).sum(-1)

    if logits.ndim and target.shape == logits.shape and target.dtype.kind == "f":
        live = _Live.masked(name, logits, logits.shape[:-1], mask, reduction)
        chances = live.only(as_tensor(target, logits)) * (1 - label_smoothing) + label_smoothing / logits.shape[-1]
        return live.result(live.only(-weighted_sum(chances * live.only(logits).log_softmax(-1))))

    labelled = _Labelled(name, logits, target, mask, reduction, ignore_index)
    live, losses = labelled.live, labelled.negative_log_likelihood()
    row_weights = None if weights is None else take(weights, labelled.classes)
    if row_weights is not None:
        losses = losses * row_weights
    if label_smoothing:
        spread = live.only(weighted_sum(live.only(labelled.scores).log_softmax(-1)))
        losses = (1 - label_smoothing) * losses - label_smoothing / logits.shape[-1] * spread
    return live.result(losses, row_weights)


@_loss
def nll_loss(
    input: Any, target: Any, *, mask: Any = None, reduction: str = "mean", weight: Any = None, ignore_index: int = -100
) -> Tensor:
    """The negative log-likelihood: `-input[target]`.

    Classes are on the **last** axis, where PyTorch has them on axis 1.

    Args:
        input: Log-probabilities, (..., classes).
        target: Class numbers, (...).
        mask: Booleans that cover the target's leading axes, or all of them. What a False element holds reaches neither
            the loss nor any gradient.
        reduction: "mean" over the live elements, which is 0 if there are none; "sum"; or "none".
        weight: (classes,), a factor for each class. With class numbers as targets, the mean divides by the sum of their
            weights.
        ignore_index: A class number that counts as masked.

    Returns:
        A tensor without axes; or with "none", each element's loss, which is zero where it is masked.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert nn.nll_loss(rnnx.tensor([[-0.5, -1.0]]), [1]).item() == 1.0
        ```
    """
    scores = checked_scores("nll_loss", input, target)
    weights = _class_weights("nll_loss", weight, scores)
    labelled = _Labelled("nll_loss", scores, target, mask, reduction, ignore_index)
    losses = 0 - labelled.picked()
    if weights is None:
        return labelled.live.result(losses)
    row_weights = take(weights, labelled.classes)
    return labelled.live.result(losses * row_weights, row_weights)


def _elements(name: str, input: Any, target: Any, mask: Any, reduction: str, *extras: Any) -> tuple[_Live, list[Any]]:
    """The input, the target, and each extra that is not None: broadcast, and zero where they are masked."""
    scores = checked_scores(name, input, target)
    target = as_tensor(target, scores)
    if target.shape != scores.shape:
        raise ValueError(
            f"{name} expects an input and a target of one shape; got {scores.shape} and {target.shape}. "
            "Broadcasting them is usually a mistake: squeeze or expand one."
        )
    live = _Live.masked(name, scores, scores.shape, mask, reduction)
    values = [None if v is None else as_tensor(v, scores) for v in (scores, target, *extras)]
    return live, [None if v is None else live.only(v.to(dtype=scores.dtype).expand(scores.shape)) for v in values]


@_loss
def mse_loss(input: Any, target: Any, *, mask: Any = None, reduction: str = "mean", weight: Any = None) -> Tensor:
    """The squared error: `(input - target) ** 2`.

    Args:
        input: Floats of any shape.
        target: Values of the same shape. They are not broadcast.
        mask: Booleans that cover the target's leading axes, or all of them. What a False element holds reaches neither
            the loss nor any gradient.
        reduction: "mean" over the live elements, which is 0 if there are none; "sum"; or "none".
        weight: A factor for each element, which broadcasts to the input. The mean divides by the sum of the live ones.

    Returns:
        A tensor without axes; or with "none", each element's loss, which is zero where it is masked.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        assert nn.mse_loss(rnnx.tensor([1.0, 9.0]), [3.0, 0.0], mask=[True, False]).item() == 4.0
        ```
    """
    live, (x, y, weights) = _elements("mse_loss", input, target, mask, reduction, weight)
    losses = (x - y) ** 2
    return live.result(losses if weights is None else losses * weights, weights)


@_loss
def binary_cross_entropy_with_logits(
    input: Any, target: Any, *, mask: Any = None, reduction: str = "mean", weight: Any = None, pos_weight: Any = None
) -> Tensor:
    """The cross entropy of `sigmoid(input)` against probabilities, without overflow.

    ```math
    p = sigmoid(input)
    loss = -w * (w_pos * target * log(p) + (1 - target) * log(1 - p))
    ```

    Here w is `weight`, and w_pos is `pos_weight`.

    Args:
        input: Logits of any shape.
        target: Probabilities of the same shape.
        mask: Booleans that cover the target's leading axes, or all of them. What a False element holds reaches neither
            the loss nor any gradient.
        reduction: "mean" over the live elements, which is 0 if there are none; "sum"; or "none".
        weight: A factor for each element, which broadcasts to the input.
        pos_weight: A factor for the positive term, which broadcasts likewise.

    Returns:
        A tensor without axes; or with "none", each element's loss, which is zero where it is masked.

    Example:
        ```python
        import math
        import rnnx
        from rnnx import nn

        loss = nn.binary_cross_entropy_with_logits(rnnx.zeros(2), [0.0, 1.0])
        assert math.isclose(loss.item(), math.log(2), rel_tol=1e-5)
        ```
    """
    name = "binary_cross_entropy_with_logits"
    live, (x, y, weights, positive) = _elements(name, input, target, mask, reduction, weight, pos_weight)
    losses = (1 - y) * softplus(x) + (y if positive is None else y * positive) * softplus(-x)
    return live.result(live.only(losses) if weights is None else losses * weights)

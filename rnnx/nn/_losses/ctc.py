"""Connectionist temporal classification. Padded targets and lengths are data, as any loss's targets are."""

from __future__ import annotations

import math
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._core import Tensor, compute, mirror
from rnnx._core.autograd import record, wants_gradient
from rnnx._core.context import watcher
from rnnx._core.convert import as_tensor, integers
from rnnx._ops import ids
from rnnx._ops.indexing import take
from rnnx.backends.array import BOOL, Array
from rnnx.backends.device import Device, Operand
from rnnx.backends.ir.ctc import Transcripts
from rnnx.backends.ir.expr import call, program, where
from rnnx.backends.runtime.ids import Bounds
from rnnx.backends.symbolic import counting
from rnnx.nn._losses.basic import check_reduction, checked_scores

if TYPE_CHECKING:
    from rnnx._ops.ids import Ids

_STEPS_RULE = (
    "An entry of ctc_loss's input_lengths must be from 0 to the {last} steps of log_probs; got {id}. The steps are the "
    "first axis, and a convolution's stride shortens the lengths too."
)
_LENGTH_RULE = "An entry of ctc_loss's target_lengths must be from 0 to the targets' width, {last}; got {id}."
_LABEL_RULE = "A label among ctc_loss's {size} classes must be from {low} to {last}; got {id}."
_BLANK_RULE = "ctc_loss's targets may not hold the blank, {}. Number the labels around it, or pass another blank."

_BELOW = program(lambda position, length: position < length)
_EQUAL = program(lambda label, blank: call("eq", label, blank))
# `if_infinite` stands for x in a row that no path can spell. Only a mean has a number of `rows` other than 0.
_WEIGHTED = program(
    lambda x, loss, if_infinite, length, rows: (
        where(call("eq", loss, math.inf), if_infinite, x) * where(rows, 1 / rows / call("maximum", length, 1), 1)
    )
)


class _Rules(NamedTuple):
    steps: Bounds
    lengths: Bounds
    labels: Bounds
    blank: int

    @property
    def no_blank(self) -> Bounds:
        """The bounds for flags that say which labels are the blank."""
        return Bounds(_BLANK_RULE.format(self.blank), 1)

    def checked(self, labels: NDArray[Any], steps: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
        """The labels, no wider than the longest target, and with -1 as their padding."""
        self.steps.check(steps)
        self.lengths.check(lengths)
        labels = labels[:, : lengths.max(initial=0)]
        counts = np.arange(labels.shape[1]) < lengths[:, None]
        used = labels[counts]
        self.labels.check(used)
        self.no_blank.check(used == self.blank)
        return np.where(counts, labels, -1)


def _hold_on_host(labels: Any, steps: Any, lengths: Any, rules: _Rules) -> bool:
    if labels is None or steps is None or lengths is None:
        return False
    rules.checked(labels, steps, lengths)
    return True


def _from_host(
    labels: NDArray[Any], steps: NDArray[Any], lengths: NDArray[Any], rules: _Rules, device: Device
) -> Transcripts:
    labels = rules.checked(labels, steps, lengths)
    return Transcripts(device.index(labels), device.index(steps), device.index(lengths), rules.blank)


def _on_device(labels: Array, steps: Array, lengths: Array, rules: _Rules) -> Transcripts:
    device, (rows, width), flat = labels.device, labels.shape, (labels.size,)
    if not ids.on_host_at_every_call(_hold_on_host, [labels, steps, lengths], rules):
        device.faults.expect()
    steps, lengths = device.locate(steps, rules.steps, None), device.locate(lengths, rules.lengths, None)
    positions = [device.index(counting(width)), compute.reshape(lengths, (rows, 1))]
    counts = compute.reshape(compute.run(_BELOW, positions, labels.shape, lengths.dtype, BOOL)[0], flat)
    index = device.locate(compute.reshape(labels, flat), rules.labels, counts)
    device.locate(compute.run(_EQUAL, [index, rules.blank], flat, index.dtype)[0], rules.no_blank, None)
    return Transcripts(compute.reshape(index, labels.shape), steps, lengths, rules.blank)


def _lengths(value: Any, name: str, x: Tensor) -> Ids:
    lengths, rows = ids.as_ids(value, x.device, f"ctc_loss's {name}"), x.shape[1]
    if math.prod(lengths.shape) != rows:
        raise ValueError(
            f"ctc_loss expects {name} with an entry for each row, ({rows},); got shape {lengths.shape}. log_probs is "
            "read as (steps, batch, classes): transpose it if its batch is first."
        )
    return lengths.reshape(rows)


def _padded(targets: Ids, lengths: Ids) -> Ids:
    """Targets that lie end to end, as rows. The lengths decide their shape, so the host reads those."""
    counts = integers(lengths, "ctc_loss's target_lengths")
    if counts.sum() != len(targets) or (counts < 0).any():
        raise ValueError(
            f"ctc_loss's {len(targets)} targets lie end to end, so target_lengths must add up to that many; got "
            f"{counts.tolist()}. Padded targets have the shape (batch, longest)."
        )
    positions = np.minimum((np.cumsum(counts) - counts)[:, None] + np.arange(counts.max(initial=0)), len(targets) - 1)
    return take(targets, positions) if isinstance(targets, Tensor) else targets[positions]


def _transcripts(
    x: Tensor, targets: Any, input_lengths: Any, target_lengths: Any, blank: int, unbatched: bool
) -> Transcripts:
    (count, rows, classes), device = x.shape, x.device
    if not isinstance(blank, Integral) or not 0 <= blank < classes:
        raise ValueError(f"ctc_loss's blank must be one of the {classes} classes, from 0; got {blank!r}.")
    steps = _lengths(input_lengths, "input_lengths", x)
    lengths = _lengths(target_lengths, "target_lengths", x)
    labels = ids.as_ids(targets, device, "ctc_loss's targets")
    if labels.ndim == 1:
        labels = labels[None] if unbatched else _padded(labels, lengths)
    if labels.ndim != 2 or labels.shape[0] != rows:
        raise ValueError(
            f"ctc_loss expects targets of shape ({rows}, longest), or one vector of them all; got {labels.shape}. "
            "Their batch comes first, as from data.pad(targets, batch_first=True)."
        )
    rules = _Rules(
        Bounds(_STEPS_RULE, count + 1), Bounds(_LENGTH_RULE, labels.shape[1] + 1), Bounds(_LABEL_RULE, classes), blank
    )
    given = (labels, steps, lengths)
    known: list[Any] = [mirror.origin_of(v._array).values() if isinstance(v, Tensor) else v for v in given]
    if watcher() is None and all(values is not None for values in known):
        return _from_host(known[0], known[1], known[2], rules, device)
    tensors = [as_tensor(values, x) for values in given]
    if watching := watcher():
        watching.note_operation(tensors, [])
    return _on_device(tensors[0]._array, tensors[1]._array, tensors[2]._array, rules)


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Connectionist temporal classification: the negative log of the summed chances of all of a target's alignments.

    Args:
        log_probs: (steps, batch, classes), from `log_softmax`. As in PyTorch, the gradient counts on that. A single
            sequence may be (steps, classes).
        targets: (batch, longest), padded with anything; or one vector of them all, end to end. They may not hold the
            blank.
        input_lengths: (batch,), each row's number of steps.
        target_lengths: (batch,), each row's number of labels.
        blank: The class that stands for no label.
        reduction: "mean", which first divides each row's loss by its target's length; "sum"; or "none".
        zero_infinity: A target that is too long for its steps has an infinite loss and a gradient of NaN. This makes
            both zero.

    Returns:
        A tensor without axes; or with "none", each row's loss, (batch,).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        log_probs = rnnx.randn(12, 2, 5).log_softmax(-1)
        losses = nn.ctc_loss(log_probs, [[1, 2, 2], [4, 3, 0]], [12, 9], [3, 2], reduction="none")
        assert losses.shape == (2,)
        ```
    """
    check_reduction("ctc_loss", reduction)
    x = checked_scores("ctc_loss", log_probs, targets)
    if x.ndim not in (2, 3):
        raise ValueError(f"ctc_loss expects log_probs of shape (steps, batch, classes); got {x.shape}.")
    unbatched = x.ndim == 2
    x = x.unsqueeze(1) if unbatched else x
    transcripts = _transcripts(x, targets, input_lengths, target_lengths, blank, unbatched)
    device, scores, rows = x.device, x._array, x.shape[1]
    losses, lattice = device.ctc_paths(scores, transcripts, 2 if wants_gradient(x) else 1)
    mean_of = max(rows, 1) if reduction == "mean" else 0

    def weighted(values: Array, if_infinite: float) -> Array:
        operands: list[Operand] = [values, losses, 0 if zero_infinity else if_infinite, transcripts.lengths, mean_of]
        return compute.run(_WEIGHTED, operands, (rows,), scores.dtype)[0]

    def backward(g: Array) -> list[Array]:
        return [device.ctc_gradient(scores, transcripts, lattice, weighted(g, math.nan))]

    each = weighted(losses, math.inf)
    return record(each if reduction == "none" and not unbatched else compute.sum_to(each, ()), [x], backward)

"""Follows the rows of the batch through the operations of a step that has padding.

Such a step is given all the batch's rows, and marks its input and its state. Each operation passes the mark on to its
result. One that moves data from one row to another marks its result as mixed instead. If a mixed tensor becomes a
result of the step, is read by the host or is written somewhere, the cell must be given its live rows alone.

`inherit` is the rule for any operation that leaves the batch's axis as it is. Any other operation calls one of
the `after_` functions on its result.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from rnnx._core.context import context
from rnnx._core.tensor import Tensor

_MIXED = 0


class PaddedCall(Protocol):
    batch: int

    def note_mixing(self) -> None:
        """What one row holds has reached another."""

    def note_read(self) -> None:
        """The host is about to read all the rows of a tensor."""

    def note_sum(self) -> None:
        """The user's code is about to sum over the live rows."""


class RowMark(NamedTuple):
    """Element i of the tensor, in row-major order, belongs to row `i // stride % batch`. So a reshape keeps it."""

    call: PaddedCall
    stride: int  # or _MIXED

    def is_current(self) -> bool:
        return self.call is getattr(context.cell, "call", None)

    def note_read(self) -> None:
        """The host reads a tensor that has this mark. A hook may look at whatever it likes."""
        if self.is_current() and not context.in_hook:
            if self.stride == _MIXED:
                self.call.note_mixing()
            else:
                self.call.note_read()


class BatchAxis(NamedTuple):
    """An axis of size outer * batch * inner, which was merged from three."""

    axis: int
    inner: int


def mark_of(x: Tensor) -> RowMark | None:
    """Only a mark of the call that is running counts."""
    mark: RowMark | None = x._rows_of
    return mark if mark is not None and mark.is_current() else None


def batch_axis(x: Tensor) -> BatchAxis | None:
    """None if x has no mark, is mixed, or has been reshaped so that its batch spans several axes."""
    mark = mark_of(x)
    if mark is None or mark.stride == _MIXED or 0 in x.shape:
        return None
    after = 1
    for axis in reversed(range(x.ndim)):
        through = after * x.shape[axis]
        if mark.stride % after == 0 and through % (mark.stride * mark.call.batch) == 0:
            return BatchAxis(axis, mark.stride // after)
        after = through
    return None


def mark_batch_first(x: Tensor, call: PaddedCall) -> None:
    x._rows_of = RowMark(call, math.prod(x.shape[1:])) if 0 not in x.shape else None


def mark_mixed(result: Tensor, source: Tensor) -> None:
    if mark := mark_of(source):
        result._rows_of = RowMark(mark.call, _MIXED)


def inherit(result: Tensor, sources: Iterable[tuple[Tensor, int]]) -> None:
    """Marks a result. Each source comes with the number of positions by which its axes move to the right in it."""
    marks, is_mixed = set(), False
    for x, shift in sources:
        if (mark := mark_of(x)) is None:
            continue
        is_mixed |= mark.stride == _MIXED  # even if it is empty, since that too says something of the other rows
        stride, found = _MIXED, batch_axis(x)
        if found is not None:
            axis = found.axis + shift
            if 0 <= axis < result.ndim and result.shape[axis] == x.shape[found.axis]:
                stride = found.inner * math.prod(result.shape[axis + 1 :])
        marks.add(RowMark(mark.call, stride))
    if is_mixed or len(marks) > 1:  # one source's row meets another's other rows
        result._rows_of = RowMark(marks.pop().call, _MIXED)
    else:
        result._rows_of = marks.pop() if marks and 0 not in result.shape else None


def inherit_by_broadcasting(result: Tensor, inputs: Iterable[Tensor]) -> None:
    """The default. A result with more axes has new leading ones, and one with fewer has lost trailing ones."""
    inherit(result, [(x, max(0, result.ndim - x.ndim)) for x in inputs])


def after_permuting(result: Tensor, x: Tensor, axes: tuple[int, ...]) -> None:
    if found := batch_axis(x):
        inherit(result, [(x, axes.index(found.axis) - found.axis)])


def after_adding_axis(result: Tensor, x: Tensor, axis: int) -> None:
    if found := batch_axis(x):
        inherit(result, [(x, int(axis <= found.axis))])


def after_working_along(result: Tensor, x: Tensor, axis: int) -> None:
    """For an operation that combines or reorders the elements along one axis."""
    if (found := batch_axis(x)) and found.axis == axis:
        mark_mixed(result, x)


def after_slicing(result: Tensor, x: Tensor, axis: int, start: int, step: int) -> None:
    """Along the batch's axis, only whole copies of the batch can be taken, as when `chunk` undoes `cat`."""
    mark, found = mark_of(x), batch_axis(x)
    if mark and found and found.axis == axis:
        period = found.inner * mark.call.batch
        is_whole = step == 1 and start % period == 0 and result.shape[axis] % period == 0
        result._rows_of = mark if is_whole else RowMark(mark.call, _MIXED)


def after_joining(result: Tensor, parts: tuple[Tensor, ...], axis: int) -> None:
    """Along the batch's axis, only whole copies of the batch can be joined."""
    mark, found = mark_of(parts[0]), batch_axis(parts[0])
    if found and found.axis == axis and all(mark_of(part) == mark for part in parts):
        result._rows_of = mark


def note_write(target: Tensor, value: Tensor) -> None:
    """`value` is written over `target`, in place."""
    if mark_of(target) or mark_of(value):
        inherit_by_broadcasting(target, [target, value])
        mark = mark_of(target)
        if mark and mark.stride == _MIXED and not context.in_hook:
            mark.call.note_mixing()


def note_result(x: Tensor) -> None:
    """x is a result of the step, and so must have the batch first."""
    if (mark := mark_of(x)) and (mark.stride == _MIXED or batch_axis(x) != BatchAxis(0, 1)):
        mark.call.note_mixing()

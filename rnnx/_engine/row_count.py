"""Finds out whether a cell computes with the size of its batch, as `x / len(x)` does.

That size would count the masked rows. It is a plain int, which cannot be followed, and most cells read it only to shape
a tensor. So one step is rehearsed on batches of two sizes, and the numbers that meet its tensors are compared.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import math
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnx._compiler.frontend.effects import Stopped
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core.context import context
from rnnx._engine import inputs
from rnnx._engine.layout import Layout
from rnnx._engine.mixing import SIZE_NAMES, Trial
from rnnx._observe.libraries import is_tensor
from rnnx._observe.locations import Location
from rnnx._ops.indexing import take
from rnnx.backends.runtime import recording
from rnnx.backends.symbolic import open_scopes, value_of

_graphs_that_count: weakref.WeakKeyDictionary[object, dict[Hashable, bool]] = weakref.WeakKeyDictionary()

_LIBRARIES = ("rnnx", "torch", "numpy")
# To these functions an int is a number. To any other it is a size, an axis or an index.
_TAKE_NUMBERS = frozenset({
    "add", "sub", "subtract", "rsub", "mul", "multiply", "div", "divide", "true_divide", "truediv", "floor_divide",
    "pow", "power", "fmod", "remainder", "clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "where",
    "lerp", "eq", "ne", "lt", "le", "gt", "ge", "masked_fill", "fill", "full_like", "tensor", "as_tensor",
    "scalar_tensor", "array", "asarray", "addcmul", "addcdiv", "addmm", "setitem",
})  # fmt: skip
_OPERATOR = "an operator"
_FILL = ("full", "new_full")  # whose first argument is a shape


class Counts(enum.Enum):
    NO = enum.auto()
    MAYBE = enum.auto()  # some of its code could not be rehearsed
    YES = enum.auto()


class _Site(NamedTuple):
    code: types.CodeType
    line: int
    operation: str
    visit: int


def _is_array(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, np.ndarray)


def _numbers(values: Sequence[Any], kinds: tuple[type, ...]) -> Iterator[Any]:
    for value in values:
        if type(value) in (list, tuple):
            yield from _numbers(value, kinds)
        elif isinstance(value, kinds):
            yield value


def _reads_length(name: str, given: Sequence[Any]) -> bool:
    """Whether a call is `len(x)`, `x.size(0)` or `x.shape[0]`."""
    if name == "len":
        return any(map(_is_array, given))
    is_of_sizes = name == "size" or (name == "getitem" and any(isinstance(sizes, tuple) for sizes in given[:1]))
    return is_of_sizes and any(type(axis) is int and axis == 0 for axis in given[-1:])


@functools.lru_cache(maxsize=256)
def _has_branch(code: types.CodeType) -> bool:
    return any("JUMP" in step.opname and "_IF_" in step.opname for step in dis.get_instructions(code))


class _NumberLog(Trial):
    """One step's operations on tensors, each with the Python numbers that it was given."""

    def __init__(self, framework: str | None, is_in_hook: Callable[[], bool]) -> None:
        super().__init__(framework)
        self._is_in_hook = is_in_hook
        self._visits = collections.Counter[Any]()
        self.sites: dict[_Site, list[Any]] = {}
        self.other_sizes: set[int] = set()  # the ints that the cell holds, and the sizes of all axes but the first
        self.functions: set[types.CodeType] = set()  # the user's
        self.after_a_length: set[_Site] = (
            set()
        )  # whose last operand comes from the size of a first axis, as in `x / len(x)`
        self._length_read_at: object = None
        self.has_ended = self.has_stopped_in_hook = False

    def _add(self, operation: str, operands: Sequence[Any], numbers: Iterator[Any]) -> None:
        if self.line is None or self._is_in_hook():
            return
        self._visits[self.line, operation] += 1
        site = _Site(*self.line, operation, self._visits[self.line, operation])
        self.sites[site] = list(numbers)
        if self._length_read_at == self.line:
            self.after_a_length.add(site)
        self.other_sizes.update(size for operand in filter(_is_array, operands) for size in operand.shape[1:])

    def _note_function(self) -> None:
        if self.line is not None and self.line[0] not in self.functions and not self._is_in_hook():
            self.functions.add(self.line[0])

    def guard(self, location: Location, value: Any) -> None:
        self._note_function()
        self._length_read_at = None
        if type(value) is int:
            self.other_sizes.add(value)

    def note_operator(self, operands: Sequence[Any]) -> None:
        self._note_function()
        if any(map(_is_array, operands)):
            self._add(_OPERATOR, operands, _numbers(operands, (int, float, np.number)))
            self._length_read_at = None

    def note_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if isinstance(function, types.MethodType):  # its function is next
            return
        self._note_function()
        given, name = [*args, *kwargs.values()], str(getattr(function, "__name__", "")).strip("_")
        self._add_call(function, name, given)
        if function is not float and getattr(function, "__module__", None) != "math":
            self._length_read_at = self.line if _reads_length(name, given) else None

    def _add_call(self, function: Any, name: str, given: Sequence[Any]) -> None:
        module = str(getattr(function, "__module__", None) or type(function).__module__)
        is_method = _is_array(getattr(function, "__self__", None)) or any(map(_is_array, given[:1]))
        if not (is_method or module.partition(".")[0] in _LIBRARIES):
            return
        values = given[-1:] if name == "setitem" else given
        if name in _FILL:
            values = [value for value in given if not _is_array(value)][1:]
        takes_ints = name in _TAKE_NUMBERS or name in _FILL
        self._add(name, given, _numbers(values, (int, float, np.number) if takes_ints else (float, np.floating)))

    def act(self, reason: str) -> None:
        """It ends before any effect that cannot be taken back, such as a `print`."""
        self.has_stopped_in_hook = self._is_in_hook()
        super().act(reason)
        raise Stopped

    def differences(self, other: _NumberLog) -> list[Any]:
        """The numbers that `other` has in place of these."""
        shared = [site for site in self.sites if site in other.sites]
        pairs = [pair for site in shared for pair in zip(self.sites[site], other.sites[site], strict=False)]
        return [new for old, new in pairs if not (math.isclose(old, new, rel_tol=1e-5) or old != old)]


def _counts_held_rows(batch: int, whole: _NumberLog, other: _NumberLog, single: _NumberLog) -> bool:
    """For a cell that holds a row for each of the batch's, so that `other` failed where it first met those.

    A single row broadcasts against them, and gets further. Other sizes may then come out wrong, so only a number that
    became 0 or 1 is taken for the batch's. So is one that was just computed from a length, and the size itself if
    nothing else has that value.
    """
    if any(number in (0, 1) for number in whole.differences(single)):
        return True
    for site, numbers in whole.sites.items():
        if site in other.sites:
            continue
        has_size = any(type(number) is int and number == batch for number in numbers)
        is_computed = site.operation == _OPERATOR and any(number not in site.code.co_consts for number in numbers)
        if site in whole.after_a_length and (has_size or is_computed):
            return True
        if has_size and batch not in whole.other_sizes and batch not in site.code.co_consts:
            return True
    return False


def on_copies(step: Any, row: int, count: int) -> Any:
    """A step of rnnx's, with that many copies of one row of its context, if it has one."""
    given = step.keywords.get("context") if isinstance(step, functools.partial) else None
    if given is None:
        return step
    return functools.partial(step, context=inputs.each(lambda part: take(part, np.full(count, row)), given))


def counts_rows(
    step_on: Callable[[int], object],
    batch: int,
    framework: str | None = None,
    is_in_hook: Callable[[], bool] = lambda: context.in_hook,
) -> Counts:
    """`step_on(n)` takes one step on n equal rows. Whatever it writes is taken back."""

    def rehearsed(rows: int) -> _NumberLog:
        log = _NumberLog(framework, is_in_hook)
        with contextlib.suppress(Exception):  # a cell may refuse another number of rows in any way
            log.has_ended = log.attempt(functools.partial(step_on, rows)) is not None
        return log

    whole = rehearsed(batch)
    readers = [code for code in whole.functions if not SIZE_NAMES.isdisjoint(code.co_names)]
    if not readers:
        return Counts.MAYBE if whole.effect and not whole.has_stopped_in_hook else Counts.NO

    other = rehearsed(2 if batch > 2 else 3)
    if not (other.has_ended or other.effect or whole.differences(other)):  # a hook may index a row that is gone
        other = rehearsed(batch + 1)
    if whole.differences(other):
        return Counts.YES
    if whole.effect:
        return Counts.MAYBE
    if not other.has_ended:
        return Counts.YES if _counts_held_rows(batch, whole, other, rehearsed(1)) else Counts.NO
    # A cell with effects may branch on the size only to make a new mask or buffer of that size.
    if list(whole.sites) != list(other.sites) and not (whole.had_effects() or other.had_effects()):
        return Counts.YES
    return Counts.MAYBE if any(map(_has_branch, readers)) else Counts.NO


def refuse_if_counting(
    owner: object, graph: Hashable, trace_on: Callable[[int], object], layout: Layout, may_stop: bool = False
) -> None:
    """For a fused call that has padding, or whose rows `may_stop`. `trace_on(n)` traces `graph` anew for n rows."""

    def counts() -> bool:
        known = _graphs_that_count.setdefault(owner, {})
        if graph not in known:
            with recording.unrecorded():
                found = counts_rows(trace_on, value_of(layout.batch), getattr(owner, "_framework", None))
            known[graph] = found is Counts.YES
        return known[graph]

    if open_scopes and value_of(layout.batch) > 1 and not counts():  # which spares a recording the guards below
        return
    has_padding = may_stop or layout.step_mask.live is not None or layout.steps.total < layout.length * layout.batch
    if has_padding and layout.batch > 1 and counts():
        raise Untraceable("it computes with the size of its batch, which would count the padding")

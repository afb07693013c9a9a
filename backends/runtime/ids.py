"""Ids that a device checks for itself, and the fault that it notes when one is out of range."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import INT64, Array
from rnnx.backends.errors import RangeError


class Bounds(NamedTuple):
    """An id must be from `low` to `size - 1`, or be `ignored`. A negative one counts from the end."""

    rule: str  # the error's message, in which {low}, {last}, {size} and {id} are filled in
    size: int
    low: int = 0
    ignored: int | None = None

    def error(self, wrong: int) -> str:
        return self.rule.format(low=self.low, last=self.size - 1, size=self.size, id=wrong)

    def outside(self, ids: NDArray[Any]) -> NDArray[np.bool_]:
        found = (ids < self.low) | (ids >= self.size)
        return np.asarray(found if self.ignored is None else found & (ids != self.ignored))

    def check(self, ids: NDArray[Any]) -> None:
        outside = self.outside(ids)
        if outside.any():
            raise RangeError(self.error(ids[outside][0]))


class Groups(NamedTuple):
    """A sorted index. The positions at which it holds g are `order[starts[g] : starts[g + 1]]`, ascending."""

    keys: Array  # the index itself
    starts: Array
    order: Array


class Faults:
    """The earliest id that a device found out of range, which is kept there until the host next waits for it."""

    def __init__(self, record: Array) -> None:
        self.record = record  # on the device, and blank at first
        self._rules: list[str] = []
        self._expected = self._examined = 0

    @staticmethod
    def blank() -> NDArray[Any]:
        """The record of no fault. That of one has the rule's number, the bounds' size and low, and the id."""
        return np.zeros(4, INT64)

    def number(self, rule: str) -> int:
        if rule not in self._rules:
            self._rules.append(rule)
        return self._rules.index(rule) + 1

    def expect(self) -> None:
        """Call it after a launch that checks ids on the device. Until then, a read does not download the record."""
        self._expected += 1

    def raise_any(self) -> None:
        expected, device = self._expected, self.record.device
        if expected == self._examined:
            return
        number, size, low, wrong = device.download(self.record).tolist()
        self._examined = expected
        if number:
            device.write(self.record, self.blank())
            raise RangeError(
                f"{Bounds(self._rules[number - 1], size, low).error(wrong)} The device found this in an earlier "
                "operation, and went on."
            )

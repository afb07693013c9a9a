"""Checks of values that wait for no device. A failed one raises at the next read, at the latest.

They work on any tensor: with values, in a cell that is traced, or in one that runs step by step. In a cell they hold
at every step, for the live rows alone, whether or not anything uses what was checked.
"""

from __future__ import annotations

from rnnx._core.context import traceable
from rnnx._core.tensor import Tensor
from rnnx._ops.ids import locate
from rnnx._ops.padding import without_padding
from rnnx.backends.runtime.ids import Bounds


@traceable
def check_ids(ids: Tensor, bounds: Bounds) -> None:
    """Every one of these integers must be within the bounds."""
    locate(ids._array, bounds)


@traceable
def require(holds: Tensor, rule: str) -> None:
    """Every one of these booleans must be true. `rule` is a format string, in which {id} counts the false ones."""
    check_ids(without_padding(~holds, None).sum(), Bounds(rule, 1))

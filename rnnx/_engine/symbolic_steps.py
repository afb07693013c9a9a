"""A table of steps that each replay makes anew."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rnnx.backends.ir.loop import At, Steps
from rnnx.backends.symbolic import Scope, Symbol, Symbolic, derive, derive_count, derive_object


def _height(steps: Steps, at: At) -> int:
    return steps.height(at)


class SymbolicSteps(Symbolic):
    """Stands for `Steps` above the device. With `is_checkpointed`, it stands for a `checkpoints.Interval`."""

    def __init__(self, symbol: Symbol, rows: Any, total: Any, is_checkpointed: bool = False) -> None:
        self.family, self.example, self._symbol = symbol.family, symbol.example, symbol
        self.rows, self.total, self._is_checkpointed = rows, total, is_checkpointed

    @property
    def source(self) -> str:
        return self._symbol.name

    def symbols(self) -> Iterable[Symbol]:
        return (self._symbol,)

    def value_in(self, scope: Scope) -> Any:
        return self._symbol.value_in(scope)

    def __getattr__(self, name: str) -> Any:
        if name in ("length", "started"):
            return derive_count(getattr, self, name)
        if name in ("counts", "starts"):
            return derive(getattr, self, name)
        raise AttributeError(name)

    def __len__(self) -> int:
        return int(self.length)

    def height(self, at: At) -> Any:
        if self._is_checkpointed and at in (At.BEFORE, At.AFTER):
            return derive_count(_height, self, at)
        return Steps.height(self, at)  # type: ignore[arg-type]


def steps_from(function: Any, *operands: Any, rows: Any, total: Any, is_checkpointed: bool = False) -> Any:
    """`derive`, for `Steps` that are known to have so many rows and positions."""
    steps = derive_object(function, *operands)
    return SymbolicSteps(steps, rows, total, is_checkpointed) if isinstance(steps, Symbol) else steps

"""Whether a cell can be given fewer rows than its batch has."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.frames import is_ours


def _is_state(buffer: Tensor | None) -> bool:
    """As opposed to a vector of statistics, whose size may equal the batch's by chance."""
    return buffer is not None and buffer.ndim > 1


def _held_by(module: Any) -> Iterator[tuple[str, Any]]:
    """Its attributes, and the globals and closure variables that its own functions use."""
    own = {name: value for name, value in vars(module).items() if name not in module._buffers or _is_state(value)}
    yield from own.items()
    for function in (type(module).forward, *own.values()):
        if inspect.isfunction(function) and not is_ours(function):
            variables = inspect.getclosurevars(function)
            yield from (*variables.nonlocals.items(), *variables.globals.items())


def _has_rows(value: Any, batch: int) -> bool:
    if isinstance(value, Tensor):
        return batch in value.shape[:2] and not value._is_in_parameter
    return isinstance(value, np.ndarray) and batch in value.shape[:2]


def _is_batch_sized(name: str, value: Any, batch: int) -> bool:
    if isinstance(value, list) and not value:  # in which it may collect its steps
        return True
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return any(_has_rows(item, batch) for item in items)
    if type(value) is int:
        return "batch" in name and value == batch
    return _has_rows(value, batch)


def holds_rows(cell: Any, batch: int) -> bool:
    """Whether it holds something with a row for each of the batch's, such as an encoder's outputs."""
    held = (pair for _, module in cell._named_modules() for pair in _held_by(module))
    return any(_is_batch_sized(name, value, batch) for name, value in held)


def needs_every_row(cell: Any, batch: int) -> bool:
    """It does if it holds rows, or if a hook will see them."""
    return any(module._forward_hooks for _, module in cell._named_modules()) or holds_rows(cell, batch)

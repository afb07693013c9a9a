"""Whether a cell can be given fewer rows than its batch has."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.frames import is_ours


def _held_by(module: Any) -> Iterator[tuple[str, Any]]:
    """Its attributes, and the variables that its own functions take from around them."""
    own = {name: value for name, value in vars(module).items() if name not in module._buffers or _is_state(value)}
    yield from own.items()
    for function in (type(module).forward, *own.values()):
        if inspect.isfunction(function) and not is_ours(function):
            around = inspect.getclosurevars(function)
            yield from (*around.nonlocals.items(), *around.globals.items())


def _is_state(buffer: Tensor | None) -> bool:
    """As opposed to a vector of statistics, whose size may equal the batch's by chance."""
    return buffer is not None and buffer.ndim > 1


def _has_rows(value: Any, batch: int) -> bool:
    if isinstance(value, Tensor):
        return batch in value.shape[:2] and not value._is_in_parameter
    return isinstance(value, np.ndarray) and batch in value.shape[:2]


def _is_batch_sized(name: str, value: Any, batch: int) -> bool:
    if isinstance(value, list) and not value:  # in which it may collect its steps
        return True
    if isinstance(value, (list, tuple, dict)):
        return any(_has_rows(item, batch) for item in (value.values() if isinstance(value, dict) else value))
    return ("batch" in name and value == batch) if type(value) is int else _has_rows(value, batch)


def needs_every_row(cell: Any, batch: int) -> bool:
    """It does if it holds something with a row for each, such as an encoder's outputs, or if a hook will see them."""
    return any(
        module._forward_hooks or any(_is_batch_sized(name, value, batch) for name, value in _held_by(module))
        for _, module in cell._named_modules()
    )

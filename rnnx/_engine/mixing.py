"""What the step-by-step loops of rnnx and of PyTorch share about cells that let one row of the batch see another.

That a cell does is known only once a step has run. If that step had masked rows, it is taken again on the live rows
alone. So the first such step runs under a `Rehearsal`, which can take back its effects.
"""

from __future__ import annotations

import contextlib
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._compiler.frontend.effects import Stopped
from rnnx._core.frames import is_our_code
from rnnx._observe.rehearsal import Rehearsal

mixers: weakref.WeakSet[object] = weakref.WeakSet()  # the modules that a step has shown to mix their rows

SIZE_NAMES = frozenset({"len", "shape", "size", "numel"})

LIVE_ROWS_HINT = (
    "The cell mixes or counts the rows of its batch, so at this step it was given only the live ones. Pass whatever "
    "else has a row for each as its context."
)


class Trial(Rehearsal):
    """A step that is taken only to learn from it. It ends before it would take an item that a real step must get."""

    def __init__(self, framework: str | None) -> None:
        super().__init__()
        self.framework = framework

    def advance(self, iterator: Any) -> None:
        super().advance(iterator)
        raise Stopped

    def attempt(self, step: Callable[[], Any]) -> Any:
        """Its results, or None if it was ended."""
        try:
            return self.follow(step)
        except Stopped:
            return None
        finally:
            self.undo()


def disturbed(values: Any) -> Any:
    """Other floats, also for zeros. They stay positive, or within (-1, 1), if they were."""
    return 0.5 * values + 0.25


def check_rows_stay_apart(name: str, live_results: Callable[[bool], list[NDArray[Any]]], framework: str | None) -> None:
    """For a cell that cannot do without its masked rows, and sends them where they cannot be followed, as into NumPy.

    `live_results(True)` takes a step with other values in the masked rows, which must not show in the live ones.
    """

    def attempted(is_disturbed: bool) -> list[NDArray[Any]] | None:
        results: list[NDArray[Any]] | None = None
        with contextlib.suppress(Exception):  # the other values may fail one of its checks
            results = Trial(framework).attempt(lambda: live_results(is_disturbed))
        return results

    def agree(a: list[NDArray[Any]], b: list[NDArray[Any]] | None) -> bool:
        return b is None or all(np.allclose(x, y, 1e-5, 1e-7, equal_nan=True) for x, y in zip(a, b, strict=True))

    usual = attempted(False)
    if usual is not None and not agree(usual, attempted(True)) and agree(usual, attempted(False)):  # and not by chance
        raise ValueError(
            f"{name} lets masked rows reach the live ones, outside its tensors' own operations. It cannot be given the "
            "live rows alone, since it holds a tensor with a row for each of the batch's. Pass that as its context."
        )


def caller_reads_sizes(outermost: types.CodeType, *libraries: str) -> bool:
    """Whether a user's function on the stack, inside `outermost`, asks any tensor for its size.

    Such code may divide a sum over the live rows by the number of all the rows. `libraries` are folders to leave out.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not outermost:
        code = frame.f_code
        is_users = not (is_our_code(code) or code.co_filename.startswith(libraries))
        if is_users and not SIZE_NAMES.isdisjoint(code.co_names):
            return True
        frame = frame.f_back
    return False


def repeated_effects(name: str) -> RuntimeError:
    """For a step that was taken twice without a rehearsal, and has effects."""
    return RuntimeError(
        f"{name} mixed the rows of its batch at a step with padding, though not at the steps before. That step had to "
        "be taken again without the padding, and so its effects, such as writes and hooks, have happened twice. From "
        "now on this cell is given only the live rows: restore what it wrote, and call it again."
    )

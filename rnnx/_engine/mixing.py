"""What the step-by-step loops of rnnx and of PyTorch share about cells that let one row of the batch see another.

That a cell does is known only once a step has run. If that step had masked rows, it is taken again on the live rows
alone. So the first such step runs under a `Rehearsal`, which can take back its effects.
"""

from __future__ import annotations

import sys
import types
import weakref

from rnnx._core.frames import is_our_code

mixers: weakref.WeakSet[object] = weakref.WeakSet()  # the modules that a step has shown to mix their rows

_SIZE_NAMES = frozenset({"len", "shape", "size", "numel"})

LIVE_ROWS_HINT = (
    "The cell mixes the rows of its batch, so at this step it was given only the live ones. Pass whatever else has a "
    "row for each as its context."
)


def caller_reads_sizes(outermost: types.CodeType, *libraries: str) -> bool:
    """Whether a user's function on the stack, inside `outermost`, asks any tensor for its size.

    Such code may divide a sum over the live rows by the number of all the rows. `libraries` are folders to leave out.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not outermost:
        code = frame.f_code
        is_users = not (is_our_code(code) or code.co_filename.startswith(libraries))
        if is_users and not _SIZE_NAMES.isdisjoint(code.co_names):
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

"""How far the operands of float32 matmuls may be rounded. Sums, and all that is stored for the user, stay float32."""

from __future__ import annotations

import weakref

from rnnx.backends.array import FLOAT32, Array, DType, Storage
from rnnx.backends.runtime import recording

HIGHEST, HIGH, MEDIUM = LEVELS = ("highest", "high", "medium")
WORD_VALUES = {HIGH: 1, MEDIUM: 2}  # how many rounded operands fit in 32 bits

level = HIGHEST  # of the whole process, as in PyTorch
_exact: weakref.WeakSet[Storage] = weakref.WeakSet()


def set_float32_matmul_precision(precision: str) -> None:
    """Let every matmul, and so every cell, round its float32 operands where the device is quicker for it.

    Sums, states, parameters and gradients stay float32. It holds for all threads and devices.

    Args:
        precision: "highest", the default, rounds nothing. "high" allows TF32, with 11 significant bits, and "medium"
            allows bfloat16, with 8.

    Example:
        ```python
        import rnnx

        rnnx.set_float32_matmul_precision("medium")
        y = rnnx.randn(4, 8) @ rnnx.randn(8, 8)
        rnnx.set_float32_matmul_precision("highest")
        ```
    """
    global level
    if not isinstance(precision, str) or precision not in LEVELS:
        raise (ValueError if isinstance(precision, str) else TypeError)(
            f"The precision must be 'highest' (float32), 'high' (TF32) or 'medium' (bfloat16); got {precision!r}."
        )
    recording.refuse("it sets the precision of matmuls")
    level = precision


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` allows. A device that would gain nothing keeps full precision anyway.

    Example:
        ```python
        import rnnx

        assert rnnx.get_float32_matmul_precision() in ("highest", "high", "medium")
        ```
    """
    return level


def keep_exact(matrix: Array) -> None:
    """Matmuls by this matrix never round their operands. A reference result needs that."""
    _exact.add(matrix.storage)


def allowed(dtype: DType, *matrices: Array) -> str:
    """The level for matmuls in `dtype` that have these right operands."""
    if level == HIGHEST or dtype != FLOAT32 or any(matrix.storage in _exact for matrix in matrices):
        return HIGHEST
    return level

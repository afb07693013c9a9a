"""What the converters share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._core import random
from rnnx._core.context import setting


def keeping_the_random_state() -> setting:
    """The weights that a new module draws are about to be replaced, so they should not count."""
    return setting(random.state, "draws", random.state.draws)


def precision(dtype: object) -> str:
    """Half precision is widened, which loses nothing."""
    return "float64" if "float64" in str(dtype) else "float32"


def reordered(weight: NDArray[Any], source: Sequence[str], target: Sequence[str]) -> NDArray[Any]:
    """The gates along the first axis, from one order to another. Each order is a string of the gates' letters."""
    gates = dict(zip(source, np.split(weight, len(source)), strict=True))
    return np.concatenate([gates[name] for name in target])

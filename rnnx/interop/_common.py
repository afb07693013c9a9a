"""What the converters share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def precision(dtype: object) -> str:
    """Half precision is widened, which loses nothing."""
    return "float64" if "float64" in str(dtype) else "float32"


def reordered(weight: NDArray[Any], source: Sequence[str], target: Sequence[str]) -> NDArray[Any]:
    """The gates along the first axis, from one order to another. Each order is a string of the gates' letters."""
    gates = dict(zip(source, np.split(weight, len(source)), strict=True))
    return np.concatenate([gates[name] for name in target])


def is_converted(module: Any) -> bool:
    """Whether its `forward` is rnnx's, in place of its class's own."""
    return getattr(vars(module).get("forward"), "replaces_class_forward", False)
